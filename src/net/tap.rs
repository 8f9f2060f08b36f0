//! Watching a node's traffic.

use std::fmt::Debug;
use std::net::SocketAddr;

/// The two ends of a TCP connection. Bytes go from the one that dialled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    /// The socket address of the side that dialled.
    pub from: SocketAddr,
    /// The address that it dialled.
    pub to: SocketAddr,
}

/// Sees the bytes of every connection, in order, as a packet capture would.
///
/// Its methods run on the event loop, so they must not block.
pub trait Tap: Debug + Send + Sync {
    /// A connection is about to carry its first bytes.
    fn opened(&self, link: Link);
    /// The connection carried `bytes`.
    fn bytes(&self, link: Link, bytes: &[u8]);
    /// The connection is closed.
    fn closed(&self, link: Link);
}
