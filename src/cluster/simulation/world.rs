//! The state of a simulated cluster.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::clock::{Clock, MASTER, Network, Party};
use super::model::{KnownRemovals, Model};
use super::store::{Content, Store};
use crate::block::BlockId;
use crate::cluster::{Cleanup, Copier, Recollection, Reporting};
use crate::master::{Directory, seen_from_afar};
use crate::net::ConnectionManagerId;

pub const NODES: usize = 5;
pub const NODE_TIMEOUT: Duration = Duration::from_secs(10);
pub const HEARTBEAT: Duration = Duration::from_secs(1);
pub const MASTER_TIMEOUT: Duration = Duration::from_secs(5);
pub const FAILOVER_TIMEOUT: Duration = Duration::from_millis(2500);
/// This node is on the master's host, and reaches it over loopback.
const BESIDE_MASTER: Party = 1;

/// A fix to take out, to show that the simulation would notice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    CopiesHaveNoAge,
    NewMasterIsSure,
    LoopbackIsPassedOn,
    DamageIsEviction,
    RepairGivesUp,
    LatestCommitWins,
}

/// Is told whether the master has heard.
pub type Waiter = Box<dyn FnOnce(&mut World, bool)>;
/// Is told how many other nodes count as holders, and which really took the block.
pub type CopyWaiter = Box<dyn FnOnce(&mut World, u8, &BTreeSet<Party>)>;

pub struct World {
    pub clock: Clock<Self>,
    pub fault: Option<Fault>,
    pub model: Model,
    pub directory: Directory,
    pub known_to_master: KnownRemovals,
    pub repairs_ordered: BTreeMap<BlockId, u32>,
    /// By party, so the first is not used.
    pub nodes: Vec<Node>,
    /// The promise that was broken first, and how.
    pub breach: Option<(u8, String)>,
    /// How often each promise has been put to the test.
    pub checks: [u64; 7],
}

pub struct Node {
    pub store: Store,
    pub recollection: Arc<Recollection>,
    pub reporting: Reporting,
    pub copier: Copier<Payload>,
    pub is_in_round: bool,
    pub waiters: Vec<Waiter>,
    /// When the last round began that ended with the master knowing everything.
    pub reported_up_to: Option<Instant>,
    /// Each with what the node had heard when it last registered.
    pub cleanups: VecDeque<(Cleanup, Option<u64>)>,
    pub heard_at_joining: Option<u64>,
    pub known_removals: KnownRemovals,
    pub full_until: Instant,
    pub slow_until: Instant,
    pub is_leaving: bool,
}

#[derive(Default)]
pub struct Payload {
    pub content: Option<Content>,
    pub heard_at_start: Option<u64>,
    pub waiters: Vec<CopyWaiter>,
    pub takers: std::cell::RefCell<BTreeSet<Party>>,
}

impl Node {
    pub fn new(seed: u64, now: Instant) -> Self {
        let (name, recollection) = (seed.to_string(), Arc::<Recollection>::default());
        let reporting = Reporting::new(&name, Arc::clone(&recollection), now);
        let (store, is_in_round, waiters, reported_up_to, known_removals) = Default::default();
        Self {
            store,
            recollection,
            reporting,
            copier: Copier::new(seed),
            is_in_round,
            waiters,
            reported_up_to,
            cleanups: VecDeque::new(),
            heard_at_joining: None,
            known_removals,
            full_until: now,
            slow_until: now,
            is_leaving: false,
        }
    }
}

impl Network for World {
    fn clock(&mut self) -> &mut Clock<Self> {
        &mut self.clock
    }
}

impl World {
    pub fn new(seed: u64, fault: Option<Fault>) -> Self {
        let clock = Clock::new(seed, NODES + 1);
        let (directory, nodes) = (
            Directory::new(NODE_TIMEOUT, clock.now, 0),
            (0..=NODES).map(|_| Node::new(0, clock.now)).collect(),
        );
        let (model, known_to_master, repairs_ordered, breach, checks) = Default::default();
        Self {
            clock,
            fault,
            model,
            directory,
            known_to_master,
            repairs_ordered,
            nodes,
            breach,
            checks,
        }
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.clock.now + time;
        while let Some(event) = self.clock.next_event(end) {
            event(self);
        }
    }

    pub fn check(&mut self, promise: u8, holds: bool, breach: impl FnOnce() -> String) {
        self.checks[usize::from(promise)] += 1;
        if !holds && self.breach.is_none() {
            self.breach = Some((
                promise,
                format!("after {:?}, {}", self.clock.now - self.clock.start, breach()),
            ));
        }
    }

    pub fn running_nodes(&self) -> Vec<Party> {
        (1..=NODES).filter(|&party| self.clock.parties[party].is_running).collect()
    }

    pub fn directory(&mut self) -> &mut Directory {
        self.directory.advance(self.clock.now);
        &mut self.directory
    }

    /// The true time at which a master's clock shows `stamp`.
    pub fn time_of(&self, stamp: u64) -> Instant {
        self.clock.start + Duration::from_micros(stamp)
    }

    /// A listed address, as the client of the master at `party` passes it on.
    pub fn as_seen_by(&self, party: Party, node: ConnectionManagerId) -> ConnectionManagerId {
        let master = if party == BESIDE_MASTER {
            listed_address(party)
        } else {
            public_address(BESIDE_MASTER)
        };
        if self.fault == Some(Fault::LoopbackIsPassedOn) {
            node
        } else {
            seen_from_afar(node, master)
        }
    }
}

/// Where the master sees `party`'s calls come from. Every node listens on the same port.
pub fn listed_address(party: Party) -> ConnectionManagerId {
    if party == BESIDE_MASTER {
        SocketAddr::from(([127, 0, 0, 1], 7337)).into()
    } else {
        public_address(party)
    }
}

/// Whom `party` reaches at `address`.
pub fn party_at(party: Party, address: ConnectionManagerId) -> Party {
    debug_assert_ne!(party, MASTER);
    (1..=NODES).find(|&other| public_address(other) == address).unwrap_or(party)
}

fn public_address(party: Party) -> ConnectionManagerId {
    SocketAddr::from(([10, 0, 0, party as u8], 7337)).into()
}
