//! Making room in memory, by Spark's rules.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::catalog::{Catalog, Origin};
use super::disk::FileWriter;
use super::index::Index;
use super::memory::{Room, Slot};
use super::{Content, StoreError};
use crate::block::{BlockId, BlockStatus, StorageLevel};
use crate::threads::EngineValue;

/// How long a put that may not use disk waits for memory. A peer is then told to try again.
const PATIENCE_OF_PEER: Duration = Duration::from_secs(3);
/// The put that it waits for may be behind it on one connection, and may need what it holds.
const PATIENCE_OF_PART: Duration = Duration::from_millis(250);
const PATIENCE_OF_CALLER: Duration = Duration::from_secs(30);

/// How many blocks that cannot leave memory one put looks past, and how many failed writes it tries.
const MOST_PASSED_OVER: u64 = 4096;
const MOST_FAILED_SPILLS: usize = 8;

/// Memory that has been freed for one block. Dropping it gives that memory back.
pub(super) struct Reservation {
    catalog: Arc<Catalog>,
    origin: Origin,
    cost: u64,
    /// The catalog's `wants` when it was made.
    wants: usize,
    /// The blocks that were evicted for a caller, and where each is now.
    pub displaced: Vec<(BlockId, BlockStatus)>,
}

/// A block on its way out of memory. It can be removed meanwhile, and its slot reused.
struct Victim {
    id: BlockId,
    generation: u64,
}

/// The victims that could not be written.
#[derive(Default)]
struct PassedOver {
    count: u64,
    failed: Vec<BlockId>,
    failure: Option<StoreError>,
}

impl Reservation {
    pub fn new(catalog: &Arc<Catalog>, origin: Origin) -> Self {
        let wants = catalog.wants.load(Relaxed);
        Self { catalog: Arc::clone(catalog), origin, cost: 0, wants, displaced: Vec::new() }
    }

    /// Grows to `cost`, if there is room for the `whole` cost of the block. So whichever put grew
    /// last can finish, and none evicts in vain. Returns false if the block has to go to its file instead.
    pub fn grow_to(
        &mut self,
        id: &BlockId,
        cost: u64,
        whole: u64,
        level: StorageLevel,
    ) -> Result<bool, StoreError> {
        let catalog = Arc::clone(&self.catalog);
        if level.uses_disk() && catalog.wants.load(Relaxed) != self.wants {
            return Ok(false);
        }
        let (more, mut waiting_since, mut passed) = (cost - self.cost, None, PassedOver::default());
        let mut index = catalog.lock();
        loop {
            if catalog.is_trim_due(&index) {
                catalog.trim_heap(&mut index);
            }
            let mut patience = PATIENCE_OF_PEER;
            match index.memory.room_for(id, whole, whole - self.cost) {
                Room::Impossible(_) if level.uses_disk() => return Ok(false),
                Room::Impossible(error) => return Err(error),
                Room::Reserved if more < whole => patience = PATIENCE_OF_PART,
                Room::Reserved | Room::Lent => {}
                Room::Available => {
                    let victims = index.memory.choose_victims(id, more);
                    if !victims.is_empty() {
                        self.evict(&mut index, &victims, more, &mut passed);
                        let blocks = index.memory.contents().blocks.min(MOST_PASSED_OVER);
                        match passed.failure.take_if(|_| passed.count > blocks) {
                            Some(_) if level.uses_disk() => return Ok(false),
                            Some(error) => return Err(error),
                            None => {}
                        }
                        continue;
                    } else if index.memory.has_heap_waste() && !index.memory.fits(more) {
                        // With nothing left to evict, no block pins what the allocator has kept.
                        catalog.trim_heap(&mut index);
                        index.memory.set_heap_waste(0);
                        continue;
                    } else if index.memory.fits(more) {
                        index.memory.reserve(more);
                        self.cost = cost;
                        return Ok(true);
                    }
                }
            }
            if level.uses_disk() {
                return Ok(false);
            }
            catalog.budget.note_shortage();
            catalog.wants.fetch_add(1, Relaxed);
            let _thread = catalog.waiting.take((self.origin == Origin::Peer).into());
            let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
            let has_waited_enough = match self.origin {
                Origin::Peer => waited > patience || catalog.waiting.excess() > 0,
                Origin::Caller => waited > PATIENCE_OF_CALLER,
            };
            if has_waited_enough {
                return Err(StoreError::Busy { id: id.clone() });
            }
            catalog.wait_for_memory(&mut index);
        }
    }

