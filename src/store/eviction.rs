//! Making room in memory, by Spark's rules.

use parking_lot::MutexGuard;

use super::memory::Slot;
use super::{BlockStore, Content, Index, StoreError};
use crate::block::{BlockId, BlockStatus};
use crate::pages;

/// What making room pushed out.
#[derive(Default)]
pub(super) struct Evicted {
    pub statuses: Vec<(BlockId, BlockStatus)>,
    /// Dropping a value runs the engine's code, so these outlive the lock.
    values: Vec<Content>,
}

/// A block on its way out of memory. It can be removed meanwhile, and its slot reused.
struct Victim {
    id: BlockId,
    generation: u64,
}

impl BlockStore {
    /// Drops `victims` from memory, oldest first. The lock is released around each disk write.
    /// If one fails, that victim and the later ones stay.
    pub(super) fn evict(
        &self,
        index: &mut MutexGuard<'_, Index>,
        victims: Vec<Slot>,
        evicted: &mut Evicted,
    ) -> Result<(), StoreError> {
        let identify = |slot| {
            let id = index.memory.id(slot);
            Some(Victim { id: id.clone(), generation: index.get(id)?.generation })
        };
        let victims: Vec<_> = victims.into_iter().filter_map(identify).collect();
        for (position, victim) in victims.iter().enumerate() {
            if let Err(error) = self.drop_from_memory(index, victim, evicted) {
                for Victim { id, generation } in victims[position..].iter().rev() {
                    if let Some(slot) = index.current(id, *generation).and_then(|entry| entry.slot)
                    {
                        index.memory.restore(slot);
                    }
                }
                // A value that cannot be encoded goes to the back, or it would block every eviction.
                if let (StoreError::Encode { .. }, Some(slot)) = (
                    &error,
                    index.current(&victim.id, victim.generation).and_then(|entry| entry.slot),
                ) {
                    index.memory.get(slot);
                }
                return Err(error);
            }
        }
        if index.memory.take_churn() {
            MutexGuard::unlocked(index, pages::release_free_heap);
        }
        Ok(())
    }

    /// Whether dropping this block needs neither the disk nor the engine's code.
    pub(super) fn is_cheap_to_evict(index: &Index, slot: Slot) -> bool {
        matches!(index.memory.peek(slot), Content::Bytes(_))
            && index.get(index.memory.id(slot)).is_some_and(|entry| !entry.must_spill())
    }

    /// The last step of an eviction, and the only one of a cheap eviction.
    pub(super) fn forget_content(&self, index: &mut Index, id: &BlockId) -> Option<Content> {
        index.counters.evictions += 1;
        self.note_change(id);
        index.detach_content(id)
    }

    fn drop_from_memory(
        &self,
        index: &mut MutexGuard<'_, Index>,
        victim: &Victim,
        evicted: &mut Evicted,
    ) -> Result<(), StoreError> {
        let Victim { ref id, generation } = *victim;
        let Some(entry) = index.current(id, generation) else { return Ok(()) };
        if let Some(slot) = entry.slot.filter(|_| entry.must_spill()) {
            let content = index.memory.peek(slot).clone();
            // A reader may be about to delete a damaged file that an earlier spill of this put wrote.
            let file_generation = index.next_generation();
            let file = MutexGuard::unlocked(index, || {
                self.disk.write(id, file_generation, &content.into_bytes(id)?)
            })?;
            if index.current(id, generation).is_none() {
                MutexGuard::unlocked(index, || self.disk.delete(id, &file));
                return Ok(());
            }
            index.attach_file(id, file);
            index.counters.spills += 1;
        }
        let content = self.forget_content(index, id);
        evicted.values.extend(content.filter(|content| matches!(content, Content::Value { .. })));
        evicted.statuses.push((id.clone(), index.status_of(id)));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{StorageLevel, StoreConfig};

    #[test]
    fn deleting_a_damaged_file_late_spares_the_spill_that_replaced_it() {
        let config = StoreConfig { memory: Some(1500), ..StoreConfig::default() };
        let store = BlockStore::open(&config).unwrap();
        let (block, other) = (BlockId::rdd(0, 0), BlockId::rdd(1, 0));
        for id in [&block, &other] {
            let content = Content::Bytes(vec![7; 1000].into());
            store.put(id, content, StorageLevel::MEMORY_AND_DISK_SER, None, None::<fn()>).unwrap();
        }
        store.get_bytes(&block).unwrap();
        let damaged = store.index.lock().get(&block).unwrap().file.clone().unwrap();

        assert!(store.index.lock().detach_file(&block, &damaged));
        store.get_bytes(&other).unwrap();
        store.disk.delete(&block, &damaged);
        assert_eq!(store.get_bytes(&block).unwrap().unwrap(), [7; 1000][..]);
    }
}
