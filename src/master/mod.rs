//! Who holds which block.
//!
//! The master is a directory with soft state. Nodes tell it what they hold, and tell it again if it
//! has forgotten. It never dials a node: its orders ride on the answers to their reports.

mod advertised;
mod attempts;
mod copies;
mod directory;
mod error;
mod facts;
mod interface;
mod local;
mod protocol;
mod questions;
mod remote;
mod removals;
mod report;
mod server;

#[cfg(test)]
pub(crate) use directory::Directory;
pub use error::MasterError;
pub(crate) use facts::{Born, Fact, News, NoticeBody, Standing};
pub use facts::{MasterStats, Notice};
pub use interface::BlockManagerMaster;
pub use local::LocalMaster;
pub(crate) use protocol::BLOCKS_PER_CALL;
pub use questions::stats_of;
pub(crate) use questions::{ASK_AGAIN_AFTER, PATIENCE_FOR_NODES, once_complete, remove_at};
pub use remote::RemoteMaster;
#[cfg(test)]
pub(crate) use remote::seen_from_afar;
pub(crate) use removals::{Removal, Removals};
pub use report::{BlockReport, Location, Order};
pub(crate) use report::{OutputMark, nameless_block};
pub use server::MasterServer;
