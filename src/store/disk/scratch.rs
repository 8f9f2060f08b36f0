//! A node's own directory under a root, and reclaiming those of nodes that were killed.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use log::{info, warn};
use parking_lot::Mutex;

const PREFIX: &str = "spark-local-";

/// The lock file says that the directory is blockwire's, and the lock on it that its node is alive.
/// It is named for the host, and holds the id of the kernel's boot.
pub(super) struct ScratchDir {
    path: PathBuf,
    lock_name: String,
    /// That file, and the directory itself, whose lock keeps systemd-tmpfiles out of it.
    lock: Mutex<[File; 2]>,
}

impl ScratchDir {
    pub fn create(root: &Path) -> io::Result<Self> {
        let lock_name =
            &format!(".blockwire-{}.lock", sysinfo::System::host_name().unwrap_or_default());
        let root = std::path::absolute(root)?;
        fs::create_dir_all(&root).map_err(|cause| match cause.kind() {
            io::ErrorKind::AlreadyExists => io::ErrorKind::NotADirectory.into(),
            _ => cause,
        })?;
        reclaim(&root, lock_name, is_local(&root));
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

fn make_and_lock(path: &Path, lock_name: &str) -> io::Result<[File; 2]> {
    DirBuilder::new().mode(0o700).create(path)?;
    // The file gets its name only once it is locked, or a node starting now could reclaim us.
    let unnamed = path.join(".partial-lock");
    let mut lock = File::create_new(&unnamed)?;
    lock.lock()?;
    lock.write_all(boot_id().as_bytes())?;
    fs::rename(unnamed, path.join(lock_name))?;
    // Some network file systems cannot lock a directory, and no cleaner runs there.
    let directory = File::open(path)?;
    let _ = directory.try_lock_shared();
    Ok([lock, directory])
}

/// Containers on one machine share it, whatever their host names.
fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// Whether no other machine can have it mounted, so that every lock on it can be seen.
fn is_local(root: &Path) -> bool {
    // ext, XFS, Btrfs, F2FS, ZFS, tmpfs and overlayfs.
    const LOCAL: [u32; 7] =
        [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x2fc1_2fc1, 0x0102_1994, 0x794c_7630];
    cfg!(target_os = "linux")
        && rustix::fs::statfs(root).is_ok_and(|found| LOCAL.contains(&(found.f_type as u32)))
}

fn is_our_directory(path: &Path) -> bool {
    fs::symlink_metadata(path)
        .is_ok_and(|found| found.is_dir() && found.uid() == rustix::process::geteuid().as_raw())
}

fn reclaim(root: &Path, own_lock_name: &str, is_local: bool) {
    let names_in = |directory: &Path| {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    };
    let is_lock = |name: &String| name.starts_with(".blockwire") && name.ends_with(".lock");
    for path in names_in(root).filter(|name| name.starts_with(PREFIX)).map(|name| root.join(name)) {
        let Some(lock_name) = names_in(&path).find(is_lock).filter(|_| is_our_directory(&path))
        else {
            continue;
        };
        let is_of_this_boot = || {
            fs::read_to_string(path.join(&lock_name))
                .is_ok_and(|id| !id.is_empty() && id == boot_id())
        };
        if (is_local || lock_name == own_lock_name || is_of_this_boot())
            && let Ok(lock) = File::options().write(true).open(path.join(&lock_name))
            && lock.try_lock().is_ok()
        {
            info!("reclaiming {path:?}, whose node is gone");
            delete(&path, &lock_name);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_a_shared_file_system_only_a_directory_of_this_host_or_this_kernel_is_reclaimed() {
        let root = tempfile::tempdir().unwrap();
        let dead = |name: &str, host: &str, boot: String| {
            let path = root.path().join(format!("{PREFIX}{name}"));
            fs::create_dir(&path)
                .and_then(|()| fs::write(path.join(format!(".blockwire-{host}.lock")), boot))
                .unwrap();
            path
        };
        let paths = [
            dead("rebooted", "here", "old".into()),
            dead("container", "pod", boot_id()),
            dead("far", "there", "other".into()),
        ];
        reclaim(root.path(), ".blockwire-here.lock", false);
        assert_eq!(paths.each_ref().map(|path| path.exists()), [false, boot_id().is_empty(), true]);
        reclaim(root.path(), ".blockwire-here.lock", true);
        assert!(!paths[2].exists());
    }
}
