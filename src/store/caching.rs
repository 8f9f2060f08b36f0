//! Bringing a block that was read from disk back into memory.

use log::warn;

use super::eviction::Evicted;
use super::memory::{Room, cost};
use super::{BlockStore, Content};
use crate::block::BlockId;

/// Reserved memory, and the flag that keeps other readers from caching the same block.
pub(super) struct Caching<'a> {
    store: &'a BlockStore,
    id: &'a BlockId,
    generation: u64,
    cost: u64,
    pub content: Option<Content>,
}

impl Drop for Caching<'_> {
    fn drop(&mut self) {
        let mut index = self.store.index.lock();
        index.memory.release(self.cost);
        self.store.settled.notify_all();
        if let Some(entry) = index.current(self.id, self.generation) {
            entry.is_being_cached = false;
            if let Some(content) = self.content.take() {
                index.attach_content(self.id, content);
                self.store.note_change(self.id);
            }
        }
    }
}

impl BlockStore {
    /// Makes room for a block that is only on disk, if that can be done. The read succeeds either way.
    pub(super) fn begin_caching<'a>(
        &'a self,
        id: &'a BlockId,
        generation: u64,
        size: u64,
    ) -> Option<Caching<'a>> {
        let (cost, mut evicted) = (cost(id, size), Evicted::default());
        let mut index = self.index.lock();
        if !matches!(index.memory.room_for(id, cost), Room::Available) {
            return None;
        }
        index
            .current(id, generation)
            .filter(|entry| entry.slot.is_none() && !entry.is_being_cached)?
            .is_being_cached = true;
        let victims = index.memory.reserve(id, cost);
        let outcome = self.evict(&mut index, victims, &mut evicted);
        drop(index);
        let caching = Caching { store: self, id, generation, cost, content: None };
        outcome
            .inspect_err(|error| warn!("cannot make room in memory for block {id}: {error}"))
            .ok()
            .map(|()| caching)
    }
}
