//! Which attempt's bytes each map output has. The first commit wins.

use super::removals::Removal;
use crate::block::{BlockId, BlockSelector, BlockTable, Outline};

/// An entry outlives its copies, so that a rerun can be told that its bytes differ.
#[derive(Default)]
pub(super) struct Winners(BlockTable<Winner>);

pub(super) struct Winner {
    pub outline: Outline,
    pub stamp: u64,
}

/// A copy of a map output, as its node has reported it.
pub(super) struct Attempt<'a> {
    pub outline: &'a Outline,
    /// For a new commit, that is when its writer began.
    pub born: u64,
    /// Whether a master has accepted it before.
    pub has_stamp: bool,
    /// Whether a removal of its name is later than `born`.
    pub is_stale: bool,
}

pub(super) enum Ruling<'a> {
    Wins,
    Agrees,
    /// It wins, and every copy of the other bytes must go.
    Replaces,
    Loses(&'a Winner),
    Removed,
    Waits,
}

impl Winners {
    pub fn get(&self, id: &BlockId) -> Option<&Winner> {
        self.0.get(id)
    }

    /// `holder_seen` is when a node that holds the winner was last heard from, if there is one.
    pub fn rule(
        &self,
        id: &BlockId,
        attempt: &Attempt<'_>,
        holder_seen: Option<u64>,
        is_complete: bool,
    ) -> Ruling<'_> {
        match self.0.get(id) {
            // With a winner, the removal may only be that of the bytes that the winner has replaced.
            winner if attempt.is_stale && (attempt.has_stamp || winner.is_none()) => {
                Ruling::Removed
            }
            Some(winner) if winner.outline.digest == attempt.outline.digest => Ruling::Agrees,
            None if attempt.has_stamp || is_complete => Ruling::Wins,
            // Two masters have each accepted one, which the later did only because the other was lost.
            Some(winner) if attempt.has_stamp && attempt.born > winner.stamp => Ruling::Replaces,
            Some(_) if attempt.has_stamp => Ruling::Removed,
            // A task is often run again because the winner's node has died, before that is known here.
            Some(winner) if holder_seen.is_some_and(|seen| seen > attempt.born) => {
                Ruling::Loses(winner)
            }
            Some(_) if holder_seen.is_none() && is_complete => Ruling::Replaces,
            _ => Ruling::Waits,
        }
    }

    pub fn set(&mut self, id: &BlockId, winner: Winner) {
        self.0.remove(id);
        self.0.get_or_insert_with(id, || winner);
    }

    /// The same bytes have been committed again, which brings back the blocks that were removed by name.
    pub fn renew(&mut self, id: &BlockId, stamp: u64) {
        if let Some(winner) = self.0.get_mut(id) {
            winner.outline.restore_all();
            winner.stamp = stamp;
        }
    }

    pub fn forget(&mut self, id: &BlockId) {
        self.0.remove(id);
    }

    /// How many blocks a copy under this name stands for.
    pub fn blocks_in(&self, id: &BlockId) -> usize {
        self.0.get(id).map_or(1, |winner| winner.outline.blocks())
    }

    /// Forgets the outputs that `removal` selects as a whole.
    pub fn apply(&mut self, removal: &Removal) {
        let selected =
            self.0.select(&removal.blocks).filter(|(_, winner)| winner.stamp < removal.stamp);
        for id in Vec::from_iter(selected.map(|(id, _)| id.clone())) {
            self.0.remove(&id);
        }
    }

    /// If `blocks` are some of an output from before `stamp`, it removes those. Returns the output, and how many went.
    pub fn remove_part(&mut self, blocks: &BlockSelector, stamp: u64) -> Option<(BlockId, usize)> {
        let id = blocks.part_of_output()?;
        let winner = self.0.get_mut(&id).filter(|winner| winner.stamp < stamp)?;
        let count = blocks
            .reducers_among(winner.outline.reducers())
            .into_iter()
            .filter(|&reducer| winner.outline.remove(reducer))
            .count();
        Some((id, count))
    }
}
