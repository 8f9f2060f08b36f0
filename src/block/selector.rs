//! Naming several blocks at once.

use serde::{Deserialize, Serialize};

use super::{BlockId, BlockKind};

/// The blocks that a removal applies to. A [`BlockId`] converts into one.
///
/// ```
/// use blockwire::{BlockId, BlockSelector};
///
/// assert!(BlockSelector::Broadcast(5).matches(&BlockId::broadcast_piece(5, 0)));
/// assert!(!BlockSelector::Rdd(5).matches(&BlockId::rdd(6, 5)));
/// ```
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
    /// Every block whose name starts with this text. Finding them takes a look at every block.
    Prefix(String),
}

impl BlockSelector {
    /// Whether `id` is among the selected blocks.
    pub fn matches(&self, id: &BlockId) -> bool {
        match self {
            Self::Block(block) => block == id,
            Self::Prefix(prefix) => id.name().starts_with(prefix),
            family => Self::family_of(id).as_ref() == Some(family),
        }
    }

    /// The map output of which this selects some blocks by their own names.
    pub(crate) fn part_of_output(&self) -> Option<BlockId> {
        let id = match self {
            Self::Block(id) => id.clone(),
            Self::Prefix(prefix) => BlockId::new(prefix).ok()?,
            _ => return None,
        };
        id.in_output().and_then(|(output, _, digest)| digest.is_none().then_some(output))
    }

    /// Which of that output's `reducers` it selects.
    pub(crate) fn reducers_among(&self, reducers: u32) -> Vec<u32> {
        match self {
            Self::Block(id) => Vec::from_iter(id.in_output().map(|(_, reducer, _)| reducer)),
            _ => {
                let blocks = self
                    .part_of_output()
                    .into_iter()
                    .flat_map(|output| output.blocks_of_output(reducers));
                blocks
                    .zip(0..)
                    .filter_map(|(id, reducer)| self.matches(&id).then_some(reducer))
                    .collect()
            }
        }
    }

    /// The RDD, broadcast or shuffle that `id` belongs to.
    pub(crate) fn family_of(id: &BlockId) -> Option<Self> {
        match id.kind() {
            BlockKind::Rdd { rdd, .. } => Some(Self::Rdd(rdd)),
            BlockKind::Broadcast { broadcast, .. } => Some(Self::Broadcast(broadcast)),
            _ => id.shuffle_id().map(Self::Shuffle),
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
