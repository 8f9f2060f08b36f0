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
///
/// ```
/// use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
/// use blockwire::net::{ConnectionManager, Link, NetConfig, Tap};
///
/// #[derive(Debug, Default)]
/// struct Meter(AtomicUsize);
///
/// impl Tap for Meter {
///     fn opened(&self, _: Link) {}
///     fn bytes(&self, _: Link, bytes: &[u8]) {
///         self.0.fetch_add(bytes.len(), Relaxed);
///     }
///     fn closed(&self, _: Link) {}
/// }
///
/// let (meter, mut config) = (std::sync::Arc::new(Meter::default()), NetConfig::default());
/// config.tap = Some(meter.clone());
/// let (tapped, other) = (ConnectionManager::start(config)?, ConnectionManager::start(NetConfig::default())?);
/// tapped.send_message_reliably_sync(other.id(), ())?;
/// assert_eq!(meter.0.load(Relaxed), 2 * 45);
/// # Ok::<(), blockwire::NetError>(())
/// ```
pub trait Tap: Debug + Send + Sync {
    /// A connection is about to carry its first bytes.
    fn opened(&self, link: Link);
    /// The connection carried `bytes`.
    fn bytes(&self, link: Link, bytes: &[u8]);
    /// The connection is closed.
    fn closed(&self, link: Link);
}
