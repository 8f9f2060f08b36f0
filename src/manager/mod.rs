//! The [`BlockManager`]: the stores, joined to the network and the master.

mod block_manager;
mod client;
mod cluster;
mod config;
mod error;
mod failover;
mod fetcher;
mod node;
mod protocol;
mod worker;

pub use block_manager::{BlockManager, Offline, Online};
pub use client::{BlockClient, BlockStream, PutReceipt};
pub use config::{Config, Master};
pub use error::Error;
pub use fetcher::{FetchConfig, FetchStream, Fetcher};
pub use node::PutReport;
pub use protocol::NodeStatus;
