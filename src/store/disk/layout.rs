//! Which file holds which block, by Spark's placement.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use log::warn;
use parking_lot::{Mutex, RwLock};

use super::scratch::ScratchDir;
use super::space::FileSystem;
use crate::block::{BlockId, spark_placement};
use crate::store::StoreError;
use crate::throttle::Throttle;

const SUBDIRECTORIES: usize = 64;
/// File systems allow 255 bytes, and a shortened name needs room for its ending.
const LONGEST_NAME: usize = 220;

/// How long a directory that has failed is passed over.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// A directory's place among the local ones.
pub(super) type Root = u16;

pub(super) struct DiskBlockManager {
    dirs: Vec<(ScratchDir, FileSystem)>,
    failed_at: Mutex<Vec<Option<Instant>>>,
    warnings: Vec<Throttle>,
    /// Held for reading while a file is made, so that none appears after the directories are deleted.
    is_closed: RwLock<bool>,
}

impl DiskBlockManager {
    /// Skips the roots that cannot be used, and fails only if that is all of them.
    pub fn create(roots: &[PathBuf]) -> Result<Self, StoreError> {
        let (mut dirs, mut errors) = (Vec::new(), Vec::new());
        for root in roots {
            match ScratchDir::create(root).and_then(|dir| Ok((dir, FileSystem::of(root)?))) {
                Ok(dir) => dirs.push(dir),
                Err(cause) => errors
                    .push(StoreError::UnusableRoot { path: root.clone(), cause: cause.into() }),
            }
        }
        let none_given = || StoreError::UnusableRoot {
            path: PathBuf::new(),
            cause: io::Error::other("local_dirs is empty").into(),
        };
        let failure = dirs.is_empty().then(|| errors.pop().unwrap_or_else(none_given));
        for error in &errors {
            warn!("{error}");
        }
        let failed_at = Mutex::new(vec![None; dirs.len()]);
        failure.map_or(
            Ok(Self {
                warnings: dirs.iter().map(|_| Throttle::default()).collect(),
                dirs,
                failed_at,
                is_closed: RwLock::new(false),
            }),
            Err,
        )
    }

    /// Where a file of that name should go, apart from the roots that it has `tried`: where Spark
    /// would put it, or else in the next that has not failed lately.
    pub fn root_for(&self, name: &str, tried: &[Root]) -> Option<Root> {
        let (count, failed_at) = (self.dirs.len(), self.failed_at.lock());
        let first = spark_placement(name, count, SUBDIRECTORIES).0;
        let untried = (first..first + count)
            .map(|root| (root % count) as Root)
            .filter(|root| !tried.contains(root));
        untried.min_by_key(|&root| {
            failed_at[usize::from(root)].is_some_and(|at| at.elapsed() < REST_AFTER_FAILURE)
        })
    }

    /// A peer hears of its own put's failure, but the operator has to learn that a disk is failing.
    pub fn note_failure(&self, root: Root, error: &StoreError) {
        self.failed_at.lock()[usize::from(root)] = Some(Instant::now());
        if self.warnings[usize::from(root)].lets_pass(Instant::now()) {
            warn!("{error}");
        }
    }

    pub fn directory_of(&self, name: &str, root: Root) -> PathBuf {
        let (_, subdirectory) = spark_placement(name, self.dirs.len(), SUBDIRECTORIES);
        self.dirs[usize::from(root)].0.path().join(format!("{subdirectory:02x}"))
    }

    pub fn file_system_of(&self, root: Root) -> FileSystem {
        self.dirs[usize::from(root)].1
    }

    pub fn path_of(&self, id: &BlockId, generation: u64, root: Root) -> PathBuf {
        self.directory_of(id.name(), root).join(file_name(id.name(), generation))
    }

    /// Where a file waits for its name. That directory stays nearly empty, which saves half of the
    /// searches that making and renaming a small file would take among the blocks.
    pub fn aside_path(&self, root: Root, number: u64) -> PathBuf {
        self.dirs[usize::from(root)].0.path().join(format!(".partial/{number}"))
    }

    /// A file system that holds several of the directories counts once.
    pub fn free_space(&self) -> u64 {
        let free = |(dir, _): &(ScratchDir, _)| {
            let found = rustix::fs::statvfs(dir.path()).ok()?;
            Some((
                rustix::fs::stat(dir.path()).ok()?.st_dev,
                found.f_bavail.saturating_mul(found.f_frsize),
            ))
        };
        std::collections::BTreeMap::from_iter(self.dirs.iter().filter_map(free)).values().sum()
    }

    /// Has `make` put a file at `path`. Directories are made on demand, and again if a cleaner took them.
    pub fn make_file<T>(
        &self,
        path: &Path,
        make: impl Fn() -> io::Result<T>,
    ) -> Result<T, StoreError> {
        let is_closed = self.is_closed.read();
        if *is_closed {
            return Err(StoreError::Closed);
        }
        let make_directories = || {
            self.dirs
                .iter()
                .map(|(dir, _)| dir)
                .filter(|dir| path.starts_with(dir.path()))
                .try_for_each(ScratchDir::restore)?;
            path.parent().map_or(Ok(()), fs::create_dir_all)
        };
        match make() {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                make_directories().and_then(|()| make())
            }
            made => made,
        }
        .map_err(|cause| StoreError::from_io(path, cause))
    }

    pub fn close(&self) {
        if !std::mem::replace(&mut *self.is_closed.write(), true) {
            self.dirs.iter().for_each(|(dir, _)| dir.delete());
        }
    }

    pub fn is_closed(&self) -> bool {
        *self.is_closed.read()
    }
}

impl Drop for DiskBlockManager {
    fn drop(&mut self) {
        self.close();
    }
}

/// The name itself where that is safe. Otherwise `%XX` escapes keep it inside its directory and
/// apart from every other block's file and from our own.
fn file_name(name: &str, generation: u64) -> String {
    let is_reserved = name.starts_with('.') || name.starts_with("merged_shuffle_");
    let mut file_name = String::new();
    for (position, c) in name.char_indices() {
        if file_name.len() > LONGEST_NAME {
            return format!("{file_name}%%{generation}");
        }
        let may_be_folded = cfg!(target_os = "macos") && (c.is_ascii_uppercase() || !c.is_ascii());
        if matches!(c, '/' | '%')
            || c.is_control()
            || may_be_folded
            || (position == 0 && is_reserved)
        {
            file_name.extend(c.encode_utf8(&mut [0; 4]).bytes().map(|byte| format!("%{byte:02X}")));
        } else {
            file_name.push(c);
        }
    }
    file_name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unsafe_names_are_escaped_and_long_ones_shortened() {
        assert_eq!(file_name("rdd_1_2", 9), "rdd_1_2");
        assert_eq!(file_name("../a/%2f\0", 9), "%2E.%2Fa%2F%252f%00");
        assert_eq!(file_name("merged_shuffle_0_0_0", 9), "%6Derged_shuffle_0_0_0");
        let long = file_name(&"\u{85}".repeat(1000), u64::MAX);
        assert!(long.len() <= 255 && long.ends_with("%%18446744073709551615"), "{long}");
    }
}
