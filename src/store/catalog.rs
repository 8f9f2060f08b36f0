//! The index under its lock, and the files that it points to.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::disk::{DiskStore, StoredFile};
use super::index::{Index, Removed};
use super::memory::MemoryStore;
use super::{StoreConfig, StoreError};
use crate::block::{BlockId, StorageLevel};
use crate::budget::{Account, Budget};
use crate::buffer::BufferPool;

/// Who a put or a read is for. What is done for a peer stays within the budget whatever it does.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    Caller,
    Peer,
}

pub(super) struct Catalog {
    pub budget: Arc<Budget>,
    pub pool: Arc<BufferPool>,
    /// The threads on which peers' puts wait for memory. The other handlers stay free.
    pub waiting: Account,
    /// How often a put that may not use disk has lacked memory.
    pub wants: AtomicUsize,
    index: Mutex<Index>,
    /// Signalled when a put ends, or an eviction.
    settled: Condvar,
    disk: Arc<DiskStore>,
    off_heap: Option<Arc<DiskStore>>,
    trim_heap: Option<fn(u64) -> u64>,
}

impl Catalog {
    pub fn open(config: &StoreConfig, transit: Option<usize>) -> Result<Arc<Self>, StoreError> {
        let (memory, tmpfs) = config.memory_for_blocks_and_tmpfs()?;
        let (budget, tmpfs) = (Budget::new(Some(memory), transit), Account::new(tmpfs));
        let off_heap = |root| DiskStore::off_heap(root, &budget, &tmpfs);
        Ok(Arc::new(Self {
            pool: BufferPool::new(budget.requests.clone()),
            waiting: Account::new(32),
            wants: 0.into(),
            index: Mutex::new(Index::new(MemoryStore::new(Arc::clone(&budget)))),
            settled: Condvar::new(),
            disk: DiskStore::on_local_disks(
                &config.local_dirs,
                config.disk_quota,
                &budget,
                &tmpfs,
            )?,
            off_heap: config.off_heap_dir.as_deref().map(off_heap).transpose()?,
            trim_heap: config.trim_heap,
            budget,
        }))
    }

    pub fn lock(&self) -> MutexGuard<'_, Index> {
        self.index.lock()
    }

    /// Locks the index at a time when no put of any of `ids` is in progress.
    pub fn lock_unclaimed<'a>(
        &self,
        ids: impl Iterator<Item = &'a BlockId> + Clone,
    ) -> MutexGuard<'_, Index> {
        let mut index = self.lock();
        self.settled.wait_while(&mut index, |index| ids.clone().any(|id| index.is_claimed(id)));
        index
    }

    /// Waits a moment for memory. Loans come back without the lock, and so without a signal.
    pub fn wait_for_memory(&self, index: &mut MutexGuard<'_, Index>) {
        self.settled.wait_for(index, Duration::from_millis(2));
    }

    pub fn wake_waiters(&self) {
        self.settled.notify_all();
    }

    pub fn disk(&self) -> &Arc<DiskStore> {
        &self.disk
    }

    /// The tier that holds the files of blocks at `level`.
    pub fn tier(&self, level: StorageLevel) -> Result<&Arc<DiskStore>, StoreError> {
        if level.uses_off_heap() {
            self.off_heap.as_ref().ok_or(StoreError::NoOffHeapDir)
        } else {
            Ok(&self.disk)
        }
    }

    /// The engine may have any number of files, at the cost of its blocks in memory. Peers may not.
    pub fn allow_another_file(&self, origin: Origin) -> Result<(), StoreError> {
        if origin == Origin::Peer && self.budget.is_file_index_full() {
            return Err(StoreError::IndexFull { budget: self.budget.blocks as u64 });
        }
        Ok(())
    }

    pub fn dispose(&self, removed: Removed) {
        if let (Some(file), Ok(tier)) = (&removed.file, self.tier(removed.level)) {
            tier.delete(&removed.id, file);
        }
    }

    /// Forgets a file that cannot be read. Returns whether the index still relied on it.
    pub fn lose_file(&self, id: &BlockId, level: StorageLevel, file: &Arc<StoredFile>) -> bool {
        let was_current = self.lock().detach_file(id, file);
        if was_current && let Ok(tier) = self.tier(level) {
            tier.delete(id, file);
        }
        was_current
    }

    pub fn is_trim_due(&self, index: &Index) -> bool {
        self.trim_heap.is_some() && index.memory.churn() > self.budget.heap_slack as u64 / 2
    }

    /// Has the allocator give freed pages back. What it cannot give then counts as taken.
    pub fn trim_heap(&self, index: &mut MutexGuard<'_, Index>) {
        let Some(trim) = self.trim_heap else { return };
        let beside_blocks =
            self.budget.used_beside_blocks() + self.pool.bytes() + self.budget.heap_slack;
        let expected = index.memory.used().saturating_add(beside_blocks as u64);
        index.memory.reset_churn();
        let waste = MutexGuard::unlocked(index, || trim(expected));
        index.memory.set_heap_waste(waste);
    }

    /// Deletes the directories now, whoever still holds the store. Later disk work fails.
    pub fn close(&self) {
        self.off_heap.iter().chain([&self.disk]).for_each(|tier| tier.close());
    }
}
