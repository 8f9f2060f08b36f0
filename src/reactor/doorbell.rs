//! Waking a thread only if it sleeps, with no wake-up lost.

use super::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst, fence};

/// Each side writes, fences, and reads what the other writes. So either the sleeper sees the
/// mail, or the sender sees that it sleeps.
#[derive(Default)]
pub(super) struct Doorbell {
    is_asleep: AtomicBool,
}

impl Doorbell {
    /// Call this after leaving mail. Of several senders, only one calls `wake`.
    pub fn ring(&self, wake: impl FnOnce()) {
        fence(SeqCst);
        if self.is_asleep.load(Relaxed) && self.is_asleep.swap(false, Relaxed) {
            wake();
        }
    }

    /// Runs `sleep` unless there is mail. Any mail that comes later interrupts it.
    pub fn sleep_unless<T>(
        &self,
        has_mail: impl FnOnce() -> bool,
        sleep: impl FnOnce() -> T,
    ) -> Option<T> {
        self.is_asleep.swap(true, Relaxed);
        fence(SeqCst);
        let outcome = (!has_mail()).then(sleep);
        self.is_asleep.swap(false, Relaxed);
        outcome
    }
}
