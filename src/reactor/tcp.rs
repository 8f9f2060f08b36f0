//! Plain TCP as a transport.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use rustix::io::Errno;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::transport::{Key, Link, Transport};

/// Makes transports.
pub(super) struct Tcp {
    registry: Arc<Registry>,
    /// How long the kernel waits for a host that has gone silent.
    dead_after: Duration,
}

struct TcpTransport {
    stream: TcpStream,
    registry: Arc<Registry>,
    link: Link,
    is_more_due: bool,
    is_corked: bool,
}

impl Tcp {
    pub fn new(registry: Arc<Registry>, dead_after: Duration) -> Self {
        Self { registry, dead_after }
    }

    pub fn accepted(
        &self,
        stream: TcpStream,
        remote: SocketAddr,
    ) -> io::Result<Box<dyn Transport>> {
        let link = Link { from: canonical(remote), to: canonical(stream.local_addr()?) };
        tune(&SockRef::from(&stream), link.from)?;
        self.wrap(stream, link)
    }

    pub fn dial(&self, from: IpAddr, to: SocketAddr) -> io::Result<Box<dyn Transport>> {
        let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        tune(&socket, to)?;
        let kernel_picks_it =
            from.is_unspecified() || (from == Ipv4Addr::LOCALHOST && to.ip().is_loopback());
        if !kernel_picks_it {
            bind_ip(&socket, from, to)?;
        }
        match socket.connect(&to.into()) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => {
                return Err(error);
            }
            _ => {}
        }
        let stream = TcpStream::from_std(socket.into());
        let link = Link { from: stream.local_addr()?, to };
        self.wrap(stream, link)
    }

    fn wrap(&self, stream: TcpStream, link: Link) -> io::Result<Box<dyn Transport>> {
        // The kernel rejects times outside this range.
        let time = self.dead_after.clamp(Duration::from_secs(1), Duration::from_secs(7200));
        // A host that vanishes sends no FIN, so the kernel has to notice on idle connections.
        let socket = SockRef::from(&stream);
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(time))?;
        #[cfg(target_os = "linux")]
        socket.set_tcp_user_timeout(Some(time))?;
        let registry = Arc::clone(&self.registry);
        Ok(Box::new(TcpTransport { stream, registry, link, is_more_due: false, is_corked: false }))
    }
}

#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn tune(socket: &Socket, peer: SocketAddr) -> io::Result<()> {
    // Within one machine nothing can be congested, and pacing such as BBR's only costs timers.
    #[cfg(target_os = "linux")]
    if peer.ip().is_loopback() {
        let _ = socket.set_tcp_congestion(b"reno");
    }
    socket.set_tcp_nodelay(true)
}

/// Has `socket` come from `ip`, and leaves its port to `connect`, which can share one among peers.
fn bind_ip(socket: &Socket, ip: IpAddr, to: SocketAddr) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    #[allow(unsafe_code, reason = "neither socket2 nor rustix has this option")]
    // SAFETY: the descriptor is open, and the option is an `int` that outlives the call.
    unsafe {
        let (fd, on) = (std::os::fd::AsRawFd::as_raw_fd(socket), 1 as libc::c_int);
        let size = size_of_val(&on) as libc::socklen_t;
        libc::setsockopt(
            fd,
            libc::IPPROTO_IP,
            libc::IP_BIND_ADDRESS_NO_PORT,
            (&raw const on).cast(),
            size,
        );
    }
    // A link-local address needs its interface, which is the peer's.
    let mut from = to;
    from.set_ip(ip);
    from.set_port(0);
    socket.bind(&from.into())
}

/// For this thread. `splice` has no flag against that signal, which kills a host program that does not ignore it.
#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "signal masks have no safe form")]
fn block_sigpipe() {
    thread_local! {
        // SAFETY: the set is initialised by `sigemptyset` before it is read, and outlives the calls.
        static BLOCKED: libc::c_int = unsafe {
            let mut set = std::mem::MaybeUninit::uninit();
            libc::sigemptyset(set.as_mut_ptr());
            libc::sigaddset(set.as_mut_ptr(), libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), std::ptr::null_mut())
        };
    }
    BLOCKED.with(|_| {});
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

    #[cfg(target_os = "linux")]
    fn send_pages(&mut self, pages: &crate::buffer::Pages) -> io::Result<usize> {
        use rustix::pipe::{SpliceFlags, splice};

        block_sigpipe();
        Ok(splice(&*pages.pipe, None, &self.stream, None, pages.len, SpliceFlags::NONBLOCK)?)
    }

    fn send_file(&mut self, range: &crate::buffer::FileRange) -> io::Result<usize> {
        #[cfg(target_os = "linux")]
        block_sigpipe();
        range.send_to(&self.stream)
    }

    fn expect_more(&mut self, is_more_due: bool) {
        self.is_more_due = is_more_due;
    }

    fn fill_packets(&mut self, is_on: bool) {
        if std::mem::replace(&mut self.is_corked, is_on) != is_on {
            #[cfg(target_os = "linux")]
            let _ = SockRef::from(&self.stream).set_tcp_cork(is_on);
        }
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
        self.stream.read_vectored(buffers)
    }
}

impl Write for TcpTransport {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        // `writev` would raise SIGPIPE, which kills a host program that does not ignore it.
        #[cfg(target_os = "linux")]
        let flags = libc::MSG_NOSIGNAL | if self.is_more_due { libc::MSG_MORE } else { 0 };
        #[cfg(not(target_os = "linux"))]
        let flags = 0;
        SockRef::from(&self.stream).send_vectored_with_flags(slices, flags)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_accepted_socket_does_not_hold_small_answers_back() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let _dialler = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (socket, remote) = listener.accept().unwrap();
        let tcp = Tcp::new(
            mio::Poll::new().unwrap().registry().try_clone().unwrap().into(),
            Duration::from_secs(9),
        );
        tcp.accepted(TcpStream::from_std(socket.try_clone().unwrap()), remote).unwrap();
        assert!(socket.nodelay().unwrap());
    }
}
