//! TCP sockets, as the endpoint sees them.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use rustix::io::Errno;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::endpoint::{Key, Sockets, Stream};
use super::{Link, NetConfig, Tap};

pub(super) struct TcpSockets {
    registry: Registry,
    tap: Option<Arc<dyn Tap>>,
    stall_timeout: Duration,
}

pub(super) struct TcpSocket {
    stream: TcpStream,
    link: Link,
    local: SocketAddr,
    tap: Option<Arc<dyn Tap>>,
    tap_opened: bool,
}

impl TcpSockets {
    pub fn new(registry: Registry, config: &NetConfig) -> Self {
        // The kernel rejects times outside this range.
        let stall_timeout =
            config.stall_timeout.clamp(Duration::from_secs(1), Duration::from_secs(7200));
        Self { registry, tap: config.tap.clone(), stall_timeout }
    }

    pub fn accepted(&self, stream: TcpStream, remote: SocketAddr) -> io::Result<TcpSocket> {
        let local = canonical(stream.local_addr()?);
        self.wrap(stream, Link { from: canonical(remote), to: local }, local)
    }

    fn wrap(&self, stream: TcpStream, link: Link, local: SocketAddr) -> io::Result<TcpSocket> {
        // A host that vanishes sends no FIN, so the kernel has to notice on idle connections.
        let socket = SockRef::from(&stream);
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(self.stall_timeout))?;
        #[cfg(target_os = "linux")]
        socket.set_tcp_user_timeout(Some(self.stall_timeout))?;
        Ok(TcpSocket { stream, link, local, tap: self.tap.clone(), tap_opened: false })
    }
}

impl Sockets for TcpSockets {
    type Stream = TcpSocket;

    fn dial(&mut self, from: IpAddr, to: SocketAddr) -> io::Result<TcpSocket> {
        let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        // Within one machine nothing can be congested, and pacing such as BBR's only costs timers.
        #[cfg(target_os = "linux")]
        if to.ip().is_loopback() {
            let _ = socket.set_tcp_congestion(b"reno");
        }
        // Binding takes a port for this socket alone, so it is left out where it changes nothing.
        let kernel_picks_it =
            from.is_unspecified() || (from == Ipv4Addr::LOCALHOST && to.ip().is_loopback());
        if !kernel_picks_it {
            socket.bind(&SocketAddr::new(from, 0).into())?;
        }
        match socket.connect(&to.into()) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => {
                return Err(error);
            }
            _ => {}
        }
        let stream = TcpStream::from_std(socket.into());
        let local = stream.local_addr()?;
        self.wrap(stream, Link { from: local, to }, local)
    }

    fn watch(&mut self, socket: &mut TcpSocket, key: Key) -> io::Result<()> {
        // A sending socket is read too, which is how its end is noticed.
        let interest = if key.is_sending() {
            Interest::READABLE | Interest::WRITABLE
        } else {
            Interest::READABLE
        };
        self.registry.register(&mut socket.stream, Token(key.0), interest)
    }
}

fn canonical(mut addr: SocketAddr) -> SocketAddr {
    addr.set_ip(addr.ip().to_canonical());
    addr
}

impl TcpSocket {
    fn show_tap<'a>(&mut self, slices: impl Iterator<Item = &'a [u8]>, mut count: usize) {
        let Some(tap) = self.tap.as_ref().filter(|_| count > 0) else { return };
        if !std::mem::replace(&mut self.tap_opened, true) {
            tap.opened(self.link);
        }
        for slice in slices {
            let bytes = &slice[..slice.len().min(count)];
            count -= bytes.len();
            if !bytes.is_empty() {
                tap.bytes(self.link, bytes);
            }
        }
    }
}

impl Stream for TcpSocket {
    fn link(&self) -> Link {
        self.link
    }

    fn is_established(&self) -> io::Result<bool> {
        // `peer_addr` alone would hide a refusal.
        if let Some(error) = self.stream.take_error()? {
            return Err(error);
        }
        match self.stream.peer_addr() {
            // Dialling a free port of this machine can connect the socket to itself.
            Ok(remote) if remote == self.local => Err(io::ErrorKind::ConnectionRefused.into()),
            Ok(_) => Ok(true),
            Err(error)
                if matches!(
                    Errno::from_io_error(&error),
                    Some(Errno::NOTCONN | Errno::INPROGRESS)
                ) =>
            {
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }
}

impl Read for TcpSocket {
    /// Only sending sockets are read this way. Nothing that they bring is ours, so the tap is not shown it.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer)
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let count = self.stream.read_vectored(buffers)?;
        self.show_tap(buffers.iter().map(|buffer| &buffer[..]), count);
        Ok(count)
    }
}

impl Write for TcpSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        // `writev` would raise SIGPIPE, which kills a host program that does not ignore it.
        #[cfg(target_os = "linux")]
        let flags = rustix::net::SendFlags::NOSIGNAL.bits() as i32;
        #[cfg(not(target_os = "linux"))]
        let flags = 0;
        let count = SockRef::from(&self.stream).send_vectored_with_flags(slices, flags)?;
        self.show_tap(slices.iter().map(|slice| &slice[..]), count);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for TcpSocket {
    fn drop(&mut self) {
        if let Some(tap) = self.tap.as_ref().filter(|_| self.tap_opened) {
            tap.closed(self.link);
        }
    }
}
