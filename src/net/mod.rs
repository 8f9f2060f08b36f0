//! Messages between nodes: the [`ConnectionManager`] and what it is made of.
//!
//! ```text
//!  callers ──commands──▶ ┌────────────┐ ──requests, callbacks──▶ workers
//!     ▲                  │ event loop │ ◀───────answers───────────┘
//!     └────promises───── └────────────┘ ◀──streamed bodies──▶ I/O threads
//!                           sockets
//! ```
//!
//! The loop alone touches sockets, and it never blocks on anything but `poll`.

mod body;
mod command;
mod config;
mod endpoint;
mod error;
mod event_loop;
mod gate;
mod handler;
mod id;
mod listener;
mod manager;
mod promise;
mod sender;
mod sink;
mod socket;
mod spin;
mod stats;
mod tap;
mod workers;

pub use body::Body;
pub use config::{Limits, NetConfig};
pub use error::{LoginFailure, NetError};
pub use handler::{Handler, Refusal, Request, Responder, Spool};
pub use id::ConnectionManagerId;
pub use ipnet::IpNet;
pub use manager::ConnectionManager;
pub(crate) use promise::Resolver;
pub use promise::{MessageStatus, Promise};
pub use sender::MessageSender;
pub(crate) use sink::Lent;
pub use stats::NetStats;
pub use tap::{Link, Tap};
pub(crate) use workers::{Delegation, Workers};
