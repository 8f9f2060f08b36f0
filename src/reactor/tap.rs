//! Watching a node's traffic.

use std::fmt::Debug;
use std::sync::Arc;

use super::transport::Link;
use crate::threads::catch_panic;

/// Sees the bytes of every connection, in order, as a packet capture would without TLS. Between blockwire nodes
/// bytes go both ways, and the way back is shown as a [`Link`] of its own, with its ends swapped.
///
/// Its methods run on the event loop, so they must not block. After a panic, it is shown no more
/// of that connection.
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

/// Shows one connection to a tap, if there is one.
pub(super) struct TapView {
    tap: Option<Arc<dyn Tap>>,
    link: Link,
    is_opened: bool,
}

impl TapView {
    pub fn new(tap: Option<Arc<dyn Tap>>, link: Link) -> Self {
        Self { tap, link, is_opened: false }
    }

    /// Shows the first `count` bytes of `slices`.
    pub fn show<'a>(&mut self, slices: impl Iterator<Item = &'a [u8]>, mut count: usize) {
        let Some(tap) = &self.tap else { return };
        let shown = catch_panic(|| {
            for slice in slices {
                let bytes = &slice[..slice.len().min(count)];
                count -= bytes.len();
                if !bytes.is_empty() {
                    if !std::mem::replace(&mut self.is_opened, true) {
                        tap.opened(self.link);
                    }
                    tap.bytes(self.link, bytes);
                }
            }
        });
        self.tap.take_if(|_| shown.is_err());
    }
}

impl Drop for TapView {
    fn drop(&mut self) {
        if let Some(tap) = &self.tap
            && self.is_opened
        {
            let _ = catch_panic(|| tap.closed(self.link));
        }
    }
}
