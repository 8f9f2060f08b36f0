//! The master, in this process.

use std::fmt;
use std::time::{Duration, Instant, UNIX_EPOCH};

use parking_lot::{Mutex, MutexGuard};

use super::directory::Directory;
use super::{BlockManagerMaster, BlockReport, Location, MasterError, Order};
use crate::block::{BlockId, BlockSelector};
use crate::net::ConnectionManagerId;

/// A master that nodes in this process call directly. A [`MasterServer`](super::MasterServer)
/// opens it to other processes.
///
/// ```
/// use std::sync::Arc;
/// use blockwire::{BlockId, BlockManager, Config, LocalMaster, Master, StorageLevel};
///
/// let mut config = Config::default();
/// config.master = Some(Master::InProcess(Arc::new(LocalMaster::default())));
/// let (a, b) = (BlockManager::start(config.clone())?, BlockManager::start(config)?);
///
/// let id = BlockId::rdd(0, 0);
/// assert_eq!(a.put(&id, "partition", StorageLevel::MEMORY_AND_DISK_SER_2)?.copies, 2);
/// assert!(b.contains(&id));
/// # Ok::<(), blockwire::Error>(())
/// ```
pub struct LocalMaster {
    directory: Mutex<Directory>,
}

impl LocalMaster {
    /// How long a node may be silent by default: ten heartbeats.
    pub const DEFAULT_NODE_TIMEOUT: Duration = Duration::from_secs(10);

    /// A master that counts a node as lost after `node_timeout` without a heartbeat.
    pub fn new(node_timeout: Duration) -> Self {
        let stamp = UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64);
        Self { directory: Mutex::new(Directory::new(node_timeout, Instant::now(), stamp)) }
    }

    /// Time passes only when somebody asks, so the master needs no thread.
    fn directory(&self) -> MutexGuard<'_, Directory> {
        let mut directory = self.directory.lock();
        directory.advance(Instant::now());
        directory
    }
}

impl Default for LocalMaster {
    fn default() -> Self {
        Self::new(Self::DEFAULT_NODE_TIMEOUT)
    }
}

impl BlockManagerMaster for LocalMaster {
    fn register(&self, node: ConnectionManagerId) -> Result<ConnectionManagerId, MasterError> {
        self.directory().register(node);
        Ok(node)
    }

    fn unregister(&self, node: ConnectionManagerId) -> Result<(), MasterError> {
        self.directory().unregister(node);
        Ok(())
    }

    fn report(
        &self,
        node: ConnectionManagerId,
        blocks: &[BlockReport],
    ) -> Result<Option<Vec<Order>>, MasterError> {
        self.directory().report(node, blocks)
    }

    fn locations(&self, blocks: &[BlockId]) -> Result<Vec<Vec<Location>>, MasterError> {
        self.directory().locations(blocks)
    }

    fn holders(&self, blocks: &BlockSelector) -> Result<Vec<ConnectionManagerId>, MasterError> {
        self.directory().holders(blocks)
    }

    fn nodes(&self) -> Result<Vec<ConnectionManagerId>, MasterError> {
        Ok(self.directory().nodes())
    }
}

impl fmt::Debug for LocalMaster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalMaster").finish_non_exhaustive()
    }
}
