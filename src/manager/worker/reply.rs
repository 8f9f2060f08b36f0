//! The answer to a message's Gets.

use std::fmt::Write;
use std::io::{self, Read};
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;

use super::allowance::{Allowance, Share};
use crate::block::BlockId;
use crate::buffer::BufferPool;
use crate::manager::protocol::record_body;
use crate::net::{Body, Limits, NetError, Refusal};
use crate::store::{BlockReader, BlockStore, Content, Found, StoreError};
use crate::wire::{Absence, BUSY, Dialect, RecordHead, RecordKind};

/// A client asks again for the blocks that an error does not name.
const LONGEST_ERROR: usize = 256 << 10;

const MOST_GATHERED: u64 = 2 << 20;

pub(super) struct Reply {
    dialect: Dialect,
    gots: Body,
    /// Records that follow `gots`, with their data copied.
    gathered: Vec<u8>,
    /// A line for each block that fails the request.
    absences: String,
    /// So that a value named many times is encoded once.
    encoded: Option<HashMap<BlockId, Bytes>>,
}

impl Reply {
    pub fn new(dialect: Dialect) -> Self {
        Self {
            dialect,
            gots: Body::default(),
            gathered: Vec::new(),
            absences: String::new(),
            encoded: None,
        }
    }

    pub fn has_failed(&self) -> bool {
        !self.absences.is_empty()
    }

    /// May wait for the disk.
    pub fn find_and_add(
        &mut self,
        id: &BlockId,
        store: &Arc<BlockStore>,
        pinned: &Allowance,
        pool: &Arc<BufferPool>,
    ) -> Result<(), Refusal> {
        let mut pin = None;
        let mut cache_buffer = |size| {
            pin = pinned.take(size).filter(|_| !self.has_failed());
            pin.as_ref().map(|_| pool.take(size as usize, true))
        };
        match (store.find(id, &mut cache_buffer), pin) {
            (Ok(Some(Found::Memory(Content::Bytes(bytes)))), Some(pin)) => {
                let pinned = Bytes::from_owner(Pinned { bytes, _share: pin });
                self.add(id, Some(Found::Memory(Content::Bytes(pinned))))
            }
            (Ok(found), _) => self.add(id, found),
            (Err(StoreError::Lost { cause, .. }), _) => {
                self.note_absence(id, Some(&cause.to_string()));
                Ok(())
            }
            (Err(other), _) => Err(other.into()),
        }
    }

    pub fn add(&mut self, id: &BlockId, found: Option<Found>) -> Result<(), Refusal> {
        let data = match found {
            None => {
                self.note_absence(id, None);
                return Ok(());
            }
            Some(_) if self.has_failed() => return Ok(()),
            Some(Found::Memory(Content::Bytes(bytes))) if self.may_gather(&bytes) => {
                RecordHead { kind: RecordKind::Got, id: id.clone(), data_len: bytes.len() }
                    .encode(&mut self.gathered);
                self.gathered.extend_from_slice(&bytes);
                return Ok(());
            }
            Some(Found::Memory(Content::Bytes(bytes))) => bytes.into(),
            Some(Found::Memory(value)) => {
                let encoded = self.encoded.get_or_insert_default();
                let bytes = encoded.get(id).cloned().map_or_else(|| value.into_bytes(id), Ok)?;
                encoded.entry(id.clone()).or_insert(bytes).clone().into()
            }
            Some(Found::File(reader)) => {
                let len = reader.len();
                Body::from_reader(LossAsAbsence(reader), len)
            }
        };
        self.gots.append(std::mem::take(&mut self.gathered));
        self.gots.append(record_body(RecordKind::Got, id, data));
        Ok(())
    }

    /// Copying a small block costs less than queueing it, but a tiny request must not make a large copy.
    fn may_gather(&self, bytes: &Bytes) -> bool {
        bytes.len() < 4096 && self.gots.len() + (self.gathered.len() as u64) < MOST_GATHERED
    }

    pub fn into_body(mut self) -> Result<Body, Refusal> {
        self.gots.append(std::mem::take(&mut self.gathered));
        if self.has_failed() { Err(self.absences.into()) } else { Ok(self.gots) }
    }

    /// Dialect 1.0 leaves a block out, but Spark's reducer would wait for a shuffle block for ever.
    fn note_absence(&mut self, id: &BlockId, cause: Option<&str>) {
        if (self.dialect.has_error_acks() || id.shuffle_id().is_some())
            && self.absences.len() < LONGEST_ERROR
        {
            let _ = writeln!(self.absences, "{}", Absence { name: &id.to_string(), cause });
        }
    }
}

/// Refuses, before anything is read, a request whose answer could not be sent.
pub(super) fn check_size<'a>(
    ids: impl Iterator<Item = &'a BlockId>,
    store: &BlockStore,
    limits: &Limits,
) -> Result<(), NetError> {
    let record_size = |id: &BlockId| {
        let (_, status) = store.describe(id)?;
        let head = RecordHead { kind: RecordKind::Got, id: id.clone(), data_len: 0 };
        Some(status.size().saturating_add(head.encoded_len() as u64))
    };
    let size = ids.filter_map(record_size).fold(0, u64::saturating_add);
    let limit = limits.largest_message();
    if size > limit as u64 { Err(NetError::TooLarge { size, limit }) } else { Ok(()) }
}

/// Words a failure in the middle of a reply so that the client knows which block it is about.
struct LossAsAbsence(BlockReader);

impl Read for LossAsAbsence {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_into(buffer).map_err(|error| match error {
            StoreError::Lost { id, .. } if self.0.was_replaced() => {
                io::Error::other(format!("{BUSY}block {id} was replaced while it was being read"))
            }
            StoreError::Lost { id, cause } => {
                let cause = (!self.0.is_gone()).then(|| cause.to_string());
                io::Error::other(
                    Absence { name: &id.to_string(), cause: cause.as_deref() }.to_string(),
                )
            }
            other => io::Error::other(other),
        })
    }
}

/// A block that was read into memory for a reply, which keeps it alive after it has been evicted.
struct Pinned {
    bytes: Bytes,
    _share: Share,
}

impl AsRef<[u8]> for Pinned {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
