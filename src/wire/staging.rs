//! The bytes that are next in line for a socket, arranged for one vectored write.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Write};
use std::ops::Range;

use bytes::{Buf, Bytes};

use super::ChunkHeader;

/// Below this size, copying bytes costs less than giving the kernel another slice.
const COPY_BELOW: usize = 4096;
/// Well under `IOV_MAX`, past which a write fails.
const MAX_SLICES: usize = 64;
const CACHE_LINE: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Staging {
    /// Headers and small payloads, back to back.
    copied: Vec<u8>,
    segments: VecDeque<Segment>,
    len: usize,
}

#[derive(Debug)]
enum Segment {
    Copied(Range<usize>),
    Shared(Bytes),
}

impl Staging {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether another message would no longer make the write cheaper. What is copied counts
    /// for more, since its buffer stays with the connection.
    pub fn is_full(&self) -> bool {
        self.len >= 1 << 20 || self.copied.len() >= 256 << 10 || self.segments.len() >= MAX_SLICES
    }

    pub fn push_header(&mut self, header: &ChunkHeader) {
        let start = self.copied.len();
        header.encode(&mut self.copied);
        self.cover_copied(start);
    }

    pub fn push_payload(&mut self, payload: Bytes) {
        if payload.len() < COPY_BELOW {
            let start = self.copied.len();
            self.copied.extend_from_slice(&payload);
            self.cover_copied(start);
        } else {
            pull_into_cache(&payload);
            self.len += payload.len();
            self.segments.push_back(Segment::Shared(payload));
        }
    }

    fn cover_copied(&mut self, start: usize) {
        let end = self.copied.len();
        self.len += end - start;
        match self.segments.back_mut() {
            Some(Segment::Copied(range)) => range.end = end,
            _ => self.segments.push_back(Segment::Copied(start..end)),
        }
    }

    pub fn write_to(&mut self, out: &mut impl Write) -> io::Result<usize> {
        let mut slices = [IoSlice::new(&[]); MAX_SLICES];
        for (slice, segment) in slices.iter_mut().zip(&self.segments) {
            *slice = IoSlice::new(match segment {
                Segment::Copied(range) => &self.copied[range.clone()],
                Segment::Shared(bytes) => bytes,
            });
        }
        let written = out.write_vectored(&slices[..self.segments.len().min(MAX_SLICES)])?;
        self.consume(written);
        Ok(written)
    }

    fn consume(&mut self, mut count: usize) {
        self.len -= count;
        while let Some(segment) = self.segments.front_mut() {
            match segment {
                Segment::Copied(range) if count < range.len() => return range.start += count,
                Segment::Shared(bytes) if count < bytes.len() => return bytes.advance(count),
                Segment::Copied(range) => count -= range.len(),
                Segment::Shared(bytes) => count -= bytes.len(),
            }
            self.segments.pop_front();
        }
        self.copied.clear();
    }
}

/// Plain loads overlap their cache misses far better than the kernel's copy does, so reading a
/// stored block first sends it about a sixth faster.
fn pull_into_cache(bytes: &[u8]) {
    std::hint::black_box(bytes.iter().step_by(CACHE_LINE).fold(0, |sum, byte| sum ^ byte));
}
