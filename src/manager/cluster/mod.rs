//! A node's dealings with its master and its peers.
//!
//! The master may block, so it is called only on three threads of this module: one that reports,
//! one that looks up, and one that repairs. Workers and the loop never wait for it.

mod repair;
mod replication;
mod reporter;

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use self::replication::Peers;
use self::reporter::Reporter;
use super::{BlockClient, Config, Error};
use crate::block::BlockId;
use crate::master::{BlockManagerMaster, MasterError};
use crate::net::{ConnectionManagerId, MessageSender, Promise, Resolver, Workers};
use crate::store::BlockStore;

pub(super) struct Cluster {
    master: Arc<dyn BlockManagerMaster>,
    store: Arc<BlockStore>,
    client: BlockClient,
    reporter: Arc<Reporter>,
    peers: Mutex<Peers>,
    replication_timeout: Duration,
    /// `None` once stopped.
    lookups: Mutex<Option<Workers>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Cluster {
    /// It registers with its first report.
    pub fn join(
        master: Arc<dyn BlockManagerMaster>,
        store: Arc<BlockStore>,
        id: ConnectionManagerId,
        sender: MessageSender,
        config: &Config,
    ) -> io::Result<Arc<Self>> {
        let (lookups, mut threads) = Workers::start("blockwire-lookup", 1)?;
        let (repairs, repair_threads) = Workers::start("blockwire-repair", 1)?;
        let reporter = Arc::new(Reporter::new(id));
        store.set_observer(reporter.clone());
        let cluster = Arc::new(Self {
            master,
            store,
            client: BlockClient::new(sender),
            reporter,
            peers: Mutex::default(),
            replication_timeout: config.replication_timeout,
            lookups: Mutex::new(Some(lookups)),
            threads: Mutex::default(),
        });
        let (reporting, heartbeat) = (Arc::clone(&cluster), config.heartbeat);
        let report = move || reporting.keep_reporting(heartbeat, &repairs);
        threads.push(thread::Builder::new().name("blockwire-report".to_owned()).spawn(report)?);
        *cluster.threads.lock() = threads.into_iter().chain(repair_threads).collect();
        Ok(cluster)
    }

    /// The address under which the master lists this node.
    pub fn id(&self) -> ConnectionManagerId {
        self.reporter.id()
    }

    pub fn promise<T>(&self) -> (Resolver<T, Error>, Promise<T, Error>) {
        self.client.sender().promise()
    }

    /// Whether the master has heard of every change so far.
    pub fn reported(&self) -> Promise<bool, Error> {
        self.reporter.reported()
    }

    /// For the engine's own threads, which may wait for it.
    pub fn master(&self) -> &dyn BlockManagerMaster {
        &*self.master
    }

    /// Gets blocks from their holders, other than this node and the one that has `failed`.
    /// A block that they all lack ends in `otherwise`, if that is given.
    pub fn get_elsewhere(
        self: &Arc<Self>,
        blocks: Vec<(BlockId, Resolver<Option<Bytes>, Error>)>,
        failed: Option<ConnectionManagerId>,
        otherwise: Option<Error>,
    ) {
        self.on_lookup_thread(move |cluster| {
            let (ids, resolvers): (Vec<_>, Vec<_>) = blocks.into_iter().unzip();
            let holders = match cluster.other_holders(&ids) {
                Ok(holders) => holders,
                Err(cause) => {
                    let error = otherwise.unwrap_or(cause.into());
                    return resolvers
                        .into_iter()
                        .for_each(|resolver| resolver.settle(Err(error.clone())));
                }
            };
            let client = cluster.client.clone().for_follow_ups();
            for ((id, resolver), mut holders) in ids.iter().zip(resolvers).zip(holders) {
                holders.retain(|&holder| Some(holder) != failed);
                fastrand::shuffle(&mut holders);
                let otherwise = otherwise.clone();
                client.get_from_any(holders, id).then(move |result| match (result, otherwise) {
                    (Ok(None), Some(error)) => resolver.settle(Err(error)),
                    (result, _) => resolver.settle(result),
                });
            }
        });
    }

    /// Says goodbye to the master, which then repairs what this node held.
    pub fn leave(&self) {
        self.reporter.stop();
        self.lookups.lock().take();
    }

    /// Call this once the connection manager has shut down, so that no thread waits for a peer.
    pub fn join_threads(&self) {
        let threads = std::mem::take(&mut *self.threads.lock());
        Workers::join(threads);
    }

    /// After [`leave`](Self::leave) the job is dropped, which settles its promises.
    fn on_lookup_thread(self: &Arc<Self>, job: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let (cluster, lookups) = (Arc::clone(self), self.lookups.lock().clone());
        lookups.inspect(|lookups| lookups.run(move || job(&cluster)));
    }

    fn other_holders(&self, ids: &[BlockId]) -> Result<Vec<Vec<ConnectionManagerId>>, MasterError> {
        let own = self.id();
        let others = |locations: Vec<crate::master::Location>| {
            locations.into_iter().map(|l| l.node).filter(|&node| node != own).collect()
        };
        Ok(self.master.locations(ids)?.into_iter().map(others).collect())
    }
}
