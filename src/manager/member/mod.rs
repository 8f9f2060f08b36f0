//! A node as a member of a cluster: the threads and requests that drive its state machines.
//!
//! The master may block, so it is called only on two threads of this module, one that reports and
//! one that looks up. A third applies the master's removals. The loop never waits for any of them.

mod handover;
mod replicator;
mod report_loop;
mod reporter;

use std::sync::Arc;
use std::time::Instant;

pub use self::handover::Handover;
pub(super) use self::handover::hand_over;
use self::replicator::Replicator;
use self::report_loop::ReportLoop;
use self::reporter::Reporter;
use super::activity::Activity;
use super::lookup::Lookup;
use super::{Config, Error};
use crate::cluster::Recollection;
use crate::master::BlockManagerMaster;
use crate::net::{ConnectionManagerId, MessageSender, Promise};
use crate::store::BlockStore;
use crate::threads::{Pool, SHUTDOWN_PATIENCE};

pub(super) struct Member {
    /// For the engine's own threads, which may wait for it.
    pub master: Arc<dyn BlockManagerMaster>,
    pub sender: MessageSender,
    pub reporter: Arc<Reporter>,
    pub recollection: Arc<Recollection>,
    pub lookup: Arc<Lookup>,
    pub replicator: Arc<Replicator>,
    threads: [Pool; 3],
}

impl Member {
    /// It registers with its first report.
    pub fn join(
        master: Arc<dyn BlockManagerMaster>,
        store: &BlockStore,
        activity: &Activity,
        id: ConnectionManagerId,
        sender: MessageSender,
        config: &Config,
    ) -> Self {
        let threads = ["blockwire-report", "blockwire-lookup", "blockwire-remove"]
            .map(|name| Pool::new(name, 1..=1, Some(&sender.threads().engine)));
        let [reports, lookups, removals] = threads.clone();
        let (sender, reporter, recollection) =
            (sender.for_follow_ups(), Arc::new(Reporter::new(id)), Arc::<Recollection>::default());
        store.set_observer(reporter.clone());
        let lookup = Lookup::new(master.clone(), sender.clone(), lookups.clone());
        let replicator = Arc::new(Replicator {
            copier: Replicator::new_copier(),
            master: master.clone(),
            store: store.clone(),
            sender: sender.clone(),
            reporter: reporter.clone(),
            recollection: recollection.clone(),
            lookup: lookup.clone(),
            activity: activity.clone(),
            thread: lookups,
            timeout: config.replication_timeout,
        });
        let report_loop = ReportLoop {
            master: master.clone(),
            store: store.clone(),
            reporter: reporter.clone(),
            recollection: recollection.clone(),
            replicator: replicator.clone(),
            activity: activity.clone(),
            removals,
        };
        let (node_id, heartbeat) = (sender.node_id().to_owned(), config.heartbeat);
        reports.run(move || report_loop.run(&node_id, heartbeat));
        Self { master, sender, reporter, recollection, lookup, replicator, threads }
    }

    /// Whether this node has applied every removal that the master has taken so far.
    pub fn catch_up(&self) -> Promise<bool, Error> {
        let ((resolver, promise), [.., removals]) = (self.sender.promise(), self.threads.clone());
        self.reporter
            .heartbeat_now()
            .then(move |outcome| removals.run(move || resolver.settle(outcome)));
        promise
    }

    /// Call this once the connection manager has shut down, so that no thread waits for a peer.
    pub fn finish_threads(&self) {
        let deadline = Instant::now() + SHUTDOWN_PATIENCE;
        self.threads.iter().for_each(|thread| thread.finish(deadline));
    }
}
