//! Who holds which block.
//!
//! The master is a directory with soft state. Nodes tell it what they hold, and tell it again if it
//! has forgotten. It never dials a node: its orders ride on the answers to their reports.

mod advertised;
mod directory;
mod error;
mod interface;
mod local;
mod protocol;
mod remote;
mod report;
mod server;

pub use error::MasterError;
pub use interface::BlockManagerMaster;
pub use local::LocalMaster;
pub use remote::RemoteMaster;
pub use report::{BlockReport, Location, Order};
pub use server::MasterServer;
