//! The right to store a block under a name. The first write of a name wins.

use std::cell::Cell;
use std::sync::Arc;

use super::catalog::{Catalog, Origin};
use super::compare::Comparison;
use super::disk::StoredFile;
use super::index::{Index, Label};
use super::reader::Found;
use super::reservation::Reservation;
use super::{Content, StoreError};
use crate::block::{BlockId, BlockStatus};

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

impl Stored {
    pub(super) fn already(is_same: bool, status: BlockStatus) -> Self {
        let prior = if is_same { Prior::SameBytes } else { Prior::OtherBytes };
        Self { prior, status, displaced: Vec::new() }
    }
}

/// Readers of the name wait while this exists. Dropping it unpublished frees the name.
pub(super) struct Claim<'a> {
    catalog: &'a Catalog,
    id: &'a BlockId,
    generation: u64,
    is_published: bool,
}

/// A claim that is taken on the caller's thread, for a put that is done on another.
pub(crate) struct Reserved {
    catalog: Arc<Catalog>,
    id: BlockId,
    generation: u64,
    is_taken: Cell<bool>,
}

impl Reserved {
    /// `None` unless the name is free.
    pub(super) fn take(catalog: &Arc<Catalog>, id: &BlockId, label: Label) -> Option<Self> {
        let mut index = catalog.lock();
        if index.is_leaving || index.get(id).is_some() || index.part(id).is_some() {
            return None;
        }
        let generation = index.claim(id, label);
        index.reserved.insert(generation, id.clone());
        Some(Self {
            catalog: Arc::clone(catalog),
            id: id.clone(),
            generation,
            is_taken: false.into(),
        })
    }

    pub(super) fn claim(&self) -> Claim<'_> {
        self.is_taken.set(true);
        Claim {
            catalog: &self.catalog,
            id: &self.id,
            generation: self.generation,
            is_published: false,
        }
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        self.catalog.lock().reserved.remove(&self.generation);
        if !self.is_taken.get() {
            drop(self.claim());
        }
    }
}

pub(super) enum Attempt<'a> {
    Claimed(Claim<'a>),
    Held(Stored),
}

impl<'a> Claim<'a> {
    /// `id` must have no entry in `index`.
    fn new(catalog: &'a Catalog, index: &mut Index, id: &'a BlockId, label: Label) -> Self {
        Self { catalog, id, generation: index.claim(id, label), is_published: false }
    }

    /// Claims the name, or compares the block that it holds with `new`. Reading that block also
    /// proves that it is still there.
    pub fn attempt(
        catalog: &'a Arc<Catalog>,
        id: &'a BlockId,
        label: Label,
        new: impl Fn() -> Result<Found, StoreError>,
    ) -> Result<Attempt<'a>, StoreError> {
        // The same bytes as a block in a map output are stored again, as a block with a level of its own.
        let part = Found::in_output(catalog, &catalog.lock(), id);
        if let Some(part) = part
            && let status = (BlockStatus { disk: Some(part.size()), ..BlockStatus::default() })
            && Comparison::of_whole(id, part, new()?)? == Some(false)
        {
            return Ok(Attempt::Held(Stored::already(false, status)));
        }
        loop {
            let mut index = catalog.lock_unclaimed([id].into_iter());
            if index.is_leaving {
                return Err(StoreError::Leaving);
            }
            let Some(entry) = index.get(id) else {
                return Ok(Attempt::Claimed(Self::new(catalog, &mut index, id, label)));
            };
            let (generation, status) = (entry.generation, index.status(entry));
            let held = Found::of(catalog, &mut index, id, Origin::Caller)?;
            drop(index);
            let Some(held) = held else { continue };
            let Some(is_same) = Comparison::of_whole(id, held, new()?)? else { continue };
            if is_same {
                let mut index = catalog.lock();
                let Some(entry) = index.current(id, generation) else { continue };
                // Whoever asked for disk is about to be told that the block is safe from eviction.
                if label.level.uses_disk() {
                    entry.level = entry.level.with_spilling();
                }
                index.renew(id, label.birth);
            }
            return Ok(Attempt::Held(Stored::already(is_same, status)));
        }
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn publish_content(mut self, content: Content, mut reservation: Reservation) -> Stored {
        let mut index = self.catalog.lock();
        reservation.fill(&mut index, self.id, content);
        self.is_published = true;
        let displaced = std::mem::take(&mut reservation.displaced);
        Stored { prior: Prior::Absent, status: index.status_of(self.id), displaced }
    }

    pub fn publish_file(mut self, index: &mut Index, file: Arc<StoredFile>) -> Stored {
        index.attach_file(self.id, file);
        self.is_published = true;
        Stored { prior: Prior::Absent, status: index.status_of(self.id), displaced: Vec::new() }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if !self.is_published {
            self.catalog.lock().remove(self.id);
        }
        self.catalog.wake_waiters();
    }
}
