//! A connection's bytes, whatever carries them.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};

use crate::buffer::{FileRange, Pages};

/// One direction of a TCP connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    /// The socket address that the bytes come from. In the first direction, that side has dialled.
    pub from: SocketAddr,
    /// The address that they go to.
    pub to: SocketAddr,
}

/// Names a connection in events, timers and commands. They can outlive it, so no key is reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key(pub usize);

/// What an event hints at. Only the result of I/O is trusted.
#[derive(Clone, Copy, Default)]
pub(crate) struct Readiness {
    pub readable: bool,
    pub closed: bool,
}

/// A non-blocking connection.
pub(crate) trait Transport: Read + Write {
    fn link(&self) -> Link;

    /// Asks for edge-triggered events under `key`, until it is dropped.
    fn watch(&mut self, key: Key) -> io::Result<()>;

    /// Whether dialling has succeeded yet. An error means that it has failed.
    fn is_established(&self) -> io::Result<bool>;

    /// Like a write of the pages' bytes.
    fn send_pages(&mut self, _pages: &Pages) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Like a write of the range's bytes.
    fn send_file(&mut self, _range: &FileRange) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Says whether more follows the next write at once, so that both can share a packet.
    fn expect_more(&mut self, _is_more_due: bool) {}

    /// While this is on, only full packets go out. `sendfile` has no flag for that.
    fn fill_packets(&mut self, _is_on: bool) {}

    /// Whether it is encrypted, and its peer has proved itself.
    fn is_secured(&self) -> bool {
        false
    }

    /// Whether bytes have come that it cannot give yet.
    fn poll_heard(&mut self) -> bool {
        false
    }

    /// Whether it has bytes of its own that wait for a flush.
    fn has_output(&self) -> bool {
        false
    }
}

/// Starts to connect from an IP to an address. An unspecified IP leaves the choice open.
pub(crate) type Dialler = Box<dyn FnMut(IpAddr, SocketAddr) -> io::Result<Box<dyn Transport>>>;
