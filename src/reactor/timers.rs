//! Things that fall due.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// Any duration can be configured, and none overflows.
pub(crate) fn later(now: Instant, delay: Duration) -> Instant {
    now + delay.min(Duration::from_secs(10 * 365 * 24 * 3600))
}

/// When a timer is due, and a number that tells it from others that are due then.
pub(super) type Timer = (Instant, u64);

pub(crate) struct Timers<T> {
    by_time: BTreeMap<Timer, T>,
    count: u64,
}

impl<T> Timers<T> {
    pub fn new() -> Self {
        Self { by_time: BTreeMap::new(), count: 0 }
    }

    pub fn set(&mut self, due: Instant, value: T) -> Timer {
        self.count += 1;
        self.by_time.insert((due, self.count), value);
        (due, self.count)
    }

    pub(super) fn cancel(&mut self, timer: Option<Timer>) {
        timer.and_then(|timer| self.by_time.remove(&timer));
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.by_time.first_key_value().map(|(&(due, _), _)| due)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<T> {
        Some(self.by_time.first_entry().filter(|first| first.key().0 <= now)?.remove())
    }
}
