//! What the master has yet to hear of, and who waits for it to.

use std::mem;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::block::BlockId;
use crate::cluster::Changes;
use crate::manager::Error;
use crate::net::{ConnectionManagerId, Promise, Resolver};
use crate::store::Observer;

/// A master that took this long to fail is not waited for again until a heartbeat gets through.
const SLOW_FAILURE: Duration = Duration::from_millis(500);
const REJOINING_TAKES: Duration = Duration::from_secs(3);

type Waiters = Vec<Resolver<bool, Error>>;

pub(in crate::manager) struct Reporter {
    state: Mutex<State>,
    wake: Condvar,
}

struct State {
    id: ConnectionManagerId,
    next: Round,
    is_listed: bool,
    /// Whether the last round has failed, and slowly.
    is_master_silent: bool,
    has_registered: bool,
    /// When it last had to register, other than the first time.
    rejoined_at: Option<Instant>,
    stage: Stage,
}

#[derive(Default)]
pub(super) struct Round {
    pub changes: Changes,
    pub waiters: Waiters,
    pub is_heartbeat: bool,
}

#[derive(PartialEq)]
enum Stage {
    Running,
    Stopping,
    Stopped,
}

impl Reporter {
    pub(super) fn new(id: ConnectionManagerId) -> Self {
        let (next, is_listed, is_master_silent, has_registered, rejoined_at) = Default::default();
        let state = State {
            id,
            next,
            is_listed,
            is_master_silent,
            has_registered,
            rejoined_at,
            stage: Stage::Running,
        };
        Self { state: Mutex::new(state), wake: Condvar::new() }
    }

    /// The address under which the master lists this node.
    pub fn id(&self) -> ConnectionManagerId {
        self.state.lock().id
    }

    /// As of the last round.
    pub fn is_listed(&self) -> bool {
        self.state.lock().is_listed
    }

    /// Whether the master has heard of every change so far.
    pub fn reported(&self) -> Promise<bool, Error> {
        let mut state = self.state.lock();
        if state.is_master_silent || state.stage != Stage::Running {
            return Promise::settled(Ok(false));
        }
        let (resolver, promise) = Promise::new(Duration::ZERO);
        state.next.waiters.push(resolver);
        self.wake.notify_all();
        promise
    }

    /// Gives the goodbye to the master a moment to go out. The master then repairs what this node held.
    pub fn stop(&self) {
        let mut state = self.state.lock();
        if state.stage == Stage::Running {
            state.stage = Stage::Stopping;
            self.wake.notify_all();
            self.wake.wait_while_for(
                &mut state,
                |state| state.stage != Stage::Stopped,
                SLOW_FAILURE,
            );
        }
    }

    /// Like [`reported`](Self::reported), and calls the master even if nothing has changed.
    pub fn heartbeat_now(&self) -> Promise<bool, Error> {
        self.state.lock().next.is_heartbeat = true;
        self.reported()
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.state.lock().stage != Stage::Running
    }

    pub(super) fn is_master_silent(&self) -> bool {
        self.state.lock().is_master_silent
    }

    /// Whether the other nodes may not have found the master again yet.
    pub(super) fn has_just_rejoined(&self) -> bool {
        self.state.lock().rejoined_at.is_some_and(|rejoined| rejoined.elapsed() < REJOINING_TAKES)
    }

    pub(super) fn note_registered(&self, id: ConnectionManagerId) {
        let mut state = self.state.lock();
        state.rejoined_at = mem::replace(&mut state.has_registered, true).then(Instant::now);
        (state.id, state.is_listed) = (id, false);
    }

    /// Waits until somebody waits for a report, or `timeout` has passed. `None` means stop.
    pub(super) fn next_round(&self, timeout: Duration) -> Option<Round> {
        let mut state = self.state.lock();
        let is_idle =
            |state: &mut State| state.next.waiters.is_empty() && state.stage == Stage::Running;
        self.wake.wait_while_for(&mut state, is_idle, timeout);
        let round = mem::take(&mut state.next);
        if state.stage == Stage::Running {
            return Some(round);
        }
        drop(state);
        self.end_round(round.waiters, false, Duration::ZERO);
        None
    }

    pub(super) fn end_round(&self, mut waiters: Waiters, is_listed: bool, took: Duration) {
        let mut state = self.state.lock();
        (state.is_listed, state.is_master_silent) = (is_listed, !is_listed && took > SLOW_FAILURE);
        if state.is_master_silent {
            waiters.append(&mut state.next.waiters);
        }
        drop(state);
        for waiter in waiters {
            waiter.settle(Ok(is_listed));
        }
    }

    pub(super) fn note_stopped(&self) {
        self.state.lock().stage = Stage::Stopped;
        self.wake.notify_all();
    }
}

impl Observer for Reporter {
    fn changed(&self, id: &BlockId, is_lost: bool) {
        *self.state.lock().next.changes.entry(id.clone()).or_default() |= is_lost;
    }
}
