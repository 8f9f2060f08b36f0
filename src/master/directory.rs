//! The master as a state machine. The time is passed in.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use log::{info, warn};
use slab::Slab;

use super::attempts::{Attempt, Ruling, Winner, Winners};
use super::copies::{Copies, Holder};
use super::facts::{Born, Fact, MasterStats, News, NoticeBody, Removed, Standing};
use super::removals::{Removal, Removals};
use super::{BlockReport, Location, MasterError, Order, OutputMark};
use crate::block::{BlockId, BlockKind, BlockSelector, BlockStatus, MapStatus, Outline, Verdict};
use crate::net::ConnectionManagerId;
use crate::throttle::Throttle;

const ORDERS_PER_ANSWER: usize = 4096;
/// The wait between two repairs of a block starts at the node timeout, and doubles this often.
const MOST_DOUBLINGS: u8 = 4;

pub(crate) struct Directory {
    node_timeout: Duration,
    nodes: Slab<Node>,
    index_of: HashMap<ConnectionManagerId, usize>,
    copies: Copies,
    winners: Winners,
    removals: Removals,
    /// The time of the last call, and its stamp.
    now: Instant,
    stamp: u64,
    first_stamp: u64,
    last_joined: u64,
    warnings: Throttle,
    /// How long the master has been running. Nodes cannot be blamed for silence while it was not.
    awake: Duration,
    /// No node expires before this.
    next_expiry: Duration,
    /// Until then, a node of an earlier master may have yet to register.
    warm_at: Duration,
    nodes_lost: u64,
}

struct Node {
    id: ConnectionManagerId,
    last_seen: Duration,
    /// The stamp of that time.
    last_stamp: u64,
    orders: VecDeque<Order>,
    standing: Standing,
    /// Present if it knows of removals and notices. A node of the first release does not.
    member: Option<Member>,
    may_hold_blocks: bool,
    has_reported: bool,
    /// Of its latest report. One with a lower number was given up on, and is out of date.
    serial: u64,
}

struct Member {
    id: String,
    heard_before_joining: u64,
    floor: u64,
}

impl Node {
    /// Once it has applied its floor, a copy that is older has come from a peer that missed nothing.
    fn floor_in_force(&self) -> u64 {
        self.member
            .as_ref()
            .map(|member| member.floor)
            .filter(|&floor| floor > self.standing.floor)
            .unwrap_or(0)
    }
}

impl Directory {
    /// `stamp` should be the time since 1970, so that it goes on from an earlier master's.
    pub fn new(node_timeout: Duration, now: Instant, stamp: u64) -> Self {
        let (nodes, index_of, copies, removals, awake, next_expiry, warm_at) = Default::default();
        let node_timeout = node_timeout.min(Duration::from_secs(365 * 24 * 3600));
        Self {
            node_timeout,
            nodes,
            index_of,
            copies,
            removals,
            now,
            stamp,
            first_stamp: stamp,
            last_joined: 0,
            warnings: Throttle::default(),
            winners: Winners::default(),
            awake,
            next_expiry,
            warm_at,
            nodes_lost: 0,
        }
    }

    /// Call this before each other call. It drops the nodes that have gone quiet, and orders the repairs that are due.
    pub fn advance(&mut self, now: Instant) {
        // Whole microseconds, so that the stamps lose no time however often this is called.
        let passed =
            Duration::from_micros(now.saturating_duration_since(self.now).as_micros() as u64);
        self.now += passed;
        self.stamp = self.stamp.saturating_add(passed.as_micros() as u64);
        // Heartbeats come far more often, so a longer gap means that the master itself was stopped.
        self.awake += passed.min(self.node_timeout / 3);
        if self.next_expiry <= self.awake {
            let expiry = |node: &Node| node.last_seen + self.node_timeout;
            let quiet = Vec::from_iter(
                self.nodes
                    .iter()
                    .filter(|(_, node)| expiry(node) <= self.awake)
                    .map(|(_, node)| node.id),
            );
            let expiries =
                self.nodes.iter().map(|(_, node)| expiry(node)).filter(|&at| at > self.awake);
            self.next_expiry = expiries.min().unwrap_or(self.awake + self.node_timeout);
            for id in quiet {
                warn!("node {id} is lost: no heartbeat for {:?}", self.node_timeout);
                self.nodes_lost += 1;
                self.unregister(id);
            }
        }
        self.order_repairs();
    }

