//! Starting, using and stopping the transport.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;

use bytes::Bytes;
use parking_lot::Mutex;

use super::command::Command;
use super::handler::Callback;
use super::workers::{Workers, is_loop_thread};
use super::{
    Body, ConnectionManagerId, Handler, MessageSender, MessageStatus, NetConfig, NetError,
    NetStats, Refusal, Request, event_loop,
};
use crate::wire::Dialect;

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
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl ConnectionManager {
    /// Listens, and starts the loop and the workers.
    pub fn start(config: NetConfig) -> Result<Self, NetError> {
        let addr = config.listen;
        if !addr.ip().to_canonical().is_loopback() && config.secret.is_none() && !config.insecure {
            return Err(NetError::Exposed { addr });
        }
        let (shared, threads) = event_loop::start(config)
            .map_err(|cause| NetError::Listen { addr, cause: cause.into() })?;
        Ok(Self { sender: MessageSender::new(shared), threads: Mutex::new(threads) })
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

    /// Has a worker call `callback` for each request. What it returns is the ack: `Ok(())` gives an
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
        self.sender.shared.command(Command::SetHandler(Arc::new(handler)));
    }

    /// Speaks `dialect` on the connections that are dialled to `peer` from now on.
    pub fn set_dialect(&self, peer: ConnectionManagerId, dialect: Dialect) {
        self.sender.shared.command(Command::SetDialect(peer, dialect));
    }

    /// See [`MessageSender::stats`].
    pub fn stats(&self) -> NetStats {
        self.sender.stats()
    }

    /// Fails every open promise with [`NetError::Shutdown`], gives acks that are due a moment to go
    /// out, and joins every thread. So it waits for handlers that are running.
    pub fn shutdown(&self) {
        self.sender.shared.command(Command::Shutdown);
        if !is_loop_thread() {
            let threads = std::mem::take(&mut *self.threads.lock());
            Workers::join(threads);
        }
    }
}

impl Drop for ConnectionManager {
    fn drop(&mut self) {
        self.shutdown();
    }
}
