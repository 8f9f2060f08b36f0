//! Blocks in memory, in order of use and under a budget.
//!
//! Spark's eviction skips the blocks of the incoming block's RDD. So each RDD has a list of its own,
//! and skipping a million of its blocks is skipping one list.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use foldhash::HashMap;
use slab::Slab;

use super::{Content, StoreError, TierStats};
use crate::block::BlockId;
use crate::budget::{Account, BLOCK_OVERHEAD, Budget, Permit};
use crate::buffer::COPY_BELOW;

/// Larger buffers hand their pages back themselves.
const SMALL_BLOCK: u64 = 20 << 10;
/// The event loop needs the index too, so no more than this many blocks are looked at in one go.
const VICTIMS_AT_A_TIME: usize = 512;
const NONE: u32 = u32::MAX;

/// An RDD's id, or `None` for all other blocks.
type Group = Option<u32>;

#[derive(Clone, Copy)]
pub(super) struct Slot(u32);

pub(super) enum Room {
    /// There is room now, or evicting will make it.
    Available,
    /// There will be once other puts have ended.
    Reserved,
    /// There may be once peers have read their blocks.
    Lent,
    Impossible(StoreError),
}

pub(super) struct MemoryStore {
    budget: Arc<Budget>,
    /// It has no gaps, so that its memory follows the number of blocks.
    nodes: Vec<Node>,
    lists: Slab<List>,
    list_of: HashMap<Group, u32>,
    /// Each list under its `queued_at`. Any other entry is left over, and is skipped.
    by_age: BinaryHeap<Reverse<(u64, u32)>>,
    clock: u64,
    contents: TierStats,
    /// The cost of the blocks in lists, and that of the victims, which are in none.
    listed: u64,
    leaving: u64,
    /// The cost of the blocks that victims are leaving for, and of those that have got their room.
    promised: u64,
    reserved: u64,
    /// The cost of the blocks that peers are reading, and of those of them that have been removed.
    lent: Account,
    orphaned: Account,
    /// The cost of the small blocks that have gone since the heap was last trimmed.
    churn: u64,
    heap_waste: u64,
}

struct Node {
    id: BlockId,
    content: Content,
    loan: Weak<Loan>,
    last_use: u64,
    /// `NONE` while the block is a victim.
    list: u32,
    older: u32,
    newer: u32,
}

/// A block that is on its way to peers. Evicting it would free nothing.
struct Loan {
    bytes: Bytes,
    lent: Permit,
    orphaned: OnceLock<Permit>,
}

struct Borrowed(Arc<Loan>);

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes
    }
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
    size.saturating_add((BLOCK_OVERHEAD + id.name().len()) as u64)
}

impl Node {
    fn cost(&self) -> u64 {
        cost(&self.id, self.content.size())
    }
}

