//! Telling the master what this node holds.
//!
//! One report is out at a time, and changes gather behind it, so the batches grow with the load.
//! A report gives each block's status at the time of sending, so none can be out of order.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use foldhash::HashSet;
use log::{info, warn};
use parking_lot::{Condvar, Mutex};

use super::Cluster;
use crate::block::BlockId;
use crate::manager::Error;
use crate::master::{BlockReport, MasterError, Order};
use crate::net::{ConnectionManagerId, Promise, Resolver, Workers};
use crate::store::Observer;

/// With more changes than this unreported, registering afresh is the cheaper way to catch up.
const MOST_CHANGES_KEPT: usize = 100_000;
const BLOCKS_PER_REPORT: usize = 16_384;
/// A master that took this long to fail is not waited for again until a heartbeat gets through.
const SLOW_FAILURE: Duration = Duration::from_millis(500);

const REJOINING_TAKES: Duration = Duration::from_secs(3);

pub(super) struct Reporter {
    state: Mutex<State>,
    wake: Condvar,
}

struct State {
    id: ConnectionManagerId,
    changed: HashSet<BlockId>,
    waiters: Vec<Resolver<bool, Error>>,
    is_master_slow: bool,
    /// When it last had to register, other than the first time.
    rejoined_at: Option<Instant>,
    stage: Stage,
}

#[derive(PartialEq)]
enum Stage {
    Running,
    Stopping,
    Stopped,
}

impl Reporter {
    pub fn new(id: ConnectionManagerId) -> Self {
        let state = State {
            id,
            changed: HashSet::default(),
            waiters: Vec::new(),
            is_master_slow: false,
            rejoined_at: None,
            stage: Stage::Running,
        };
        Self { state: Mutex::new(state), wake: Condvar::new() }
    }

    pub fn id(&self) -> ConnectionManagerId {
        self.state.lock().id
    }

    /// Whether the other nodes may not have found the master again yet.
    pub fn has_just_rejoined(&self) -> bool {
        self.state.lock().rejoined_at.is_some_and(|rejoined| rejoined.elapsed() < REJOINING_TAKES)
    }

    pub fn reported(&self) -> Promise<bool, Error> {
        let mut state = self.state.lock();
        if state.is_master_slow || state.stage != Stage::Running {
            return Promise::settled(Ok(false));
        }
        let (resolver, promise) = Promise::new(Duration::ZERO);
        state.waiters.push(resolver);
        self.wake.notify_all();
        promise
    }

    /// Gives the last word to the master a moment to go out.
    pub fn stop(&self) {
        let mut state = self.state.lock();
        if state.stage == Stage::Running {
            state.stage = Stage::Stopping;
            self.wake.notify_all();
            self.wake.wait_while_for(
                &mut state,
                |state| state.stage != Stage::Stopped,
                SLOW_FAILURE,
            );
        }
    }
}

impl Observer for Reporter {
    fn changed(&self, id: &BlockId) {
        self.state.lock().changed.insert(id.clone());
    }

    fn flush(&self) {
        let _ = self.reported().wait();
    }
}

