//! Starting, using and stopping the transport.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use bytes::Bytes;
use log::error;
use parking_lot::Mutex;

use super::command::{Command, Shared};
use super::encryption::Encryptor;
use super::endpoint::Endpoint;
use super::handler::Callback;
use super::{
    Body, ConnectionManagerId, Handler, MessageSender, MessageStatus, NetConfig, NetError,
    NetStats, Refusal, Request,
};
use crate::budget::Budget;
use crate::buffer::BufferPool;
use crate::reactor::EventLoop;
use crate::threads::{EngineValue, SHUTDOWN_PATIENCE, Threads, become_loop_thread, is_loop_thread};
use crate::wire::{Dialect, MessageIds};

/// Sends messages to other nodes, matches their acks to promises, and hands their requests to a
/// callback. One thread does all its socket work. Dropping it shuts it down.
///
/// ```
/// use blockwire::{ConnectionManager, NetConfig};
///
/// let server = ConnectionManager::start(NetConfig::default())?;
/// server.on_receive_message(|request| Ok(request.body.to_ascii_uppercase()));
///
/// let client = ConnectionManager::start(NetConfig::default())?;
/// let status = client.send_message_reliably(server.id(), "hello");
/// assert_eq!(status.wait()?, "HELLO");
/// # Ok::<(), blockwire::NetError>(())
/// ```
#[derive(Debug)]
pub struct ConnectionManager {
    sender: MessageSender,
    loop_thread: Mutex<Option<JoinHandle<()>>>,
}

impl ConnectionManager {
    /// Listens, and starts the loop. The other threads start when there is work for them.
    pub fn start(config: NetConfig) -> Result<Self, NetError> {
        let threads = Threads::new(config.workers, usize::MAX);
        let budget = Budget::new(None, config.limits.transit_bytes);
        let pool = BufferPool::new(budget.requests.clone());
        Self::start_within(config, budget, pool, threads)
    }

    pub(crate) fn start_within(
        config: NetConfig,
        budget: Arc<Budget>,
        pool: Arc<BufferPool>,
        threads: Threads,
    ) -> Result<Self, NetError> {
        let (addr, secret, certificates) =
            (config.listen, config.secret.as_ref(), config.certificates.as_ref());
        if !addr.ip().to_canonical().is_loopback()
            && secret.is_none()
            && certificates.is_none()
            && !config.insecure
        {
            return Err(NetError::Exposed { addr });
        }
        let encryptor = Encryptor::new(config.encryption, secret, certificates)
            .map_err(NetError::Certificate)?;
        if encryptor.is_required_with(addr.ip()) && !encryptor.is_possible() {
            return Err(NetError::NoTls);
        }
        Self::listen(config, encryptor, budget, pool, threads)
            .map_err(|cause| NetError::Listen { addr, cause: cause.into() })
    }

    fn listen(
        mut config: NetConfig,
        encryptor: Encryptor,
        budget: Arc<Budget>,
        pool: Arc<BufferPool>,
        threads: Threads,
    ) -> io::Result<Self> {
        let event_loop = EventLoop::listen(config.listen)?;
        config.listen = event_loop.local_addr()?;
        let (dead_after, spin, engine) =
            (config.stall_timeout, config.spin, threads.engine.clone());
        let shared = Shared::new(config, encryptor, budget, pool, threads, event_loop.mailbox());
        let sender = MessageSender::new(Arc::clone(&shared));
        // A late ack for an earlier process on this port must not match one of our requests.
        let ids = MessageIds::after(fastrand::i32(1..1 << 30));
        let loop_thread =
            thread::Builder::new().name("blockwire-loop".to_owned()).spawn(move || {
                become_loop_thread(move |code| engine.run(code));
                event_loop
                    .run(dead_after, spin, |dialler| {
                        Endpoint::new(shared, dialler, ids, Instant::now())
                    })
                    .unwrap_or_else(|cause| {
                        error!("the event loop cannot poll, and stops: {cause}");
                    });
            })?;
        Ok(Self { sender, loop_thread: Mutex::new(Some(loop_thread)) })
    }

    /// The address that peers send to. Under a wildcard listener, this is its loopback address.
    pub fn id(&self) -> ConnectionManagerId {
        self.local_addr().into()
    }

    /// The address that the listener is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.sender.config().listen
    }

    /// A handle for sending, to keep in handlers and other threads.
    pub fn sender(&self) -> MessageSender {
        self.sender.clone()
    }

    /// See [`MessageSender::send_message_reliably`].
    pub fn send_message_reliably(
        &self,
        peer: ConnectionManagerId,
        body: impl Into<Body>,
    ) -> MessageStatus {
        self.sender.send_message_reliably(peer, body)
    }

    /// Sends a request and waits for its ack.
    pub fn send_message_reliably_sync(
        &self,
        peer: ConnectionManagerId,
        body: impl Into<Body>,
    ) -> Result<Bytes, NetError> {
        self.send_message_reliably(peer, body).wait()
    }

    /// Has a handler thread call `callback` for each request. What it returns is the ack: `Ok(())` gives an
    /// empty one, and an error or a panic gives an error ack.
    ///
    /// Until there is a callback, requests that have a body are refused as [`NetError::Busy`].
    pub fn on_receive_message<B: Into<Body>>(
        &self,
        callback: impl Fn(Request) -> Result<B, Refusal> + Send + Sync + 'static,
    ) {
        self.set_handler(Callback(callback));
    }

    /// Like [`on_receive_message`](Self::on_receive_message), with a [`Handler`].
    pub fn set_handler(&self, handler: impl Handler) {
        self.sender.shared.mailbox.send(Command::SetHandler(EngineValue::new(Arc::new(handler))));
    }

    /// Speaks `dialect` on the connections that are dialled to `peer` from now on.
    pub fn set_dialect(&self, peer: ConnectionManagerId, dialect: Dialect) {
        self.sender.set_dialect(peer, dialect);
    }

    /// See [`MessageSender::stats`].
    pub fn stats(&self) -> NetStats {
        self.sender.stats()
    }

    /// Fails every open promise with [`NetError::Shutdown`], gives acks that are due a moment to go
    /// out, and ends every thread. A handler, callback, reader or writer that is still blocked after
    /// 2 s is left behind, and its thread ends when it returns.
    pub fn shutdown(&self) {
        self.sender.shared.mailbox.send(Command::Shutdown);
        if let Some(loop_thread) = { self.loop_thread.lock().take_if(|_| !is_loop_thread()) } {
            let _ = loop_thread.join();
            self.sender.threads().finish(Instant::now() + SHUTDOWN_PATIENCE);
        }
    }
}

impl Drop for ConnectionManager {
    fn drop(&mut self) {
        self.shutdown();
    }
}
