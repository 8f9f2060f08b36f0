//! The master's tables. The time is passed in.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use log::{info, warn};
use slab::Slab;
use smallvec::SmallVec;

use super::{BlockReport, Location, Order};
use crate::block::{BlockId, BlockSelector, BlockStatus, BlockTable};
use crate::net::ConnectionManagerId;

const ORDERS_PER_ANSWER: usize = 16_384;
const REPAIR_ATTEMPTS: u8 = 6;

pub(super) struct Directory {
    node_timeout: Duration,
    nodes: Slab<Node>,
    index_of: HashMap<ConnectionManagerId, usize>,
    /// No node expires before this.
    next_expiry: Option<Instant>,
    blocks: BlockTable<Block>,
    /// When to see whether a block still lacks copies. An entry counts only if the block's
    /// `check` is that time.
    checks: BinaryHeap<Reverse<(Instant, BlockId)>>,
    /// Blocks that lack copies and are on every node there is.
    waiting_for_nodes: HashSet<BlockId>,
}

struct Node {
    id: ConnectionManagerId,
    last_seen: Instant,
    blocks: usize,
    orders: VecDeque<Order>,
}

#[derive(Default)]
struct Block {
    holders: SmallVec<[(usize, BlockStatus); 1]>,
    replication: u8,
    repairs_ordered: u8,
    check: Option<Instant>,
}

impl Block {
    fn lacks_copies(&self) -> bool {
        self.holders.len() < self.replication.into()
    }
}

impl Directory {
    pub fn new(node_timeout: Duration) -> Self {
        Self {
            node_timeout: node_timeout.min(Duration::from_secs(365 * 24 * 3600)),
            nodes: Slab::new(),
            index_of: HashMap::default(),
            next_expiry: None,
            blocks: BlockTable::default(),
            checks: BinaryHeap::new(),
            waiting_for_nodes: HashSet::default(),
        }
    }

    /// Drops the nodes that have gone quiet, and orders the repairs that are due.
    pub fn advance(&mut self, now: Instant) {
        if self.next_expiry.is_some_and(|expiry| expiry <= now) {
            let quiet =
                self.nodes.iter().filter(|(_, node)| node.last_seen + self.node_timeout <= now);
            for id in quiet.map(|(_, node)| node.id).collect::<Vec<_>>() {
                warn!("node {id} is lost: no heartbeat for {:?}", self.node_timeout);
                self.unregister(id, now);
            }
            self.next_expiry =
                self.nodes.iter().map(|(_, node)| node.last_seen + self.node_timeout).min();
        }
        while self.checks.peek().is_some_and(|Reverse((due, _))| *due <= now)
            && let Some(Reverse((due, id))) = self.checks.pop()
        {
            self.check_copies(id, due, now);
        }
    }

    pub fn register(&mut self, id: ConnectionManagerId, now: Instant) {
        self.unregister(id, now);
        info!("node {id} has registered");
        let index =
            self.nodes.insert(Node { id, last_seen: now, blocks: 0, orders: VecDeque::new() });
        self.index_of.insert(id, index);
        self.next_expiry.get_or_insert(now + self.node_timeout);
        for id in std::mem::take(&mut self.waiting_for_nodes) {
            self.schedule_check(id, now);
        }
    }

    pub fn unregister(&mut self, id: ConnectionManagerId, now: Instant) {
        let Some(index) = self.index_of.remove(&id) else { return };
        if self.nodes.remove(index).blocks == 0 {
            return;
        }
        let (mut weakened, mut lost) = (Vec::new(), Vec::new());
        for (id, block) in self.blocks.iter_mut() {
            let before = block.holders.len();
            block.holders.retain(|(holder, _)| *holder != index);
            if block.holders.is_empty() {
                lost.push(id.clone());
            } else if block.holders.len() < before && block.lacks_copies() {
                block.repairs_ordered = 0;
                weakened.push(id.clone());
            }
        }
        for id in lost {
            self.blocks.remove(&id);
            self.waiting_for_nodes.remove(&id);
        }
        for id in weakened {
            self.schedule_check(id, now);
        }
    }

