//! How long something has taken, each time.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A histogram of durations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Latency {
    /// For each of [`BOUNDS`](Self::BOUNDS), those that took longer than the one before and no longer
    /// than it. The last count is of those that took longer still.
    pub counts: [u64; Latency::BOUNDS.len() + 1],
    /// Their sum.
    pub total: Duration,
}

impl Latency {
    /// From 4 µs to 17 s, each four times the last.
    pub const BOUNDS: [Duration; 12] = {
        let (mut bounds, mut at) = ([Duration::ZERO; 12], 0);
        while at < bounds.len() {
            bounds[at] = Duration::from_micros(4 << (2 * at));
            at += 1;
        }
        bounds
    };

    pub(crate) fn record(&mut self, took: Duration) {
        self.counts[Self::BOUNDS.partition_point(|&bound| bound < took)] += 1;
        self.total += took;
    }
}
