//! A node's stores, as far as a cluster can tell.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Instant;

use crate::block::{BlockId, BlockStatus, Outline, StorageLevel, Verdict};
use crate::cluster::Holdings;
use crate::master::Removal;
use crate::store::{Birth, Description, Prior};

/// Stands for a block's bytes.
pub type Content = u32;

#[derive(Clone, Copy)]
pub struct Held {
    pub content: Content,
    pub description: Description,
    /// When it was last put here, and whether by the engine rather than as a copy.
    pub put_at: Instant,
    pub is_original: bool,
    /// Only for a map output.
    pub verdict: Verdict,
}

#[derive(Default)]
pub struct Store {
    pub blocks: RefCell<BTreeMap<BlockId, Held>>,
    pub changes: RefCell<BTreeMap<BlockId, bool>>,
    /// What removals have dropped, for the model to judge.
    pub dropped: RefCell<Vec<(BlockId, Held, Removal)>>,
    /// The last verdict on each generation of a map output, even if that is gone.
    pub verdicts: RefCell<BTreeMap<u64, Verdict>>,
    generations: u64,
}

impl Store {
    pub fn get(&self, id: &BlockId) -> Option<Held> {
        self.blocks.borrow().get(id).copied()
    }

    pub fn put(
        &mut self,
        id: &BlockId,
        content: Content,
        level: StorageLevel,
        birth: Birth,
        now: Instant,
    ) -> Prior {
        self.generations += 1;
        let status = BlockStatus { disk: Some(6 << 20), ..BlockStatus::default() };
        let new = Held {
            content,
            description: Description { generation: self.generations, level, status, birth },
            put_at: now,
            is_original: matches!(birth, Birth::Here(_)),
            verdict: Verdict::Open,
        };
        let held = self.blocks.get_mut().entry(id.clone()).or_insert(new);
        if held.content != content {
            return Prior::OtherBytes;
        }
        held.description.birth = held.description.birth.renewed(birth);
        if new.is_original {
            (held.put_at, held.is_original) = (now, true);
        }
        let prior = if held.description.generation == self.generations {
            Prior::Absent
        } else {
            Prior::SameBytes
        };
        self.raise_factor(id, level.replication());
        self.changes.get_mut().entry(id.clone()).or_default();
        prior
    }

    pub fn drop_block(&self, id: &BlockId, is_lost: bool) -> Option<Held> {
        let held = self.blocks.borrow_mut().remove(id)?;
        *self.changes.borrow_mut().entry(id.clone()).or_default() |= is_lost;
        Some(held)
    }
}

impl Holdings for Store {
    fn description(&self, id: &BlockId) -> Option<Description> {
        self.get(id).map(|held| held.description)
    }

    fn page(&self, number: usize) -> Option<Vec<BlockId>> {
        let is_on_page = |id: &&BlockId| usize::from(id.name().ends_with('0')) == number;
        (number < 2).then(|| self.blocks.borrow().keys().filter(is_on_page).cloned().collect())
    }

    fn set_stamp(&self, id: &BlockId, born_at: Instant, stamp: u64) {
        if let Some(held) = self
            .blocks
            .borrow_mut()
            .get_mut(id)
            .filter(|held| held.description.birth == Birth::Here(born_at))
        {
            held.description.birth = Birth::Stamped(stamp);
        }
    }

    fn raise_factor(&self, id: &BlockId, replication: u8) {
        if let Some(Held { description: Description { level, .. }, .. }) =
            self.blocks.borrow_mut().get_mut(id)
        {
            *level = level.with_replication(replication.max(level.replication())).unwrap();
        }
    }

    fn outline(&self, id: &BlockId) -> Option<Outline> {
        let held = self.get(id)?;
        let mut outline = Outline::new(held.content.into(), &[1]);
        outline.is_replacement = held.verdict == Verdict::Accepted { is_replacement: true };
        Some(outline)
    }

    fn pass_verdict(&self, id: &BlockId, birth: Birth, verdict: Verdict) {
        let Some(held) = self.get(id).filter(|held| held.description.birth == birth) else {
            return;
        };
        self.verdicts.borrow_mut().insert(held.description.generation, verdict);
        self.blocks.borrow_mut().insert(id.clone(), Held { verdict, ..held });
        if !matches!(verdict, Verdict::Accepted { .. }) {
            self.drop_block(id, false);
        }
    }

    fn apply(&self, removal: &Removal) {
        let blocks = self.blocks.borrow().clone();
        for (id, held) in blocks {
            if removal.blocks.matches(&id) && held.description.birth.is_before(removal.stamp) {
                self.drop_block(&id, true);
                self.dropped.borrow_mut().push((id, held, removal.clone()));
            }
        }
    }
}
