//! What the client and the worker both need to know of their messages.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::ActivityStats;
use crate::block::{BlockId, BlockSelector, BlockStatus};
use crate::net::{Body, NetStats};
use crate::store::StoreStats;
use crate::wire::{RecordHead, RecordKind};

/// What a node says to any other control message. One of the first release says it to the later ones too.
pub(super) const UNKNOWN_CALL: &str =
    "this is a node, not a master, and does not know that request";

/// The control messages that a node answers.
#[derive(Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub(super) enum NodeCall {
    Status,
    Remove {
        blocks: BlockSelector,
    },
    Identify {
        id: String,
    },
    /// Has the node fetch the master's removals, and apply them.
    CatchUp,
    List {
        prefix: String,
        page: usize,
    },
}

/// A node's counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeStatus {
    /// What it holds.
    pub store: StoreStats,
    /// What it has sent and received.
    pub traffic: NetStats,
    /// What its operations have taken, and what it has refused.
    #[serde(default)]
    pub activity: ActivityStats,
    /// A node of the first release does not say.
    pub membership: Option<Membership>,
}

/// Where a node stands with its master.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Membership {
    /// It has no master.
    Alone,
    /// Its last report has failed, or it has made none yet.
    Unregistered,
    /// The master lists it and its blocks.
    Registered,
    /// It is handing its blocks over, and takes no new one.
    Leaving,
}

/// A part of a node's blocks, in no order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BlockPage {
    /// Each with its tiers.
    pub blocks: Vec<(BlockId, BlockStatus)>,
    /// The number of the next page, unless this is the last.
    pub next: Option<usize>,
}

/// One record, whose data is not copied.
pub(super) fn record_body(kind: RecordKind, id: &BlockId, data: Body) -> Body {
    let head = RecordHead { kind, id: id.clone(), data_len: data.len() as usize };
    let mut encoded = Vec::with_capacity(head.encoded_len());
    head.encode(&mut encoded);
    let mut body = Body::from(encoded);
    body.append(data);
    body
}

/// How far into its record the data of a Got starts.
pub(super) fn got_head_len(id: &BlockId) -> usize {
    RecordHead { kind: RecordKind::Got, id: id.clone(), data_len: 0 }.encoded_len()
}

/// The part of `range` that a block of `size` bytes has.
pub(super) fn within(range: &Range<u64>, size: usize) -> Range<usize> {
    let end = range.end.min(size as u64);
    range.start.min(end) as usize..end as usize
}

/// `data` in a buffer that holds little else, given the size of the message that it came in.
/// Otherwise keeping one block would keep the whole message.
pub(super) fn unpinned(data: Bytes, message_size: usize) -> Bytes {
    if is_most_of(data.len(), message_size) { data } else { Bytes::copy_from_slice(&data) }
}

pub(super) fn is_most_of(data_len: usize, message_size: usize) -> bool {
    message_size - data_len <= 128 + data_len / 256
}
