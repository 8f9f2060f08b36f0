//! The sending side of a connection manager, as a handle.

use std::fmt;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use super::command::{AckTarget, Command, Outbound, Shared};
use super::gate::WhenFull;
use super::spooler::Spooler;
use super::{
    Body, ConnectionManagerId, MessageStatus, NetConfig, NetError, NetStats, Promise, Resolver,
};
use crate::budget::Budget;
use crate::threads::{Threads, as_engine_code, is_loop_thread};
use crate::wire::Dialect;

/// Sends through a [`ConnectionManager`](super::ConnectionManager). It is cheap to clone and does
/// not keep the manager running, so a handler may hold one.
///
/// ```
/// use std::time::Duration;
///
/// let manager = blockwire::ConnectionManager::start(Default::default())?;
/// manager.on_receive_message(|request| Ok(request.body));
/// let hasty = manager.sender().with_ack_timeout(Duration::from_secs(5)).non_blocking();
/// assert_eq!(hasty.send_message_reliably(manager.id(), "echo").wait()?, "echo");
/// assert_eq!(hasty.send_message_into(manager.id(), "echo", Vec::new()).wait()?, b"echo");
/// # Ok::<(), blockwire::NetError>(())
/// ```
#[derive(Clone)]
pub struct MessageSender {
    pub(super) shared: Arc<Shared>,
    ack_timeout: Duration,
    silence_limit: Option<Duration>,
    when_full: WhenFull,
    is_cancelled: Option<Arc<AtomicBool>>,
}

impl MessageSender {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self {
            ack_timeout: shared.config.ack_timeout,
            silence_limit: None,
            when_full: WhenFull::Wait,
            is_cancelled: None,
            shared,
        }
    }

    /// The same sender with another [`ack_timeout`](NetConfig::ack_timeout).
    #[must_use]
    pub fn with_ack_timeout(self, ack_timeout: Duration) -> Self {
        Self { ack_timeout, ..self }
    }

    /// The same sender, failing with [`NetError::QueueFull`] where it would wait for room.
    #[must_use]
    pub fn non_blocking(self) -> Self {
        Self { when_full: WhenFull::Refuse, ..self }
    }

    /// Queues a request, and returns the promise of its ack. It blocks only while
    /// [too many requests](super::Limits::pending_requests) are waiting for theirs.
    pub fn send_message_reliably(
        &self,
        peer: ConnectionManagerId,
        body: impl Into<Body>,
    ) -> MessageStatus {
        let (resolver, status) = self.promise();
        self.send_then(peer, body.into(), AckUse::Held { aligned_at: 0 }, |outcome, _| {
            resolver.settle(outcome);
        });
        status
    }

    /// Like [`send_message_reliably`](Self::send_message_reliably), for an ack that is too large to
    /// hold. Its body is written to `sink` as it arrives, off the loop, and the promise gives `sink`
    /// back. While `sink` is slow, nothing else is read from a peer that is Spark.
    pub fn send_message_into<W: Write + Send + 'static>(
        &self,
        peer: ConnectionManagerId,
        body: impl Into<Body>,
        sink: W,
    ) -> Promise<W, NetError> {
        let (lent, sink) = Lent::new(sink);
        let (resolver, promise) = self.promise();
        let settle =
            as_engine_code(|ack: Result<_, _>| resolver.settle(ack.map(|_| lent.take_back())));
        self.send_then(peer, body.into(), sink, |ack, _| settle(ack));
        promise
    }

    /// The manager's counters. They include the effects of every promise that has been settled.
    pub fn stats(&self) -> NetStats {
        let (resolver, published) = self.promise();
        self.shared.mailbox.send(Command::PublishStats(resolver));
        // After shutdown, and on the loop itself, the figures last published have to do.
        let _ = published.wait();
        *self.shared.stats.lock()
    }

    /// `completion` usually runs on the loop, so it must not block. It can make a sender for follow-ups.
    pub(crate) fn send_then(
        &self,
        peer: ConnectionManagerId,
        body: Body,
        ack_use: AckUse,
        completion: impl FnOnce(Result<Bytes, NetError>, &dyn Fn() -> Self) + Send + 'static,
    ) {
        let (timeout, silence_limit, is_cancelled) =
            (self.ack_timeout, self.silence_limit, self.is_cancelled.clone());
        let completion = move |ack, shared: &Arc<Shared>| {
            completion(ack, &|| Self {
                shared: Arc::clone(shared),
                ack_timeout: timeout,
                silence_limit,
                when_full: WhenFull::Exceed,
                is_cancelled: is_cancelled.clone(),
            });
        };
        let target = match ack_use {
            AckUse::Held { aligned_at } => AckTarget::Caller { aligned_at },
            AckUse::Incidental => AckTarget::Budget,
            AckUse::Written(sink) => {
                AckTarget::Sink(Spooler::new(self.threads().engine.clone(), sink))
            }
        };
        let (size, limit) = (body.len(), self.config().limits.largest_message(true));
        if size > limit as u64 {
            return completion(Err(NetError::TooLarge { size, limit }), &self.shared);
        }
        let must_not_wait = self.when_full == WhenFull::Wait && is_loop_thread();
        let when_full = if must_not_wait { WhenFull::Refuse } else { self.when_full };
        if let Err(error) = self.shared.gate.enter(peer, body.held_len(), when_full) {
            return completion(Err(error), &self.shared);
        }
        let (completion, is_cancelled) = (Box::new(completion), self.is_cancelled.clone());
        self.shared.mailbox.send(Command::Send(Outbound {
            peer,
            body,
            timeout,
            silence_limit,
            target,
            is_cancelled,
            completion,
        }));
    }

    /// Blocks while a request of `size` bytes would have to, except on the loop.
    pub(crate) fn wait_for_room(&self, size: usize) {
        if !is_loop_thread() {
            self.shared.gate.wait_for_room(size);
        }
    }

    /// The same sender for retries and replicas, which neither wait for room nor fail for lack of it.
    pub(crate) fn for_follow_ups(self) -> Self {
        Self { when_full: WhenFull::Exceed, ..self }
    }

    /// The same sender, whose requests also fail once nothing has come from their peer for `limit`.
    pub(crate) fn with_silence_limit(self, silence_limit: Option<Duration>) -> Self {
        Self { silence_limit, ..self }
    }

    /// The same sender, whose requests and their follow-ups end when the guard is dropped.
    pub(crate) fn cancellable(self) -> (Self, CancelOnDrop) {
        let sender = Self { is_cancelled: Some(Arc::default()), ..self };
        (sender.clone(), CancelOnDrop(sender))
    }

    pub(crate) fn set_dialect(&self, peer: ConnectionManagerId, dialect: Dialect) {
        self.shared.mailbox.send(Command::SetDialect(peer, dialect));
    }

    pub(crate) fn ack_timeout(&self) -> Duration {
        self.ack_timeout
    }

    pub(crate) fn node_id(&self) -> &str {
        &self.shared.node_id
    }

    pub(crate) fn budget(&self) -> &Arc<Budget> {
        &self.shared.budget
    }

    pub(crate) fn threads(&self) -> &Threads {
        &self.shared.threads
    }

    pub(crate) fn config(&self) -> &NetConfig {
        &self.shared.config
    }

    pub(crate) fn promise<T, E: From<NetError>>(&self) -> (Resolver<T, E>, Promise<T, E>) {
        Promise::new(self.config().spin)
    }

    /// Runs `job` on the loop after `delay`, so it must not block. Shutdown drops it.
    pub(crate) fn after(&self, delay: Duration, job: impl FnOnce() + Send + 'static) {
        self.shared.mailbox.send(Command::After(delay, Box::new(job)));
    }
}

