//! One node's blocks, in memory, off-heap and on disk. Nothing here knows of the network.
//!
//! One index under one lock covers every tier, so they never disagree. No disk work and none of
//! the engine's code runs under that lock. Whoever lets go of it for such work holds a guard, or
//! checks the entry's generation afterwards.

mod block_store;
mod catalog;
mod claim;
mod compare;
mod config;
mod disk;
mod error;
mod index;
mod machine;
mod memory;
mod output;
mod reader;
mod reservation;
mod stats;
mod value;
mod writer;

pub(crate) use block_store::BlockStore;
pub(crate) use catalog::Origin;
pub use claim::Prior;
pub(crate) use claim::{Reserved, Stored};
pub use config::StoreConfig;
pub use disk::FileSegment;
pub use error::StoreError;
pub(crate) use index::{Birth, Description, Label, Observer};
pub(crate) use output::{Committed, HeldOutput, OutputWriter};
pub(crate) use reader::{BlockReader, Found};
pub use stats::{StoreStats, TierStats};
pub use value::BlockValue;
pub(crate) use value::{Content, ValueType};
pub(crate) use writer::BlockWriter;
