//! The library, through its public API, on loopback and in temporary directories.

#[path = "../support/mod.rs"]
mod support;

mod budget;
mod client;
mod cluster;
mod codec;
mod disk;
mod fetcher;
mod limits;
mod link;
mod login;
mod memory;
mod nodes;
mod outages;
mod promises;
mod recordings;
mod shuffle;
mod threads;
#[cfg(feature = "tls")]
mod tls;
mod transport;
mod worker;
