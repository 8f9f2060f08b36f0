//! Back-pressure on local callers.

use std::collections::hash_map::Entry;

use parking_lot::{Condvar, Mutex};

use super::context::Map;
use super::{ConnectionManagerId, Limits, NetError};

/// Requests up to this size have a budget of their own, so that large ones never hold them up.
const SMALL: usize = 64 << 10;
/// Each peer may have this fraction of a limit whatever the others have, so a paused one stops no other.
const OWN_SHARE: usize = 16;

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

    fn subtract(&mut self, settled: Self) {
        self.requests -= settled.requests;
        self.bytes = [0, 1].map(|lane| self.bytes[lane] - settled.bytes[lane]);
    }
}

fn lane(size: usize) -> usize {
    usize::from(size > SMALL)
}

pub(super) struct Gate {
    state: Mutex<State>,
    room: Condvar,
    most_requests: usize,
    most_bytes: usize,
}

#[derive(Default)]
struct State {
    all: Load,
    by_peer: Map<ConnectionManagerId, Load>,
    is_closed: bool,
}

impl Gate {
    pub fn new(limits: &Limits) -> Self {
        Self {
            state: Mutex::default(),
            room: Condvar::new(),
            most_requests: limits.pending_requests.max(1),
            most_bytes: limits.pending_request_bytes.max(1),
        }
    }

    /// Counts a request of `size` bytes in. One may pass the byte limit, or it would never go.
    pub fn enter(
        &self,
        peer: ConnectionManagerId,
        size: usize,
        when_full: WhenFull,
    ) -> Result<(), NetError> {
        let is_full = |state: &mut State| {
            let is_over_share = |own| self.is_over(own, size, OWN_SHARE);
            self.is_full(state, size) && state.by_peer.get(&peer).is_some_and(is_over_share)
        };
        let mut state = self.state.lock();
        if when_full == WhenFull::Wait {
            self.room.wait_while(&mut state, is_full);
        } else if when_full == WhenFull::Refuse && is_full(&mut state) {
            return Err(NetError::QueueFull);
        }
        if state.is_closed {
            return Err(NetError::Shutdown);
        }
        state.all.add(size);
        state.by_peer.entry(peer).or_default().add(size);
        Ok(())
    }

    pub fn wait_for_room(&self, size: usize) {
        self.room.wait_while(&mut self.state.lock(), |state| self.is_full(state, size));
    }

    pub fn leave(&self, settled: impl Iterator<Item = (ConnectionManagerId, Load)>) {
        let State { all, by_peer, .. } = &mut *self.state.lock();
        for (peer, load) in settled {
            all.subtract(load);
            if let Entry::Occupied(mut own) = by_peer.entry(peer) {
                own.get_mut().subtract(load);
                if own.get().requests == 0 {
                    own.remove();
                }
            }
        }
        self.room.notify_all();
    }

    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.room.notify_all();
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        let state = self.state.lock();
        state.all == Load::default() && state.by_peer.is_empty()
    }

    fn is_full(&self, state: &State, size: usize) -> bool {
        !state.is_closed && self.is_over(&state.all, size, 1)
    }

    fn is_over(&self, load: &Load, size: usize, share: usize) -> bool {
        load.requests >= self.most_requests.div_ceil(share)
            || load.bytes[lane(size)] >= self.most_bytes.div_ceil(share)
    }
}
