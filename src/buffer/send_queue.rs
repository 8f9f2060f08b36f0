//! The bytes that are next in line for a socket, arranged for one vectored write.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Write};
use std::ops::Range;

use bytes::{Buf, Bytes};

use super::file_range::FileRange;
use super::part::Pages;

/// Below this size, copying bytes costs less than giving the kernel another slice.
pub(crate) const COPY_BELOW: usize = 4096;
/// Well under `IOV_MAX`, past which a write fails.
const MAX_SLICES: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct SendQueue {
    /// Headers and small payloads, back to back.
    copied: Vec<u8>,
    segments: VecDeque<Segment>,
    len: usize,
}

#[derive(Debug)]
enum Segment {
    Copied(Range<usize>),
    Shared(Bytes),
    Pages(Pages),
    File(FileRange),
}

impl SendQueue {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The memory that it keeps between writes.
    pub fn capacity(&self) -> usize {
        self.copied.capacity() + self.segments.capacity() * size_of::<Segment>()
    }

    /// Whether another message would no longer make the write cheaper. What is copied counts
    /// for more, since its buffer stays with the connection.
    pub fn is_full(&self) -> bool {
        self.len >= 1 << 20 || self.copied.len() >= 256 << 10 || self.segments.len() >= MAX_SLICES
    }

    /// Queues what `encode` appends.
    pub fn push_with(&mut self, encode: impl FnOnce(&mut Vec<u8>)) {
        let start = self.copied.len();
        encode(&mut self.copied);
        let end = self.copied.len();
        self.len += end - start;
        match self.segments.back_mut() {
            Some(Segment::Copied(range)) => range.end = end,
            _ => self.segments.push_back(Segment::Copied(start..end)),
        }
    }

    pub fn push(&mut self, payload: Bytes) {
        if payload.len() < COPY_BELOW {
            self.push_with(|copied| copied.extend_from_slice(&payload));
        } else {
            self.len += payload.len();
            self.segments.push_back(Segment::Shared(payload));
        }
    }

    pub fn push_pages(&mut self, pages: Pages) {
        self.len += pages.len;
        self.segments.push_back(Segment::Pages(pages));
    }

    #[cfg_attr(not(feature = "shuffle-service"), allow(dead_code))]
    pub fn push_file(&mut self, range: FileRange) {
        self.len += range.len();
        self.segments.push_back(Segment::File(range));
    }

    /// If a range of a file comes next, has `send` write some of it.
    pub fn send_file(
        &mut self,
        send: impl FnOnce(&FileRange) -> io::Result<usize>,
    ) -> Option<io::Result<usize>> {
        let Some(Segment::File(range)) = self.segments.front() else { return None };
        Some(send(range).and_then(|written| self.advance(written)))
    }

    /// Whether all that the next write takes is only the head of what a file holds.
    pub fn is_before_file(&self) -> bool {
        matches!(self.segments.get(1), Some(Segment::Pages(_) | Segment::File(_)))
    }

    /// Whether more follows a range of a file, whose end would otherwise go in a short packet.
    pub fn goes_on_after_file(&self) -> bool {
        self.segments.iter().rev().skip(1).any(|segment| matches!(segment, Segment::File(_)))
    }

    /// If pages come next, has `send` write some of them.
    pub fn send_pages(
        &mut self,
        send: impl FnOnce(&Pages) -> io::Result<usize>,
    ) -> Option<io::Result<usize>> {
        let Some(Segment::Pages(pages)) = self.segments.front() else { return None };
        Some(send(pages).and_then(|written| self.advance(written)))
    }

    /// Writes once, up to any pages. The queue must not be empty.
    pub fn write_to(&mut self, out: &mut (impl Write + ?Sized)) -> io::Result<usize> {
        let mut slices = [IoSlice::new(&[]); MAX_SLICES];
        let mut count = 0;
        for (slice, segment) in slices.iter_mut().zip(&self.segments) {
            *slice = IoSlice::new(match segment {
                Segment::Copied(range) => &self.copied[range.clone()],
                Segment::Shared(bytes) => bytes,
                Segment::Pages(_) | Segment::File(_) => break,
            });
            count += 1;
        }
        let written = out.write_vectored(&slices[..count])?;
        self.advance(written)
    }

    fn advance(&mut self, written: usize) -> io::Result<usize> {
        self.consume(written);
        if written == 0 { Err(io::ErrorKind::WriteZero.into()) } else { Ok(written) }
    }

    fn consume(&mut self, mut count: usize) {
        self.len -= count;
        while let Some(segment) = self.segments.front_mut() {
            match segment {
                Segment::Copied(range) if count < range.len() => {
                    range.start += count;
                    return;
                }
                Segment::Shared(bytes) if count < bytes.len() => {
                    bytes.advance(count);
                    return;
                }
                Segment::Pages(pages) if count < pages.len => {
                    pages.len -= count;
                    return;
                }
                Segment::File(range) if count < range.len() => return range.advance(count),
                Segment::File(range) => count -= range.len(),
                Segment::Pages(pages) => count -= pages.len,
                Segment::Copied(range) => count -= range.len(),
                Segment::Shared(bytes) => count -= bytes.len(),
            }
            self.segments.pop_front();
        }
        self.copied.clear();
    }
}
