//! A node's own directory under a root, and reclaiming those of nodes that were killed.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use log::{info, warn};
use parking_lot::Mutex;

const PREFIX: &str = "spark-local-";

/// The lock file says that the directory is blockwire's, and the lock on it that its node is alive.
pub(super) struct ScratchDir {
    path: PathBuf,
    lock_name: String,
    lock: Mutex<File>,
}

impl ScratchDir {
    pub fn create(root: &Path, lock_name: &str) -> io::Result<Self> {
        let root = std::path::absolute(root)?;
        fs::create_dir_all(&root).map_err(|cause| match cause.kind() {
            io::ErrorKind::AlreadyExists => io::ErrorKind::NotADirectory.into(),
            _ => cause,
        })?;
        reclaim(&root, lock_name);
        loop {
            let time = jiff::Timestamp::now().strftime("%Y%m%d%H%M%S");
            let path = root.join(format!("{PREFIX}{time}-{:04x}", fastrand::u16(..)));
            match make_and_lock(&path, lock_name) {
                Ok(lock) => {
                    return Ok(Self {
                        path,
                        lock_name: lock_name.to_owned(),
                        lock: Mutex::new(lock),
                    });
                }
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {}
                Err(cause) => return Err(cause),
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the directory again if it has been deleted.
    pub fn restore(&self) -> io::Result<()> {
        let mut lock = self.lock.lock();
        if !is_our_directory(&self.path) {
            self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
            *lock = make_and_lock(&self.path, &self.lock_name)?;
        }
        Ok(())
    }

    pub fn delete(&self) {
        delete(&self.path, &self.lock_name);
    }
}

fn make_and_lock(path: &Path, lock_name: &str) -> io::Result<File> {
    DirBuilder::new().mode(0o700).create(path)?;
    // The file gets its name only once it is locked, or a node starting now could reclaim us.
    let unnamed = path.join(".partial-lock");
    let lock = File::create_new(&unnamed)?;
    lock.lock()?;
    fs::rename(unnamed, path.join(lock_name))?;
    Ok(lock)
}

fn is_our_directory(path: &Path) -> bool {
    fs::symlink_metadata(path)
        .is_ok_and(|found| found.is_dir() && found.uid() == rustix::process::geteuid().as_raw())
}

fn reclaim(root: &Path, lock_name: &str) {
    let entries = fs::read_dir(root).into_iter().flatten().flatten();
    for path in entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()))
        .map(|entry| entry.path())
    {
        if is_our_directory(&path)
            && let Ok(lock) = File::options().write(true).open(path.join(lock_name))
            && lock.try_lock().is_ok()
        {
            info!("reclaiming {path:?}, whose node is gone");
            delete(&path, lock_name);
        }
    }
}

/// The lock file goes last, so that a node killed in the middle of this is still reclaimed.
fn delete(path: &Path, lock_name: &str) {
    for entry in fs::read_dir(path)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_name() != lock_name)
    {
        let _ = fs::remove_dir_all(entry.path());
    }
    match fs::remove_dir_all(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            warn!("cannot delete {path:?}: {cause}");
        }
        _ => {}
    }
}
