//! One node's blocks, in memory, off-heap and on disk. Nothing here knows of the network.
//!
//! One index under one lock covers every tier, so they never disagree. No disk work and none of
//! the engine's code runs under that lock. Whoever lets go of it for such work checks the entry's
//! generation afterwards.

mod caching;
mod compare;
mod config;
mod disk;
mod error;
mod eviction;
mod get;
mod index;
mod memory;
mod put;
mod reader;
mod shuffle;
mod stats;
mod value;
mod writer;

use std::sync::{Arc, OnceLock};

use parking_lot::{Condvar, Mutex, MutexGuard};

pub use self::config::StoreConfig;
pub use self::disk::FileSegment;
use self::disk::{DiskStore, StoredFile};
pub use self::error::StoreError;
pub(crate) use self::get::Found;
use self::index::{Entry, Index};
pub use self::put::Prior;
pub(crate) use self::put::Stored;
pub(crate) use self::reader::BlockReader;
use self::shuffle::FileGroups;
pub use self::shuffle::ShuffleWriter;
pub use self::stats::{StoreStats, TierStats};
pub use self::value::BlockValue;
pub(crate) use self::value::{Content, ValueType};
pub(crate) use self::writer::BlockWriter;
use crate::block::{BlockId, BlockSelector, BlockStatus, StorageLevel};

/// Hears of every block whose status changes.
pub(crate) trait Observer: Send + Sync {
    /// Called under the index lock, so it must only take note.
    fn changed(&self, id: &BlockId);

    /// Blocks until the changes so far have been passed on, or cannot be.
    fn flush(&self);
}

pub(crate) struct BlockStore {
    index: Mutex<Index>,
    /// Signalled when a put ends or memory that was reserved is settled.
    settled: Condvar,
    disk: Arc<DiskStore>,
    off_heap: Option<Arc<DiskStore>>,
    /// Present if shuffle files are consolidated.
    file_groups: Option<FileGroups>,
    observer: OnceLock<Arc<dyn Observer>>,
}

impl BlockStore {
    pub fn open(config: &StoreConfig) -> Result<Arc<Self>, StoreError> {
        Ok(Arc::new(Self {
            index: Mutex::new(Index::new(config.memory_budget()?)),
            settled: Condvar::new(),
            disk: DiskStore::on_local_disks(&config.local_dirs, config.disk_quota)?,
            off_heap: config.off_heap_dir.as_deref().map(DiskStore::off_heap).transpose()?,
            file_groups: config.consolidate_shuffle_files.then(FileGroups::default),
            observer: OnceLock::new(),
        }))
    }

    pub fn set_observer(&self, observer: Arc<dyn Observer>) {
        let _ = self.observer.set(observer);
    }

    /// This does not count as a use, and does not wait for a put in progress.
    pub fn describe(&self, id: &BlockId) -> Option<(StorageLevel, BlockStatus)> {
        let index = self.index.lock();
        index.ready(id).map(|entry| (entry.level, index.status(entry)))
    }

    pub fn list(&self) -> Vec<(BlockId, BlockStatus)> {
        let index = self.index.lock();
        index.iter().map(|(id, entry)| (id.clone(), index.status(entry))).collect()
    }

    pub fn file_segment(&self, id: &BlockId) -> Option<FileSegment> {
        let (level, file) = self
            .index
            .lock()
            .ready(id)
            .and_then(|entry| Some((entry.level, entry.file.clone()?)))?;
        Some(self.tier(level).ok()?.segment(id, &file))
    }

    pub fn stats(&self) -> StoreStats {
        self.index.lock().stats()
    }

    /// Raises the factor that a block is known to have. Replicas arrive with factor 1.
    pub fn raise_replication(&self, id: &BlockId, replication: u8) {
        if let Some(entry) =
            self.index.lock().get_mut(id).filter(|entry| entry.level.replication() < replication)
        {
            entry.level = entry.level.with_replication(replication).unwrap_or(entry.level);
        }
    }

    /// A put that is still in progress counts as coming after the removal.
    pub fn remove(&self, selector: &BlockSelector) -> usize {
        let mut index = self.index.lock();
        let ids = index.select(selector);
        let removed: Vec<_> =
            ids.into_iter().filter_map(|id| Some((index.remove(&id)?, id))).collect();
        for (_, id) in &removed {
            self.note_change(id);
        }
        drop(index);
        if let (BlockSelector::Shuffle(shuffle), Some(groups)) = (selector, &self.file_groups) {
            groups.forget(*shuffle);
        }
        for ((entry, _content), id) in &removed {
            self.delete_file(id, entry);
        }
        removed.len()
    }

    /// Deletes the directories now, whoever still holds the store. Later disk work fails.
    pub fn close(&self) {
        self.off_heap.iter().chain([&self.disk]).for_each(|tier| tier.close());
    }

    /// The tier that holds the files of blocks at `level`.
    fn tier(&self, level: StorageLevel) -> Result<&Arc<DiskStore>, StoreError> {
        if level.uses_off_heap() {
            self.off_heap.as_ref().ok_or(StoreError::NoOffHeapDir)
        } else {
            Ok(&self.disk)
        }
    }

    fn delete_file(&self, id: &BlockId, entry: &Entry) {
        if let (Some(file), Ok(tier)) = (&entry.file, self.tier(entry.level)) {
            tier.delete(id, file);
        }
    }

    /// Forgets a file that cannot be read. Returns whether the index still relied on it.
    fn lose_file(&self, id: &BlockId, level: StorageLevel, file: &Arc<StoredFile>) -> bool {
        let was_current = self.index.lock().detach_file(id, file);
        if was_current {
            self.note_change(id);
            if let Ok(tier) = self.tier(level) {
                tier.delete(id, file);
            }
        }
        was_current
    }

    fn lock_when_settled(&self, id: &BlockId) -> MutexGuard<'_, Index> {
        let mut index = self.index.lock();
        self.settled.wait_while(&mut index, |index| index.is_pending(id));
        index
    }

    fn note_change(&self, id: &BlockId) {
        if let Some(observer) = self.observer.get() {
            observer.changed(id);
        }
    }
}