    pub fn register(&mut self, id: ConnectionManagerId) {
        // A node that registers afresh is about to list the same blocks again.
        let has_listed_all =
            self.index_of.get(&id).is_none_or(|&index| !self.nodes[index].may_hold_blocks);
        self.unregister(id);
        info!("node {id} has registered");
        let standing = Standing { has_listed_all, ..Standing::default() };
        let node = Node {
            id,
            last_seen: self.awake,
            last_stamp: self.stamp,
            orders: VecDeque::new(),
            standing,
            member: None,
            may_hold_blocks: !has_listed_all,
            serial: 0,
            has_reported: false,
        };
        self.index_of.insert(id, self.nodes.insert(node));
        self.last_joined = self.stamp;
        self.copies.check_all_lacking(self.now);
    }

    pub fn unregister(&mut self, id: ConnectionManagerId) {
        if let Some(index) = self.index_of.remove(&id)
            && self.nodes.remove(index).may_hold_blocks
        {
            self.copies.apply(&Removal::of_all_before(u64::MAX), |node| node == index, self.now);
        }
    }

    pub fn report(
        &mut self,
        id: ConnectionManagerId,
        reports: &[BlockReport],
    ) -> Result<Option<Vec<Order>>, MasterError> {
        let answer = match reports.first().and_then(|report| report.fact.as_deref()) {
            Some(Fact::Clock) => NoticeBody::Clock(self.stamp),
            Some(Fact::Remove { by, .. }) if *by < self.stamp => {
                return Err(MasterError::Incomplete { known: Vec::new() });
            }
            Some(Fact::Remove { blocks, .. }) => NoticeBody::Removed(self.remove(blocks)?),
            Some(Fact::Census) => NoticeBody::Census(self.stats()),
            Some(Fact::Serving) => {
                self.warm_at = self.awake + self.node_timeout;
                NoticeBody::Census(self.stats())
            }
            _ => {
                return Ok(self
                    .index_of
                    .get(&id)
                    .copied()
                    .and_then(|index| self.take_reports(index, reports)));
            }
        };
        Ok(Some(vec![Order::notice(answer)]))
    }

    pub fn locations(&self, ids: &[BlockId]) -> Result<Vec<Vec<Location>>, MasterError> {
        let known = Vec::from_iter(ids.iter().map(|id| self.locate(id)));
        if known.iter().any(Vec::is_empty) && !self.is_complete() {
            return Err(MasterError::Incomplete { known });
        }
        Ok(known)
    }

    pub fn holders(
        &self,
        selector: &BlockSelector,
    ) -> Result<Vec<ConnectionManagerId>, MasterError> {
        self.require_complete()?;
        let of_part =
            selector.part_of_output().map_or(&[][..], |output| self.copies.holders(&output));
        let indices = self
            .copies
            .select(selector)
            .flat_map(|(_, block)| &block.holders)
            .chain(of_part)
            .map(|holder| holder.node);
        Ok(distinct(indices).map(|index| self.nodes[index].id).collect())
    }

    pub fn nodes(&self) -> Vec<ConnectionManagerId> {
        let mut nodes: Vec<_> = self.index_of.keys().copied().collect();
        nodes.sort();
        nodes
    }

    /// Removals up to this stamp have been forgotten.
    #[cfg(test)]
    pub fn horizon(&self) -> u64 {
        self.removals.horizon()
    }

