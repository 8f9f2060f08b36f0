//! A result that comes later.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use bytes::Bytes;
use parking_lot::Mutex;

use super::NetError;
use crate::threads::{as_engine_code, catch_panic, is_loop_thread, spin};

/// The promise of a request's ack. It holds the ack's body.
pub type MessageStatus = Promise<Bytes, NetError>;

/// A result that is settled exactly once. Wait for it, await it, or give it a callback.
/// Dropping it does not cancel the work.
///
/// ```
/// # use std::time::Duration;
/// # let manager = blockwire::ConnectionManager::start(Default::default())?;
/// # manager.on_receive_message(|_| Ok("pong"));
/// let status = manager.send_message_reliably(manager.id(), "ping");
/// let ack = match status.wait_timeout(Duration::from_millis(10)) {
///     Ok(settled) => settled?,
///     Err(still_open) => still_open.wait()?,
/// };
/// assert_eq!(ack, "pong");
/// # Ok::<(), blockwire::NetError>(())
/// ```
#[must_use = "a failure goes unnoticed unless the promise is waited for or given a callback"]
pub struct Promise<T, E> {
    slot: Arc<Slot<Result<T, E>>>,
    spin: Duration,
}

/// The settling end. Dropping it settles the promise with [`NetError::Shutdown`].
pub(crate) struct Resolver<T, E: From<NetError>>(Option<Arc<Slot<Result<T, E>>>>);

struct Slot<V> {
    /// Lets a waiter poll without the lock.
    settled: AtomicBool,
    state: Mutex<State<V>>,
}

enum State<V> {
    Open,
    Awaited(Waker),
    Chained(Box<dyn FnOnce(V) + Send>),
    Settled(V),
}

impl<T, E: From<NetError>> Promise<T, E> {
    /// An open promise whose waiters poll for `spin` before they sleep.
    pub(crate) fn new(spin: Duration) -> (Resolver<T, E>, Self) {
        let slot =
            Arc::new(Slot { settled: AtomicBool::new(false), state: Mutex::new(State::Open) });
        (Resolver(Some(Arc::clone(&slot))), Self { slot, spin })
    }

    pub(crate) fn settled(outcome: Result<T, E>) -> Self {
        let (resolver, promise) = Self::new(Duration::ZERO);
        resolver.settle(outcome);
        promise
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_settled(&self) -> bool {
        self.slot.settled.load(Ordering::Acquire)
    }

    /// Blocks until the promise is settled. On an event loop's thread, that is an error.
    pub fn wait(self) -> Result<T, E> {
        self.wait_until(None).unwrap_or_else(|_| unreachable!("there was no deadline"))
    }

    /// Like [`wait`](Self::wait), but gives the promise back if it is still open after `timeout`.
    pub fn wait_timeout(self, timeout: Duration) -> Result<Result<T, E>, Self> {
        self.wait_until(Instant::now().checked_add(timeout))
    }

    /// Calls `callback` with the result: on a thread kept for the engine's code, where it may block,
    /// or right here if it is already settled.
    ///
    /// ```
    /// # let manager = blockwire::ConnectionManager::start(Default::default())?;
    /// # manager.on_receive_message(|_| Ok("pong"));
    /// let (results, result) = std::sync::mpsc::channel();
    /// let status = manager.send_message_reliably(manager.id(), "ping");
    /// status.on_complete(move |ack| results.send(ack).unwrap());
    /// assert_eq!(result.recv().unwrap()?, "pong");
    /// # Ok::<(), blockwire::NetError>(())
    /// ```
    pub fn on_complete(self, callback: impl FnOnce(Result<T, E>) + Send + 'static)
    where
        T: Send + 'static,
        E: Send + 'static,
    {
        if self.is_settled() && !is_loop_thread() {
            self.then(callback);
        } else {
            self.then(as_engine_code(callback));
        }
    }

    /// Like [`on_complete`](Self::on_complete), but `step` runs on the thread that settles the
    /// promise, which is usually the event loop. That saves two thread switches, and means that it
    /// must never block. A request that it sends fails with `QueueFull` rather than wait for room.
    pub fn on_complete_inline(self, step: impl FnOnce(Result<T, E>) + Send + 'static) {
        self.then(step);
    }

    pub(crate) fn then(self, step: impl FnOnce(Result<T, E>) + Send + 'static) {
        let mut state = self.slot.state.lock();
        match mem::replace(&mut *state, State::Open) {
            State::Settled(outcome) => {
                drop(state);
                step(outcome);
            }
            _ => *state = State::Chained(Box::new(step)),
        }
    }

    fn wait_until(mut self, deadline: Option<Instant>) -> Result<Result<T, E>, Self> {
        if !self.is_settled() && is_loop_thread() {
            return Ok(Err(NetError::WaitOnLoop.into()));
        }
        let settled = self.is_settled() || spin(self.spin, || self.is_settled());
        let waker = if settled {
            Waker::noop().clone()
        } else {
            Arc::new(Unparker(thread::current())).into()
        };
        loop {
            if let Poll::Ready(outcome) = Pin::new(&mut self).poll(&mut Context::from_waker(&waker))
            {
                return Ok(outcome);
            }
            match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
                None => thread::park(),
                Some(Duration::ZERO) => return Err(self),
                Some(left) => thread::park_timeout(left),
            }
        }
    }
}

impl<T, E> Future for Promise<T, E> {
    type Output = Result<T, E>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.slot.state.lock();
        if let State::Settled(outcome) = mem::replace(&mut *state, State::Open) {
            return Poll::Ready(outcome);
        }
        *state = State::Awaited(context.waker().clone());
        Poll::Pending
    }
}

impl<T, E: From<NetError>> fmt::Debug for Promise<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Promise").field("settled", &self.is_settled()).finish()
    }
}

impl<T, E: From<NetError>> Resolver<T, E> {
    pub fn settle(mut self, outcome: Result<T, E>) {
        if let Some(slot) = self.0.take() {
            slot.settle(outcome);
        }
    }
}

impl<T, E: From<NetError>> Drop for Resolver<T, E> {
    fn drop(&mut self) {
        if let Some(slot) = self.0.take() {
            slot.settle(Err(NetError::Shutdown.into()));
        }
    }
}

impl<V> Slot<V> {
    fn settle(&self, outcome: V) {
        let mut state = self.state.lock();
        match mem::replace(&mut *state, State::Open) {
            State::Chained(step) => {
                drop(state);
                // The step and the waker may be the engine's, and the loop must outlive their panics.
                let _ = catch_panic(|| step(outcome));
            }
            before => {
                *state = State::Settled(outcome);
                drop(state);
                self.settled.store(true, Ordering::Release);
                if let State::Awaited(waker) = before {
                    let _ = catch_panic(|| waker.wake());
                }
            }
        }
    }
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
