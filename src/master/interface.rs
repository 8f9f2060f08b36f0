//! What a node asks of its master.

use std::fmt::Debug;

use super::{BlockReport, Location, MasterError, Order};
use crate::block::{BlockId, BlockSelector};
use crate::net::ConnectionManagerId;

/// The directory of a cluster. An engine that has a scheduler of its own can implement it there.
///
/// Its methods may block. A [`BlockManager`](crate::BlockManager) calls them on threads of its own,
/// and on those of its callers. The easy way to your own is to wrap a [`LocalMaster`](super::LocalMaster), and to look at
/// the calls that you care about as you pass them on. One that is written from scratch must itself
/// keep the promises that `docs/cluster.md` marks as the master's.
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