    /// Puts `content` in the memory that was freed for it.
    pub fn fill(&mut self, index: &mut Index, id: &BlockId, content: Content) -> Option<Slot> {
        index.memory.release(std::mem::take(&mut self.cost));
        index.attach_content(id, content)
    }

    /// Drops `victims` from memory, oldest first. The lock is released around each disk write.
    /// One that cannot be written goes to the back, or it would block every eviction.
    fn evict(
        &mut self,
        index: &mut MutexGuard<'_, Index>,
        victims: &[Slot],
        wanted: u64,
        passed: &mut PassedOver,
    ) {
        let identify = |&slot: &Slot| {
            let id = index.memory.id(slot);
            Some(Victim { id: id.clone(), generation: index.get(id)?.generation })
        };
        let victims: Vec<_> = victims.iter().filter_map(identify).collect();
        index.memory.promise(wanted);
        for victim @ Victim { id, generation } in &victims {
            let is_hopeless =
                passed.failed.len() >= MOST_FAILED_SPILLS || passed.failed.contains(id);
            if !(is_hopeless && index.get(id).is_some_and(|entry| entry.must_spill())) {
                let Err(error) = self.evict_one(index, victim) else { continue };
                passed.failed.push(id.clone());
                passed.failure = Some(error);
            }
            passed.count += 1;
            if let Some(slot) = index.current(id, *generation).and_then(|entry| entry.slot()) {
                index.memory.restore(slot);
                index.memory.get(slot);
            }
        }
        index.memory.withdraw_promise(wanted);
        self.catalog.wake_waiters();
        // Whoever waits for the lock gets it between two batches of victims.
        MutexGuard::bump(index);
    }

    fn evict_one(
        &mut self,
        index: &mut MutexGuard<'_, Index>,
        victim: &Victim,
    ) -> Result<(), StoreError> {
        let Victim { ref id, generation } = *victim;
        let Some(entry) = index.current(id, generation) else { return Ok(()) };
        if let Some(slot) = entry.slot()
            && entry.must_spill()
        {
            self.catalog.allow_another_file(self.origin)?;
            let (disk, content) = (self.catalog.disk(), index.memory.peek(slot).clone());
            // A reader may be about to delete a damaged file that an earlier spill of this put wrote.
            let file_generation = index.next_generation();
            let write =
                || FileWriter::write_whole(disk, id, file_generation, &content.into_bytes(id)?);
            let file = MutexGuard::unlocked(index, write)?;
            if index.current(id, generation).is_none() {
                MutexGuard::unlocked(index, || disk.delete(id, &file));
                return Ok(());
            }
            index.attach_file(id, file);
            index.counters.spills += 1;
        }
        if let Some(value @ Content::Value { .. }) = index.evict(id) {
            MutexGuard::unlocked(index, || drop(EngineValue::new(value)));
        }
        if self.origin == Origin::Caller {
            self.displaced.push((id.clone(), index.status_of(id)));
        }
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.cost > 0 {
            self.catalog.lock().memory.release(self.cost);
        }
    }
}

/// Frees `cost` bytes if that needs neither the disk nor the engine's code, and otherwise does nothing.
pub(super) fn make_room_at_once(index: &mut Index, id: &BlockId, cost: u64) -> bool {
    if !matches!(index.memory.room_for(id, cost, cost), Room::Available) {
        return false;
    }
    let victims = index.memory.choose_victims(id, cost);
    let is_cheap = |&slot: &Slot| {
        matches!(index.memory.peek(slot), Content::Bytes(_))
            && index.get(index.memory.id(slot)).is_some_and(|entry| !entry.must_spill())
    };
    if !victims.iter().all(is_cheap) {
        victims.into_iter().rev().for_each(|slot| index.memory.restore(slot));
        return false;
    }
    let ids: smallvec::SmallVec<[_; 2]> =
        victims.iter().map(|&slot| index.memory.id(slot).clone()).collect();
    for id in &ids {
        index.evict(id);
    }
    index.memory.fits(cost)
}
