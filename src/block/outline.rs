//! Where each reducer's block lies in a map output.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::MapStatus;

/// So that a report of one output fits a call to the master.
pub(crate) const MOST_REDUCERS: u32 = 1 << 20;

/// Clones share the offsets, so a master in the node's process takes no more memory for them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Listed", try_from = "Listed")]
pub(crate) struct Outline {
    pub digest: u64,
    ends: Ends,
    /// A bit for each block that has been removed by its own name.
    removed: Vec<u64>,
    removed_count: u32,
    pub is_replacement: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Ends {
    Narrow(Arc<[u32]>),
    Wide(Arc<[u64]>),
}

#[derive(Serialize, Deserialize)]
struct Listed {
    digest: u64,
    sizes: Vec<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    removed: Vec<u32>,
    is_replacement: bool,
}

/// What has come of a commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    /// The master has not heard of it, or cannot say yet.
    Open,
    Accepted {
        is_replacement: bool,
    },
    LostTo(MapStatus),
    Removed,
}

impl Outline {
    /// `ends` must not fall.
    pub fn new(digest: u64, ends: &[u64]) -> Self {
        let is_narrow = ends.last().is_none_or(|&total| total <= u32::MAX.into());
        let ends = if is_narrow {
            Ends::Narrow(ends.iter().map(|&end| end as u32).collect())
        } else {
            Ends::Wide(ends.into())
        };
        Self { digest, ends, removed: Vec::new(), removed_count: 0, is_replacement: false }
    }

    pub fn reducers(&self) -> u32 {
        match &self.ends {
            Ends::Narrow(ends) => ends.len() as u32,
            Ends::Wide(ends) => ends.len() as u32,
        }
    }

    /// Where the block of `reducer` starts, which for one past the last is the end of all.
    pub fn start_of(&self, reducer: u32) -> u64 {
        match (&self.ends, reducer.checked_sub(1)) {
            (_, None) => 0,
            (Ends::Narrow(ends), Some(before)) => ends[before as usize].into(),
            (Ends::Wide(ends), Some(before)) => ends[before as usize],
        }
    }

    pub fn total(&self) -> u64 {
        self.start_of(self.reducers())
    }

    pub fn sizes(&self) -> impl Iterator<Item = u64> {
        (0..self.reducers()).map(|reducer| self.start_of(reducer + 1) - self.start_of(reducer))
    }

    /// `None` if there is no such block, or no more.
    pub fn block(&self, reducer: u32) -> Option<Range<u64>> {
        let is_removed = self
            .removed
            .get(reducer as usize / 64)
            .is_some_and(|word| word >> (reducer % 64) & 1 == 1);
        (reducer < self.reducers() && !is_removed)
            .then(|| self.start_of(reducer)..self.start_of(reducer + 1))
    }

    /// How many blocks have not been removed.
    pub fn blocks(&self) -> usize {
        (self.reducers() - self.removed_count) as usize
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, reducer: u32) -> bool {
        let was_there = self.block(reducer).is_some();
        if was_there {
            self.removed.resize(self.reducers().div_ceil(64) as usize, 0);
            self.removed[reducer as usize / 64] |= 1 << (reducer % 64);
            self.removed_count += 1;
        }
        was_there
    }

    pub fn restore_all(&mut self) {
        (self.removed, self.removed_count) = (Vec::new(), 0);
    }

    /// The memory that it takes.
    pub fn weight(&self) -> usize {
        self.reducers() as usize * if let Ends::Narrow(_) = self.ends { 4 } else { 8 }
    }

    pub fn status(&self, shuffle: u32, map: u32) -> MapStatus {
        let Self { digest, is_replacement, .. } = *self;
        MapStatus {
            shuffle,
            map,
            reducers: self.reducers(),
            size: self.total(),
            digest,
            node: None,
            is_replacement,
            is_accepted: true,
        }
    }
}

impl From<Outline> for Listed {
    fn from(outline @ Outline { digest, is_replacement, .. }: Outline) -> Self {
        let removed =
            (0..outline.reducers()).filter(|&reducer| outline.block(reducer).is_none()).collect();
        Self { digest, sizes: outline.sizes().collect(), removed, is_replacement }
    }
}

impl TryFrom<Listed> for Outline {
    type Error = &'static str;

    fn try_from(
        Listed { digest, mut sizes, removed, is_replacement }: Listed,
    ) -> Result<Self, Self::Error> {
        if sizes.len() > MOST_REDUCERS as usize {
            return Err("a map output has too many reducers");
        }
        let mut total = 0_u64;
        for size in &mut sizes {
            total = total.checked_add(*size).ok_or("a map output is too large")?;
            *size = total;
        }
        let mut outline = Self { is_replacement, ..Self::new(digest, &sizes) };
        for reducer in removed {
            outline.remove(reducer);
        }
        Ok(outline)
    }
}