    fn locate(&self, id: &BlockId) -> Vec<Location> {
        let mark_of = |id| self.winners.get(id).map(|winner| OutputMark::of(&winner.outline));
        let location = |holder: &Holder, status, output| {
            let Node { id, standing, .. } = &self.nodes[holder.node];
            Location { node: *id, status, is_leaving: standing.is_leaving, output }
        };
        let mark = if id.is_map_output() { mark_of(id) } else { None };
        let mut known = Vec::from_iter(
            self.copies.holders(id).iter().map(|holder| location(holder, holder.status, mark)),
        );
        if let Some((output, reducer, None)) = id.in_output()
            && let Some(Winner { outline, .. }) = self.winners.get(&output)
            && let Some(range) = outline.block(reducer)
        {
            let status =
                BlockStatus { disk: Some(range.end - range.start), ..BlockStatus::default() };
            let is_new = |holder: &&Holder| {
                self.copies.holders(id).iter().all(|listed| listed.node != holder.node)
            };
            known.extend(
                self.copies
                    .holders(&output)
                    .iter()
                    .filter(is_new)
                    .map(|holder| location(holder, status, Some(OutputMark::of(outline)))),
            );
        }
        known
    }

    fn stats(&self) -> MasterStats {
        let (copies, blocks_lacking_copies) = self.copies.counts();
        MasterStats {
            nodes: self.nodes.len() as u64,
            leaving_nodes: self.nodes.iter().filter(|(_, node)| node.standing.is_leaving).count()
                as u64,
            copies,
            blocks_lacking_copies,
            nodes_lost: self.nodes_lost,
            is_complete: self.is_complete(),
        }
    }

    fn is_complete(&self) -> bool {
        self.warm_at <= self.awake
            && self.nodes.iter().all(|(_, node)| node.standing.has_listed_all)
    }

    fn require_complete(&self) -> Result<(), MasterError> {
        if self.is_complete() { Ok(()) } else { Err(MasterError::Incomplete { known: Vec::new() }) }
    }

    fn remove(&mut self, blocks: &BlockSelector) -> Result<Removed, MasterError> {
        self.require_complete()?;
        // It is later than every copy that is listed, and no later than any put to come.
        self.stamp = self.stamp.saturating_add(1);
        let removal = Removal { blocks: blocks.clone(), stamp: self.stamp };
        let whole = self
            .copies
            .select(blocks)
            .map(|(id, block)| block.holders.len() * self.winners.blocks_in(id));
        let (mut copies, mut holders) = (whole.sum(), Vec::new());
        if let Some((output, count)) = self.winners.remove_part(blocks, self.stamp) {
            holders.extend(self.copies.holders(&output).iter().map(|holder| holder.node));
            copies += count * holders.len();
            if self.winners.blocks_in(&output) == 0 {
                self.remember(&Removal { blocks: output.into(), stamp: self.stamp });
            }
        }
        holders.extend(self.remember(&removal));
        // Some node must know of it before the caller does, in case the master stops right then.
        if !holders.iter().any(|&index| self.nodes[index].member.is_some()) {
            let members = self.nodes.iter().filter(|(_, node)| node.member.is_some());
            holders.extend(members.max_by_key(|(_, node)| node.last_seen).map(|(index, _)| index));
        }
        let nodes = distinct(holders).map(|index| self.nodes[index].id).collect();
        Ok(Removed {
            copies,
            nodes,
            are_all_members: self.nodes.iter().all(|(_, node)| node.member.is_some()),
        })
    }

    /// Returns the node of each copy that it has unlisted.
    fn remember(&mut self, removal: &Removal) -> Vec<usize> {
        if !self.removals.insert(removal) {
            return Vec::new();
        }
        self.stamp = self.stamp.max(removal.stamp);
        if self.removals.is_over_limit() {
            let members = self.nodes.iter().filter(|(_, node)| node.member.is_some());
            self.removals.forget_excess(
                members.map(|(_, node)| node.standing.position).min().unwrap_or(u64::MAX),
            );
        }
        self.winners.apply(removal);
        self.winners.remove_part(&removal.blocks, removal.stamp);
        self.copies.apply(removal, |_| true, self.now)
    }

