//! What a node and its master tell each other.

use std::ops::Not;

use serde::{Deserialize, Serialize};

use super::facts::{Born, Fact, Notice, NoticeBody};
use crate::block::{BlockId, BlockStatus, Outline};
use crate::net::ConnectionManagerId;

/// A block's status at the node that reports it. A status with no tier means that it is gone.
///
/// A [`LocalMaster`](super::LocalMaster) is told of a map output as a whole, under [`BlockId::map_output`].
/// Any other master is then told of each of its blocks too.
///
/// A report under the name `.blockwire` is about no block. It carries what a
/// [`LocalMaster`](super::LocalMaster) needs to know of the node itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BlockReport {
    /// The block.
    pub id: BlockId,
    /// Where the node keeps it.
    pub status: BlockStatus,
    /// How many nodes should hold it, as far as this one knows.
    pub replication: u8,
    /// Whether it is gone against its node's will, by damage or by a `LocalMaster`'s removal, and was not evicted.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_lost: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) born: Option<Born>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) outline: Option<Box<Outline>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) fact: Option<Box<Fact>>,
    /// The first report of a call has the call's number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) serial: Option<u64>,
}

impl BlockReport {
    /// A report with these fields.
    pub fn new(id: BlockId, status: BlockStatus, replication: u8) -> Self {
        Self {
            id,
            status,
            replication,
            is_lost: false,
            born: None,
            outline: None,
            fact: None,
            serial: None,
        }
    }

    pub(crate) fn gone(id: BlockId, is_lost: bool) -> Self {
        Self { is_lost, ..Self::new(id, BlockStatus::default(), 1) }
    }

    /// To a master that knows no facts, it says that a block which nobody has is gone.
    pub(crate) fn of(fact: Fact) -> Self {
        Self { fact: Some(Box::new(fact)), ..Self::gone(nameless_block(), false) }
    }
}

/// A name that stands for no block.
pub(crate) fn nameless_block() -> BlockId {
    BlockId::new(".blockwire").expect("the name is not empty")
}

/// One copy of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Location {
    /// The node that holds it.
    pub node: ConnectionManagerId,
    /// Its tiers and size there.
    pub status: BlockStatus,
    /// Whether the node is handing its blocks over. It still serves them.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_leaving: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) output: Option<OutputMark>,
}

/// Which attempt of a map task a copy is from: its digest, its reducers, and whether it has replaced another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct OutputMark(u64, u32, bool);

impl OutputMark {
    pub fn of(outline: &Outline) -> Self {
        Self(outline.digest, outline.reducers(), outline.is_replacement)
    }

    pub fn digest(self) -> u64 {
        self.0
    }

    pub fn reducers(self) -> u32 {
        self.1
    }

    pub fn is_replacement(self) -> bool {
        self.2
    }
}

impl Location {
    /// A location with these fields.
    pub fn new(node: ConnectionManagerId, status: BlockStatus) -> Self {
        Self { node, status, is_leaving: false, output: None }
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
    /// The time, and the removals that the node has yet to apply.
    Notice(Notice),
}

impl Order {
    pub(crate) fn notice(body: NoticeBody) -> Self {
        Self::Notice(Notice { body: Box::new(body) })
    }

    /// An [`Order::Remember`] with these fields.
    pub fn remember(id: BlockId, replication: u8) -> Self {
        Self::Remember { id, replication }
    }

    /// An [`Order::Repair`] with these fields.
    pub fn repair(id: BlockId, replication: u8) -> Self {
        Self::Repair { id, replication }
    }
}
