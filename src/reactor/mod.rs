//! The mio loop: connections, timers, the mailbox and fair turns. It knows no protocol.
//!
//! A [`Protocol`] keeps a [`Session`] for each connection. Whenever it has touched one, the
//! [`Reactor`] asks that session what it wants to read, write and wait for.

mod connections;
mod doorbell;
mod event_loop;
mod listener;
mod mailbox;
mod session;
mod socket;
mod tap;
mod tcp;
mod timers;
mod transport;
mod turns;

// The doorbell takes its atomics from here, so that a test can give it loom's instead.
use std::sync::atomic;

pub(crate) use self::connections::Connections;
pub(crate) use self::event_loop::EventLoop;
pub(crate) use self::mailbox::Mailbox;
pub(crate) use self::session::{Event, Session};
pub use self::tap::Tap;
pub(crate) use self::timers::{Timers, later};
pub use self::transport::Link;
pub(crate) use self::transport::{Dialler, Key, Transport};
pub(crate) use self::turns::Protocol;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) use self::{transport::Readiness, turns::Reactor};
