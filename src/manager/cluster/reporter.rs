//! What the master has yet to hear of, and who waits for it to.

use std::mem;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use parking_lot::{Condvar, Mutex};

use crate::block::BlockId;
use crate::manager::Error;
use crate::net::{ConnectionManagerId, Promise, Resolver};
use crate::store::Observer;

/// While the master is away, more changes than this are not kept. Registering afresh catches up.
const MOST_CHANGES_KEPT: usize = 100_000;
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
    changes: Changes,
    waiters: Waiters,
    /// Present while the last report has failed: how long that took.
    failed_after: Option<Duration>,
    /// When it last had to register, other than the first time.
    rejoined_at: Option<Instant>,
    stage: Stage,
}

pub(super) enum Changes {
    These(HashSet<BlockId>),
    TooMany,
}

#[derive(PartialEq)]
enum Stage {
    Running,
    Stopping,
    Stopped,
}

impl Changes {
    fn none() -> Self {
        Self::These(HashSet::default())
    }

    pub fn is_empty(&self) -> bool {
        matches!(self, Self::These(ids) if ids.is_empty())
    }

    fn add(&mut self, id: BlockId, is_master_away: bool) {
        match self {
            Self::These(ids) if is_master_away && ids.len() >= MOST_CHANGES_KEPT => {
                *self = Self::TooMany;
            }
            Self::These(ids) => _ = ids.insert(id),
            Self::TooMany => {}
        }
    }
}

impl Reporter {
    pub(super) fn new(id: ConnectionManagerId) -> Self {
        let (changes, waiters, stage) = (Changes::none(), Vec::new(), Stage::Running);
        let state = State { id, changes, waiters, failed_after: None, rejoined_at: None, stage };
        Self { state: Mutex::new(state), wake: Condvar::new() }
    }

    /// The address under which the master lists this node.
    pub fn id(&self) -> ConnectionManagerId {
        self.state.lock().id
    }

    /// Whether the master has heard of every change so far.
    pub fn reported(&self) -> Promise<bool, Error> {
        let mut state = self.state.lock();
        if state.failed_after > Some(SLOW_FAILURE) || state.stage != Stage::Running {
            return Promise::settled(Ok(false));
        }
        let (resolver, promise) = Promise::new(Duration::ZERO);
        state.waiters.push(resolver);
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

    pub(super) fn set_id(&self, id: ConnectionManagerId) {
        self.state.lock().id = id;
    }

    pub(super) fn note_rejoining(&self) {
        self.state.lock().rejoined_at = Some(Instant::now());
    }

    /// Whether the other nodes may not have found the master again yet.
    pub(super) fn has_just_rejoined(&self) -> bool {
        self.state.lock().rejoined_at.is_some_and(|rejoined| rejoined.elapsed() < REJOINING_TAKES)
    }

    /// Waits until somebody waits for a report, or `timeout` has passed. `None` means stop.
    pub(super) fn next_round(&self, timeout: Duration) -> Option<(Changes, Waiters)> {
        let mut state = self.state.lock();
        let is_idle = |state: &mut State| state.waiters.is_empty() && state.stage == Stage::Running;
        self.wake.wait_while_for(&mut state, is_idle, timeout);
        let waiters = mem::take(&mut state.waiters);
        if state.stage == Stage::Running {
            return Some((mem::replace(&mut state.changes, Changes::none()), waiters));
        }
        drop(state);
        for waiter in waiters {
            waiter.settle(Ok(false));
        }
        None
    }

    /// Takes back the changes of a round that has failed.
    pub(super) fn end_round(&self, unreported: Option<Changes>, took: Duration) {
        let mut state = self.state.lock();
        state.failed_after = unreported.is_some().then_some(took);
        let Some(unreported) = unreported else { return };
        match mem::replace(&mut state.changes, unreported) {
            Changes::These(newer) => newer.into_iter().for_each(|id| state.changes.add(id, true)),
            Changes::TooMany => state.changes = Changes::TooMany,
        }
        let behind = if took > SLOW_FAILURE { mem::take(&mut state.waiters) } else { Vec::new() };
        drop(state);
        for waiter in behind {
            waiter.settle(Ok(false));
        }
    }

    pub(super) fn note_stopped(&self) {
        self.state.lock().stage = Stage::Stopped;
        self.wake.notify_all();
    }
}

impl Observer for Reporter {
    fn changed(&self, id: &BlockId) {
        let mut state = self.state.lock();
        let is_master_away = state.failed_after.is_some();
        state.changes.add(id.clone(), is_master_away);
    }

    fn flush(&self) {
        let _ = self.reported().wait();
    }
}