    fn take_reports(&mut self, index: usize, reports: &[BlockReport]) -> Option<Vec<Order>> {
        let node = &mut self.nodes[index];
        if let Some(BlockReport { serial: Some(serial), fact, .. }) = reports.first() {
            let is_joining = matches!(fact.as_deref(), Some(Fact::Joining { .. }));
            if node.member.is_none() && !is_joining {
                return None;
            } else if !is_joining && *serial < node.serial {
                return Some(Vec::new());
            }
            node.serial = *serial;
        }
        (node.last_seen, node.last_stamp) = (self.awake, self.stamp);
        // A node that knows no facts lists its blocks in its first report. An empty one may instead be a
        // member's heartbeat, if a registration that it had given up on has arrived late.
        let is_listing = std::mem::replace(&mut node.has_reported, true) || !reports.is_empty();
        node.standing.has_listed_all |= node.member.is_none() && is_listing;
        for fact in reports.iter().filter_map(|report| report.fact.as_deref()) {
            match fact {
                Fact::Joining { id, heard, horizon } => self.admit(index, id, *heard, *horizon),
                Fact::Remembered(removal) => _ = self.remember(removal),
                Fact::Standing(standing) => self.nodes[index].standing = *standing,
                Fact::Clock | Fact::Remove { .. } | Fact::Census | Fact::Serving => {}
            }
        }
        let (mut stale, mut verdicts) = (Vec::new(), Vec::new());
        for report in reports.iter().filter(|report| report.fact.is_none()) {
            match &report.outline {
                _ if !report.status.is_stored() => self.take_loss(index, report),
                Some(outline) => {
                    verdicts.push((report.id.clone(), self.take_output(index, report, outline)));
                }
                None => stale.extend(self.take_block(index, report)),
            }
        }

        let node = &mut self.nodes[index];
        let mut orders =
            Vec::from_iter(node.orders.drain(..node.orders.len().min(ORDERS_PER_ANSWER)));
        if node.member.is_some() {
            let floor = node.floor_in_force();
            let unheard = self.removals.since(node.standing.position);
            let has_more = unheard.len() > ORDERS_PER_ANSWER || !node.orders.is_empty();
            let (positions, removals): (Vec<_>, _) = unheard
                .take(ORDERS_PER_ANSWER)
                .map(|(after, removal)| (after, removal.clone()))
                .unzip();
            let position = positions.last().copied().unwrap_or(node.standing.position);
            let (now, horizon) = (self.stamp, self.removals.horizon());
            orders.push(Order::notice(NoticeBody::News(News {
                now,
                last_joined: self.last_joined,
                horizon,
                floor,
                removals,
                position,
                has_more,
                stale,
                verdicts,
            })));
        }
        Some(orders)
    }

    fn admit(&mut self, index: usize, id: &str, heard: Born, horizon: u64) {
        let is_same = |(other, node): &(usize, &Node)| {
            *other != index && node.member.as_ref().is_some_and(|member| member.id == id)
        };
        if let Some(former_address) = self.nodes.iter().find(is_same).map(|(_, node)| node.id) {
            self.unregister(former_address);
        }
        let heard = heard.stamp(self.stamp);
        self.stamp = self.stamp.max(heard);
        self.removals.raise_horizon(horizon);
        self.nodes[index].member =
            Some(Member { id: id.into(), heard_before_joining: heard, floor: 0 });
        // Those that joined before have had all that this master has known, but not what was forgotten under an earlier one.
        let never_told = if heard.max(horizon) < self.first_stamp { horizon } else { 0 };
        for (other, node) in &mut self.nodes {
            let floor = if other == index { self.removals.horizon() } else { never_told };
            if let Some(member) = &mut node.member
                && member.heard_before_joining.max(member.floor) < floor
            {
                warn!(
                    "node {} has missed removals that are no longer remembered, so its older blocks are dropped",
                    node.id
                );
                member.floor = floor;
                self.copies.apply(&Removal::of_all_before(floor), |node| node == other, self.now);
            }
        }
    }

    fn take_loss(&mut self, index: usize, BlockReport { id, is_lost, .. }: &BlockReport) {
        let was_listed = self.copies.remove(id, index, *is_lost, self.now);
        if was_listed && *is_lost {
            warn!("node {} has lost its copy of block {id}", self.nodes[index].id);
        } else if *is_lost {
            // A report that was being made as the damage was found has said only that the copy is gone.
            self.copies.reclassify_as_lost(id, self.now);
        } else if was_listed && id.is_map_output() && self.copies.holders(id).is_empty() {
            self.winners.forget(id);
        } else if !was_listed
            && id.in_output().is_some_and(|(output, ..)| {
                self.copies.holders(&output).iter().any(|holder| holder.node == index)
            })
        {
            self.winners.remove_part(&id.into(), u64::MAX);
        }
    }

