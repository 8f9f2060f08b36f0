//! Getting a range of reducers from each of many map outputs, with no name for any block.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};

use super::link_records::one_letter;
use super::{Record, RecordError, RecordKind};

/// The only record of its message. A Got with the same name answers it: a table, then the blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GetOutputs {
    /// The most bytes of blocks to send. Those that do not fit are only listed.
    pub most_bytes: u64,
    /// What is wanted of each output.
    pub slices: Vec<OutputSlice>,
}

/// Some of the blocks of one attempt of a map task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutputSlice {
    /// The shuffle.
    pub shuffle: u32,
    /// The map task.
    pub map: u32,
    /// The attempt's digest.
    pub digest: u64,
    /// The blocks.
    pub reducers: Range<u32>,
}

/// A block in the answer to a [`GetOutputs`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Offered<T> {
    /// It is sent.
    Sent(T),
    /// It has this size, and did not fit.
    LeftOut(u64),
}

/// In the table, the first entry of a slice that the node lacks, and then its only one.
const ABSENT: u64 = u64::MAX;
const LEFT_OUT: u64 = 1 << 63;

impl GetOutputs {
    /// The record's type.
    pub const KIND: RecordKind = RecordKind::Other(21);
    /// The most blocks that one may ask for.
    pub const MOST_BLOCKS: usize = 1 << 17;

    /// The record that carries this request.
    pub fn to_record(&self) -> Record {
        let mut data = Vec::with_capacity(8 + 24 * self.slices.len());
        data.put_u64(self.most_bytes);
        for OutputSlice { shuffle, map, digest, reducers } in &self.slices {
            data.put_u32(*shuffle);
            data.put_u32(*map);
            data.put_u64(*digest);
            data.put_u32(reducers.start);
            data.put_u32(reducers.end);
        }
        Record { kind: Self::KIND, id: one_letter(), data: data.into() }
    }

    /// The request in `record`, if it is one, has no empty slice and is within the limit.
    pub fn from_record(record: &Record) -> Option<Self> {
        let mut data = (record.kind == Self::KIND).then_some(&record.data[..])?;
        let most_bytes = data.try_get_u64().ok()?;
        let slice = |mut data: &[u8]| OutputSlice {
            shuffle: data.get_u32(),
            map: data.get_u32(),
            digest: data.get_u64(),
            reducers: data.get_u32()..data.get_u32(),
        };
        let slices = data.chunks_exact(24).map(slice);
        let is_sound =
            data.len() % 24 == 0 && slices.clone().all(|slice| !slice.reducers.is_empty());
        let blocks: usize = slices.clone().map(|slice| slice.reducers.len()).sum();
        (is_sound && blocks <= Self::MOST_BLOCKS)
            .then(|| Self { most_bytes, slices: slices.collect() })
    }

    /// The table that begins the answer's data. Each slice has the sizes of its blocks, or `None`.
    pub fn encode_table<S: IntoIterator<Item = Offered<u64>>>(
        slices: impl IntoIterator<Item = Option<S>>,
    ) -> Vec<u8> {
        let mut table = Vec::new();
        for slice in slices {
            let Some(blocks) = slice else {
                table.put_u64(ABSENT);
                continue;
            };
            for block in blocks {
                table.put_u64(match block {
                    Offered::Sent(size) => size,
                    Offered::LeftOut(size) => size | LEFT_OUT,
                });
            }
        }
        table
    }

    /// Where a block of `size` bytes starts in the answer's data, if what comes before it ends at `end`.
    pub fn place(end: usize, size: u64) -> usize {
        match size {
            0 => end,
            1..128 => end.next_multiple_of(8),
            _ => end.next_multiple_of(64),
        }
    }

    /// Reads the answer's data. The blocks are slices of it.
    pub fn decode_answer(
        &self,
        data: &Bytes,
    ) -> Result<Vec<Option<Vec<Offered<Bytes>>>>, RecordError> {
        let (mut table, mut sizes) = (&data[..], Vec::new());
        for slice in &self.slices {
            let is_absent = table.starts_with(&ABSENT.to_be_bytes());
            let entries = table
                .split_off(..8 * if is_absent { 1 } else { slice.reducers.len() })
                .ok_or(RecordError::Truncated)?;
            sizes.push((!is_absent).then_some(entries));
        }
        // Were the first block left out though it fits, it would be asked for without end.
        let first = sizes
            .iter()
            .flatten()
            .flat_map(|entries| entries.chunks(8))
            .map(|mut entry| entry.get_u64())
            .find(|&entry| entry != 0);
        if first.is_some_and(|entry| entry & LEFT_OUT != 0 && entry - LEFT_OUT <= self.most_bytes) {
            return Err(RecordError::Truncated);
        }
        let mut end = data.len() - table.len();
        let mut block = |mut entry: &[u8]| match entry.get_u64() {
            size if size & LEFT_OUT != 0 => Ok(Offered::LeftOut(size - LEFT_OUT)),
            size => {
                let start = Self::place(end, size);
                end = start
                    .checked_add(size as usize)
                    .filter(|&end| end <= data.len())
                    .ok_or(RecordError::Truncated)?;
                Ok(Offered::Sent(data.slice(start..end)))
            }
        };
        sizes
            .into_iter()
            .map(|entries| {
                entries.map(|entries| entries.chunks(8).map(&mut block).collect()).transpose()
            })
            .collect()
    }
}