    pub fn report(
        &mut self,
        id: ConnectionManagerId,
        reports: &[BlockReport],
        now: Instant,
    ) -> Option<Vec<Order>> {
        let index = *self.index_of.get(&id)?;
        for report in reports {
            if report.status.is_stored() {
                self.add_copy(index, report, now);
            } else {
                self.drop_copy(index, &report.id);
            }
        }
        let node = &mut self.nodes[index];
        node.last_seen = now;
        Some(node.orders.drain(..node.orders.len().min(ORDERS_PER_ANSWER)).collect())
    }

    pub fn locations(&self, id: &BlockId) -> Vec<Location> {
        let holders = self.blocks.get(id).into_iter().flat_map(|block| &block.holders);
        holders.map(|&(index, status)| Location { node: self.nodes[index].id, status }).collect()
    }

    pub fn holders(&self, selector: &BlockSelector) -> Vec<ConnectionManagerId> {
        let selected = self.blocks.select(selector);
        let indices: HashSet<_> =
            selected.flat_map(|(_, block)| &block.holders).map(|&(index, _)| index).collect();
        indices.into_iter().map(|index| self.nodes[index].id).collect()
    }

    pub fn nodes(&self) -> Vec<ConnectionManagerId> {
        let mut nodes: Vec<_> = self.index_of.keys().copied().collect();
        nodes.sort();
        nodes
    }

    fn add_copy(&mut self, index: usize, report: &BlockReport, now: Instant) {
        let block = self.blocks.get_or_insert_with(&report.id, Block::default);
        let known = block.holders.iter_mut().find(|(holder, _)| *holder == index);
        let is_new = known.is_none();
        if let Some((_, status)) = known {
            *status = report.status;
        } else {
            block.holders.push((index, report.status));
            self.nodes[index].blocks += 1;
        }
        // Replicas arrive with factor 1, and whoever does not know better is told.
        let is_raised = report.replication > block.replication;
        block.replication = block.replication.max(report.replication);
        let is_behind = |holder| {
            if holder == index {
                is_new && report.replication < block.replication
            } else {
                is_raised
            }
        };
        for &(holder, _) in block.holders.iter().filter(|&&(holder, _)| is_behind(holder)) {
            self.nodes[holder]
                .orders
                .push_back(Order::remember(report.id.clone(), block.replication));
        }
        // The other copies are usually about to be reported, so give them time.
        if (is_new || is_raised) && block.lacks_copies() && block.check.is_none() {
            self.schedule_check(report.id.clone(), now + self.node_timeout);
        }
    }

    /// A copy that was evicted or removed is not replaced: that would undo the node's own choice.
    fn drop_copy(&mut self, index: usize, id: &BlockId) {
        let Some(block) = self.blocks.get_mut(id) else { return };
        let Some(position) = block.holders.iter().position(|&(holder, _)| holder == index) else {
            return;
        };
        block.holders.swap_remove(position);
        block.check = None;
        self.waiting_for_nodes.remove(id);
        self.nodes[index].blocks -= 1;
        if block.holders.is_empty() {
            self.blocks.remove(id);
        }
    }

    fn schedule_check(&mut self, id: BlockId, due: Instant) {
        if let Some(block) = self.blocks.get_mut(&id) {
            block.check = Some(due);
            self.checks.push(Reverse((due, id)));
        }
    }

