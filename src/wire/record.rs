//! Block messages: a body is a run of Get, Got and Put records.

use bytes::{Buf, BufMut, Bytes};

use super::utf16::{self, TextError};
use crate::block::{BlockId, RawLevel};

/// A Put or Got that is too long for its size field has there the negated count of these in its data.
const GIB: usize = 1 << 30;

/// What a record asks or tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordKind {
    /// Asks for a block.
    Get,
    /// Carries a block that was asked for.
    Got,
    /// Carries a block to store.
    Put(RawLevel),
    /// Any other type, which Spark ignores. Its data is all that follows the name.
    Other(i32),
}

/// One record of a block message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// What it asks or tells.
    pub kind: RecordKind,
    /// The block that it is about.
    pub id: BlockId,
    /// The block's bytes. A Get has none.
    pub data: Bytes,
}

/// A record up to its data, for data that is streamed or must not be copied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecordHead {
    /// What it asks or tells.
    pub kind: RecordKind,
    /// The block that it is about.
    pub id: BlockId,
    /// How many bytes of the record follow the head.
    pub data_len: usize,
}

/// Why a body is not a block message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum RecordError {
    #[error("malformed block message: a record is cut short")]
    Truncated,
    #[error("malformed block message: a block name is empty")]
    EmptyName,
    #[error("malformed block message: a block name is not valid UTF-16")]
    NameEncoding,
    #[error(
        "malformed block message: block {id} claims {claimed} bytes and its record holds {held}"
    )]
    DataLength { id: BlockId, claimed: i32, held: usize },
}

impl Record {
    /// Asks for `id`.
    pub fn get(id: BlockId) -> Self {
        Self { kind: RecordKind::Get, id, data: Bytes::new() }
    }

    /// Answers a Get.
    pub fn got(id: BlockId, data: impl Into<Bytes>) -> Self {
        Self { kind: RecordKind::Got, id, data: data.into() }
    }

    /// Asks the receiver to store `data`.
    pub fn put(id: BlockId, data: impl Into<Bytes>, level: impl Into<RawLevel>) -> Self {
        Self { kind: RecordKind::Put(level.into()), id, data: data.into() }
    }
}

impl RecordHead {
    /// The length of the head on the wire, with the record's size field.
    pub fn encoded_len(&self) -> usize {
        let after_name = match self.kind {
            RecordKind::Get | RecordKind::Other(_) => 0,
            RecordKind::Got => 4,
            RecordKind::Put(_) => 12,
        };
        8 + utf16::encoded_len(self.id.name()) + after_name
    }

    /// Appends the head. A record too long for its size field gets the long form, which only a link carries.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let len = self.encoded_len();
        out.reserve(len);
        let (size, length) = match i32::try_from((len - 4).saturating_add(self.data_len)) {
            Ok(size) => (size, self.data_len),
            Err(_) => (((self.data_len / GIB) as i32).wrapping_neg(), self.data_len % GIB),
        };
        out.put_i32(size);
        out.put_i32(match self.kind {
            RecordKind::Get => 1,
            RecordKind::Got => 2,
            RecordKind::Put(_) => 3,
            RecordKind::Other(other) => other,
        });
        utf16::encode(self.id.name(), out);
        if let RecordKind::Put(level) = self.kind {
            out.put_i32(level.flags);
            out.put_i32(level.replication);
        }
        if matches!(self.kind, RecordKind::Got | RecordKind::Put(_)) {
            out.put_i32(length as i32);
        }
    }

    /// Takes a head off the front of `input`, which need not hold the data.
    pub fn decode(input: &mut &[u8]) -> Result<Self, RecordError> {
        let size = int(input)?;
        let at_hand = usize::try_from(size).map_or(input.len(), |size| size.min(input.len()));
        let mut record = &input[..at_hand];
        let kind = int(&mut record)?;
        let name = utf16::decode(&mut record).map_err(|error| match error {
            TextError::Truncated => RecordError::Truncated,
            TextError::LoneSurrogate => RecordError::NameEncoding,
        })?;
        let id = BlockId::from_name(name).map_err(|_| RecordError::EmptyName)?;
        let kind = match kind {
            1 => RecordKind::Get,
            2 => RecordKind::Got,
            3 => RecordKind::Put(RawLevel {
                flags: int(&mut record)?,
                replication: int(&mut record)?,
            }),
            other => RecordKind::Other(other),
        };
        let has_length = matches!(kind, RecordKind::Got | RecordKind::Put(_));
        let claimed = has_length.then(|| int(&mut record)).transpose()?;
        let head_len = at_hand - record.len();
        let held = match (usize::try_from(size), claimed) {
            (Ok(size), Some(claimed)) if claimed != (size - head_len) as i32 => {
                return Err(RecordError::DataLength { id, claimed, held: size - head_len });
            }
            (Ok(size), _) => size - head_len,
            (Err(_), Some(rest @ 0..0x4000_0000)) => {
                let held = (size.unsigned_abs() as usize)
                    .checked_mul(GIB)
                    .map(|most| most + rest as usize);
                held.filter(|held| head_len + held > i32::MAX as usize)
                    .ok_or(RecordError::Truncated)?
            }
            (Err(_), _) => return Err(RecordError::Truncated),
        };
        input.advance(head_len);
        Ok(Self { kind, id, data_len: held })
    }
}

fn int(input: &mut &[u8]) -> Result<i32, RecordError> {
    input.try_get_i32().map_err(|_| RecordError::Truncated)
}

/// The body that holds `records`. It copies their data, which [`RecordHead::encode`] avoids.
pub fn encode_records<'a>(records: impl IntoIterator<Item = &'a Record>) -> Bytes {
    let mut body = Vec::new();
    for Record { kind, id, data } in records {
        RecordHead { kind: *kind, id: id.clone(), data_len: data.len() }.encode(&mut body);
        body.extend_from_slice(data);
    }
    body.into()
}

/// The records of `body`, whose data they share. An error is the last item.
pub fn decode_records(mut body: Bytes) -> impl Iterator<Item = Result<Record, RecordError>> {
    std::iter::from_fn(move || {
        (!body.is_empty()).then(|| take_record(&mut body).inspect_err(|_| body.clear()))
    })
}

fn take_record(body: &mut Bytes) -> Result<Record, RecordError> {
    let mut rest = &body[..];
    let RecordHead { kind, id, data_len } = RecordHead::decode(&mut rest)?;
    if data_len > rest.len() {
        return Err(RecordError::Truncated);
    }
    body.advance(body.len() - rest.len());
    // Splitting allocates a shared count, which the last record has no need of.
    let data = if data_len == body.len() { std::mem::take(body) } else { body.split_to(data_len) };
    Ok(Record { kind, id, data })
}
