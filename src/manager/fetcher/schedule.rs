//! Which request goes out next.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use crate::block::BlockId;
use crate::cluster::Failover;
use crate::manager::Error;
use crate::net::ConnectionManagerId;

/// Bounds on one [`Fetcher`](super::Fetcher). Start from the default and set the fields you need.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct FetchConfig {
    /// The bytes that are asked for or have arrived, and that the consumer has not taken.
    /// A larger block is fetched alone. The default is Spark's 48 MiB.
    pub bytes_in_flight: u64,
    /// The requests out to one node. The default is 4.
    pub requests_per_peer: usize,
    /// The blocks in them. The default is 4096.
    pub blocks_per_peer: usize,
    /// The blocks that have not arrived this long after the fetch began fail with
    /// [`Error::Deadline`]. The default is no deadline.
    pub deadline: Option<Duration>,
}

impl Default for FetchConfig {
    fn default() -> Self {
        Self {
            bytes_in_flight: 48 << 20,
            requests_per_peer: 4,
            blocks_per_peer: 4096,
            deadline: None,
        }
    }
}

pub(super) struct Wanted<W> {
    pub id: BlockId,
    pub want: W,
    /// What it counts against the bytes in flight.
    pub charge: u64,
    /// Present once its first node has failed.
    pub failover: Option<Box<Failover<Error>>>,
}

impl<W> Wanted<W> {
    pub fn new(id: BlockId, charge: u64, want: W) -> Self {
        Self { id, want, charge, failover: None }
    }
}

pub(super) struct Request<W> {
    pub blocks: Vec<Wanted<W>>,
    pub charge: u64,
    /// How long its node may be silent.
    pub silence_limit: Option<Duration>,
}

pub(super) struct Schedule<W> {
    config: FetchConfig,
    largest_request: u64,
    peers: HashMap<ConnectionManagerId, Peer<W>>,
    /// The peers that may be sent a request, in the order of their turns.
    turns: VecDeque<ConnectionManagerId>,
    /// The charges of blocks that are asked for, or have arrived and have not been taken.
    pub charged: u64,
}

struct Peer<W> {
    requests: VecDeque<Request<W>>,
    requests_out: usize,
    has_turn: bool,
}

impl<W> Default for Peer<W> {
    fn default() -> Self {
        Self { requests: VecDeque::new(), requests_out: 0, has_turn: false }
    }
}

impl<W> Schedule<W> {
    pub fn new(config: FetchConfig, largest_request: u64) -> Self {
        Self {
            config,
            largest_request,
            peers: HashMap::default(),
            turns: VecDeque::new(),
            charged: 0,
        }
    }

    pub fn add(
        &mut self,
        peer: ConnectionManagerId,
        block: Wanted<W>,
        silence_limit: Option<Duration>,
    ) {
        // A request is at most a fifth of the budget, so that five nodes can be read at once.
        let most_bytes = (self.config.bytes_in_flight / 5).min(self.largest_request);
        let most_blocks = self.config.blocks_per_peer / self.requests_at_once();
        let has_room = |request: &&mut Request<W>| {
            request.charge + block.charge <= most_bytes
                && request.blocks.len() < most_blocks
                && request.silence_limit == silence_limit
        };
        let requests = &mut self.peers.entry(peer).or_default().requests;
        match requests.back_mut().filter(has_room) {
            Some(request) => {
                request.charge += block.charge;
                request.blocks.push(block);
            }
            None => {
                requests.push_back(Request {
                    charge: block.charge,
                    blocks: vec![block],
                    silence_limit,
                });
                self.offer_turn(peer);
            }
        }
    }

    /// So that every reducer starts at another node.
    pub fn shuffle_turns(&mut self) {
        fastrand::shuffle(self.turns.make_contiguous());
    }

    /// No request overtakes the one whose turn it is, so a large one is not starved.
    pub fn next_request(&mut self) -> Option<(ConnectionManagerId, Request<W>)> {
        let id = *self.turns.front()?;
        let (peer, charged) = (self.peers.get_mut(&id)?, self.charged);
        let request = peer.requests.pop_front_if(|request| {
            charged == 0 || charged + request.charge <= self.config.bytes_in_flight
        })?;
        self.charged += request.charge;
        peer.requests_out += 1;
        peer.has_turn = false;
        self.turns.pop_front();
        self.offer_turn(id);
        Some((id, request))
    }

    pub fn end_request(&mut self, peer: ConnectionManagerId) {
        self.peers.entry(peer).and_modify(|peer| peer.requests_out -= 1);
        self.offer_turn(peer);
    }

    /// Takes out all that was still to be asked of a node that cannot be reached.
    pub fn give_up_on(&mut self, id: ConnectionManagerId) -> Vec<Wanted<W>> {
        self.turns.retain(|&turn| turn != id);
        let peer = self.peers.entry(id).or_default();
        peer.has_turn = false;
        peer.requests.drain(..).flat_map(|request| request.blocks).collect()
    }

    pub fn give_up_on_all(&mut self) -> Vec<Wanted<W>> {
        Vec::from_iter(self.peers.keys().copied())
            .into_iter()
            .flat_map(|id| self.give_up_on(id))
            .collect()
    }

    fn offer_turn(&mut self, id: ConnectionManagerId) {
        let most = self.requests_at_once();
        if let Some(peer) = self
            .peers
            .get_mut(&id)
            .filter(|peer| !peer.has_turn && !peer.requests.is_empty() && peer.requests_out < most)
        {
            peer.has_turn = true;
            self.turns.push_back(id);
        }
    }

    fn requests_at_once(&self) -> usize {
        self.config.requests_per_peer.min(self.config.blocks_per_peer).max(1)
    }
}
