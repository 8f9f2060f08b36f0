//! The contents of a message to send.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, Read};
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::buffer::BufferPool;
use crate::wire::Parts;

/// How much of a streamed body is read at a time.
pub(super) const PIECE_SIZE: usize = 1 << 20;
const MAX_PARTS_PER_PIECE: usize = 512;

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
    parts: SmallVec<[Part; 2]>,
    len: u64,
}

enum Part {
    Bytes(Bytes),
    Reader { reader: Box<dyn Read + Send>, left: u64 },
}

impl Body {
    /// The next `len` bytes of `reader`. They are read off the loop, as the peer takes them.
    /// If the reader fails or ends early, the message is never completed.
    pub fn from_reader(reader: impl Read + Send + 'static, len: u64) -> Self {
        let mut body = Self { len, ..Self::default() };
        body.parts.push(Part::Reader { reader: Box::new(reader), left: len });
        body
    }

    /// Adds `more` at the end.
    pub fn append(&mut self, more: impl Into<Self>) {
        let more = more.into();
        self.len = self.len.saturating_add(more.len);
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

    /// The buffers that can go at once, and the feed for the rest. Nothing of a streamed body goes
    /// before its first piece is read, so that an early failure leaves no trace on the wire.
    pub(super) fn into_start(self) -> (Parts, Option<Feed>) {
        if self.len > 0 && self.parts.iter().any(|part| matches!(part, Part::Reader { .. })) {
            return (Parts::new(), Some(Feed(self.parts.into_vec().into())));
        }
        let bytes = |part| if let Part::Bytes(bytes) = part { Some(bytes) } else { None };
        (self.parts.into_iter().filter_map(bytes).collect(), None)
    }
}

/// What is left to read of a streamed body.
pub(super) struct Feed(VecDeque<Part>);

impl Feed {
    pub fn is_finished(&self) -> bool {
        self.0.iter().all(|part| matches!(part, Part::Reader { left: 0, .. }))
    }

    /// Blocks on the readers.
    pub fn next_piece(&mut self, pool: &Arc<BufferPool>) -> io::Result<Parts> {
        let (mut piece, mut size) = (Parts::new(), 0);
        while size < PIECE_SIZE
            && piece.len() < MAX_PARTS_PER_PIECE
            && let Some(part) = self.0.pop_front()
        {
            let bytes = match part {
                Part::Bytes(bytes) => bytes,
                Part::Reader { mut reader, left } => {
                    let count = left.min(PIECE_SIZE as u64);
                    let bytes = pool
                        .take(count as usize, true)
                        .fill_with(PIECE_SIZE, |room| reader.read_exact(room))?;
                    if left > count {
                        self.0.push_front(Part::Reader { reader, left: left - count });
                    }
                    bytes
                }
            };
            size += bytes.len();
            piece.push(bytes);
        }
        Ok(piece)
    }
}

impl From<Bytes> for Body {
    fn from(bytes: Bytes) -> Self {
        let mut body = Self { len: bytes.len() as u64, ..Self::default() };
        if !bytes.is_empty() {
            body.parts.push(Part::Bytes(bytes));
        }
        body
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
