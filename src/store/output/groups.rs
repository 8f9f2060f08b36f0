//! Spark's consolidated shuffle files.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::store::disk::{DiskStore, SharedFile};

/// The groups that no writer is using, by shuffle. A file goes once nothing refers to it.
#[derive(Default)]
pub(in crate::store) struct FileGroups {
    idle: Mutex<HashMap<u32, Vec<(u64, Files)>>>,
    made: AtomicU64,
}

type Files = Arc<[Arc<SharedFile>]>;

/// A file for each reducer, which one map task at a time appends to. Dropping it gives it back.
pub(super) struct FileGroup {
    groups: Arc<FileGroups>,
    shuffle: u32,
    number: u64,
    pub files: Files,
    /// After a failure, the next task gets new files, in directories that work.
    pub has_failed: bool,
}

impl FileGroups {
    pub(super) fn take(
        self: &Arc<Self>,
        disk: &DiskStore,
        shuffle: u32,
        reducers: u32,
    ) -> FileGroup {
        let idle = self.idle.lock().entry(shuffle).or_default().pop();
        let (number, mut files) =
            idle.unwrap_or_else(|| (self.made.fetch_add(1, Relaxed), Files::default()));
        if files.len() < reducers as usize {
            let more = (files.len() as u32..reducers).map(|reducer| {
                disk.shared_file(&format!("merged_shuffle_{shuffle}_{reducer}_{number}"))
            });
            files = files.iter().cloned().chain(more).collect();
        }
        FileGroup { groups: Arc::clone(self), shuffle, number, files, has_failed: false }
    }

    pub fn forget(&self, shuffle: u32) {
        let _deleted_after_unlocking = self.idle.lock().remove(&shuffle);
    }
}

impl Drop for FileGroup {
    /// The group of a shuffle that was removed meanwhile is not kept, or its files would never go.
    fn drop(&mut self) {
        if let Some(idle) =
            self.groups.idle.lock().get_mut(&self.shuffle).filter(|_| !self.has_failed)
        {
            idle.push((self.number, Arc::clone(&self.files)));
        }
    }
}
