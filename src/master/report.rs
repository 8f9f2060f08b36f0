//! What a node and its master tell each other.

use serde::{Deserialize, Serialize};

use crate::block::{BlockId, BlockStatus};
use crate::net::ConnectionManagerId;

/// A block's status at the node that reports it. A status with no tier means that it is gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BlockReport {
    /// The block.
    pub id: BlockId,
    /// Where the node keeps it.
    pub status: BlockStatus,
    /// How many nodes should hold it, as far as this one knows.
    pub replication: u8,
}

impl BlockReport {
    /// A report with these fields.
    pub fn new(id: BlockId, status: BlockStatus, replication: u8) -> Self {
        Self { id, status, replication }
    }
}

/// One copy of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Location {
    /// The node that holds it.
    pub node: ConnectionManagerId,
    /// Its tiers and size there.
    pub status: BlockStatus,
}

impl Location {
    /// A location with these fields.
    pub fn new(node: ConnectionManagerId, status: BlockStatus) -> Self {
        Self { node, status }
    }
}

/// What the master wants of a block's holder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "order", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Order {
    /// Remember the block's real factor, and report it again after the master restarts.
    #[non_exhaustive]
    Remember { id: BlockId, replication: u8 },
    /// Copy the block until this many nodes hold it.
    #[non_exhaustive]
    Repair { id: BlockId, replication: u8 },
}

impl Order {
    /// An [`Order::Remember`] with these fields.
    pub fn remember(id: BlockId, replication: u8) -> Self {
        Self::Remember { id, replication }
    }

    /// An [`Order::Repair`] with these fields.
    pub fn repair(id: BlockId, replication: u8) -> Self {
        Self::Repair { id, replication }
    }
}
