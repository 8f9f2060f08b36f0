//! Polling for a moment before sleeping, as long as the machine has a core to spare.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

/// A yield this long means that another thread took the core for a whole time slice. A sleeper
/// would have been woken ahead of that thread, so polling is then the slower way to wait.
const LOST_SLICE: Duration = Duration::from_micros(900);
const SHORTEST_REST_US: u64 = 2_000;
const LONGEST_REST_US: u64 = 2_000_000;

// Busy cores are a fact about the machine, so all threads share what one has learned.
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
static REST_UNTIL_US: AtomicU64 = AtomicU64::new(0);
static REST_US: AtomicU64 = AtomicU64::new(0);

/// Polls `is_done` for up to `limit`. False means that the caller should sleep instead.
pub(super) fn spin(limit: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let start = EPOCH.elapsed();
    if limit.is_zero() || (start.as_micros() as u64) < REST_UNTIL_US.load(Relaxed) {
        return false;
    }
    let mut now = start;
    while !is_done() {
        if now - start > limit {
            return false;
        }
        // The thread that we wait for may be queued on this very core.
        thread::yield_now();
        let before = std::mem::replace(&mut now, EPOCH.elapsed());
        if now - before > LOST_SLICE {
            rest(before.as_micros() as u64, now.as_micros() as u64);
        }
    }
    true
}

/// Rests longer each time that polling loses a slice soon after it resumed.
fn rest(lost_at: u64, now: u64) {
    let Some(polled_for) = lost_at.checked_sub(REST_UNTIL_US.load(Relaxed)) else { return };
    let soon = polled_for < 4 * (now - lost_at);
    let length =
        if soon { REST_US.load(Relaxed) * 4 } else { 0 }.clamp(SHORTEST_REST_US, LONGEST_REST_US);
    REST_US.store(length, Relaxed);
    REST_UNTIL_US.store(now + length, Relaxed);
}