    /// Returns a removal of the copy, if it is stale.
    fn take_block(&mut self, index: usize, report: &BlockReport) -> Option<Removal> {
        let (born, stamp) = self.birth_and_removal(index, report);
        if born < stamp {
            self.copies.remove(&report.id, index, true, self.now);
            return Some(Removal { blocks: (&report.id).into(), stamp });
        }
        self.list(index, report, born);
        None
    }

    fn take_output(&mut self, index: usize, report: &BlockReport, outline: &Outline) -> Verdict {
        let (id, (born, removed_at), has_stamp) = (
            &report.id,
            self.birth_and_removal(index, report),
            matches!(report.born, Some(Born::At(_))),
        );
        let BlockKind::MapOutput { shuffle, map } = id.kind() else { return Verdict::Removed };
        // A node that has other bytes now no longer has the winner's.
        if self.winners.get(id).is_some_and(|winner| winner.outline.digest != outline.digest) {
            self.copies.remove(id, index, true, self.now);
        }
        let holder = self
            .copies
            .holders(id)
            .iter()
            .map(|holder| &self.nodes[holder.node])
            .max_by_key(|node| node.last_stamp);
        let (address, attempt) = (
            holder.map(|node| node.id.addr()),
            Attempt { outline, born, has_stamp, is_stale: born < removed_at },
        );
        let ruling =
            self.winners.rule(id, &attempt, holder.map(|node| node.last_stamp), self.is_complete());
        self.stamp = self.stamp.saturating_add(matches!(ruling, Ruling::Replaces).into());
        let (stamp, mut outline) = (if has_stamp { born } else { self.stamp }, outline.clone());
        match ruling {
            Ruling::Waits => return Verdict::Open,
            Ruling::Loses(winner) => {
                return Verdict::LostTo(MapStatus {
                    node: address,
                    ..winner.outline.status(shuffle, map)
                });
            }
            Ruling::Removed => {
                self.copies.remove(id, index, true, self.now);
                return Verdict::Removed;
            }
            Ruling::Agrees if has_stamp => {}
            Ruling::Agrees => self.winners.renew(id, stamp),
            Ruling::Wins => self.winners.set(id, Winner { outline, stamp }),
            Ruling::Replaces => {
                warn!(
                    "map output {id} was lost, and node {} has written other bytes in its place",
                    self.nodes[index].id
                );
                self.remember(&Removal { blocks: id.into(), stamp });
                outline.is_replacement = true;
                self.winners.set(id, Winner { outline, stamp });
            }
        }
        self.list(index, report, stamp);
        Verdict::Accepted {
            is_replacement: self
                .winners
                .get(id)
                .is_some_and(|winner| winner.outline.is_replacement),
        }
    }

    /// The stamps of the copy, and of the last removal that may mean it.
    fn birth_and_removal(&self, index: usize, report: &BlockReport) -> (u64, u64) {
        let born = report.born.map_or(self.stamp, |born| born.stamp(self.stamp).min(self.stamp));
        (born, self.removals.latest_of(&report.id).max(self.nodes[index].floor_in_force()))
    }

    fn list(&mut self, index: usize, report: &BlockReport, born: u64) {
        self.nodes[index].may_hold_blocks = true;
        // The other copies are usually about to be reported, so give them time.
        let (copy, check) =
            (Holder { node: index, status: report.status, born }, self.now + self.node_timeout);
        let (behind, replication) = self.copies.add(&report.id, copy, report.replication, check);
        for holder in behind {
            self.nodes[holder].orders.push_back(Order::remember(report.id.clone(), replication));
        }
    }

