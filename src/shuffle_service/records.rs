//! Registrations on disk: a file for each executor, so that damage to one loses no other.
//!
//! A file has two lines. The first is `blockwire-registration VERSION CRC`, with the CRC-32 of the
//! second in hexadecimal. In version 1 the second is a [`Registration`] as JSON.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use log::warn;
use md5::{Digest, Md5};

use crate::wire::service::Registration;

const DIRECTORY: &str = ".blockwire-shuffle-service";
const MAGIC: &str = "blockwire-registration";
const VERSION: &str = "1";

/// One root's records. Only one service at a time may have them.
pub(super) struct Records {
    path: PathBuf,
    lock: File,
}

impl Records {
    pub fn open(root: &Path) -> io::Result<Self> {
        let records = Self::make(root.join(DIRECTORY))?;
        records
            .lock
            .try_lock()
            .map_err(|_| io::Error::other("another shuffle service is using it"))?;
        Ok(records)
    }

    pub fn exist_in(root: &Path) -> bool {
        root.join(DIRECTORY).exists()
    }

    pub fn load(&self) -> io::Result<Vec<Registration>> {
        let mut registrations = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            match fs::read_to_string(&path).and_then(|text| parse(&text)) {
                _ if path.extension().is_some_and(|ending| ending == "partial") => {
                    _ = fs::remove_file(path);
                }
                Ok(registration) => registrations.push(registration),
                Err(cause) => warn!("passing over the registration {path:?}: {cause}"),
            }
        }
        Ok(registrations)
    }

    /// It survives the process, and need not survive the machine, whose executors would not either.
    pub fn save(&self, registration: &Registration) -> io::Result<()> {
        let (json, path) = (serde_json::to_string(registration)?, self.path_of(registration));
        let partial = path.with_extension("partial");
        Self::make(self.path.clone())?;
        fs::write(
            &partial,
            format!("{MAGIC} {VERSION} {:08x}\n{json}\n", crc32fast::hash(json.as_bytes())),
        )?;
        fs::rename(partial, path)
    }

    pub fn delete(&self, registration: &Registration) {
        let _ = fs::remove_file(self.path_of(registration));
    }

    /// A root such as `/tmp` is open to all, so somebody else may have made the directory first.
    fn make(path: PathBuf) -> io::Result<Self> {
        match DirBuilder::new().mode(0o700).create(&path) {
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists => return Err(cause),
            _ => {}
        }
        let found = fs::symlink_metadata(&path)?;
        if !found.is_dir()
            || found.uid() != rustix::process::geteuid().as_raw()
            || found.mode() & 0o022 != 0
        {
            return Err(io::Error::other(format!("{DIRECTORY} in it is not this user's alone")));
        }
        Ok(Self { lock: File::open(&path)?, path })
    }

    fn path_of(&self, Registration { app, executor, .. }: &Registration) -> PathBuf {
        let digest = Md5::digest(format!("{} {app} {executor}", app.len()));
        self.path.join(format!("{:032x}", u128::from_be_bytes(digest.into())))
    }
}

fn parse(text: &str) -> io::Result<Registration> {
    let mut lines = text.lines();
    let (head, json) = (
        Vec::from_iter(lines.next().unwrap_or_default().split(' ')),
        lines.next().unwrap_or_default(),
    );
    match head[..] {
        [MAGIC, VERSION, crc]
            if u32::from_str_radix(crc, 16) == Ok(crc32fast::hash(json.as_bytes())) =>
        {
            Ok(serde_json::from_str(json)?)
        }
        [MAGIC, version, ..] if version != VERSION => Err(io::Error::other(format!(
            "it has version {version:?}, and this release reads {VERSION}"
        ))),
        _ => Err(io::Error::other("it is damaged")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_and_written() {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/registrations-1");
        let fixture = fs::read_dir(fixture).unwrap().next().unwrap().unwrap().path();
        let root = tempfile::tempdir().unwrap();
        let records = Records::open(root.path()).unwrap();
        let copy = records.path.join(fixture.file_name().unwrap());
        fs::copy(&fixture, &copy).unwrap();
        let dirs = vec!["/tmp/blockmgr-fixture".into(), "/tmp/é/blockmgr-b".into()];
        let expected =
            Registration { app: "app-1".into(), executor: "1".into(), dirs, sub_dirs: 64 };
        assert_eq!(records.load().unwrap(), std::slice::from_ref(&expected));

        records.delete(&expected);
        assert!(!copy.exists());
        records.save(&expected).unwrap();
        assert_eq!(fs::read(copy).unwrap(), fs::read(fixture).unwrap());
    }
}
