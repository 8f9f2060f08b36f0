//! Polling for a moment before sleeping, as long as the machine has a core to spare.

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

/// A yield this long means that another thread took the core for a whole time slice. A sleeper
/// would have been woken ahead of that thread, so polling is then the slower way to wait.
const LOST_SLICE: Duration = Duration::from_micros(900);
/// Polls that must go well to pay for one lost slice.
const POLLS_TO_BREAK_EVEN: u32 = 300;
const SHORTEST_REST_US: u64 = 4_000;
const LONGEST_REST_US: u64 = 2_000_000;

thread_local! {
    static POLLS_SINCE_LOSS: Cell<u32> = const { Cell::new(0) };
}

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
    POLLS_SINCE_LOSS.set(POLLS_SINCE_LOSS.get().saturating_add(1));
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

/// Rests longer each time that polling loses a slice before it has paid for the last.
fn rest(lost_at: u64, now: u64) {
    let had_paid = POLLS_SINCE_LOSS.replace(0) >= POLLS_TO_BREAK_EVEN;
    if lost_at >= REST_UNTIL_US.load(Relaxed) {
        let length = if had_paid { 0 } else { REST_US.load(Relaxed) * 4 }
            .clamp(SHORTEST_REST_US, LONGEST_REST_US);
        REST_US.store(length, Relaxed);
        REST_UNTIL_US.store(now + length, Relaxed);
    }
}