    fn order_repairs(&mut self) {
        while let Some((id, block)) = self.copies.poll_lacking(self.now) {
            // It is on every node there is, so only a new one can help.
            if block.holders.len() >= self.nodes.len() {
                continue;
            }
            // While the holder that was asked last is at work, asking another would send the block twice.
            let holder = |turn: u8| block.holders[usize::from(turn) % block.holders.len()].node;
            if block.is_repair_ordered
                && !self.nodes[holder(block.failed_repairs)].standing.is_copying
            {
                block.failed_repairs =
                    block.failed_repairs.checked_add(1).unwrap_or(MOST_DOUBLINGS + 1);
                if block.failed_repairs == MOST_DOUBLINGS && self.warnings.lets_pass(self.now) {
                    warn!(
                        "block {id} is on {} of {} nodes: no other takes it for now",
                        block.holders.len(),
                        block.wanted()
                    );
                }
            }
            self.nodes[holder(block.failed_repairs)]
                .orders
                .push_back(Order::repair(id.clone(), block.wanted()));
            block.is_repair_ordered = true;
            let again = self.now
                + self.node_timeout.max(Duration::from_millis(1))
                    * (1 << block.failed_repairs.min(MOST_DOUBLINGS));
            self.copies.check_at(&id, again);
        }
    }
}

fn distinct(indices: impl IntoIterator<Item = usize>) -> impl Iterator<Item = usize> {
    let mut seen = std::collections::BTreeSet::new();
    seen.extend(indices);
    seen.into_iter()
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
            let now = Instant::now();
            let mut cluster = Self { directory: Directory::new(TIMEOUT, now, 0), now };
            (1..=nodes).for_each(|number| cluster.directory.register(node(number)));
            assert_eq!(cluster.report(1, HELD, 2), []);
            assert_eq!(cluster.report(2, HELD, 1), [Order::Remember { id: id(), replication: 2 }]);
            cluster
        }

        fn report(&mut self, number: u16, status: BlockStatus, replication: u8) -> Vec<Order> {
            self.directory
                .report(node(number), &[BlockReport::new(id(), status, replication)])
                .unwrap()
                .unwrap()
        }

        /// Lets `seconds` pass with heartbeats from `alive`, and returns their orders.
        fn pass(&mut self, seconds: u32, alive: &[u16]) -> Vec<(u16, Order)> {
            let mut orders = Vec::new();
            for _ in 0..seconds {
                self.now += Duration::from_secs(1);
                self.directory.advance(self.now);
                for &number in alive {
                    let answer = self.directory.report(node(number), &[]).unwrap().unwrap();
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
        assert_eq!(cluster.directory.report(node(1), &[]).unwrap(), None);
        cluster.report(3, HELD, 1);
        assert_eq!(cluster.pass(100, &[2, 3]), []);
    }

    #[test]
    fn a_repair_waits_for_a_node_that_can_take_the_copy() {
        let mut cluster = Cluster::with_two_copies(2);
        assert_eq!(cluster.pass(100, &[2]), []);
        cluster.directory.register(node(3));
        assert_eq!(cluster.pass(1, &[2, 3]), [(2, Order::Repair { id: id(), replication: 2 })]);
    }

    #[test]
    fn a_repair_that_keeps_failing_is_ordered_ever_more_rarely_and_at_once_when_a_node_joins() {
        let mut cluster = Cluster::with_two_copies(3);
        assert_eq!(cluster.pass(1990, &[2, 3]).len(), 4 + (1990 - 160) / 160 + 1);
        cluster.directory.register(node(4));
        assert_eq!(cluster.pass(1, &[2, 3, 4]), [(2, Order::repair(id(), 2))]);
    }

    #[test]
    fn a_master_that_was_stopped_blames_no_node_for_that_time() {
        let mut cluster = Cluster::with_two_copies(3);
        cluster.now += TIMEOUT * 100;
        assert_eq!(cluster.pass(5, &[1, 2, 3]), []);
    }

    #[test]
    fn a_removed_copy_is_not_brought_back() {
        let mut cluster = Cluster::with_two_copies(3);
        cluster.report(1, BlockStatus::default(), 1);
        assert_eq!(cluster.pass(100, &[1, 2, 3]), []);
        cluster.report(2, BlockStatus::default(), 1);
        assert!(cluster.directory.copies.get(&id()).is_none());
    }
}
