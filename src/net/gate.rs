//! Back-pressure on local callers.

use parking_lot::{Condvar, Mutex};

use super::{Limits, NetError};

/// Requests up to this size have a budget of their own, so that large ones never hold them up.
const SMALL: usize = 64 << 10;

/// What a sender does when too many requests wait for acks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WhenFull {
    Wait,
    Refuse,
    /// For follow-up work, such as retries and replicas, which the work before it bounds.
    Exceed,
}

/// A number of requests, and the bytes of the small and the large ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Load {
    requests: usize,
    bytes: [usize; 2],
}

impl Load {
    pub fn add(&mut self, size: usize) {
        self.requests += 1;
        self.bytes[lane(size)] += size;
    }
}

fn lane(size: usize) -> usize {
    usize::from(size > SMALL)
}

pub(super) struct Gate {
    /// `None` once the loop has ended.
    load: Mutex<Option<Load>>,
    room: Condvar,
    most_requests: usize,
    most_bytes: usize,
}

impl Gate {
    pub fn new(limits: &Limits) -> Self {
        Self {
            load: Mutex::new(Some(Load::default())),
            room: Condvar::new(),
            most_requests: limits.pending_requests.max(1),
            most_bytes: limits.pending_request_bytes.max(1),
        }
    }

    /// Counts a request of `size` bytes in. One may pass the byte limit, or it would never go.
    pub fn enter(&self, size: usize, when_full: WhenFull) -> Result<(), NetError> {
        let mut guard = self.load.lock();
        if when_full == WhenFull::Wait {
            self.room.wait_while(&mut guard, |load| self.is_full(load, size));
        } else if when_full == WhenFull::Refuse && self.is_full(&guard, size) {
            return Err(NetError::QueueFull);
        }
        guard.as_mut().map(|load| load.add(size)).ok_or(NetError::Shutdown)
    }

    pub fn wait_for_room(&self, size: usize) {
        self.room.wait_while(&mut self.load.lock(), |load| self.is_full(load, size));
    }

    fn is_full(&self, load: &Option<Load>, size: usize) -> bool {
        load.is_some_and(|load| {
            load.requests >= self.most_requests || load.bytes[lane(size)] >= self.most_bytes
        })
    }

    pub fn leave(&self, settled: Load) {
        if settled.requests == 0 {
            return;
        }
        if let Some(load) = &mut *self.load.lock() {
            load.requests -= settled.requests;
            load.bytes = [0, 1].map(|lane| load.bytes[lane] - settled.bytes[lane]);
        }
        self.room.notify_all();
    }

    pub fn close(&self) {
        *self.load.lock() = None;
        self.room.notify_all();
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.load.lock().is_none_or(|load| load == Load::default())
    }
}