impl fmt::Debug for MessageSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MessageSender")
            .field("listen", &self.config().listen)
            .finish_non_exhaustive()
    }
}

pub(crate) struct CancelOnDrop(MessageSender);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        // Each open call holds the flag, so with no other holder the loop has nothing to look for.
        if let Some(is_cancelled) = &self.0.is_cancelled
            && Arc::strong_count(is_cancelled) > 1
        {
            is_cancelled.store(true, Relaxed);
            self.0.shared.mailbox.send(Command::DropCancelled);
        }
    }
}

/// What the body of an ack is for.
pub(crate) enum AckUse {
    /// It is what the caller asked for, and so the caller's memory. Its byte at that offset is aligned.
    Held {
        aligned_at: usize,
    },
    /// It should be next to nothing, so a large one counts in the budget.
    Incidental,
    Written(Box<dyn Write + Send>),
}

/// A writer that an ack is streamed to, and that its owner takes back once the ack is whole.
pub(crate) struct Lent<W>(Arc<Mutex<Option<W>>>);

impl<W: Write + Send + 'static> Lent<W> {
    pub fn new(writer: W) -> (Self, AckUse) {
        let shared = Arc::new(Mutex::new(Some(writer)));
        (Self(Arc::clone(&shared)), AckUse::Written(Box::new(Self(shared))))
    }

    /// Call this only after success. After a failure, a write may still be in progress.
    pub fn take_back(self) -> W {
        self.0.lock().take().expect("only the owner takes it, once")
    }
}

impl<W: Write> Write for Lent<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().as_mut().map_or(Ok(0), |writer| writer.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
