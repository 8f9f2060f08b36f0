//! What other threads share with the loop, and what they ask of it.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use super::admission::{Running, Ticket};
use super::body::Feed;
use super::encryption::Encryptor;
use super::gate::Gate;
use super::route::Route;
use super::spooler::Spooler;
use super::{Body, ConnectionManagerId, Handler, NetConfig, NetError, NetStats, Refusal, Resolver};
use crate::budget::Budget;
use crate::buffer::BufferPool;
use crate::reactor::{Key, Mailbox};
use crate::threads::{EngineValue, Job, Threads};
use crate::wire::{Dialect, Parts, sasl};

pub(super) struct Shared {
    pub config: NetConfig,
    /// Random, and the same for as long as the node lives. An address is only a way to reach it.
    pub node_id: String,
    pub encryptor: Arc<Encryptor>,
    pub budget: Arc<Budget>,
    pub pool: Arc<BufferPool>,
    pub threads: Threads,
    pub gate: Gate,
    /// The gate and the budget bound the commands that can wait here.
    pub mailbox: Arc<Mailbox<Command>>,
    pub stats: Mutex<NetStats>,
}

impl Shared {
    pub fn new(
        config: NetConfig,
        encryptor: Encryptor,
        budget: Arc<Budget>,
        pool: Arc<BufferPool>,
        threads: Threads,
        mailbox: Arc<Mailbox<Command>>,
    ) -> Arc<Self> {
        let gate = Gate::new(&config.limits);
        Arc::new(Self {
            config,
            node_id: sasl::fresh_nonce(),
            encryptor: Arc::new(encryptor),
            budget,
            pool,
            threads,
            gate,
            mailbox,
            stats: Mutex::default(),
        })
    }
}

/// After shutdown a command is dropped, which settles its promise.
pub(super) enum Command {
    Send(Outbound),
    Answer(Ticket, Result<Body, Refusal>),
    /// Whether the peer is to be told each second that this request of its is being worked on.
    Working(Route, i32, bool),
    /// A handler has returned, whether or not it has answered.
    Handled(Running),
    /// The next piece of a streamed message has been read.
    Fed {
        connection: Key,
        message_id: i32,
        piece: io::Result<(Parts, Feed)>,
    },
    /// The whole ack of this request has been written to its sink, or cannot be.
    AckWritten(i32, io::Result<()>),
    /// A piece from this peer has been written to its sink, so reading may go on.
    Nudge(Route),
    /// Some calls have been cancelled.
    DropCancelled,
    SetHandler(EngineValue<Arc<dyn Handler>>),
    SetDialect(ConnectionManagerId, Dialect),
    /// Runs a job that cannot block on the loop, after a delay.
    After(Duration, Job),
    PublishStats(Resolver<(), NetError>),
    Shutdown,
}

/// A request of ours.
pub(super) struct Outbound {
    pub peer: ConnectionManagerId,
    pub body: Body,
    pub timeout: Duration,
    pub silence_limit: Option<Duration>,
    pub target: AckTarget,
    pub is_cancelled: Option<Arc<AtomicBool>>,
    pub completion: Completion,
}

/// Where the body of an ack goes.
pub(super) enum AckTarget {
    /// Into memory that the caller asked for, and so accounts for.
    Caller { aligned_at: usize },
    /// Into memory that counts as a request's does.
    Budget,
    /// To a writer. The completion gets an empty body.
    Sink(Spooler<dyn Write + Send>),
}

/// Takes the outcome of a request, on the loop. It is dropped uncalled only at shutdown. It is
/// lent the shared state, because keeping that would have two threads fight over a reference count.
pub(super) type Completion = Box<dyn FnOnce(Result<Bytes, NetError>, &Arc<Shared>) + Send>;
