//! A node's dealings with its master and its peers.
//!
//! The master may block, so it is called only on three threads of this module: one that reports,
//! one that looks up, and one that repairs. The loop never waits for it.

mod lookup;
mod peers;
mod repair;
mod replication;
mod report_loop;
mod reporter;

use std::sync::Arc;
use std::time::Instant;

use self::lookup::Lookup;
use self::peers::PeerList;
use self::repair::Repairer;
use self::replication::Replicator;
use self::report_loop::ReportLoop;
use self::reporter::Reporter;
use super::Config;
use crate::master::BlockManagerMaster;
use crate::net::{ConnectionManagerId, MessageSender};
use crate::store::BlockStore;
use crate::threads::{Pool, SHUTDOWN_PATIENCE};

pub(super) struct Cluster {
    /// For the engine's own threads, which may wait for it.
    pub master: Arc<dyn BlockManagerMaster>,
    pub sender: MessageSender,
    pub reporter: Arc<Reporter>,
    pub lookup: Arc<Lookup>,
    pub replicator: Arc<Replicator>,
    pub repairer: Arc<Repairer>,
    threads: [Pool; 3],
}

impl Cluster {
    /// It registers with its first report.
    pub fn join(
        master: Arc<dyn BlockManagerMaster>,
        store: &BlockStore,
        id: ConnectionManagerId,
        sender: MessageSender,
        config: &Config,
    ) -> Self {
        let threads = ["blockwire-report", "blockwire-lookup", "blockwire-repair"]
            .map(|name| Pool::new(name, 1..=1, Some(&sender.threads().engine)));
        let [reports, lookups, repairs] = threads.clone();
        let sender = sender.for_follow_ups();
        let reporter = Arc::new(Reporter::new(id));
        store.set_observer(reporter.clone());
        let lookup = Lookup::new(master.clone(), reporter.clone(), sender.clone(), lookups.clone());
        let peers = PeerList::new(master.clone(), reporter.clone(), lookups);
        let replicator =
            Replicator::new(peers, reporter.clone(), &sender, config.replication_timeout);
        let repairer = Arc::new(Repairer {
            store: store.clone(),
            sender: sender.clone(),
            reporter: reporter.clone(),
            lookup: lookup.clone(),
            replicator: replicator.clone(),
            thread: repairs,
        });
        let report_loop =
            ReportLoop::new(master.clone(), store.clone(), reporter.clone(), repairer.clone());
        let heartbeat = config.heartbeat;
        reports.run(move || report_loop.run(heartbeat));
        Self { master, sender, reporter, lookup, replicator, repairer, threads }
    }

    /// Call this once the connection manager has shut down, so that no thread waits for a peer.
    pub fn finish_threads(&self) {
        let deadline = Instant::now() + SHUTDOWN_PATIENCE;
        self.threads.iter().for_each(|thread| thread.finish(deadline));
    }
}
