//! Reading the next blocks of a stream, on a disk thread.
//!
//! Small blocks are read into one buffer, each behind its frame, so that many go out in one write.
//! Large ones are only brought into the page cache, and the loop sends them from their files.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::executor::Fault;
use super::outputs::Segment;
use super::shared::Shared;
use crate::budget::Permit;
use crate::buffer::{FileRange, read_if_cached};
use crate::wire::service::{Blocks, Frame};

/// From this size on, `sendfile` costs less than the two copies.
const UNREAD_FROM: u64 = 32 << 10;
/// What a batch reads, and what it does while memory is short.
const BATCH: usize = 256 << 10;
const SMALL_BATCH: usize = 8 << 10;
/// What it brings into the page cache.
const BATCH_OF_FILES: u64 = 2 << 20;
const MOST_PIECES: usize = 512;

/// How far a stream has been read. It passes between the loop and a disk thread.
pub(super) struct Cursor {
    stream: i64,
    app: String,
    executor: String,
    pub blocks: Arc<Blocks>,
    may_send_files: bool,
    next: usize,
    /// What is left of the chunk before `next`.
    rest: Segment,
}

pub(super) struct Batch {
    pub bytes: Bytes,
    pub pieces: VecDeque<Piece>,
}

/// A chunk, or a part of one.
pub(super) struct Piece {
    /// Present if it begins its chunk: the chunk's size. `read` then starts with the chunk's frame.
    pub size: Option<u64>,
    /// In the batch's bytes.
    pub read: Range<usize>,
    pub unread: Segment,
    /// Present if the data stays in its file, which may then outlive its place in the cache.
    pub loan: Option<Permit>,
    pub ends_chunk: bool,
    pub fault: Option<Box<Fault>>,
}

impl Cursor {
    pub fn new(
        stream: i64,
        app: &str,
        executor: &str,
        blocks: Arc<Blocks>,
        may_send_files: bool,
    ) -> Self {
        Self {
            stream,
            app: app.into(),
            executor: executor.into(),
            blocks,
            may_send_files,
            next: 0,
            rest: None,
        }
    }

    /// Goes back to the start of the chunk `next`.
    pub fn rewind(&mut self, next: usize) {
        (self.next, self.rest) = (next, None);
    }

    pub fn is_at_end(&self) -> bool {
        self.next >= self.blocks.parts.len() && self.rest.is_none()
    }

    /// After a fault there are no more pieces.
    pub fn read_batch(&mut self, shared: &Shared) -> Batch {
        let (first, mut pieces) = (self.next, VecDeque::new());
        let most = if shared.read_ahead.is_full() { SMALL_BATCH } else { BATCH };
        let fault = self.plan(shared, most, &mut pieces).err();
        let len = pieces.back().map_or(0, |piece| piece.read.end);
        pieces.extend(fault.map(|fault| Piece {
            size: self.rest.is_none().then_some(0),
            loan: None,
            read: len..len,
            unread: None,
            ends_chunk: true,
            fault: Some(fault.into()),
        }));
        let permit = shared.read_ahead.take(len + pieces.capacity() * size_of::<Piece>());
        let fill = |bytes: &mut [u8]| {
            self.fill(bytes, first, pieces.make_contiguous());
            Ok::<_, std::convert::Infallible>(())
        };
        let Ok(bytes) = shared.pool.take(len, true).fill_with(usize::MAX, fill);
        if let Some(failed) = pieces.iter().position(|piece| piece.fault.is_some()) {
            pieces.truncate(failed + 1);
            (self.next, self.rest) = (self.blocks.parts.len(), None);
        }
        Batch { bytes: permit.attach_to(bytes), pieces }
    }

    /// Each piece's `unread` is all its data for now. Room in `read` beyond its frame says to read that.
    fn plan(
        &mut self,
        shared: &Shared,
        most: usize,
        pieces: &mut VecDeque<Piece>,
    ) -> Result<(), Fault> {
        let (executor, now) = (shared.registry.get(&self.app, &self.executor)?, Instant::now());
        let (mut files, mut len, mut in_files) = (executor.files(), 0, 0);
        // Each may hold a descriptor until the batch has been read.
        let most_pieces = (shared.outputs.loans.limit() / 4).clamp(1, MOST_PIECES);
        while !self.is_at_end()
            && len < most
            && in_files < BATCH_OF_FILES
            && pieces.len() < most_pieces
        {
            let (start, mut size, mut loan) = (len, None, None);
            if self.rest.is_none() {
                self.rest = shared.outputs.find(
                    &mut files,
                    self.blocks.shuffle,
                    self.blocks.parts[self.next],
                    now,
                )?;
                size = Some(self.rest.as_ref().map_or(0, |(_, range)| range.end - range.start));
                (self.next, len) = (self.next + 1, len + Frame::CHUNK_HEAD);
            }
            let mut unread = self.rest.take();
            if let Some((file, range)) = &mut unread {
                let is_large = self.may_send_files && range.end - range.start >= UNREAD_FROM;
                loan = is_large.then(|| shared.outputs.loans.try_take(1)).flatten();
                let is_sent_unread = loan.is_some();
                let end = range
                    .end
                    .min(range.start + if is_sent_unread { BATCH_OF_FILES } else { most as u64 });
                self.rest = (end < range.end).then(|| (Arc::clone(file), end..range.end));
                range.end = end;
                if is_sent_unread {
                    in_files += end - range.start;
                } else {
                    len += (end - range.start) as usize;
                }
            }
            pieces.push_back(Piece {
                size,
                read: start..len,
                unread,
                loan,
                ends_chunk: self.rest.is_none(),
                fault: None,
            });
        }
        Ok(())
    }

    fn fill(&self, bytes: &mut [u8], mut index: usize, pieces: &mut [Piece]) {
        let mut is_cold = false;
        for at in 0..pieces.len() {
            let (piece, later) = pieces[at..].split_first_mut().expect("it is within the pieces");
            let (head, room) = bytes[piece.read.clone()].split_at_mut(
                if piece.size.is_some() && piece.fault.is_none() { Frame::CHUNK_HEAD } else { 0 },
            );
            if let Some(size) = piece.size.filter(|_| !head.is_empty()) {
                head.copy_from_slice(&Frame::chunk_head(self.stream, index as i32, size));
                index += 1;
            }
            let Some((file, range)) = &piece.unread else { continue };
            let outcome = if room.is_empty() {
                FileRange::new(Arc::clone(file), range.clone(), None).bring_into_cache()
            } else if !is_cold && read_if_cached(file, room, range.start) {
                Ok(())
            } else {
                // The disk can work on all the rest at once.
                if !std::mem::replace(&mut is_cold, true) {
                    later
                        .iter()
                        .flat_map(|piece| &piece.unread)
                        .for_each(|(file, range)| hint(file, range));
                }
                file.read_exact_at(room, range.start)
            };
            piece.unread.take_if(|_| !room.is_empty());
            piece.fault = outcome
                .err()
                .map(|cause: io::Error| Fault::of(&cause, "Failed to read a block").into());
        }
    }
}

#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn hint(file: &File, range: &Range<u64>) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(
        file,
        range.start,
        std::num::NonZero::new(range.end - range.start),
        rustix::fs::Advice::WillNeed,
    );
}
