//! Polling for a moment before sleeping, as long as the machine has a core to spare.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

/// A yield this long means that another thread took the core for a whole time slice. A sleeper
/// would have been woken ahead of that thread, so polling is then the slower way to wait.
const LOST_SLICE: Duration = Duration::from_micros(900);
/// Polls that must go well to pay for one lost slice.
const POLLS_TO_BREAK_EVEN: u32 = 300;
const SHORTEST_REST: Duration = Duration::from_millis(4);
const LONGEST_REST: Duration = Duration::from_secs(2);

thread_local! {
    static POLLS_SINCE_LOSS: Cell<u32> = const { Cell::new(0) };
    /// The start and length of this thread's latest rest from polling.
    static REST: Cell<Option<(Instant, Duration)>> = const { Cell::new(None) };
}

/// Polls `is_done` for up to `limit`. False means that the caller should sleep instead.
pub(crate) fn spin(limit: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    if limit.is_zero() || REST.get().is_some_and(|(began, length)| start < began + length) {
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
        let before = std::mem::replace(&mut now, Instant::now());
        if now - before > LOST_SLICE {
            rest(now);
        }
    }
    true
}

/// Rests longer each time that polling loses a slice before it has paid for the last.
fn rest(now: Instant) {
    let length = match REST.get() {
        Some((_, last)) if POLLS_SINCE_LOSS.get() < POLLS_TO_BREAK_EVEN => last * 4,
        _ => SHORTEST_REST,
    };
    POLLS_SINCE_LOSS.set(0);
    REST.set(Some((now, length.min(LONGEST_REST))));
}
