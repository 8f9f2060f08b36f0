//! Accepting connections, also when descriptors run out.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use log::warn;
use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};
use socket2::{Domain, Socket, Type};

/// mio's own `bind` fixes the backlog at 128. The kernel lowers this to its limit.
const BACKLOG: i32 = 65_535;
const RETRY_AFTER: Duration = Duration::from_millis(50);

pub(super) struct Listener {
    socket: TcpListener,
    /// When to call `accept` next, or `None` to wait for an event.
    due: Option<Instant>,
    failing: bool,
}

impl Listener {
    pub fn bind(addr: SocketAddr, registry: &Registry, token: Token) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(addr), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        if addr.is_ipv6() && addr.ip().is_unspecified() {
            socket.set_only_v6(false)?;
        }
        socket.set_nonblocking(true)?;
        socket.bind(&addr.into())?;
        socket.listen(BACKLOG)?;
        let mut socket = TcpListener::from_std(socket.into());
        registry.register(&mut socket, token, Interest::READABLE)?;
        Ok(Self { socket, due: None, failing: false })
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn on_event(&mut self, now: Instant) {
        self.due = Some(now);
    }

    pub fn accept(&mut self, now: Instant) -> Option<(TcpStream, SocketAddr)> {
        while self.due.is_some_and(|due| due <= now) {
            match self.socket.accept() {
                Ok(accepted) => return Some(accepted),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    (self.due, self.failing) = (None, false);
                }
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::Interrupted | io::ErrorKind::ConnectionAborted
                    ) => {}
                // The connection stays queued: trying again at once would spin, and no new event need come.
                Err(error) => {
                    if !std::mem::replace(&mut self.failing, true) {
                        warn!("cannot accept connections for now: {error}");
                    }
                    self.due = Some(now + RETRY_AFTER);
                }
            }
        }
        None
    }
}
