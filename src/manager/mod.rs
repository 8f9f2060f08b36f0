//! The [`BlockManager`]: the stores, joined to the network and the master.

mod activity;
mod block_manager;
mod client;
mod config;
mod error;
mod fetcher;
mod lookup;
mod member;
mod node;
mod outputs;
mod protocol;
mod shuffle_writer;
mod worker;

pub use activity::{ActivityStats, Operation, Refusals};
pub use block_manager::{BlockManager, Offline, Online};
pub use client::{BlockClient, BlockStream, PutReceipt};
pub use config::{Config, Master};
pub use error::Error;
pub use fetcher::{FetchConfig, FetchStream, Fetcher, ShuffleBlock, ShuffleFetcher};
pub use member::Handover;
pub use node::PutReport;
pub use protocol::{BlockPage, Membership, NodeStatus};
pub use shuffle_writer::{ReducerWriter, ShuffleWriter};
