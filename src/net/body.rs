//! The contents of a message to send.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, Read};
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::budget::{Account, Permit};
use crate::buffer::{BufferPool, Pages, Part};
use crate::threads::{EngineValue, catch_panic};
use crate::wire::{MAX_MESSAGE_SIZE, Parts};

/// How much of a streamed body is read or written at a time.
pub(super) const PIECE_SIZE: usize = 1 << 20;
const MAX_PARTS_PER_PIECE: usize = 512;
/// What a part takes beside its bytes.
const PART_OVERHEAD: usize = 256;

/// Pieces are smaller while their account is scarce, so that more peers get one.
pub(super) fn piece_size(account: &Account) -> usize {
    if account.is_half_full() { PIECE_SIZE / 4 } else { PIECE_SIZE }
}

/// The body of a request or an ack: buffers that are sent without copying, and readers that are
/// streamed. Bytes, vectors and strings convert into one, and `()` is the empty one.
///
/// ```
/// use blockwire::Body;
///
/// let mut body = Body::from("header");
/// body.append(Body::from_reader(std::io::repeat(7), 1 << 30));
/// assert_eq!(body.len(), 6 + (1 << 30));
/// ```
#[derive(Default)]
pub struct Body {
    parts: SmallVec<[Source; 2]>,
    len: u64,
    /// The memory that it holds and that no permit counts.
    weight: usize,
    has_engine_code: bool,
    needs_link: bool,
}

/// A reader of ours.
pub(crate) trait FileReader: Read + Send {
    /// Up to `most` of its next bytes, unread. If it gives none, they are read instead.
    fn next_pages(&mut self, _most: usize) -> Vec<Pages> {
        Vec::new()
    }
}

enum Source {
    Bytes(Bytes),
    Reader { reader: Box<dyn FileReader>, left: u64 },
    Deferred { next: Box<dyn FnMut() -> io::Result<Body> + Send>, left: u64 },
}

impl Body {
    /// The next `len` bytes of `reader`. They are read off the loop, as the peer takes them.
    /// If the reader fails or ends early, the message is never completed.
    pub fn from_reader(reader: impl Read + Send + 'static, len: u64) -> Self {
        Self {
            has_engine_code: true,
            ..Self::from_file(EngineReader(EngineValue::new(reader)), len)
        }
    }

    /// The same for a reader of ours, which waits for nothing but a disk.
    pub(crate) fn from_file(reader: impl FileReader + 'static, len: u64) -> Self {
        Self::of(Source::Reader { reader: Box::new(reader), left: len }, len, PART_OVERHEAD)
    }

    /// The bodies that `next` gives, one after another, until they add up to `len` bytes.
    /// It is called off the loop, as the peer takes them, and waits for nothing but a disk.
    pub(crate) fn deferred(
        next: impl FnMut() -> io::Result<Self> + Send + 'static,
        len: u64,
    ) -> Self {
        Self::of(Source::Deferred { next: Box::new(next), left: len }, len, PART_OVERHEAD)
    }

    /// The same body, all of whose memory is counted elsewhere.
    pub(crate) fn counted(self) -> Self {
        Self { weight: 0, ..self }
    }

    /// The same body, which a peer that knows no link must not get.
    pub(crate) fn only_on_link(self) -> Self {
        Self { needs_link: true, ..self }
    }

    /// Adds `more` at the end.
    pub fn append(&mut self, more: impl Into<Self>) {
        let more = more.into();
        self.len = self.len.saturating_add(more.len);
        self.weight = self.weight.saturating_add(more.weight);
        self.has_engine_code |= more.has_engine_code;
        self.parts.extend(more.parts);
    }

    /// The size in bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The most of it that is in memory at once.
    pub(super) fn held_len(&self) -> usize {
        let held = |part: &Source| match part {
            Source::Bytes(bytes) => bytes.len(),
            Source::Reader { left, .. } | Source::Deferred { left, .. } => {
                (*left).min(2 * PIECE_SIZE as u64) as usize
            }
        };
        self.parts.iter().map(held).sum()
    }

    pub(super) fn needs_link(&self) -> bool {
        self.needs_link || self.len > MAX_MESSAGE_SIZE as u64
    }

    pub(super) fn weight(&self) -> usize {
        self.weight
    }

