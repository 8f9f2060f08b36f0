//! Where a node keeps a block.

use serde::{Deserialize, Serialize};

/// The size of a block in each tier of one node. The default is a block that is in none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BlockStatus {
    /// Its size in memory. For a typed value, that is the value's own estimate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    /// Its size in the off-heap directory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub off_heap: Option<u64>,
    /// Its size on disk.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk: Option<u64>,
}

impl BlockStatus {
    /// Whether any tier holds the block.
    pub fn is_stored(&self) -> bool {
        *self != Self::default()
    }

    /// Its size in bytes, from a file if it has one, since a value's size in memory is an estimate.
    pub fn size(&self) -> u64 {
        self.disk.or(self.off_heap).or(self.memory).unwrap_or(0)
    }
}
