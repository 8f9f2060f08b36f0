//! Who holds which block.
//!
//! The master is a directory with soft state. Nodes tell it what they hold, and tell it again if it
//! has forgotten. It never dials a node: its orders ride on the answers to their reports.

mod directory;
mod local;
mod protocol;
mod remote;
mod server;

use std::fmt::Debug;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::local::LocalMaster;
pub use self::remote::RemoteMaster;
pub use self::server::MasterServer;
use crate::block::{BlockId, BlockSelector, BlockStatus};
use crate::net::{ConnectionManagerId, NetError};
use crate::wire::control::ControlError;

/// The directory of a cluster. An engine that has a scheduler of its own can implement it there.
///
/// Its methods may block. A [`BlockManager`](crate::BlockManager) calls them on threads of its own,
/// and on those of its callers. The easy way to your own is to wrap a [`LocalMaster`], and to look at
/// the calls that you care about as you pass them on.
///
/// ```
/// use std::sync::{Arc, mpsc};
/// use blockwire::master::{BlockManagerMaster, BlockReport, Location, MasterError, Order};
/// use blockwire::{BlockId, BlockManager, BlockSelector, Config, LocalMaster, Master, StorageLevel};
/// use blockwire::ConnectionManagerId as Node;
///
/// /// Tells a scheduler where each block lands, so that it can run tasks there.
/// #[derive(Debug)]
/// struct Watched(LocalMaster, mpsc::Sender<(Node, BlockId)>);
///
/// impl BlockManagerMaster for Watched {
///     fn report(&self, node: Node, blocks: &[BlockReport]) -> Result<Option<Vec<Order>>, MasterError> {
///         for block in blocks.iter().filter(|block| block.status.is_stored()) {
///             let _ = self.1.send((node, block.id.clone()));
///         }
///         self.0.report(node, blocks)
///     }
///     fn register(&self, node: Node) -> Result<Node, MasterError> {
///         self.0.register(node)
///     }
///     fn unregister(&self, node: Node) -> Result<(), MasterError> {
///         self.0.unregister(node)
///     }
///     fn locations(&self, blocks: &[BlockId]) -> Result<Vec<Vec<Location>>, MasterError> {
///         self.0.locations(blocks)
///     }
///     fn holders(&self, blocks: &BlockSelector) -> Result<Vec<Node>, MasterError> {
///         self.0.holders(blocks)
///     }
///     fn nodes(&self) -> Result<Vec<Node>, MasterError> {
///         self.0.nodes()
///     }
/// }
///
/// let (scheduler, landings) = mpsc::channel();
/// let mut config = Config::default();
/// config.master = Some(Master::InProcess(Arc::new(Watched(LocalMaster::default(), scheduler))));
/// let node = BlockManager::start(config)?;
/// node.put(&BlockId::rdd(0, 0), "partition", StorageLevel::MEMORY_ONLY_SER)?;
/// assert_eq!(landings.try_recv(), Ok((node.id(), BlockId::rdd(0, 0))));
/// # Ok::<(), blockwire::Error>(())
/// ```
pub trait BlockManagerMaster: Debug + Send + Sync {
    /// Adds a node that holds nothing, forgetting what any earlier node at its address held.
    /// Returns the address under which it is listed.
    fn register(&self, node: ConnectionManagerId) -> Result<ConnectionManagerId, MasterError>;

    /// Drops a node, as if it had stopped sending heartbeats.
    fn unregister(&self, node: ConnectionManagerId) -> Result<(), MasterError>;

    /// Notes that a node is alive, and that the status of `blocks` has changed there. With no
    /// blocks it is a heartbeat. `None` means that the node is unknown and must register.
    fn report(
        &self,
        node: ConnectionManagerId,
        blocks: &[BlockReport],
    ) -> Result<Option<Vec<Order>>, MasterError>;

    /// The holders of each of `blocks`.
    fn locations(&self, blocks: &[BlockId]) -> Result<Vec<Vec<Location>>, MasterError>;

    /// The nodes that hold any of the selected blocks, and so must be told to remove them.
    fn holders(&self, blocks: &BlockSelector) -> Result<Vec<ConnectionManagerId>, MasterError>;

    /// The live nodes.
    fn nodes(&self) -> Result<Vec<ConnectionManagerId>, MasterError>;
}

/// A block's status at the node that reports it. A status with no tier means that it is gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BlockReport {
    /// The block.
    pub id: BlockId,
    /// Where the node keeps it.
    pub status: BlockStatus,
    /// How many nodes should hold it, as far as this one knows.
    pub replication: u8,
}

impl BlockReport {
    /// A report with these fields.
    pub fn new(id: BlockId, status: BlockStatus, replication: u8) -> Self {
        Self { id, status, replication }
    }
}

/// One copy of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Location {
    /// The node that holds it.
    pub node: ConnectionManagerId,
    /// Its tiers and size there.
    pub status: BlockStatus,
}

impl Location {
    /// A location with these fields.
    pub fn new(node: ConnectionManagerId, status: BlockStatus) -> Self {
        Self { node, status }
    }
}

/// What the master wants of a block's holder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "order", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Order {
    /// Remember the block's real factor, and report it again after the master restarts.
    #[non_exhaustive]
    Remember { id: BlockId, replication: u8 },
    /// Copy the block until this many nodes hold it.
    #[non_exhaustive]
    Repair { id: BlockId, replication: u8 },
}

impl Order {
    /// An [`Order::Remember`] with these fields.
    pub fn remember(id: BlockId, replication: u8) -> Self {
        Self::Remember { id, replication }
    }

    /// An [`Order::Repair`] with these fields.
    pub fn repair(id: BlockId, replication: u8) -> Self {
        Self::Repair { id, replication }
    }
}

/// Why the master gave no answer.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum MasterError {
    /// It could not be reached, or refused.
    #[error("cannot ask the master: {0}")]
    Net(NetError),
    /// Something else listens at its address.
    #[error("{peer} does not answer as a blockwire master: {cause}")]
    #[non_exhaustive]
    NotAMaster { peer: ConnectionManagerId, cause: ControlError },
    /// A failure of an engine's own master.
    #[error("the master failed: {0}")]
    Other(Arc<dyn std::error::Error + Send + Sync>),
}
