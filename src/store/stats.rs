//! A node's storage counters.

use serde::{Deserialize, Serialize};

/// What a node's stores hold, and what they have done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct StoreStats {
    /// The memory budget in bytes.
    pub memory_budget: u64,
    /// How much of it is taken, bookkeeping included.
    pub memory_used: u64,
    /// Blocks in memory. One that was read back from disk counts in both tiers.
    pub memory: TierStats,
    /// Blocks in the off-heap directory.
    pub off_heap: TierStats,
    /// Blocks on disk.
    pub disk: TierStats,
    /// The quota for blocks on disk, if there is one.
    pub disk_quota: Option<u64>,
    /// The space that their files take, as the quota counts it.
    pub disk_used: u64,
    /// The space that is left on the file systems of the local directories.
    pub disk_free: u64,
    /// Reads that found their block.
    pub hits: u64,
    /// Reads that did not.
    pub misses: u64,
    /// Blocks dropped from memory to make room.
    pub evictions: u64,
    /// Those of them that were written to disk first.
    pub spills: u64,
}

/// The contents of one tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TierStats {
    /// How many blocks it holds.
    pub blocks: u64,
    /// The sum of their sizes.
    pub bytes: u64,
}

impl TierStats {
    pub(super) fn add(&mut self, size: u64) {
        self.blocks += 1;
        self.bytes += size;
    }

    pub(super) fn subtract(&mut self, size: u64) {
        self.blocks -= 1;
        self.bytes -= size;
    }
}
