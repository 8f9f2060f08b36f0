//! The thread that makes the calls that [`Reporting`] asks for.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use log::{info, warn};

use super::replicator::Replicator;
use super::reporter::{Reporter, Round};
use crate::cluster::{Call, Cleanup, Recollection, Reporting};
use crate::manager::activity::{Activity, Operation};
use crate::master::{BlockManagerMaster, MasterError};
use crate::store::BlockStore;
use crate::threads::{Pool, catch_panic};

pub(super) struct ReportLoop {
    pub master: Arc<dyn BlockManagerMaster>,
    pub store: BlockStore,
    pub reporter: Arc<Reporter>,
    pub recollection: Arc<Recollection>,
    pub replicator: Arc<Replicator>,
    pub activity: Activity,
    pub removals: Pool,
}

impl ReportLoop {
    /// Reports until the reporter is stopped.
    pub fn run(self, node_id: &str, heartbeat: Duration) {
        let mut reporting = Reporting::new(node_id, Arc::clone(&self.recollection), Instant::now());
        let (mut last_report, mut was_away, cleanups) = (Instant::now(), false, Arc::new(()));
        while let Some(Round { changes, waiters, is_heartbeat }) =
            self.reporter.next_round(heartbeat.saturating_sub(last_report.elapsed()))
        {
            let began = Instant::now();
            let is_heartbeat = is_heartbeat || began - last_report >= heartbeat;
            if is_heartbeat || !changes.is_empty() {
                last_report = began;
            }
            reporting.set_standing(self.store.is_leaving(), self.replicator.backlog() > 0);
            reporting.begin_round(changes, is_heartbeat);
            let outcome = catch_panic(|| self.make_calls(&mut reporting, &cleanups))
                .unwrap_or_else(|_| {
                    Err(MasterError::Other(Arc::new(io::Error::other("it panicked"))))
                });
            match (&outcome, std::mem::replace(&mut was_away, outcome.is_err())) {
                (Err(cause), false) => warn!("carrying on without the master: {cause}"),
                (Ok(()), true) => info!("the master is back"),
                _ => {}
            }
            if outcome.is_err() {
                reporting.handle_failure();
                last_report = Instant::now();
            }
            self.reporter.end_round(waiters, reporting.is_listed(), began.elapsed());
            self.replicator.note_heartbeat();
        }
        if reporting.is_registered() {
            let _ = catch_panic(|| self.master.unregister(self.reporter.id()));
        }
        self.reporter.note_stopped();
    }

    fn make_calls(&self, reporting: &mut Reporting, cleanups: &Arc<()>) -> Result<(), MasterError> {
        while let Some(call) = reporting.poll_call(&self.store, Instant::now()) {
            match call {
                Call::Register => {
                    self.reporter.note_registered(self.master.register(self.reporter.id())?);
                    reporting.handle_registered(Instant::now());
                }
                Call::Report(reports) => {
                    let _timer = self.activity.time(Operation::Report);
                    let duties = reporting.handle_answer(
                        self.master.report(self.reporter.id(), &reports)?,
                        &self.store,
                    );
                    self.clean_up(duties.cleanup, cleanups);
                    self.replicator.repair(duties.repairs);
                    if duties.has_new_peers {
                        self.replicator.note_new_peers();
                    }
                }
            }
        }
        Ok(())
    }

    /// Each cleanup that waits for the other thread holds a clone of `queued`.
    fn clean_up(&self, cleanup: Cleanup, queued: &Arc<()>) {
        if cleanup.is_quick() && Arc::strong_count(queued) == 1 {
            return cleanup.apply(&self.store, &self.recollection);
        }
        let (store, recollection, queued) =
            (self.store.clone(), Arc::clone(&self.recollection), Arc::clone(queued));
        self.removals.run(move || {
            cleanup.apply(&store, &recollection);
            drop(queued);
        });
    }
}
