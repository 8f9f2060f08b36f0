//! Noticing a peer that stands still while it holds memory that others lack.

use std::time::{Duration, Instant};

use crate::budget::Budget;

/// How long a peer may do that.
pub(super) const STALL_UNDER_SHORTAGE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(super) struct Progress {
    pub at: Instant,
    checked_at: Instant,
    /// The budget's count of shortages at the last check.
    shortages: usize,
}

impl Progress {
    pub fn new(now: Instant, budget: &Budget) -> Self {
        Self { at: now, checked_at: now, shortages: budget.shortages() }
    }

    pub fn next_check(&self) -> Instant {
        self.checked_at + STALL_UNDER_SHORTAGE
    }

    /// Whether a check is due, and memory has been short since the last.
    pub fn must_give_way(&mut self, now: Instant, budget: &Budget) -> bool {
        if now < self.next_check() {
            return false;
        }
        let before = std::mem::replace(self, Self { at: self.at, ..Self::new(now, budget) });
        before.shortages != self.shortages
    }
}
