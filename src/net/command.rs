//! How other threads reach the loop.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst, fence};
use std::time::Duration;

use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender, unbounded};
use parking_lot::Mutex;

use super::body::Feed;
use super::endpoint::Key;
use super::gate::Gate;
use super::handler::Ticket;
use super::sink::Sink;
use super::workers::Job;
use super::{
    Body, ConnectionManagerId, Handler, MessageSender, NetConfig, NetError, NetStats, Refusal,
    Resolver,
};
use crate::buffer::BufferPool;
use crate::wire::{Dialect, Parts};

const LARGEST_POOL: usize = 256 << 20;

/// Takes the outcome of a request, on the loop. It is dropped uncalled only at shutdown.
/// It is lent a sender, because keeping one would have two threads fight over its reference count.
pub(crate) type Completion = Box<dyn FnOnce(Result<Bytes, NetError>, &MessageSender) + Send>;

/// A request of ours.
pub(super) struct Outbound {
    pub peer: ConnectionManagerId,
    pub body: Body,
    pub timeout: Duration,
    /// If present, the ack's body is written here, and the completion gets an empty one.
    pub sink: Option<Box<dyn io::Write + Send>>,
    pub completion: Completion,
}

pub(super) enum Command {
    Send(Outbound),
    Answer(Ticket, Result<Body, Refusal>),
    /// The handler of this request has returned, whether or not it has answered.
    Handled(Ticket),
    /// An I/O thread has read the next piece of a streamed message.
    Fed {
        connection: Key,
        message_id: i32,
        piece: io::Result<(Parts, Feed)>,
    },
    /// An I/O thread has written `bytes` of a spooled message.
    Spooled {
        slot: usize,
        bytes: usize,
        sink: io::Result<Sink>,
    },
    SetHandler(Arc<dyn Handler>),
    SetDialect(ConnectionManagerId, Dialect),
    /// Runs a job that cannot block on the loop, after a delay.
    After(Duration, Job),
    RunOnWorker(Job),
    PublishStats(Resolver<(), NetError>),
    Shutdown,
}

/// What the loop shares with every handle to it.
pub(super) struct Shared {
    pub config: NetConfig,
    pub gate: Gate,
    pub pool: Arc<BufferPool>,
    pub stats: Mutex<NetStats>,
    /// Unbounded, since the gate and the serving limits bound everything that is sent.
    commands: Sender<Command>,
    wake: Box<dyn Fn() + Send + Sync>,
    asleep: AtomicBool,
}

impl Shared {
    pub fn new(
        config: NetConfig,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> (Arc<Self>, Receiver<Command>) {
        let (commands, receiver) = unbounded();
        let gate = Gate::open();
        let stats = Mutex::default();
        let asleep = AtomicBool::new(false);
        let pool = BufferPool::new((config.limits.transit() / 4).min(LARGEST_POOL));
        (
            Arc::new(Self { config, gate, pool, stats, commands, wake: Box::new(wake), asleep }),
            receiver,
        )
    }

    /// Queues first and wakes second. After shutdown the command is dropped, which settles its promise.
    pub fn command(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            fence(SeqCst);
            if self.asleep.load(SeqCst) && self.asleep.swap(false, SeqCst) {
                (self.wake)();
            }
        }
    }

    /// Runs `sleep` unless a command is waiting. Any command that comes later interrupts it.
    pub fn sleep_unless_commanded<T>(&self, sleep: impl FnOnce() -> T) -> Option<T> {
        self.asleep.store(true, SeqCst);
        fence(SeqCst);
        let outcome = self.commands.is_empty().then(sleep);
        self.asleep.store(false, SeqCst);
        outcome
    }
}