impl MemoryStore {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self {
            budget,
            nodes: Vec::new(),
            lists: Slab::new(),
            list_of: HashMap::default(),
            by_age: BinaryHeap::new(),
            clock: 0,
            contents: TierStats::default(),
            listed: 0,
            leaving: 0,
            promised: 0,
            reserved: 0,
            lent: Account::unlimited(),
            orphaned: Account::unlimited(),
            churn: 0,
            heap_waste: 0,
        }
    }

    pub fn budget(&self) -> u64 {
        self.budget.blocks as u64
    }

    pub fn used(&self) -> u64 {
        self.listed + self.leaving + self.reserved + self.orphaned.used() as u64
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

    /// The block, to keep. If `is_for_peer`, it counts in the budget for as long as it is kept.
    /// A small one does not, since it is soon copied into the connection's own buffer.
    pub fn share(&mut self, Slot(index): Slot, is_for_peer: bool) -> Content {
        let node = &mut self.nodes[index as usize];
        match &node.content {
            Content::Bytes(bytes) if is_for_peer && bytes.len() >= COPY_BELOW => {
                let loan = node.loan.upgrade().unwrap_or_else(|| {
                    let lent = self.lent.take(node.cost() as usize);
                    Arc::new(Loan { bytes: bytes.clone(), lent, orphaned: OnceLock::new() })
                });
                node.loan = Arc::downgrade(&loan);
                Content::Bytes(Bytes::from_owner(Borrowed(loan)))
            }
            content => content.clone(),
        }
    }

    /// For a block of this `cost`, which has a reservation for all but the `missing` part.
    pub fn room_for(&self, id: &BlockId, cost: u64, missing: u64) -> Room {
        let budget = self.budget();
        let protected = self.own_list(id).map_or(0, |list| self.lists[list as usize].cost);
        let unlent = self.capacity().saturating_sub(protected + self.lent.used() as u64);
        if cost > budget {
            Room::Impossible(StoreError::TooLarge {
                id: id.clone(),
                size: cost - self::cost(id, 0),
                budget,
            })
        } else if cost > self.capacity() {
            Room::Impossible(StoreError::IndexFull { budget })
        } else if cost > self.capacity().saturating_sub(protected) {
            Room::Impossible(StoreError::NoRoom { id: id.clone() })
        } else if cost > unlent {
            Room::Lent
        } else if missing > unlent.saturating_sub(self.promised + self.reserved) {
            Room::Reserved
        } else {
            Room::Available
        }
    }

    /// The next blocks that must go to make room for `cost`, oldest first. They stay readable until
    /// each is [removed](Self::remove) or [restored](Self::restore).
    pub fn choose_victims(&mut self, id: &BlockId, cost: u64) -> Vec<Slot> {
        let others = self.promised + self.reserved + self.orphaned.used() as u64 + self.heap_waste;
        let most_listed = self.capacity().saturating_sub(others).saturating_sub(cost);
        let (mut victims, mut skipped, mut lent) = (Vec::new(), None, 0);
        let own_list = if self.listed > most_listed { self.own_list(id) } else { None };
        while self.listed > most_listed
            && victims.len() + lent < VICTIMS_AT_A_TIME
            && let Some((time, list)) = self.pop_oldest_list()
        {
            let oldest = self.lists[list as usize].oldest;
            if Some(list) == own_list {
                skipped = Some((time, list));
            } else if oldest == NONE {
                self.list_of.remove(&self.lists.remove(list as usize).group);
            } else {
                let last_use = self.node(oldest).last_use;
                if last_use == time && self.node(oldest).loan.strong_count() > 0 {
                    lent += 1;
                    self.get(Slot(oldest));
                } else if last_use == time {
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

    /// Keeps other puts from counting on the room that victims are about to leave.
    pub fn promise(&mut self, cost: u64) {
        self.promised += cost;
    }

    pub fn withdraw_promise(&mut self, cost: u64) {
        self.promised -= cost;
    }

    /// Whether that much is free now.
    pub fn fits(&self, cost: u64) -> bool {
        cost <= self.capacity().saturating_sub(self.used() + self.heap_waste)
    }

    pub fn reserve(&mut self, cost: u64) {
        self.reserved += cost;
    }

    pub fn release(&mut self, cost: u64) {
        self.reserved -= cost;
    }

    /// Call this in place of a reservation that has just been released.
    pub fn insert(&mut self, id: BlockId, content: Content) -> Slot {
        self.contents.add(content.size());
        let (index, loan) = (self.nodes.len() as u32, Weak::new());
        self.nodes.push(Node {
            id,
            content,
            loan,
            last_use: 0,
            list: NONE,
            older: NONE,
            newer: NONE,
        });
        let list = self.enlist(index, self.clock);
        self.link_newest(index, list);
        Slot(index)
    }

    /// Takes back a victim as the oldest of its list. Restore the newest victim first.
    pub fn restore(&mut self, Slot(index): Slot) {
        let last_use = self.node(index).last_use;
        self.leaving -= self.node(index).cost();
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

    /// Returns the content, and the block that has moved into its slot, if one has.
    pub fn remove(&mut self, Slot(index): Slot) -> (Content, Option<&BlockId>) {
        if self.node(index).list != NONE {
            self.delist(index);
        }
        let node = self.nodes.swap_remove(index as usize);
        self.leaving -= node.cost();
        self.contents.subtract(node.content.size());
        if node.cost() < SMALL_BLOCK {
            self.churn += node.cost();
        }
        if let Some(loan) = node.loan.upgrade() {
            loan.orphaned.get_or_init(|| self.orphaned.take(loan.lent.bytes()));
        }
        if self.nodes.len() < self.nodes.capacity() / 3 {
            self.nodes.shrink_to(self.nodes.len() / 2 * 3 + 16);
        }
        if let Some(&Node { list, older, newer, .. }) = self.nodes.get(index as usize)
            && list != NONE
        {
            *self.newer_link(older, list) = index;
            *self.older_link(newer, list) = index;
        }
        (node.content, self.nodes.get(index as usize).map(|moved| &moved.id))
    }

    pub fn churn(&self) -> u64 {
        self.churn
    }

    pub fn reset_churn(&mut self) {
        self.churn = 0;
    }

    pub fn has_heap_waste(&self) -> bool {
        self.heap_waste > 0
    }

    /// Memory that the allocator keeps for no block. Blocks keep half of the budget whatever it does.
    pub fn set_heap_waste(&mut self, bytes: u64) {
        self.heap_waste = bytes.min(self.budget() / 2);
    }

    /// The budget, less what the index of files has taken from it, which is half at most.
    fn capacity(&self) -> u64 {
        self.budget() - (self.budget.file_index.excess() as u64).min(self.budget() / 2)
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
        self.leaving += cost;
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
    fn victims_by_the_book(model: &[BlockId], incoming: &BlockId, wanted: usize) -> Vec<BlockId> {
        let may_go =
            |id: &&BlockId| incoming.rdd_id().is_none() || id.rdd_id() != incoming.rdd_id();
        model.iter().filter(may_go).take(wanted).cloned().collect()
    }

    fn slot_of(store: &MemoryStore, id: &BlockId) -> Slot {
        Slot(store.nodes.iter().position(|node| node.id == *id).unwrap() as u32)
    }

    #[test]
    fn victims_are_those_of_one_plain_list_also_after_uses_removals_and_restores() {
        const CAPACITY: usize = 12;
        let unit = cost(&BlockId::rdd(100, 10_000), 0);
        let mut store = MemoryStore::new(Budget::new(Some(CAPACITY * unit as usize), None));
        let mut model = Vec::<BlockId>::new();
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
                let id = model.remove(random.usize(..model.len()));
                if action == 0 {
                    store.remove(slot_of(&store, &id));
                } else {
                    store.get(slot_of(&store, &id));
                    model.push(id);
                }
                continue;
            }
            let (wanted, cost) =
                ((model.len() + size).saturating_sub(CAPACITY), size as u64 * unit);
            let expected = victims_by_the_book(&model, &id, wanted);
            assert_eq!(
                matches!(store.room_for(&id, cost, cost), Room::Available),
                expected.len() == wanted
            );
            if expected.len() < wanted {
                continue;
            }
            let victims = store.choose_victims(&id, cost);
            assert!(victims.iter().map(|&slot| store.id(slot)).eq(&expected));
            if action == 3 {
                victims.into_iter().rev().for_each(|slot| store.restore(slot));
            } else {
                for victim in &expected {
                    store.remove(slot_of(&store, victim));
                }
                model.retain(|id| !expected.contains(id));
                model.push(id.clone());
                store.insert(id, Content::Bytes(Bytes::new()));
            }
            assert!(store.by_age.len() < 200 && store.used() == model.len() as u64 * unit);
        }
    }
}
