//! Asking for a block, or for a range of it.

use std::ops::{Bound, Range, RangeBounds};

use crate::block::BlockId;
use crate::manager::protocol::{record_body, within};
use crate::net::{Body, NetError};
use crate::wire::{GetRange, RecordKind, encode_records};

#[derive(Clone)]
pub(super) enum Part {
    Whole,
    Asked(Range<u64>),
    /// The peer knows no ranges, so the whole block comes and is cut here.
    Cut(Range<u64>),
}

impl Part {
    pub fn of(range: impl RangeBounds<u64>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        if (start, end) == (0, u64::MAX) { Self::Whole } else { Self::Asked(start..end) }
    }

    pub fn request(&self, id: &BlockId) -> Body {
        let Self::Asked(range) = self else {
            return record_body(RecordKind::Get, id, Body::default());
        };
        let record = GetRange { id: id.clone(), range: range.clone() }.to_record();
        Body::from(encode_records([&record])).only_on_link()
    }

    /// What to ask for instead, if `error` says that the peer knows no ranges.
    pub fn instead_after(&self, error: Option<&NetError>) -> Option<Self> {
        match (self, error) {
            (Self::Asked(range), Some(NetError::NoLink { .. })) => Some(Self::Cut(range.clone())),
            _ => None,
        }
    }

    /// The bytes that are wanted of a Got that has `len`.
    pub fn wanted_of(&self, len: usize) -> Range<usize> {
        if let Self::Cut(range) = self { within(range, len) } else { 0..len }
    }
}
