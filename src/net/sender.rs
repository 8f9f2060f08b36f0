//! The sending side of a connection manager, as a handle.

use std::fmt;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::command::{Command, Outbound, Shared};
use super::gate::WhenFull;
use super::workers::is_loop_thread;
use super::{
    Body, ConnectionManagerId, Lent, MessageStatus, NetConfig, NetError, NetStats, Promise,
    Resolver,
};
use crate::buffer::BufferPool;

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
    when_full: WhenFull,
}

impl MessageSender {
    pub(in crate::net) fn new(shared: Arc<Shared>) -> Self {
        Self { ack_timeout: shared.config.ack_timeout, when_full: WhenFull::Wait, shared }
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
        self.send_then(peer, body.into(), None, |outcome, _| resolver.settle(outcome));
        status
    }

    /// Like [`send_message_reliably`](Self::send_message_reliably), for an ack that is too large to
    /// hold. Its body is written to `sink` as it arrives, off the loop, and the promise gives `sink`
    /// back. While `sink` is slow, nothing else is read from this peer.
    pub fn send_message_into<W: Write + Send + 'static>(
        &self,
        peer: ConnectionManagerId,
        body: impl Into<Body>,
        sink: W,
    ) -> Promise<W, NetError> {
        let (lent, sink) = Lent::new(sink);
        let (resolver, promise) = self.promise();
        self.send_then(peer, body.into(), Some(sink), |outcome, _| {
            resolver.settle(outcome.map(|_| lent.take_back()));
        });
        promise
    }

    /// The manager's counters. They include the effects of every promise that has been settled.
    pub fn stats(&self) -> NetStats {
        let (resolver, published) = self.promise();
        self.shared.command(Command::PublishStats(resolver));
        // After shutdown, and on the loop itself, the figures last published have to do.
        let _ = published.wait();
        *self.shared.stats.lock()
    }

    /// `completion` usually runs on the loop, so it must not block.
    pub(crate) fn send_then(
        &self,
        peer: ConnectionManagerId,
        body: Body,
        sink: Option<Box<dyn Write + Send>>,
        completion: impl FnOnce(Result<Bytes, NetError>, &Self) + Send + 'static,
    ) {
        let limits = &self.config().limits;
        let (size, limit) = (body.len(), limits.largest_message());
        if size > limit as u64 {
            return completion(Err(NetError::TooLarge { size, limit }), self);
        }
        let must_not_wait = self.when_full == WhenFull::Wait && is_loop_thread();
        let when_full = if must_not_wait { WhenFull::Refuse } else { self.when_full };
        if let Err(error) = self.shared.gate.enter(size as usize, limits, when_full) {
            return completion(Err(error), self);
        }
        let completion = Box::new(completion);
        self.shared.command(Command::Send(Outbound {
            peer,
            body,
            timeout: self.ack_timeout,
            sink,
            completion,
        }));
    }

    /// The same sender for retries and replicas, which neither wait for room nor fail for lack of it.
    pub(crate) fn for_follow_ups(self) -> Self {
        Self { when_full: WhenFull::Exceed, ..self }
    }

    pub(crate) fn ack_timeout(&self) -> Duration {
        self.ack_timeout
    }

    pub(crate) fn pool(&self) -> &Arc<BufferPool> {
        &self.shared.pool
    }

    pub(crate) fn config(&self) -> &NetConfig {
        &self.shared.config
    }

    pub(crate) fn promise<T, E: From<NetError>>(&self) -> (Resolver<T, E>, Promise<T, E>) {
        Promise::new(self.config().spin)
    }

    /// Runs `job` on the loop after `delay`, so it must not block. Shutdown drops it.
    pub(crate) fn after(&self, delay: Duration, job: impl FnOnce() + Send + 'static) {
        self.shared.command(Command::After(delay, Box::new(job)));
    }

    /// Runs `job` on a worker. Shutdown may drop it.
    pub(crate) fn run_on_worker(&self, job: impl FnOnce() + Send + 'static) {
        self.shared.command(Command::RunOnWorker(Box::new(job)));
    }
}

impl fmt::Debug for MessageSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MessageSender")
            .field("listen", &self.config().listen)
            .finish_non_exhaustive()
    }
}
