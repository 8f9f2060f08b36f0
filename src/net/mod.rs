//! Messages between nodes: the [`ConnectionManager`] and what it is made of.
//!
//! ```text
//!  callers ──commands──▶ ┌────────────┐ ◀──requests and answers──▶ handler threads
//!     ▲                  │ event loop │ ◀─────pieces of files────── disk threads
//!     └────promises───── └────────────┘ ◀──callbacks and streams──▶ the engine's threads
//!                           sockets
//! ```
//!
//! The loop alone touches sockets, and it never blocks on anything but `poll`.

mod address;
mod admission;
mod body;
mod calls;
mod command;
mod config;
mod context;
mod encryption;
mod endpoint;
mod error;
mod gate;
mod handler;
mod id;
mod identity;
mod login;
mod manager;
mod pairing;
mod promise;
mod read_ahead;
mod route;
mod sender;
mod server;
mod session;
mod shedding;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod simulation;
mod spooler;
mod stats;

pub use address::Address;
pub use body::Body;
pub(crate) use body::FileReader;
pub use config::{Limits, NetConfig};
pub use encryption::Encryption;
pub use error::{LoginFailure, NetError};
pub use handler::{Handler, Refusal, Request, Responder, Spool};
pub use id::ConnectionManagerId;
pub use ipnet::IpNet;
pub use manager::ConnectionManager;
pub(crate) use promise::Resolver;
pub use promise::{MessageStatus, Promise};
pub use sender::MessageSender;
pub(crate) use sender::{AckUse, CancelOnDrop, Lent};
pub use stats::NetStats;

pub use crate::reactor::{Link, Tap};
pub use crate::wire::tls::Certificates;
