//! Storing blocks. The first write of a name wins.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::MutexGuard;

use super::compare::{Mismatch, have_same_bytes};
use super::eviction::Evicted;
use super::memory::{Room, cost};
use super::{BlockStore, Content, Found, Index, StoreError, StoredFile, ValueType};
use crate::block::{BlockId, BlockStatus, StorageLevel};

/// What a name held before a put. Blocks are immutable, so whatever it held stays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prior {
    /// Nothing: the put stored the block.
    Absent,
    /// The same bytes.
    SameBytes,
    /// Other bytes.
    OtherBytes,
}

pub(crate) struct Stored {
    pub prior: Prior,
    pub status: BlockStatus,
    pub displaced: Vec<(BlockId, BlockStatus)>,
}

/// The outcome of trying to begin a put.
pub(super) enum Claim<'a> {
    Vacant(MutexGuard<'a, Index>),
    Held(Stored),
}

impl BlockStore {
    /// `on_claimed` is called once the put is known to be the first, before its work begins.
    pub fn put(
        self: &Arc<Self>,
        id: &BlockId,
        content: Content,
        level: StorageLevel,
        value_type: Option<ValueType>,
        on_claimed: Option<impl FnOnce()>,
    ) -> Result<Stored, StoreError> {
        let tier = self.tier(level)?;
        if tier.is_closed() {
            return Err(StoreError::Closed);
        }
        let mut evicted = Evicted::default();
        let new_bytes = || Ok(Found::Memory(content.clone()));
        let mut index = match self.lock_if_vacant(id, level, new_bytes)? {
            Claim::Vacant(index) => index,
            Claim::Held(stored) => return Ok(stored),
        };
        let generation = index.claim(id, level, value_type);
        if let Some(on_claimed) = on_claimed {
            MutexGuard::unlocked(&mut index, on_claimed);
        }
        let outcome = match self.put_in_memory(&mut index, id, &content, level, &mut evicted) {
            Ok(false) => MutexGuard::unlocked(&mut index, || {
                tier.write(id, generation, &content.into_bytes(id)?)
            })
            .map(Some),
            other => other.map(|_| None),
        };
        let status = self.end_put(&mut index, id, outcome)?;
        drop(index);
        Ok(Stored { prior: Prior::Absent, status, displaced: evicted.statuses })
    }

    /// Stores a new block if that takes no waiting and no disk work, and otherwise does nothing.
    pub fn put_now(&self, id: &BlockId, bytes: Bytes, level: StorageLevel) -> bool {
        let cost = cost(id, bytes.len() as u64);
        let mut index = self.index.lock();
        if !level.uses_memory()
            || index.get(id).is_some()
            || !matches!(index.memory.room_for(id, cost), Room::Available)
        {
            return false;
        }
        let victims = index.memory.reserve(id, cost);
        index.memory.release(cost);
        if !victims.iter().all(|&slot| Self::is_cheap_to_evict(&index, slot)) {
            victims.into_iter().rev().for_each(|slot| index.memory.restore(slot));
            return false;
        }
        for slot in victims {
            let victim = index.memory.id(slot).clone();
            self.forget_content(&mut index, &victim);
        }
        index.claim(id, level, None);
        index.attach_content(id, Content::Bytes(bytes));
        self.note_change(id);
        true
    }

    /// Returns false if the block has to go to its file instead.
    fn put_in_memory(
        &self,
        index: &mut MutexGuard<'_, Index>,
        id: &BlockId,
        content: &Content,
        level: StorageLevel,
        evicted: &mut Evicted,
    ) -> Result<bool, StoreError> {
        if !level.uses_memory() {
            return Ok(false);
        }
        let (size, budget) = (content.size(), index.memory.budget());
        let (cost, mut unencodable) = (cost(id, size), Vec::new());
        loop {
            match index.memory.room_for(id, cost) {
                Room::Available => {}
                _ if level.uses_disk() => return Ok(false),
                Room::Contended => {
                    self.settled.wait(index);
                    continue;
                }
                Room::Impossible if cost > budget => {
                    return Err(StoreError::TooLarge { id: id.clone(), size, budget });
                }
                Room::Impossible => return Err(StoreError::NoRoom { id: id.clone() }),
            }
            let victims = index.memory.reserve(id, cost);
            let outcome = self.evict(index, victims, evicted);
            index.memory.release(cost);
            match outcome {
                Ok(()) => break,
                Err(StoreError::Encode { id: victim, .. }) if !unencodable.contains(&victim) => {
                    unencodable.push(victim);
                }
                Err(StoreError::Encode { .. }) if level.uses_disk() => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        index.attach_content(id, content.clone());
        Ok(true)
    }

    /// Publishes a claimed block, with its file if it has one, or withdraws the claim.
    pub(super) fn end_put(
        &self,
        index: &mut Index,
        id: &BlockId,
        outcome: Result<Option<Arc<StoredFile>>, StoreError>,
    ) -> Result<BlockStatus, StoreError> {
        self.settled.notify_all();
        self.note_change(id);
        match outcome {
            Ok(file) => {
                if let Some(file) = file {
                    index.attach_file(id, file);
                }
                Ok(index.status_of(id))
            }
            Err(error) => {
                index.remove(id);
                Err(error)
            }
        }
    }

    /// Reading the block that is held both compares it and proves that it is still there.
    pub(super) fn lock_if_vacant(
        self: &Arc<Self>,
        id: &BlockId,
        level: StorageLevel,
        mut new: impl FnMut() -> Result<Found, StoreError>,
    ) -> Result<Claim<'_>, StoreError> {
        loop {
            let index = self.lock_when_settled(id);
            let Some(entry) = index.get(id) else { return Ok(Claim::Vacant(index)) };
            let generation = entry.generation;
            let status = index.status(entry);
            let held = self.peek_entry(&index, id, entry)?;
            drop(index);
            let prior = match have_same_bytes(id, held, new()?) {
                Ok(true) => Prior::SameBytes,
                Ok(false) => Prior::OtherBytes,
                Err(Mismatch::Held(StoreError::Lost { .. })) => continue,
                Err(Mismatch::Held(error) | Mismatch::New(error)) => return Err(error),
            };
            // Whoever asked for disk is about to be told that the block is safe from eviction.
            if prior == Prior::SameBytes && level.uses_disk() {
                let mut index = self.index.lock();
                let Some(entry) = index.current(id, generation) else { continue };
                entry.level = entry.level.with_spilling();
            }
            return Ok(Claim::Held(Stored { prior, status, displaced: Vec::new() }));
        }
    }
}
