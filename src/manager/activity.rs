//! What a node's operations take, and why it refuses puts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use log::warn;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::block::BlockId;
use crate::latency::Latency;
use crate::store::StoreError;
use crate::throttle::Throttle;

/// What a node has done since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ActivityStats {
    /// The puts that its stores have refused, of the engine and of peers.
    pub refusals: Refusals,
    /// How long consumers of its fetchers have waited for a block.
    pub fetch_wait: Duration,
    /// The reads that a holder has failed, and that were then tried elsewhere.
    pub failovers: u64,
    /// Now: the blocks that it is copying to others, or has been told to.
    pub blocks_to_copy: u64,
    latencies: [Latency; Operation::ALL.len()],
}

/// Refused puts, by cause. [`NetStats`](crate::net::NetStats) counts the requests that were turned away as busy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Refusals {
    /// The memory budget had no room.
    pub memory: u64,
    /// The disk quota had none.
    pub quota: u64,
    /// Every directory was full or failing.
    pub disk: u64,
    /// The node was leaving.
    pub leaving: u64,
    /// It was a copy of a block that has been removed.
    pub removed: u64,
}

/// Something that a node times, if [`measure_latency`](crate::Config::measure_latency) is set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// The engine's get, local or remote.
    Get,
    /// The engine's put, with its replicas and the master's ack.
    Put,
    /// A peer's gets in one message, until the answer is ready to send.
    ServeGet,
    /// A peer's put, with its replicas and the master's ack.
    ServePut,
    /// Sending one copy to a peer.
    Replicate,
    /// One report to the master.
    Report,
}

impl ActivityStats {
    /// How long `operation` has taken.
    pub fn latency(&self, operation: Operation) -> Latency {
        self.latencies[operation as usize]
    }
}

impl Operation {
    /// Every operation, with its name in metrics.
    pub const ALL: &[(Self, &str)] = &[
        (Self::Get, "get"),
        (Self::Put, "put"),
        (Self::ServeGet, "serve_get"),
        (Self::ServePut, "serve_put"),
        (Self::Replicate, "replicate"),
        (Self::Report, "report"),
    ];
}

/// Clones share one set of counters.
#[derive(Clone)]
pub(super) struct Activity {
    stats: Arc<Mutex<ActivityStats>>,
    measures_latency: bool,
    shortfalls: Arc<Throttle>,
}

/// Counts the time until it is dropped.
pub(super) struct Timer(Activity, Operation, Instant);

impl Activity {
    pub fn new(measures_latency: bool) -> Self {
        Self { stats: Arc::default(), shortfalls: Arc::default(), measures_latency }
    }

    pub fn stats(&self) -> ActivityStats {
        *self.stats.lock()
    }

    pub fn time(&self, operation: Operation) -> Option<Timer> {
        self.measures_latency.then(|| Timer(self.clone(), operation, Instant::now()))
    }

    /// Times `work` only if it yields something. If not, it is about to be done and timed elsewhere.
    pub fn time_if_done<T>(
        &self,
        operation: Operation,
        work: impl FnOnce() -> Option<T>,
    ) -> Option<T> {
        let began = self.measures_latency.then(Instant::now);
        work().inspect(|_| began.into_iter().for_each(|began| self.record(operation, began)))
    }

    pub fn note_copies(&self, id: &BlockId, copies: u8, factor: u8) {
        if copies < factor && self.shortfalls.lets_pass(Instant::now()) {
            warn!("block {id} is on {copies} of the {factor} nodes that its level asks for");
        }
    }

    pub fn note_fetch_wait(&self, since: Instant) {
        self.stats.lock().fetch_wait += since.elapsed();
    }

    pub fn note_refusal(&self, cause: &StoreError) {
        use StoreError::*;
        let refusals = &mut self.stats.lock().refusals;
        *match cause {
            TooLarge { .. } | NoRoom { .. } | Busy { .. } | IndexFull { .. } | TmpfsFull { .. } => {
                &mut refusals.memory
            }
            QuotaExceeded { .. } | QuotaBusy { .. } => &mut refusals.quota,
            DiskFull { .. } | NoInodes { .. } | UnusableRoot { .. } | Io { .. } => {
                &mut refusals.disk
            }
            Leaving => &mut refusals.leaving,
            RemovedCopy => &mut refusals.removed,
            _ => return,
        } += 1;
    }

    fn record(&self, operation: Operation, began: Instant) {
        self.stats.lock().latencies[operation as usize].record(began.elapsed());
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.0.record(self.1, self.2);
    }
}
