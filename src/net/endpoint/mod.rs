//! Everything that the loop knows and decides. Sockets and the time are passed in, so a simulation
//! can run it unchanged.
//!
//! This file holds the state and the entry points. Each of the others adds one mechanism.

mod arrival;
mod closing;
mod deadlines;
mod dialling;
mod early;
mod login;
mod peer;
mod reading;
mod receiving;
mod requests;
mod sending;
mod serving;
mod shedding;
#[cfg(test)]
mod simulation;
mod spooling;
mod streaming;
mod table;
mod writing;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use foldhash::fast::FixedState;
use slab::Slab;

use self::arrival::Arrived;
use self::peer::Peer;
use self::receiving::ReceivingConnection;
use self::requests::Pending;
use self::sending::SendingConnection;
use self::spooling::Spooling;
pub(super) use self::table::Key;
use self::table::Table;
use super::command::{Command, Shared};
use super::gate::Load;
use super::workers::{Job, Workers};
use super::{ConnectionManagerId, Handler, Limits, Link, MessageSender, NetStats};
use crate::buffer::BufferPool;
use crate::wire::{Dialect, MessageIds, sasl};

/// What following an unfinished message costs, even while its bytes are being discarded.
const PARTIAL_MESSAGE_OVERHEAD: usize = 640;
const READ_BUFFER_SIZE: usize = 64 << 10;

/// A fixed hasher keeps simulations repeatable. The limits keep these maps too small to attack.
type Map<K, V> = HashMap<K, V, FixedState>;

pub(super) trait Sockets {
    type Stream: Stream;

    /// Starts to connect. An unspecified `from` leaves the choice of IP open.
    fn dial(&mut self, from: IpAddr, to: SocketAddr) -> io::Result<Self::Stream>;

    /// Asks for edge-triggered events under `key`, until the stream is dropped.
    fn watch(&mut self, stream: &mut Self::Stream, key: Key) -> io::Result<()>;
}

/// A non-blocking connection.
pub(super) trait Stream: Read + Write {
    fn link(&self) -> Link;

    /// Whether dialling has succeeded yet. An error means that it has failed.
    fn is_established(&self) -> io::Result<bool>;
}

/// What an event hints at. Only the result of I/O is trusted.
#[derive(Clone, Copy)]
pub(super) struct Readiness {
    pub readable: bool,
    pub closed: bool,
}

pub(super) struct Threads {
    /// For handlers and callbacks, which may wait on anything.
    pub workers: Workers,
    /// For streamed bodies. These never wait on a peer, so the loop may wait on them.
    pub io: Workers,
}

/// Memory that peers make us hold.
#[derive(Default, PartialEq, Debug)]
struct Usage {
    partial_messages: usize,
    /// Requests that are arriving.
    partial_bytes: usize,
    /// Requests that are whole and unanswered, and pieces on their way to a spool.
    held_bytes: usize,
    /// The sum of every [`Peer::backlog_bytes`].
    backlog_bytes: usize,
    reply_bytes: usize,
    /// What has been read for streamed messages, and not written yet.
    read_ahead_bytes: usize,
}

impl Usage {
    fn transit(&self) -> usize {
        self.partial_messages * PARTIAL_MESSAGE_OVERHEAD + self.partial_bytes + self.held_bytes
    }
}

pub(super) struct Endpoint<S: Sockets> {
    sockets: S,
    shared: Arc<Shared>,
    sender: MessageSender,
    threads: Threads,
    handler: Option<Arc<dyn Handler>>,
    pool: Arc<BufferPool>,
    ids: MessageIds,
    /// Starts every nonce of ours, so that we know one when it comes back.
    nonce_prefix: String,

    sending: Table<SendingConnection<S::Stream>>,
    receiving: Table<ReceivingConnection<S::Stream>>,
    peers: Map<ConnectionManagerId, Peer>,
    dialects: Map<ConnectionManagerId, Dialect>,
    pending: Map<i32, Pending>,
    spools: Slab<Spooling>,

    /// Connections that may have more to read or write, though no new event will say so.
    readable: Vec<Key>,
    writable: Vec<Key>,
    /// Connections that wait for room to read ahead, in the order of their turns.
    hungry: VecDeque<Key>,
    read_buffer: Box<[u8]>,
    arrived: Vec<Arrived>,

    now: Instant,
    /// No deadline is earlier than this.
    alarm: Option<Instant>,
    timers: BTreeMap<(Instant, i32), Job>,
    last_traffic: Option<Instant>,
    /// Set by shutdown: when to stop even if acks are still due.
    stop_at: Option<Instant>,