impl Cluster {
    pub(super) fn keep_reporting(self: &Arc<Self>, heartbeat: Duration, repairs: &Workers) {
        let reporter = &self.reporter;
        let mut is_registered = false;
        let mut is_away = false;
        let mut last_report = Instant::now();
        loop {
            let mut state = reporter.state.lock();
            let is_idle =
                |state: &mut State| state.waiters.is_empty() && state.stage == Stage::Running;
            reporter.wake.wait_while_for(
                &mut state,
                is_idle,
                heartbeat.saturating_sub(last_report.elapsed()),
            );
            let changed = mem::take(&mut state.changed);
            let waiters = mem::take(&mut state.waiters);
            if state.stage != Stage::Running {
                drop(state);
                for waiter in waiters {
                    waiter.settle(Ok(false));
                }
                break;
            }
            drop(state);

            let is_up_to_date = is_registered
                && !is_away
                && changed.is_empty()
                && last_report.elapsed() < heartbeat;
            if !is_up_to_date {
                let began = Instant::now();
                let attempt =
                    || self.bring_master_up_to_date(&changed, is_away, &mut is_registered, repairs);
                let panicked =
                    |_| Err(MasterError::Other(Arc::new(io::Error::other("it panicked"))));
                let outcome = catch_unwind(AssertUnwindSafe(attempt)).unwrap_or_else(panicked);
                match (&outcome, mem::replace(&mut is_away, outcome.is_err())) {
                    (Err(cause), false) => warn!("carrying on without the master: {cause}"),
                    (Ok(()), true) => info!("the master is back"),
                    _ => {}
                }
                last_report = Instant::now();
                self.note_outcome(
                    is_away.then_some(changed),
                    last_report - began,
                    &mut is_registered,
                );
            }
            for waiter in waiters {
                waiter.settle(Ok(!is_away));
            }
        }
        if is_registered {
            let _ = catch_unwind(AssertUnwindSafe(|| self.master.unregister(self.id())));
        }
        reporter.state.lock().stage = Stage::Stopped;
        reporter.wake.notify_all();
    }

    fn note_outcome(
        &self,
        unreported: Option<HashSet<BlockId>>,
        took: Duration,
        is_registered: &mut bool,
    ) {
        let mut state = self.reporter.state.lock();
        state.is_master_slow = unreported.is_some() && took > SLOW_FAILURE;
        if let Some(unreported) = unreported {
            let newer = mem::replace(&mut state.changed, unreported);
            state.changed.extend(newer);
            *is_registered &= state.changed.len() <= MOST_CHANGES_KEPT;
            if !*is_registered {
                state.changed = HashSet::default();
            }
        }
        let behind = if state.is_master_slow { mem::take(&mut state.waiters) } else { Vec::new() };
        drop(state);
        for waiter in behind {
            waiter.settle(Ok(false));
        }
    }

    fn bring_master_up_to_date(
        self: &Arc<Self>,
        changed: &HashSet<BlockId>,
        was_away: bool,
        is_registered: &mut bool,
        repairs: &Workers,
    ) -> Result<(), MasterError> {
        // A heartbeat goes first, so that each put does not encode the whole backlog in vain.
        if *is_registered
            && (!was_away || self.report([].iter(), repairs)?)
            && self.report(changed.iter(), repairs)?
        {
            return Ok(());
        }
        if mem::take(is_registered) {
            self.reporter.state.lock().rejoined_at = Some(Instant::now());
        }
        let id = self.master.register(self.id())?;
        self.reporter.state.lock().id = id;
        *is_registered = self.report(self.store.list().iter().map(|(id, _)| id), repairs)?;
        Ok(())
    }

    /// Returns false if the master does not know this node.
    fn report<'a>(
        self: &Arc<Self>,
        ids: impl Iterator<Item = &'a BlockId>,
        repairs: &Workers,
    ) -> Result<bool, MasterError> {
        let describe = |id: &BlockId| match self.store.describe(id) {
            Some((level, status)) => BlockReport::new(id.clone(), status, level.replication()),
            None => BlockReport::new(id.clone(), Default::default(), 1),
        };
        let mut reports = ids.map(describe).peekable();
        loop {
            let batch: Vec<_> = reports.by_ref().take(BLOCKS_PER_REPORT).collect();
            let Some(orders) = self.master.report(self.id(), &batch)? else { return Ok(false) };
            let had_orders = !orders.is_empty();
            self.obey(orders, repairs);
            // A full answer may mean that more orders are waiting.
            if reports.peek().is_none() && !(had_orders && batch.is_empty()) {
                return Ok(true);
            }
        }
    }

    fn obey(self: &Arc<Self>, orders: Vec<Order>, repairs: &Workers) {
        let mut short = Vec::new();
        for order in orders {
            let (Order::Remember { id, replication } | Order::Repair { id, replication }) = &order;
            self.store.raise_replication(id, *replication);
            if matches!(order, Order::Repair { .. }) {
                short.push(id.clone());
            }
        }
        if !short.is_empty() {
            let cluster = Arc::clone(self);
            repairs.run(move || cluster.repair(&short));
        }
    }
}
