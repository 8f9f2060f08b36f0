//! Blocks in memory, in order of use and under a budget.
//!
//! Spark's eviction skips the blocks of the incoming block's RDD. So each RDD has a list of its own,
//! and skipping a million of its blocks is skipping one list.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::HashMap;
use slab::Slab;

use super::{Content, TierStats};
use crate::block::BlockId;

/// What a block costs beyond its bytes: its node here, its index entry with the table's slack,
/// and the allocator's headers.
const BLOCK_OVERHEAD: u64 = 400;
/// Larger buffers hand their pages back themselves.
const SMALL_BLOCK: u64 = 20 << 10;
const NONE: u32 = u32::MAX;

/// An RDD's id, or `None` for all other blocks.
type Group = Option<u32>;

#[derive(Clone, Copy)]
pub(super) struct Slot(u32);

pub(super) enum Room {
    /// There is room now, or evicting will make it.
    Available,
    /// There may be once the puts in progress have ended.
    Contended,
    Impossible,
}

pub(super) struct MemoryStore {
    budget: u64,
    nodes: Slab<Node>,
    lists: Slab<List>,
    list_of: HashMap<Group, u32>,
    /// Each list under its `queued_at`. Any other entry is left over, and is skipped.
    by_age: BinaryHeap<Reverse<(u64, u32)>>,
    clock: u64,
    /// The cost of the blocks in lists. Victims on their way out are in none.
    listed: u64,
    /// The cost of the blocks that room has been made for.
    reserved: u64,
    contents: TierStats,
    /// The cost of the small blocks that have gone since [`Self::take_churn`] last said yes.
    churn: u64,
}

struct Node {
    id: BlockId,
    content: Content,
    last_use: u64,
    /// `NONE` while the block is a victim.
    list: u32,
    older: u32,
    newer: u32,
}

struct List {
    group: Group,
    oldest: u32,
    newest: u32,
    cost: u64,
    /// No later than the last use of its oldest block. Uses leave it stale, and eviction corrects it.
    queued_at: u64,
}

pub(super) fn cost(id: &BlockId, size: u64) -> u64 {
    size.saturating_add(BLOCK_OVERHEAD + id.name().len() as u64)
}

impl Node {
    fn cost(&self) -> u64 {
        cost(&self.id, self.content.size())
    }
}