    usage: Usage,
    /// Requests settled this turn, which the gate has yet to hear of.
    settled: Load,
    stats: NetStats,
}

impl<S: Sockets> Endpoint<S> {
    pub fn new(
        sockets: S,
        shared: Arc<Shared>,
        threads: Threads,
        ids: MessageIds,
        now: Instant,
    ) -> Self {
        Self {
            sockets,
            sender: MessageSender::new(Arc::clone(&shared)),
            threads,
            handler: None,
            pool: Arc::clone(&shared.pool),
            ids,
            nonce_prefix: sasl::fresh_nonce()[..12].to_owned(),
            sending: Table::for_sending(),
            receiving: Table::for_receiving(),
            peers: Map::default(),
            dialects: Map::default(),
            pending: Map::default(),
            spools: Slab::new(),
            readable: Vec::new(),
            writable: Vec::new(),
            hungry: VecDeque::new(),
            read_buffer: vec![0; READ_BUFFER_SIZE].into(),
            arrived: Vec::new(),
            now,
            alarm: None,
            timers: BTreeMap::new(),
            last_traffic: None,
            stop_at: None,
            usage: Usage::default(),
            settled: Load::default(),
            stats: NetStats::default(),
            shared,
        }
    }

    pub fn sockets(&self) -> &S {
        &self.sockets
    }

    pub fn set_time(&mut self, now: Instant) {
        self.now = now;
    }

    pub fn handle_event(&mut self, key: Key, readiness: Readiness) {
        if key.is_sending() {
            self.handle_sending_event(key, readiness);
        } else if let Some(connection) = self.receiving.get_mut(key) {
            connection.may_have_ended |= readiness.closed;
            self.schedule_read(key);
        }
    }

    pub fn handle_command(&mut self, command: Command) {
        match command {
            Command::Send(request) => self.send_request(request),
            Command::Answer(ticket, answer) => self.handle_answer(ticket, answer),
            Command::Handled(ticket) => self.handle_returned(ticket),
            Command::Fed { connection, message_id, piece } => {
                self.handle_fed(connection, message_id, piece);
            }
            Command::Spooled { slot, bytes, sink } => self.handle_spooled(slot, bytes, sink),
            Command::SetHandler(handler) => self.handler = Some(handler),
            Command::SetDialect(peer, dialect) => drop(self.dialects.insert(peer, dialect)),
            Command::After(delay, job) => {
                drop(self.timers.insert((self.after(delay), self.ids.issue()), job));
            }
            Command::RunOnWorker(job) => self.threads.workers.run(job),
            Command::PublishStats(published) => {
                self.publish_stats();
                published.settle(Ok(()));
            }
            Command::Shutdown => self.begin_shutdown(),
        }
    }

    /// Gives each connection that is ready one bounded turn, then meets the deadlines that are due.
    pub fn work(&mut self) {
        let traffic = (self.stats.bytes_sent, self.stats.bytes_received);
        self.take_turns(|endpoint| &mut endpoint.readable, Self::read);
        self.take_turns(|endpoint| &mut endpoint.writable, Self::write);
        if traffic != (self.stats.bytes_sent, self.stats.bytes_received) {
            self.note_traffic();
        }
        self.meet_deadlines();
        self.shared.gate.leave(std::mem::take(&mut self.settled));
    }

    /// Whether [`work`](Self::work) must be called again before sleeping.
    pub fn has_work(&self) -> bool {
        !self.readable.is_empty() || !self.writable.is_empty()
    }

    /// Keys that are queued meanwhile wait for the next round.
    fn take_turns(&mut self, queue: fn(&mut Self) -> &mut Vec<Key>, turn: fn(&mut Self, Key)) {
        let count = queue(self).len();
        for index in 0..count {
            let key = queue(self)[index];
            turn(self, key);
        }
        queue(self).drain(..count);
    }

    fn limits(&self) -> &Limits {
        &self.shared.config.limits
    }

    fn publish_stats(&self) {
        *self.shared.stats.lock() = NetStats {
            sending_connections: self.sending.len(),
            receiving_connections: self.receiving.len(),
            peers: self.peers.len(),
            pending_requests: self.pending.len(),
            partial_messages: self.usage.partial_messages,
            transit_bytes: self.usage.transit(),
            queued_reply_bytes: self.usage.reply_bytes,
            pooled_bytes: self.pool.bytes(),
            ..self.stats
        };
    }
}

impl<S: Sockets> Drop for Endpoint<S> {
    fn drop(&mut self) {
        self.begin_shutdown();
        self.pool.trim();
        self.publish_stats();
    }
}
