//! Settings of a [`BlockManager`](super::BlockManager).

use std::sync::Arc;
use std::time::Duration;

use crate::master::BlockManagerMaster;
use crate::net::{Address, ConnectionManagerId, NetConfig};
use crate::store::StoreConfig;

/// Everything about a node. Start from the default and set the fields you need.
///
/// ```
/// let mut config = blockwire::Config::default();
/// config.store.memory = Some(64 << 20);
/// config.net.listen = "127.0.0.1:0".parse()?;
/// let node = blockwire::BlockManager::start(config)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Its memory and directories.
    pub store: StoreConfig,
    /// Its address, secret, timeouts and limits.
    pub net: NetConfig,
    /// Without a master, the default, a node neither replicates nor finds blocks elsewhere.
    pub master: Option<Master>,
    /// How often the master hears from an idle node. The default is 1 s. Keep it well under the
    /// master's node timeout, or the node and its blocks will seem lost.
    pub heartbeat: Duration,
    /// How long a remote master may take to answer. The default is 5 s.
    pub master_timeout: Duration,
    /// How long a peer that is being sent a copy may be silent before another is tried. Time in
    /// a queue or on a slow link does not count. The default is 10 s.
    pub replication_timeout: Duration,
    /// Whether to keep [histograms](crate::ActivityStats::latency) of how long operations take,
    /// which costs two looks at the clock for each. The default is no.
    pub measure_latency: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            store: StoreConfig::default(),
            net: NetConfig::default(),
            master: None,
            heartbeat: Duration::from_secs(1),
            master_timeout: Duration::from_secs(5),
            replication_timeout: Duration::from_secs(10),
            measure_latency: false,
        }
    }
}

/// Where a node's master is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Master {
    /// At this address, as `blockwire master` or a [`MasterServer`](crate::master::MasterServer).
    Remote(ConnectionManagerId),
    /// The same under a name, which is looked up again after each failure. It need not resolve yet.
    Named(Address),
    /// In this process: a [`LocalMaster`](crate::LocalMaster), or the engine's own.
    InProcess(Arc<dyn BlockManagerMaster>),
}
