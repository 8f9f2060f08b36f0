//! Which nodes hold each block, and when a block that lacks copies is looked at again.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::time::Instant;

use smallvec::SmallVec;

use super::removals::Removal;
use crate::block::{BlockId, BlockSelector, BlockStatus, BlockTable};

#[derive(Default)]
pub(super) struct Copies {
    blocks: BlockTable<Block>,
    /// An entry counts only if its block's `check` is that time.
    checks: BinaryHeap<Reverse<(Instant, BlockId)>>,
    /// The blocks that a check has found to lack copies, and that still do.
    lacking: BTreeSet<BlockId>,
    count: u64,
}

#[derive(Default)]
pub(super) struct Block {
    pub holders: SmallVec<[Holder; 1]>,
    pub replication: u8,
    /// Copies that their nodes have chosen to drop. Making them again would undo that choice.
    evicted: u8,
    /// How many repairs have ended without making up the copies.
    pub failed_repairs: u8,
    pub is_repair_ordered: bool,
    check: Option<Instant>,
}

#[derive(Clone, Copy)]
pub(super) struct Holder {
    /// Its place among the directory's nodes.
    pub node: usize,
    pub status: BlockStatus,
    pub born: u64,
}

impl Block {
    pub fn wanted(&self) -> u8 {
        self.replication - self.evicted
    }

    fn lacks_copies(&self) -> bool {
        self.holders.len() < self.wanted().into()
    }
}

impl Copies {
    pub fn holders(&self, id: &BlockId) -> &[Holder] {
        self.blocks.get(id).map_or(&[], |block| &block.holders)
    }

    #[cfg(test)]
    pub fn get(&self, id: &BlockId) -> Option<&Block> {
        self.blocks.get(id)
    }

    pub fn select<'a>(
        &'a self,
        selector: &'a BlockSelector,
    ) -> impl Iterator<Item = (&'a BlockId, &'a Block)> {
        self.blocks.select(selector)
    }

    /// The number of copies, and of blocks that lack some.
    pub fn counts(&self) -> (u64, u64) {
        (self.count, self.lacking.len() as u64)
    }

    /// If the block then lacks copies, it is checked at `check`. Returns the holders that know
    /// too low a factor, and the right one.
    pub fn add(
        &mut self,
        id: &BlockId,
        copy: Holder,
        replication: u8,
        check: Instant,
    ) -> (SmallVec<[usize; 2]>, u8) {
        let block = self.blocks.get_or_insert_with(id, Block::default);
        let known = block.holders.iter_mut().find(|holder| holder.node == copy.node);
        let is_new = known.map(|holder| *holder = copy).is_none();
        block.holders.extend(is_new.then_some(copy));
        self.count += u64::from(is_new);
        let is_raised = replication > block.replication;
        block.replication = block.replication.max(replication);
        block.evicted =
            block.evicted.min(block.replication.saturating_sub(block.holders.len().min(255) as u8));
        let is_behind = |&node: &usize| {
            if node == copy.node { is_new && replication < block.replication } else { is_raised }
        };
        let behind = (
            block.holders.iter().map(|holder| holder.node).filter(is_behind).collect(),
            block.replication,
        );
        if !block.lacks_copies() {
            (block.failed_repairs, block.is_repair_ordered, block.check) = (0, false, None);
            self.lacking.remove(id);
        } else if block.check.is_none() {
            self.check_at(id, check);
        }
        behind
    }

    /// A lost copy is to be made again, from `now` on. Returns whether `node` was listed.
    pub fn remove(&mut self, id: &BlockId, node: usize, is_lost: bool, now: Instant) -> bool {
        let Some(block) = self.blocks.get_mut(id) else { return false };
        let Some(position) = block.holders.iter().position(|holder| holder.node == node) else {
            return false;
        };
        block.evicted += u8::from(!is_lost && block.holders.len() <= block.wanted().into());
        block.holders.remove(position);
        self.count -= 1;
        if block.holders.is_empty() {
            self.blocks.remove(id);
            self.lacking.remove(id);
        } else if is_lost && block.lacks_copies() {
            (block.failed_repairs, block.is_repair_ordered) = (0, false);
            self.check_at(id, now);
        }
        true
    }

    /// A copy that was taken to be evicted has turned out to be lost.
    pub fn reclassify_as_lost(&mut self, id: &BlockId, now: Instant) {
        if let Some(block) = self.blocks.get_mut(id).filter(|block| block.evicted > 0) {
            block.evicted -= 1;
            self.check_at(id, now);
        }
    }

    /// Unlists the copies that `removal` applies to, at the nodes that are `meant`. Returns the node of each.
    pub fn apply(
        &mut self,
        removal: &Removal,
        meant: impl Fn(usize) -> bool,
        now: Instant,
    ) -> Vec<usize> {
        let is_stale = |holder: &&Holder| holder.born < removal.stamp && meant(holder.node);
        let mut stale = Vec::new();
        for (id, block) in self.blocks.select(&removal.blocks) {
            stale.extend(
                block.holders.iter().filter(is_stale).map(|holder| (id.clone(), holder.node)),
            );
        }
        stale.retain(|(id, node)| self.remove(id, *node, true, now));
        stale.into_iter().map(|(_, node)| node).collect()
    }

    pub fn check_at(&mut self, id: &BlockId, due: Instant) {
        if let Some(block) = self.blocks.get_mut(id) {
            block.check = Some(due);
            self.checks.push(Reverse((due, id.clone())));
        }
    }

    /// A node has joined, which may take what the others could not.
    pub fn check_all_lacking(&mut self, now: Instant) {
        for id in self.lacking.clone() {
            self.check_at(&id, now);
        }
    }

    /// A block whose check is due, and that lacks copies.
    pub fn poll_lacking(&mut self, now: Instant) -> Option<(BlockId, &mut Block)> {
        while self.checks.peek().is_some_and(|Reverse((due, _))| *due <= now) {
            let Reverse((due, id)) = self.checks.pop()?;
            let is_due = |block: &mut Block| {
                block.check.take_if(|check| *check == due).is_some() && block.lacks_copies()
            };
            if self.blocks.get_mut(&id).is_some_and(is_due) {
                self.lacking.insert(id.clone());
                return self.blocks.get_mut(&id).map(|block| (id, block));
            }
        }
        None
    }
}
