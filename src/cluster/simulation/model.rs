//! What the engine has done and been told, from which follows what it may be told next.
//!
//! It knows only the true time, and nothing of stamps.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::store::Content;
use crate::block::{BlockId, BlockSelector};

/// Places in the model's list of removals.
pub type KnownRemovals = BTreeSet<usize>;

#[derive(Default)]
pub struct Model {
    pub removals: Vec<TakenRemoval>,
    /// The bytes that each name is put with, until it has been removed.
    contents: BTreeMap<BlockId, Content>,
    /// For each content: how many of its puts are open, and the latest time at which one can have taken effect.
    puts: Vec<(u32, Option<Instant>)>,
    /// Blocks that a node has chosen to drop, and that so may stay below their factor.
    pub evicted: BTreeSet<BlockId>,
    /// Each map task's output, and when its writer began.
    pub writers: Vec<(BlockId, Instant)>,
    /// The bytes of each map output that the engine was last told had won, and when that commit began and ended.
    pub winners: BTreeMap<BlockId, (Content, Instant, Instant)>,
}

pub struct TakenRemoval {
    pub blocks: BlockSelector,
    pub taken_at: Instant,
    pub has_returned: bool,
}

impl Model {
    pub fn begin_put(&mut self, id: &BlockId) -> Content {
        let content = *self.contents.entry(id.clone()).or_insert_with(|| {
            self.puts.push((0, None));
            self.puts.len() as Content - 1
        });
        self.puts[content as usize].0 += 1;
        content
    }

    pub fn end_put(&mut self, content: Content, now: Instant) {
        self.puts[content as usize].0 -= 1;
        self.puts[content as usize].1 = self.puts[content as usize].1.max(Some(now));
    }

    /// A put that the master has not acked may count as happening as late as its report was slow.
    pub fn prolong_put(&mut self, id: &BlockId, content: Content, until: Instant) {
        if !id.is_map_output() {
            let end = &mut self.puts[content as usize].1;
            *end = (*end).max(Some(until));
        }
    }

    pub fn end_removal(&mut self, place: usize) {
        self.removals[place].has_returned = true;
        self.contents.retain(|id, _| !self.removals[place].blocks.matches(id));
    }

    /// When the last of the `known` removals of `id` that have returned was taken.
    pub fn removed_at(&self, id: &BlockId, known: &KnownRemovals) -> Option<Instant> {
        let removals = known.iter().map(|&place| &self.removals[place]);
        removals
            .filter(|removal| removal.has_returned && removal.blocks.matches(id))
            .map(|removal| removal.taken_at)
            .max()
    }

    pub fn was_put_before(&self, content: Content, time: Instant) -> bool {
        let (open, end) = self.puts[content as usize];
        open == 0 && end < Some(time)
    }

    /// Whether a removal of `id` was taken from `time` on.
    pub fn may_be_removed(&self, id: &BlockId, time: Instant) -> bool {
        self.removals.iter().any(|removal| removal.taken_at >= time && removal.blocks.matches(id))
    }
}