    fn check_copies(&mut self, id: BlockId, due: Instant, now: Instant) {
        let Some(block) = self.blocks.get_mut(&id) else { return };
        if block.check.take_if(|check| *check == due).is_none() || !block.lacks_copies() {
            return;
        }
        if block.holders.len() >= self.nodes.len() {
            self.waiting_for_nodes.insert(id);
        } else if block.repairs_ordered >= REPAIR_ATTEMPTS {
            warn!(
                "block {id} stays at {} of {} copies: no node takes it",
                block.holders.len(),
                block.replication
            );
        } else {
            let (holder, _) =
                block.holders[usize::from(block.repairs_ordered) % block.holders.len()];
            self.nodes[holder].orders.push_back(Order::repair(id.clone(), block.replication));
            let again = now + self.node_timeout * (1 << block.repairs_ordered);
            block.repairs_ordered += 1;
            self.schedule_check(id, again);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(10);
    const HELD: BlockStatus = BlockStatus { memory: Some(1), off_heap: None, disk: None };

    struct Cluster {
        directory: Directory,
        now: Instant,
    }

    fn node(number: u16) -> ConnectionManagerId {
        std::net::SocketAddr::from(([127, 0, 0, 1], number)).into()
    }

    fn id() -> BlockId {
        BlockId::rdd(1, 0)
    }

    impl Cluster {
        /// Node 1 was put the block with factor 2, and node 2 has the replica.
        fn with_two_copies(nodes: u16) -> Self {
            let mut cluster = Self { directory: Directory::new(TIMEOUT), now: Instant::now() };
            (1..=nodes).for_each(|number| cluster.directory.register(node(number), cluster.now));
            assert_eq!(cluster.report(1, HELD, 2), []);
            assert_eq!(cluster.report(2, HELD, 1), [Order::Remember { id: id(), replication: 2 }]);
            cluster
        }

        fn report(&mut self, number: u16, status: BlockStatus, replication: u8) -> Vec<Order> {
            self.directory
                .report(node(number), &[BlockReport::new(id(), status, replication)], self.now)
                .unwrap()
        }

        /// Lets `seconds` pass with heartbeats from `alive`, and returns their orders.
        fn pass(&mut self, seconds: u32, alive: &[u16]) -> Vec<(u16, Order)> {
            let mut orders = Vec::new();
            for _ in 0..seconds {
                self.now += Duration::from_secs(1);
                self.directory.advance(self.now);
                for &number in alive {
                    let answer = self.directory.report(node(number), &[], self.now).unwrap();
                    orders.extend(answer.into_iter().map(|order| (number, order)));
                }
            }
            orders
        }
    }

    #[test]
    fn a_quiet_node_expires_and_its_blocks_are_repaired_from_the_replica() {
        let mut cluster = Cluster::with_two_copies(3);
        assert_eq!(cluster.pass(9, &[2, 3]), []);
        assert_eq!(cluster.pass(1, &[2, 3]), [(2, Order::Repair { id: id(), replication: 2 })]);
        assert_eq!(cluster.directory.nodes(), [node(2), node(3)]);
        assert_eq!(cluster.directory.report(node(1), &[], cluster.now), None);
        cluster.report(3, HELD, 1);
        assert_eq!(cluster.pass(100, &[2, 3]), []);
    }

    #[test]
    fn a_repair_waits_for_a_node_that_can_take_the_copy() {
        let mut cluster = Cluster::with_two_copies(2);
        assert_eq!(cluster.pass(100, &[2]), []);
        cluster.directory.register(node(3), cluster.now);
        assert_eq!(cluster.pass(1, &[2, 3]), [(2, Order::Repair { id: id(), replication: 2 })]);
    }

    #[test]
    fn a_repair_that_never_succeeds_is_ordered_a_bounded_number_of_times() {
        let mut cluster = Cluster::with_two_copies(3);
        assert_eq!(cluster.pass(2000, &[2, 3]).len(), usize::from(REPAIR_ATTEMPTS));
    }

    #[test]
    fn a_removed_copy_is_not_brought_back() {
        let mut cluster = Cluster::with_two_copies(3);
        cluster.report(1, BlockStatus::default(), 1);
        assert_eq!(cluster.pass(100, &[1, 2, 3]), []);
        cluster.report(2, BlockStatus::default(), 1);
        assert!(cluster.directory.blocks.get(&id()).is_none());
    }
}
