//! A number of bytes that requests share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(super) struct Allowance {
    taken: Arc<AtomicU64>,
    limit: u64,
}

/// Dropping it gives its bytes back.
pub(super) struct Share {
    taken: Arc<AtomicU64>,
    size: u64,
}

impl Allowance {
    pub fn new(limit: usize) -> Self {
        Self { taken: Arc::default(), limit: limit as u64 }
    }

    /// A share that is the only one may be of any size.
    pub fn take(&self, size: u64) -> Option<Share> {
        let within_limit =
            |taken| (taken == 0 || taken + size <= self.limit).then_some(taken + size);
        self.taken
            .try_update(Relaxed, Relaxed, within_limit)
            .ok()
            .map(|_| Share { taken: Arc::clone(&self.taken), size })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.taken.fetch_sub(self.size, Relaxed);
    }
}
