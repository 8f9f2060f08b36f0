//! The records that only a link carries.

use std::ops::Range;

use bytes::{Buf, BufMut};

use super::{Record, RecordHead, RecordKind};
use crate::block::BlockId;
use crate::buffer::ALIGNMENT;

/// Asks for part of a block. It is the only record of its message, and a Got answers it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GetRange {
    /// The block.
    pub id: BlockId,
    /// Its bytes. The answer stops at the end of the block.
    pub range: Range<u64>,
}

impl GetRange {
    /// The record's type.
    pub const KIND: RecordKind = RecordKind::Other(18);

    /// The record that carries this request.
    pub fn to_record(&self) -> Record {
        let mut data = Vec::with_capacity(16);
        data.put_u64(self.range.start);
        data.put_u64(self.range.end);
        Record { kind: Self::KIND, id: self.id.clone(), data: data.into() }
    }

    /// The request in `record`, if it is one.
    pub fn from_record(record: &Record) -> Option<Self> {
        let mut data = (record.kind == Self::KIND).then_some(&record.data[..])?;
        let range = data.try_get_u64().ok()?..data.try_get_u64().ok()?;
        Some(Self { id: record.id.clone(), range })
    }
}

/// A record that means nothing, and moves the data of the next Got to a 64-byte boundary.
#[derive(Clone, Copy, Debug)]
pub struct Filler(usize);

impl Filler {
    /// The record's type.
    pub const KIND: RecordKind = RecordKind::Other(19);
    /// A receiver copies a smaller block out of its message anyway.
    pub(crate) const FOR_BLOCKS_FROM: usize = 16 << 10;
    /// A size, a type and a name of one letter.
    const SHORTEST: usize = 14;

    /// What goes before `got`, which would otherwise begin `position` bytes into its message.
    pub(crate) fn before(got: &RecordHead, position: usize) -> Self {
        if got.data_len < Self::FOR_BLOCKS_FROM {
            return Self(0);
        }
        let gap = (position + got.encoded_len()).wrapping_neg() % ALIGNMENT;
        Self(if (1..Self::SHORTEST).contains(&gap) { gap + ALIGNMENT } else { gap })
    }

    pub(crate) fn len(self) -> usize {
        self.0
    }

    pub(crate) fn encode(self, out: &mut Vec<u8>) {
        if let Some(data_len) = self.0.checked_sub(Self::SHORTEST) {
            RecordHead { kind: Self::KIND, id: one_letter(), data_len }.encode(out);
            out.put_bytes(0, data_len);
        }
    }
}

/// Says that the Put after it is a node's copy of a block of its own. It begins its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replica {
    /// When the block was put, on the master's clock.
    pub stamp: u64,
    /// The sender has applied every removal up to this time.
    pub heard: u64,
    /// How many nodes should hold the block.
    pub replication: u8,
}

impl Replica {
    /// The record's type.
    pub const KIND: RecordKind = RecordKind::Other(20);
    /// The whole record, whose name has one letter.
    pub(crate) const LEN: usize = Filler::SHORTEST + 17;

    /// The record that says this.
    pub fn to_record(self) -> Record {
        let mut data = Vec::with_capacity(17);
        data.put_u64(self.stamp);
        data.put_u64(self.heard);
        data.put_u8(self.replication);
        Record { kind: Self::KIND, id: one_letter(), data: data.into() }
    }

    /// The record that `message` begins with, if it is one of these.
    pub fn leading(message: &[u8]) -> Option<Self> {
        let mut rest = message.get(..Self::LEN)?;
        RecordHead::decode(&mut rest)
            .ok()
            .filter(|head| head.kind == Self::KIND && head.data_len == 17 && rest.len() == 17)?;
        Some(Self { stamp: rest.get_u64(), heard: rest.get_u64(), replication: rest.get_u8() })
    }
}

pub(super) fn one_letter() -> BlockId {
    BlockId::new("_").expect("the name is not empty")
}
