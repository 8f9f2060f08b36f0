//! The answer to a request for the blocks of many map outputs, for a peer or for this node.

use std::ops::Range;

use bytes::Bytes;

use crate::block::BlockId;
use crate::store::{BlockReader, BlockStore, StoreError};
use crate::wire::{GetOutputs, Offered};

/// The blocks that are to be sent, each with its place in the answer's data.
struct OutputsAnswer {
    table: Vec<u8>,
    blocks: Vec<(usize, BlockReader)>,
    len: usize,
}

/// A part of the answer's data.
pub(super) enum Stretch {
    Read(Bytes),
    Unread(BlockReader),
}

/// What a block takes while its answer is being made.
const BLOCK_OVERHEAD: usize = size_of::<(usize, BlockReader)>() + 128;

/// The answer's data. Blocks from `unread_from` bytes on are left in their files, and the others
/// stop at `most_held`.
pub(super) fn answer(
    store: &BlockStore,
    request: &GetOutputs,
    unread_from: u64,
    most_held: usize,
) -> Result<Vec<Stretch>, StoreError> {
    loop {
        match OutputsAnswer::plan(store, request, unread_from, most_held).read(store, unread_from) {
            // That output has been forgotten, so the next plan says that it is absent.
            Err(StoreError::Lost { .. }) => {}
            stretches => return stretches,
        }
    }
}

/// The same data, all read.
pub(super) fn read_whole(store: &BlockStore, request: &GetOutputs) -> Result<Bytes, StoreError> {
    Ok(if let Some(Stretch::Read(data)) = answer(store, request, u64::MAX, usize::MAX)?.pop() {
        data
    } else {
        Bytes::new()
    })
}

impl OutputsAnswer {
    fn plan(store: &BlockStore, request: &GetOutputs, unread_from: u64, most_held: usize) -> Self {
        let (mut room, mut held, mut readers) = (request.most_bytes, 0, Vec::new());
        let offers = request.slices.iter().map(|slice| {
            let output = store.output(&BlockId::map_output(slice.shuffle, slice.map))?;
            let ranges = output.blocks(slice.digest, slice.reducers.clone())?;
            let offer = |(reducer, range): (_, Range<u64>)| {
                let size = range.end - range.start;
                let holds = BLOCK_OVERHEAD + if size < unread_from { size as usize } else { 0 };
                if size > room || held > 0 && size > 0 && held + holds > most_held {
                    return Offered::LeftOut(size);
                } else if size > 0 {
                    (room, held) = (room - size, held + holds);
                    readers.push(output.reader(reducer, range));
                }
                Offered::Sent(size)
            };
            Some(Vec::from_iter(slice.reducers.clone().zip(ranges).map(offer)))
        });
        let table = GetOutputs::encode_table(offers);
        let mut len = table.len();
        let place = |reader: BlockReader| {
            let start = GetOutputs::place(len, reader.len());
            len = start + reader.len() as usize;
            (start, reader)
        };
        Self { blocks: readers.into_iter().map(place).collect(), table, len }
    }

    fn read(self, store: &BlockStore, unread_from: u64) -> Result<Vec<Stretch>, StoreError> {
        let (mut stretches, mut blocks, mut head, mut start) =
            (Vec::new(), self.blocks.into_iter(), &self.table[..], 0);
        loop {
            let small = blocks
                .as_slice()
                .iter()
                .take_while(|(_, reader)| reader.len() < unread_from)
                .count();
            let end = blocks.as_slice().get(small).map_or(self.len, |(at, _)| *at);
            let fill = |room: &mut [u8]| {
                let mut filled = head.len();
                room[..filled].copy_from_slice(head);
                for (at, mut reader) in blocks.by_ref().take(small) {
                    // A pooled buffer still has another message's bytes.
                    room[filled..at - start].fill(0);
                    filled = at - start + reader.len() as usize;
                    reader.read_whole(&mut room[at - start..filled])?;
                }
                room[filled..].fill(0);
                Ok(())
            };
            if end > start {
                stretches.push(Stretch::Read(
                    store.pool().take_aligned(end - start, 0).fill_with(usize::MAX, fill)?,
                ));
            }
            let Some((at, reader)) = blocks.next() else { return Ok(stretches) };
            (head, start) = (&[], at + reader.len() as usize);
            stretches.push(Stretch::Unread(reader));
        }
    }
}
