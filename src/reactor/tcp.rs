//! Plain TCP as a transport.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use rustix::io::Errno;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::tap::{Tap, TapView};
use super::transport::{Key, Link, Transport};

pub(crate) struct TcpOptions {
    /// How long the kernel waits for a host that has gone silent.
    pub dead_after: Duration,
    pub tap: Option<Arc<dyn Tap>>,
}

/// Makes transports.
pub(super) struct Tcp {
    registry: Arc<Registry>,
    options: TcpOptions,
}

struct TcpTransport {
    stream: TcpStream,
    registry: Arc<Registry>,
    link: Link,
    /// The bytes that it reads, and those that it writes.
    taps: [TapView; 2],
}

impl Tcp {
    pub fn new(registry: Arc<Registry>, options: TcpOptions) -> Self {
        Self { registry, options }
    }

    pub fn accepted(
        &self,
        stream: TcpStream,
        remote: SocketAddr,
    ) -> io::Result<Box<dyn Transport>> {
        let link = Link { from: canonical(remote), to: canonical(stream.local_addr()?) };
        self.wrap(stream, link, false)
    }

    pub fn dial(&self, from: IpAddr, to: SocketAddr) -> io::Result<Box<dyn Transport>> {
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
        let link = Link { from: stream.local_addr()?, to };
        self.wrap(stream, link, true)
    }

    fn wrap(
        &self,
        stream: TcpStream,
        link: Link,
        is_dialler: bool,
    ) -> io::Result<Box<dyn Transport>> {
        // The kernel rejects times outside this range.
        let time = self.options.dead_after.clamp(Duration::from_secs(1), Duration::from_secs(7200));
        // A host that vanishes sends no FIN, so the kernel has to notice on idle connections.
        let socket = SockRef::from(&stream);
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(time))?;
        #[cfg(target_os = "linux")]
        socket.set_tcp_user_timeout(Some(time))?;
        let registry = Arc::clone(&self.registry);
        let back = Link { from: link.to, to: link.from };
        let ways = if is_dialler { [back, link] } else { [link, back] };
        let taps = ways.map(|way| TapView::new(self.options.tap.clone(), way));
        Ok(Box::new(TcpTransport { stream, registry, link, taps }))
    }
}

fn canonical(mut addr: SocketAddr) -> SocketAddr {
    addr.set_ip(addr.ip().to_canonical());
    addr
}

impl Transport for TcpTransport {
    fn link(&self) -> Link {
        self.link
    }

    fn watch(&mut self, key: Key) -> io::Result<()> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.registry.register(&mut self.stream, Token(key.0), interest)
    }

    fn is_established(&self) -> io::Result<bool> {
        // `peer_addr` alone would hide a refusal.
        if let Some(error) = self.stream.take_error()? {
            return Err(error);
        }
        match self.stream.peer_addr() {
            // Dialling a free port of this machine can connect the socket to itself.
            Ok(remote) if remote == self.link.from => Err(io::ErrorKind::ConnectionRefused.into()),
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

impl Read for TcpTransport {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let count = self.stream.read_vectored(buffers)?;
        self.taps[0].show(buffers.iter().map(|buffer| &buffer[..]), count);
        Ok(count)
    }
}

impl Write for TcpTransport {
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
        self.taps[1].show(slices.iter().map(|slice| &slice[..]), count);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
