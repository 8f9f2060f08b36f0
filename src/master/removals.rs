//! Recent removals, by which a copy that missed one is known.
//!
//! A stamp is a time on the master's clock, in microseconds. Each copy has the stamp of its put, and
//! is stale if a removal with a later stamp selects it.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::block::{BlockId, BlockSelector};

/// About 10,000 removals with short names. Every node keeps as much. The simulation needs them forgotten sooner.
const MOST_BYTES: usize = if cfg!(test) { 1 << 10 } else { 2 << 20 };
const REMOVAL_OVERHEAD: usize = 160;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Removal {
    pub blocks: BlockSelector,
    pub stamp: u64,
}

#[derive(Default)]
pub(crate) struct Removals {
    /// In the order in which they were learnt. `forgotten` came before them.
    log: VecDeque<Removal>,
    forgotten: u64,
    bytes: usize,
    latest: HashMap<BlockSelector, u64>,
    /// How many prefixes of each length are in the log.
    prefix_lengths: BTreeMap<usize, usize>,
    horizon: u64,
}

impl Removal {
    /// Of every block that was put before `stamp`.
    pub fn of_all_before(stamp: u64) -> Self {
        Self { blocks: BlockSelector::Prefix(String::new()), stamp }
    }

    fn weight(&self) -> usize {
        let name = match &self.blocks {
            BlockSelector::Block(id) => id.name(),
            BlockSelector::Prefix(prefix) => prefix,
            _ => "",
        };
        REMOVAL_OVERHEAD + 2 * name.len()
    }
}

impl Removals {
    /// Returns whether it is news.
    pub fn insert(&mut self, removal: &Removal) -> bool {
        if self.latest.get(&removal.blocks).is_some_and(|&latest| latest >= removal.stamp) {
            return false;
        }
        self.latest.insert(removal.blocks.clone(), removal.stamp);
        if let BlockSelector::Prefix(prefix) = &removal.blocks {
            *self.prefix_lengths.entry(prefix.len()).or_default() += 1;
        }
        self.bytes += removal.weight();
        self.log.push_back(removal.clone());
        true
    }

    /// The stamp of the latest removal that selects `id`, or 0.
    pub fn latest_of(&self, id: &BlockId) -> u64 {
        if self.log.is_empty() {
            return 0;
        }
        let prefixes = self.prefix_lengths.keys().filter_map(|&len| id.name().get(..len));
        let selectors = prefixes
            .map(|prefix| BlockSelector::Prefix(prefix.into()))
            .chain([id.into()])
            .chain(BlockSelector::family_of(id));
        selectors.filter_map(|selector| self.latest.get(&selector).copied()).max().unwrap_or(0)
    }

    /// Removals up to this stamp may have been forgotten.
    pub fn horizon(&self) -> u64 {
        self.horizon
    }

    pub fn raise_horizon(&mut self, horizon: u64) {
        self.horizon = self.horizon.max(horizon);
    }

    /// Those from `position` on, each with the position after it.
    pub fn since(&self, position: u64) -> impl ExactSizeIterator<Item = (u64, &Removal)> {
        let start = position.saturating_sub(self.forgotten).min(self.log.len() as u64) as usize;
        (start..self.log.len()).map(|at| (self.forgotten + at as u64 + 1, &self.log[at]))
    }

    /// Forgets the oldest while there are too many, but none from the position `needed` on.
    pub fn forget_excess(&mut self, needed: u64) {
        while self.is_over_limit()
            && self.forgotten < needed
            && let Some(oldest) = self.log.pop_front()
        {
            (self.forgotten, self.bytes) = (self.forgotten + 1, self.bytes - oldest.weight());
            if let BlockSelector::Prefix(prefix) = &oldest.blocks {
                self.prefix_lengths.entry(prefix.len()).and_modify(|count| *count -= 1);
                self.prefix_lengths.retain(|_, count| *count > 0);
            }
            // One that a later removal of the same blocks stands for is not missed.
            if self.latest.get(&oldest.blocks) == Some(&oldest.stamp) {
                self.latest.remove(&oldest.blocks);
                self.raise_horizon(oldest.stamp);
            }
        }
    }

    pub fn is_over_limit(&self) -> bool {
        self.bytes > MOST_BYTES
    }
}
