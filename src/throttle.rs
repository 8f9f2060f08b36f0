//! Keeping a warning that comes for every block from flooding the log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    /// True at most once in ten seconds.
    pub fn lets_pass(&self, now: Instant) -> bool {
        let mut passed_at = self.0.lock();
        let is_due =
            passed_at.is_none_or(|at| now.saturating_duration_since(at) >= Duration::from_secs(10));
        if is_due {
            *passed_at = Some(now);
        }
        is_due
    }
}