impl MemoryStore {
    pub fn new(budget: u64) -> Self {
        Self {
            budget,
            nodes: Slab::new(),
            lists: Slab::new(),
            list_of: HashMap::default(),
            by_age: BinaryHeap::new(),
            clock: 0,
            listed: 0,
            reserved: 0,
            contents: TierStats::default(),
            churn: 0,
        }
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    pub fn used(&self) -> u64 {
        self.listed + self.reserved
    }

    pub fn contents(&self) -> TierStats {
        self.contents
    }

    pub fn id(&self, slot: Slot) -> &BlockId {
        &self.node(slot.0).id
    }

    /// This does not count as a use.
    pub fn peek(&self, slot: Slot) -> &Content {
        &self.node(slot.0).content
    }

    pub fn get(&mut self, Slot(index): Slot) -> &Content {
        let list = self.node(index).list;
        if list != NONE {
            self.unlink(index);
            self.link_newest(index, list);
        }
        &self.node(index).content
    }

    pub fn room_for(&self, id: &BlockId, cost: u64) -> Room {
        let protected = self.own_list(id).map_or(0, |list| self.lists[list as usize].cost);
        match self.budget.saturating_sub(protected) {
            usable if cost > usable => Room::Impossible,
            usable if cost > usable.saturating_sub(self.reserved) => Room::Contended,
            _ => Room::Available,
        }
    }

    /// Reserves room that is [available](Room::Available), and returns the victims, oldest first.
    /// They stay readable until each is [removed](Self::remove) or [restored](Self::restore).
    pub fn reserve(&mut self, id: &BlockId, cost: u64) -> Vec<Slot> {
        self.reserved += cost;
        let (mut victims, mut skipped) = (Vec::new(), None);
        let own_list = if self.used() > self.budget { self.own_list(id) } else { None };
        while self.used() > self.budget
            && let Some((time, list)) = self.pop_oldest_list()
        {
            let oldest = self.lists[list as usize].oldest;
            if Some(list) == own_list {
                skipped = Some((time, list));
            } else if oldest == NONE {
                self.list_of.remove(&self.lists.remove(list as usize).group);
            } else {
                let last_use = self.node(oldest).last_use;
                if last_use == time {
                    self.delist(oldest);
                    victims.push(Slot(oldest));
                }
                self.queue(last_use, list);
            }
        }
        if let Some((time, list)) = skipped {
            self.queue(time, list);
        }
        victims
    }

    pub fn release(&mut self, cost: u64) {
        self.reserved -= cost;
    }

    /// Call this in place of a reservation that has just been released.
    pub fn insert(&mut self, id: BlockId, content: Content) -> Slot {
        self.contents.add(content.size());
        let index = self.nodes.insert(Node {
            id,
            content,
            last_use: 0,
            list: NONE,
            older: NONE,
            newer: NONE,
        }) as u32;
        let list = self.enlist(index, self.clock);
        self.link_newest(index, list);
        Slot(index)
    }

    /// Takes back a victim as the oldest of its list. Restore the newest victim first.
    pub fn restore(&mut self, Slot(index): Slot) {
        let last_use = self.node(index).last_use;
        let list = self.enlist(index, last_use);
        if last_use < self.lists[list as usize].queued_at {
            self.queue(last_use, list);
        }
        let newer = std::mem::replace(&mut self.lists[list as usize].oldest, index);
        *self.older_link(newer, list) = index;
        let node = self.node_mut(index);
        node.list = list;
        node.older = NONE;
        node.newer = newer;
    }

    pub fn remove(&mut self, Slot(index): Slot) -> Content {
        if self.node(index).list != NONE {
            self.delist(index);
        }
        let node = self.nodes.remove(index as usize);
        self.contents.subtract(node.content.size());
        if node.cost() < SMALL_BLOCK {
            self.churn += node.cost();
        }
        node.content
    }

    /// Whether so many small blocks have gone that the allocator may be sitting on their pages.
    pub fn take_churn(&mut self) -> bool {
        let is_much = self.churn > (self.budget / 8).max(8 << 20);
        if is_much {
            self.churn = 0;
        }
        is_much
    }

    fn queue(&mut self, time: u64, list: u32) {
        self.lists[list as usize].queued_at = time;
        self.by_age.push(Reverse((time, list)));
    }

    fn pop_oldest_list(&mut self) -> Option<(u64, u32)> {
        loop {
            let entry @ Reverse((time, list)) = self.by_age.pop()?;
            let is_current =
                self.lists.get(list as usize).is_some_and(|list| list.queued_at == time);
            if is_current && self.by_age.peek() != Some(&entry) {
                return Some((time, list));
            }
        }
    }

    fn own_list(&self, id: &BlockId) -> Option<u32> {
        self.list_of.get(&Some(id.rdd_id()?)).copied()
    }

    /// Counts a node in its group's list, which is made if need be, and returns that list.
    fn enlist(&mut self, index: u32, time: u64) -> u32 {
        let group = self.node(index).id.rdd_id();
        let cost = self.node(index).cost();
        let list = self.list_of.get(&group).copied().unwrap_or_else(|| self.add_list(group, time));
        self.lists[list as usize].cost += cost;
        self.listed += cost;
        list
    }

    fn add_list(&mut self, group: Group, time: u64) -> u32 {
        // Eviction drops empty lists as it meets them, but a store with room never evicts.
        if self.lists.len() > 2 * self.nodes.len() + 64 {
            self.lists.retain(|_, list| list.oldest != NONE);
            self.list_of.retain(|_, &mut list| self.lists.contains(list as usize));
            self.by_age.retain(|&Reverse((_, list))| self.lists.contains(list as usize));
        }
        let list =
            self.lists.insert(List { group, oldest: NONE, newest: NONE, cost: 0, queued_at: time })
                as u32;
        self.list_of.insert(group, list);
        self.queue(time, list);
        list
    }

    fn delist(&mut self, index: u32) {
        self.unlink(index);
        let list = std::mem::replace(&mut self.node_mut(index).list, NONE);
        let cost = self.node(index).cost();
        self.lists[list as usize].cost -= cost;
        self.listed -= cost;
    }

    fn unlink(&mut self, index: u32) {
        let &Node { list, older, newer, .. } = self.node(index);
        *self.newer_link(older, list) = newer;
        *self.older_link(newer, list) = older;
    }

    fn link_newest(&mut self, index: u32, list: u32) {
        let older = std::mem::replace(&mut self.lists[list as usize].newest, index);
        *self.newer_link(older, list) = index;
        self.clock += 1;
        let (time, node) = (self.clock, self.node_mut(index));
        node.list = list;
        node.older = older;
        node.newer = NONE;
        node.last_use = time;
    }

    /// The link to what is newer than `index`, where `NONE` stands before the oldest node.
    fn newer_link(&mut self, index: u32, list: u32) -> &mut u32 {
        if index == NONE {
            &mut self.lists[list as usize].oldest
        } else {
            &mut self.node_mut(index).newer
        }
    }

    fn older_link(&mut self, index: u32, list: u32) -> &mut u32 {
        if index == NONE {
            &mut self.lists[list as usize].newest
        } else {
            &mut self.node_mut(index).older
        }
    }

    fn node(&self, index: u32) -> &Node {
        &self.nodes[index as usize]
    }

    fn node_mut(&mut self, index: u32) -> &mut Node {
        &mut self.nodes[index as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Spark's rule, on one plain list with the oldest block first.
    fn victims_by_the_book(
        model: &[(BlockId, Slot)],
        incoming: &BlockId,
        wanted: usize,
    ) -> Vec<BlockId> {
        let may_go =
            |id: &&BlockId| incoming.rdd_id().is_none() || id.rdd_id() != incoming.rdd_id();
        model.iter().map(|(id, _)| id).filter(may_go).take(wanted).cloned().collect()
    }

    #[test]
    fn victims_are_those_of_one_plain_list_also_after_uses_removals_and_restores() {
        const CAPACITY: usize = 12;
        let unit = cost(&BlockId::rdd(100, 10_000), 0);
        let mut store = MemoryStore::new(CAPACITY as u64 * unit);
        let mut model = Vec::<(BlockId, Slot)>::new();
        let mut random = fastrand::Rng::with_seed(1);
        for number in 10_000..60_000 {
            let rdd =
                100 + random.u32(..500) % random.u32(1..500) % [3, 500][number as usize / 5000 % 2];
            let id = if rdd == 100 {
                BlockId::new(format!("own_100_{number}")).unwrap()
            } else {
                BlockId::rdd(rdd, number)
            };
            let (action, size) = (random.u8(..8), random.usize(1..5));
            if action < 3 && !model.is_empty() {
                let (id, slot) = model.remove(random.usize(..model.len()));
                if action == 0 {
                    store.remove(slot);
                } else {
                    store.get(slot);
                    model.push((id, slot));
                }
                continue;
            }
            let wanted = (model.len() + size).saturating_sub(CAPACITY);
            let expected = victims_by_the_book(&model, &id, wanted);
            assert_eq!(
                matches!(store.room_for(&id, size as u64 * unit), Room::Available),
                expected.len() == wanted
            );
            if expected.len() < wanted {
                continue;
            }
            let victims = store.reserve(&id, size as u64 * unit);
            store.release(size as u64 * unit);
            assert_eq!(
                victims.iter().map(|&slot| store.id(slot).clone()).collect::<Vec<_>>(),
                expected
            );
            if action == 3 {
                victims.into_iter().rev().for_each(|slot| store.restore(slot));
            } else {
                for slot in victims {
                    store.remove(slot);
                }
                model.retain(|(id, _)| !expected.contains(id));
                model.push((id.clone(), store.insert(id, Content::Bytes(bytes::Bytes::new()))));
            }
            assert!(store.by_age.len() < 200);
        }
    }
}
