//! What the state machines need of a node's stores.

use std::time::Instant;

use crate::block::{BlockId, Outline, Verdict};
use crate::master::Removal;
use crate::store::{Birth, BlockStore, Description};

pub(crate) trait Holdings {
    fn description(&self, id: &BlockId) -> Option<Description>;

    /// A part of the blocks, or `None` past the last.
    fn page(&self, number: usize) -> Option<Vec<BlockId>>;

    fn set_stamp(&self, id: &BlockId, born_at: Instant, stamp: u64);

    fn raise_factor(&self, id: &BlockId, replication: u8);

    fn outline(&self, id: &BlockId) -> Option<Outline>;

    /// Accepts or drops the map output, if it is still the one with this birth.
    fn pass_verdict(&self, id: &BlockId, birth: Birth, verdict: Verdict);

    /// This may take long.
    fn apply(&self, removal: &Removal);
}

impl Holdings for BlockStore {
    fn description(&self, id: &BlockId) -> Option<Description> {
        self.describe(id)
    }

    fn page(&self, number: usize) -> Option<Vec<BlockId>> {
        Some(self.list_page(number)?.into_iter().map(|(id, _)| id).collect())
    }

    fn set_stamp(&self, id: &BlockId, born_at: Instant, stamp: u64) {
        self.stamp(id, born_at, stamp);
    }

    fn raise_factor(&self, id: &BlockId, replication: u8) {
        self.raise_replication(id, replication);
    }

    fn outline(&self, id: &BlockId) -> Option<Outline> {
        Some(self.output(id)?.outline())
    }

    fn pass_verdict(&self, id: &BlockId, birth: Birth, verdict: Verdict) {
        self.judge(id, birth, verdict);
    }

    fn apply(&self, removal: &Removal) {
        self.remove(&removal.blocks, Some(removal.stamp));
    }
}
