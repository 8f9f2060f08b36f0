//! Telling the master what this node holds.
//!
//! One report is out at a time, and changes gather behind it, so the batches grow with the load.
//! A report gives each block's status at the time of sending, so none can be out of order.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use log::{info, warn};

use super::repair::Repairer;
use super::reporter::{Changes, Reporter};
use crate::block::BlockId;
use crate::master::{BlockManagerMaster, BlockReport, MasterError, Order};
use crate::store::BlockStore;
use crate::threads::catch_panic;

const BLOCKS_PER_REPORT: usize = 16_384;

pub(super) struct ReportLoop {
    master: Arc<dyn BlockManagerMaster>,
    store: BlockStore,
    reporter: Arc<Reporter>,
    repairer: Arc<Repairer>,
    is_registered: bool,
    is_master_away: bool,
}

impl ReportLoop {
    pub fn new(
        master: Arc<dyn BlockManagerMaster>,
        store: BlockStore,
        reporter: Arc<Reporter>,
        repairer: Arc<Repairer>,
    ) -> Self {
        Self { master, store, reporter, repairer, is_registered: false, is_master_away: false }
    }

    /// Reports until the reporter is stopped.
    pub fn run(mut self, heartbeat: Duration) {
        let mut last_report = Instant::now();
        while let Some((changes, waiters)) =
            self.reporter.next_round(heartbeat.saturating_sub(last_report.elapsed()))
        {
            let is_up_to_date = self.is_registered && !self.is_master_away && changes.is_empty();
            if !is_up_to_date || last_report.elapsed() >= heartbeat {
                self.report_round(changes);
                last_report = Instant::now();
            }
            for waiter in waiters {
                waiter.settle(Ok(!self.is_master_away));
            }
        }
        if self.is_registered {
            let _ = catch_panic(|| self.master.unregister(self.reporter.id()));
        }
        self.reporter.note_stopped();
    }

    fn report_round(&mut self, changes: Changes) {
        let began = Instant::now();
        let outcome = catch_panic(|| self.bring_master_up_to_date(&changes))
            .unwrap_or_else(|_| Err(MasterError::Other(Arc::new(io::Error::other("it panicked")))));
        match (&outcome, mem::replace(&mut self.is_master_away, outcome.is_err())) {
            (Err(cause), false) => warn!("carrying on without the master: {cause}"),
            (Ok(()), true) => info!("the master is back"),
            _ => {}
        }
        self.reporter.end_round(outcome.is_err().then_some(changes), began.elapsed());
    }

    fn bring_master_up_to_date(&mut self, changes: &Changes) -> Result<(), MasterError> {
        // A heartbeat goes first, so that each put does not encode the whole backlog in vain.
        if let Changes::These(ids) = changes
            && self.is_registered
            && (!self.is_master_away || self.report([].into_iter())?)
            && self.report(ids.iter().cloned())?
        {
            return Ok(());
        }
        if mem::take(&mut self.is_registered) {
            self.reporter.note_rejoining();
        }
        self.reporter.set_id(self.master.register(self.reporter.id())?);
        self.is_registered = self.report(self.store.list().map(|(id, _)| id))?;
        Ok(())
    }

    /// Returns false if the master does not know this node.
    fn report(&self, ids: impl Iterator<Item = BlockId>) -> Result<bool, MasterError> {
        let describe = |id| match self.store.describe(&id) {
            Some((level, status)) => BlockReport::new(id, status, level.replication()),
            None => BlockReport::new(id, Default::default(), 1),
        };
        let mut reports = ids.map(describe).peekable();
        loop {
            let batch: Vec<_> = reports.by_ref().take(BLOCKS_PER_REPORT).collect();
            let Some(orders) = self.master.report(self.reporter.id(), &batch)? else {
                return Ok(false);
            };
            let had_orders = !orders.is_empty();
            self.obey(orders);
            // A full answer may mean that more orders are waiting.
            if reports.peek().is_none() && !(had_orders && batch.is_empty()) {
                return Ok(true);
            }
        }
    }

    fn obey(&self, orders: Vec<Order>) {
        let mut lacking_copies = Vec::new();
        for order in orders {
            let (Order::Remember { id, replication } | Order::Repair { id, replication }) = &order;
            self.store.raise_replication(id, *replication);
            if matches!(order, Order::Repair { .. }) {
                lacking_copies.push(id.clone());
            }
        }
        if !lacking_copies.is_empty() {
            self.repairer.repair(lacking_copies);
        }
    }
}
