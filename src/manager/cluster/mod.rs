//! A node's dealings with its master and its peers.
//!
//! The master may block, so it is called only on three threads of this module: one that reports,
//! one that looks up, and one that repairs. Workers and the loop never wait for it, and those
//! three never run the engine's callbacks, which could wait for them.

mod lookup;
mod peers;
mod repair;
mod replication;
mod reporter;

use std::io;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;

use self::lookup::Query;
use self::peers::Peers;
use self::replication::Replication;
use self::reporter::Reporter;
use super::{BlockClient, Config, Error};
use crate::master::BlockManagerMaster;
use crate::net::{ConnectionManagerId, Delegation, MessageSender, Promise, Resolver, Workers};
use crate::store::BlockStore;

pub(super) struct Cluster {
    master: Arc<dyn BlockManagerMaster>,
    store: Arc<BlockStore>,
    client: BlockClient,
    reporter: Arc<Reporter>,
    peers: Mutex<Peers>,
    replication_timeout: Duration,
    replications: Mutex<Slab<Weak<Replication>>>,
    /// The lookup thread, and the threads that run callbacks for it. `None` once stopped.
    lookups: Mutex<Option<(Workers, Workers)>>,
    queries: Mutex<Vec<Query>>,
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
        let (callbacks, callback_threads) = Workers::start("blockwire-work", 2)?;
        let reporter = Arc::new(Reporter::new(id));
        store.set_observer(reporter.clone());
        let cluster = Arc::new(Self {
            master,
            store,
            client: BlockClient::new(sender),
            reporter,
            peers: Mutex::default(),
            replication_timeout: config.replication_timeout,
            replications: Mutex::default(),
            lookups: Mutex::new(Some((lookups, callbacks.clone()))),
            queries: Mutex::default(),
            threads: Mutex::default(),
        });
        let reporting = Arc::clone(&cluster);
        let heartbeat = config.heartbeat;
        let report = move || {
            let _delegation = Delegation::to(callbacks);
            reporting.keep_reporting(heartbeat, &repairs);
        };
        threads.push(thread::Builder::new().name("blockwire-report".to_owned()).spawn(report)?);
        *cluster.threads.lock() =
            threads.into_iter().chain(repair_threads).chain(callback_threads).collect();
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
}
