//! The removals that a node knows of, which it tells a restarted master and holds copies against.

use std::time::Duration;

use parking_lot::Mutex;

use super::Holdings;
use crate::block::BlockId;
use crate::master::{Born, Fact, News, Removal, Removals};
use crate::store::Birth;
use crate::wire::Replica;

#[derive(Default)]
pub(crate) struct Recollection(Mutex<State>);

#[derive(Default)]
struct State {
    removals: Removals,
    /// Every removal up to this stamp has been applied.
    heard: Option<u64>,
    /// Every block from before this stamp has been dropped once.
    floor: u64,
    /// The floor by which the master still judges this node's copies, or 0.
    floor_in_force: u64,
}

/// The removals in one answer. They may take long, so reports go on meanwhile.
#[derive(Default)]
pub(crate) struct Cleanup {
    removals: Vec<Removal>,
    heard: Option<u64>,
    floor: u64,
}

impl Recollection {
    /// `None` until a master has told this node the time.
    pub fn heard(&self) -> Option<u64> {
        self.0.lock().heard
    }

    /// What to say of a copy that is sent, if a master has told this node the time. A block that has
    /// no stamp yet goes with what had been heard when its copying began, which is no later than its put.
    pub fn vouch(
        &self,
        birth: impl FnOnce() -> Option<Birth>,
        heard_at_start: Option<u64>,
        replication: u8,
    ) -> Option<Replica> {
        // Read first: every removal up to it has then been applied to the block.
        let heard = self.heard()?;
        let stamp = if let Some(Birth::Stamped(stamp)) = birth() {
            stamp
        } else {
            heard_at_start.unwrap_or(heard)
        };
        Some(Replica { stamp, heard, replication })
    }

    /// Whether `copy` was removed, or may have been by a removal that its sender missed and we forgot.
    pub fn bars(&self, id: &BlockId, copy: Replica) -> bool {
        let State { removals, floor_in_force, .. } = &*self.0.lock();
        copy.stamp < removals.latest_of(id).max(*floor_in_force)
            || copy.stamp.max(copy.heard) < removals.horizon()
    }

    pub(super) fn floor(&self) -> u64 {
        self.0.lock().floor
    }

    /// What a master must hear before any of this node's blocks.
    pub(super) fn introduction(&self, node_id: &str, uptime: Duration) -> Vec<Fact> {
        let State { removals, heard, .. } = &*self.0.lock();
        let heard = heard.map_or(Born::Ago(uptime.as_micros() as u64), Born::At);
        let joining = Fact::Joining { id: node_id.into(), heard, horizon: removals.horizon() };
        let remembered = removals.since(0).map(|(_, removal)| Fact::Remembered(removal.clone()));
        [joining].into_iter().chain(remembered).collect()
    }

    /// `is_caught_up` says that the master has judged every block, and has no more to tell.
    pub(super) fn learn(&self, news: News, is_caught_up: bool) -> Cleanup {
        let state = &mut *self.0.lock();
        let mut removals = news.removals;
        removals.retain(|removal| state.removals.insert(removal));
        state.removals.raise_horizon(news.horizon);
        state.removals.forget_excess(u64::MAX);
        removals.extend(news.stale);
        let is_floor_new = std::mem::replace(&mut state.floor_in_force, news.floor) < news.floor;
        removals.extend(is_floor_new.then(|| Removal::of_all_before(news.floor)));
        Cleanup { removals, heard: is_caught_up.then_some(news.now), floor: news.floor }
    }
}

impl Cleanup {
    pub fn is_quick(&self) -> bool {
        self.removals.is_empty()
    }

    /// Cleanups must be applied in the order in which they were made.
    pub fn apply(self, holdings: &impl Holdings, recollection: &Recollection) {
        for removal in &self.removals {
            holdings.apply(removal);
        }
        let mut state = recollection.0.lock();
        (state.heard, state.floor) = (state.heard.max(self.heard), state.floor.max(self.floor));
    }
}
