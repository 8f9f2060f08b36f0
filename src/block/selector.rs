//! Naming several blocks at once.

use serde::{Deserialize, Serialize};

use super::{BlockId, BlockKind};

/// The blocks that a removal applies to.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BlockSelector {
    /// One block.
    Block(BlockId),
    /// Every partition of a data set.
    Rdd(u32),
    /// A broadcast value with all its fields and pieces.
    Broadcast(u64),
    /// Every output of a shuffle.
    Shuffle(u32),
}

impl BlockSelector {
    /// Whether `id` is among the selected blocks.
    pub fn matches(&self, id: &BlockId) -> bool {
        match *self {
            Self::Block(ref block) => block == id,
            Self::Rdd(rdd) => id.rdd_id() == Some(rdd),
            Self::Broadcast(wanted) => {
                matches!(id.kind(), BlockKind::Broadcast { broadcast, .. } if broadcast == wanted)
            }
            Self::Shuffle(shuffle) => id.shuffle_id() == Some(shuffle),
        }
    }
}

impl From<BlockId> for BlockSelector {
    fn from(id: BlockId) -> Self {
        Self::Block(id)
    }
}

impl From<&BlockId> for BlockSelector {
    fn from(id: &BlockId) -> Self {
        Self::Block(id.clone())
    }
}