    /// The buffers that can go at once, and the feed for the rest. Nothing of a streamed body goes
    /// before its first piece is read, so that an early failure leaves no trace on the wire.
    pub(super) fn into_start(self) -> (Parts, Option<Feed>) {
        let Self { parts, len, has_engine_code, .. } = self;
        if parts.iter().any(|part| !matches!(part, Source::Bytes(_))) {
            let parts = parts.into_vec().into();
            return (Parts::new(), Some(Feed { parts, len: len as usize, has_engine_code }));
        }
        let bytes =
            |part| if let Source::Bytes(bytes) = part { Some(Part::Bytes(bytes)) } else { None };
        (parts.into_iter().filter_map(bytes).collect(), None)
    }

    fn of(part: Source, len: u64, weight: usize) -> Self {
        let mut body = Self { len, weight, ..Self::default() };
        if len > 0 {
            body.parts.push(part);
        }
        body
    }
}

struct EngineReader<R: Send + 'static>(EngineValue<R>);

impl<R: Read + Send> Read for EngineReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.get_mut().read(buffer)
    }
}

impl<R: Read + Send> FileReader for EngineReader<R> {}

/// What is left to read of a streamed body.
#[derive(Default)]
pub(super) struct Feed {
    parts: VecDeque<Source>,
    len: usize,
    has_engine_code: bool,
}

impl Feed {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn has_engine_code(&self) -> bool {
        self.has_engine_code
    }

    /// Blocks on the readers, for a piece of about the size of `permit`, which the piece then holds.
    pub fn next_piece(
        &mut self,
        pool: &Arc<BufferPool>,
        mut permit: Permit,
        may_skip_reading: bool,
    ) -> io::Result<Parts> {
        let mut piece = catch_panic(|| self.read(pool, permit.bytes(), may_skip_reading))
            .unwrap_or_else(|message| {
                Err(io::Error::other(format!("its reader panicked: {message}")))
            })?;
        self.len -= piece.iter().map(Part::len).sum::<usize>();
        // A larger part was in memory before, and may take long to be written.
        let was_read = |part: &Part| part.len() <= PIECE_SIZE;
        permit.resize(piece.iter().filter(|part| was_read(part)).map(Part::len).sum());
        if let Some(last) = piece.iter_mut().rfind(|part| was_read(part)) {
            last.attach(permit);
        }
        Ok(piece)
    }

    fn read(
        &mut self,
        pool: &Arc<BufferPool>,
        limit: usize,
        may_skip_reading: bool,
    ) -> io::Result<Parts> {
        let (mut piece, mut size) = (Parts::new(), 0);
        // A reader is asked for whole pieces, which keeps a file's reads in line with its checksums.
        // So it waits for the next piece, unless only a record's head comes before it in this one.
        let overflows = |part: &Source, size: usize| matches!(part, Source::Reader { left, .. } if size > 4096 && size as u64 + left > limit as u64);
        while size < limit
            && piece.len() < MAX_PARTS_PER_PIECE
            && let Some(part) = self.parts.pop_front_if(|part| !overflows(part, size))
        {
            let bytes = match part {
                Source::Bytes(bytes) => bytes,
                Source::Reader { mut reader, left } => {
                    let most = left.min(limit as u64) as usize;
                    let pages = if may_skip_reading { reader.next_pages(most) } else { Vec::new() };
                    let mut count = pages.iter().map(|pages| pages.len).sum();
                    piece.extend(pages.into_iter().map(Part::Pages));
                    if count == 0 {
                        let bytes = pool
                            .take(most, true)
                            .fill_with(PIECE_SIZE, |room| reader.read_exact(room))?;
                        piece.push(Part::Bytes(bytes));
                        count = most;
                    }
                    if left > count as u64 {
                        self.parts.push_front(Source::Reader { reader, left: left - count as u64 });
                    }
                    size += count;
                    continue;
                }
                Source::Deferred { mut next, left } => {
                    let body = next()?;
                    if left > body.len {
                        self.parts.push_front(Source::Deferred { next, left: left - body.len });
                    }
                    body.parts.into_iter().rev().for_each(|part| self.parts.push_front(part));
                    continue;
                }
            };
            size += bytes.len();
            piece.push(Part::Bytes(bytes));
        }
        Ok(piece)
    }
}

impl From<Bytes> for Body {
    fn from(bytes: Bytes) -> Self {
        let len = bytes.len();
        Self::of(Source::Bytes(bytes), len as u64, len)
    }
}

macro_rules! body_from_bytes {
    ($($source:ty),*) => {$(
        impl From<$source> for Body {
            fn from(source: $source) -> Self {
                Bytes::from(source).into()
            }
        }
    )*};
}

body_from_bytes!(Vec<u8>, String, &'static [u8], &'static str);

impl From<()> for Body {
    fn from((): ()) -> Self {
        Self::default()
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").field("len", &self.len).finish_non_exhaustive()
    }
}
