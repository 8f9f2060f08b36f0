//! The block layer of a compute engine. It keeps named blocks of bytes in memory and on disk,
//! replicates them, and moves them between nodes over the NIO protocol of Apache Spark 1.0 to 1.5.
//!
//! ```
//! use std::sync::Arc;
//! use blockwire::{BlockId, BlockManager, Config, LocalMaster, Master, StorageLevel};
//!
//! let mut config = Config::default();
//! config.master = Some(Master::InProcess(Arc::new(LocalMaster::default())));
//! let (a, b) = (BlockManager::start(config.clone())?, BlockManager::start(config)?);
//!
//! let id = BlockId::new("greeting")?;
//! a.put(&id, "hello", StorageLevel::MEMORY_AND_DISK_SER)?;
//! assert_eq!(b.get(&id)?.unwrap(), "hello");
//! # Ok::<(), blockwire::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | Run a node, or only its stores | [`BlockManager`] |
//! | Put to and get from other nodes, Spark's too | [`BlockClient`] |
//! | Write and fetch a shuffle | [`ShuffleWriter`], [`ShuffleFetcher`] |
//! | Send messages of your own | [`ConnectionManager`] |
//! | Keep the directory in your own scheduler | [`master::BlockManagerMaster`] |
//! | Serve the shuffle of Spark 3.5 and 4 | `shuffle_service`, behind the feature of that name |
//! | Read or write the protocol yourself | [`wire`] |
//!
//! The library needs no async runtime. Calls that do not wait return a [`Promise`], which any
//! executor can await.

#![warn(missing_debug_implementations)]

mod block;
mod budget;
mod buffer;
mod cluster;
mod latency;
mod manager;
pub mod master;
pub mod net;
mod reactor;
#[cfg(feature = "shuffle-service")]
pub mod shuffle_service;
mod store;
mod text;
mod threads;
mod throttle;
pub mod wire;

pub use block::{
    BlockId, BlockKind, BlockSelector, BlockStatus, EmptyBlockName, LevelError, MapStatus,
    RawLevel, StorageLevel,
};
pub use bytes::Bytes;
pub use latency::Latency;
pub use manager::{
    ActivityStats, BlockClient, BlockManager, BlockPage, BlockStream, Config, Error, FetchConfig,
    FetchStream, Fetcher, Handover, Master, Membership, NodeStatus, Offline, Online, Operation,
    PutReceipt, PutReport, ReducerWriter, Refusals, ShuffleBlock, ShuffleFetcher, ShuffleWriter,
};
pub use master::LocalMaster;
pub use net::{
    Address, Body, ConnectionManager, ConnectionManagerId, MessageStatus, NetConfig, NetError,
    Promise,
};
pub use store::{BlockValue, FileSegment, Prior, StoreConfig, StoreError, StoreStats, TierStats};
pub use text::printable;
pub use wire::Dialect;
pub use wire::sasl::{Secret, SecretError};

/// The code in the manual runs as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/embedding.md")]
struct Manual;

/// The seeds that `SIMULATION_SEEDS=FIRST..END` names, or else those that are `quick`.
#[cfg(test)]
fn simulation_seeds(quick: std::ops::Range<u64>) -> std::ops::Range<u64> {
    let Ok(range) = std::env::var("SIMULATION_SEEDS") else { return quick };
    let (first, end) = range.split_once("..").expect("SIMULATION_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}
