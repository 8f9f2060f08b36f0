//! Splitting one connection's byte stream into pieces of messages.

use std::collections::{BTreeMap, BTreeSet};

use super::link::{self, Frame, LARGEST_CHUNK, Mark};
use super::{ChunkHeader, Dialect, Envelope, FrameError};

/// Follows the chunks of a stream without keeping their bodies. [`Inbox`](super::Inbox) adds that.
///
/// ```
/// use blockwire::wire::{Deframer, Dialect, Envelope, Outbox};
///
/// let mut outbox = Outbox::new(Dialect::V1_1, "127.0.0.1:7337".parse()?);
/// outbox.push(Envelope::request(2), ["body".into()]);
/// let mut stream = Vec::new();
/// outbox.write_to(&mut stream)?;
///
/// let piece = Deframer::default().next_piece(&mut &stream[..])?.expect("a chunk is there");
/// assert!(piece.data == b"body" && piece.is_last());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Deframer {
    /// The stream's first header, whose mark says whether it is a link.
    first: Option<(ChunkHeader, Mark)>,
    checks: Checks,
    /// The checksum of the current chunk so far, and what it must come to.
    checksum: Option<(crc32fast::Hasher, u32)>,
    /// The id of the message that begins next, and how much longer it is than its headers say.
    announced: Option<(i32, usize)>,
    /// The start of a header whose end has not arrived.
    torn_header: Vec<u8>,
    /// The message whose chunk is being read, and how much of that chunk is to come.
    current: Option<(Unfinished, usize)>,
    between_chunks: BTreeMap<i32, Unfinished>,
    /// The acks among those, as ack id and message id.
    unfinished_acks: BTreeSet<(i32, i32)>,
    max_partial: usize,
}

/// Which chunks must match their checksums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Checks {
    None,
    /// Those that have one.
    Sealed,
    /// The same, and on a link all must have one.
    All,
}

/// Where a piece stands in its stream.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    /// Bytes of its chunk that are still to come. A chunk is checked before its last piece is given.
    pub chunk_left: usize,
    pub is_link: bool,
}

pub(super) enum Item<'a> {
    Piece(Piece<'a>),
    Frame(Option<Frame>),
}

#[derive(Clone, Copy, Debug)]
struct Unfinished {
    first: ChunkHeader,
    received: usize,
}

/// Consecutive bytes of one message's body. It is empty only if the whole message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece<'a> {
    /// The message's first header, which is the one whose flags count.
    pub header: ChunkHeader,
    /// How many bytes of the body came before these.
    pub offset: usize,
    /// The bytes.
    pub data: &'a [u8],
}

impl Piece<'_> {
    /// Whether this piece completes its message.
    pub fn is_last(&self) -> bool {
        self.offset + self.data.len() == self.header.total_size
    }
}

impl Default for Deframer {
    fn default() -> Self {
        Self::new(usize::MAX)
    }
}

impl Deframer {
    /// A deframer that allows `max_partial` messages to be unfinished at once.
    pub fn new(max_partial: usize) -> Self {
        Self {
            first: None,
            checks: Checks::None,
            checksum: None,
            announced: None,
            torn_header: Vec::new(),
            current: None,
            between_chunks: BTreeMap::new(),
            unfinished_acks: BTreeSet::new(),
            max_partial,
        }
    }

    /// The dialect of the stream, once its first header has arrived.
    pub fn dialect(&self) -> Option<Dialect> {
        self.first.map(|(header, _)| header.dialect)
    }

    /// Whether the stream could end here without cutting a message short.
    pub fn is_idle(&self) -> bool {
        self.is_between_chunks() && self.between_chunks.is_empty()
    }

    /// Inside a chunk: the id of its message, and how many of its bytes are to come.
    pub fn current_chunk(&self) -> Option<(i32, usize)> {
        self.current.map(|(message, left)| (message.first.envelope.id, left))
    }

    /// Takes the next piece off the front of `input`. `None` means that `input` is used up.
    /// The frames of a [`link`] are passed over, and its chunks are not checked.
    pub fn next_piece<'a>(
        &mut self,
        input: &mut &'a [u8],
    ) -> Result<Option<Piece<'a>>, FrameError> {
        loop {
            match self.next_item(input)? {
                Some(Item::Frame(_)) => {}
                Some(Item::Piece(piece)) => return Ok(Some(piece)),
                None => return Ok(None),
            }
        }
    }

    pub(super) fn next_item<'a>(
        &mut self,
        input: &mut &'a [u8],
    ) -> Result<Option<Item<'a>>, FrameError> {
        let (message, left) = match self.current {
            Some(current) => current,
            None => match self.take_header(input)? {
                Some((_, Mark::Frame(frame))) => {
                    match frame {
                        Some(Frame::Reset { id }) => _ = self.take_unfinished(id),
                        Some(Frame::Length { id, more }) => self.announced = Some((id, more)),
                        _ => {}
                    }
                    return Ok(Some(Item::Frame(frame)));
                }
                Some((header, _)) => (self.message_of(header)?, header.chunk_size),
                None => return Ok(None),
            },
        };
        let (data, rest) = input.split_at(left.min(input.len()));
        *input = rest;
        self.check(data, left)?;
        self.advance(message, left, data.len());
        let piece = Piece { header: message.first, offset: message.received, data };
        Ok((!data.is_empty() || left == 0).then_some(Item::Piece(piece)))
    }

    pub(super) fn with_checks(self, checks: Checks) -> Self {
        Self { checks, ..self }
    }

    pub(super) fn first_header(&self) -> Option<(ChunkHeader, Mark)> {
        self.first
    }

    pub(super) fn is_between_chunks(&self) -> bool {
        self.current.is_none() && self.torn_header.is_empty()
    }

    /// `data` is the next part of a chunk that lacked `left` bytes.
    pub(super) fn check(&mut self, data: &[u8], left: usize) -> Result<(), FrameError> {
        if let Some((so_far, _)) = &mut self.checksum {
            so_far.update(data);
        }
        match self.checksum.take_if(|_| data.len() == left).map(|(sum, due)| sum.finalize() == due)
        {
            Some(false) => Err(FrameError::Damaged),
            _ => Ok(()),
        }
    }

    /// Passes over up to `count` bytes of the current chunk, which the caller has read elsewhere.
    pub fn skip(&mut self, count: usize) {
        if let Some((message, left)) = self.current {
            self.advance(message, left, count.min(left));
        }
    }

    /// Forgets any unfinished ack of the request that `ack` answers, and returns its message id.
    /// A sender that fails in the middle of an ack never finishes it, and sends another.
    pub fn abandon_replaced_by(&mut self, ack: Envelope) -> Option<i32> {
        let mut others =
            self.unfinished_acks.range((ack.ack_id, i32::MIN)..=(ack.ack_id, i32::MAX));
        let &(_, id) = others.find(|&&(_, id)| id != ack.id)?;
        self.take_unfinished(id);
        Some(id)
    }

    /// Forgets the start of a header whose end was lost, so that the next input starts a header.
    pub fn drop_torn_header(&mut self) {
        self.torn_header.clear();
    }

    pub(super) fn is_unfinished(&self, id: i32) -> bool {
        self.current_chunk().is_some_and(|(current, _)| current == id)
            || self.between_chunks.contains_key(&id)
    }

    fn advance(&mut self, mut message: Unfinished, left: usize, count: usize) {
        message.received += count;
        self.current = (count < left).then_some((message, left - count));
        if count == left && message.received < message.first.total_size {
            let envelope = message.first.envelope;
            self.between_chunks.insert(envelope.id, message);
            self.unfinished_acks
                .extend(envelope.is_ack().then_some((envelope.ack_id, envelope.id)));
        }
    }

    fn take_unfinished(&mut self, id: i32) -> Option<Unfinished> {
        let message = self.between_chunks.remove(&id)?;
        self.unfinished_acks.remove(&(message.first.envelope.ack_id, id));
        Some(message)
    }

    fn take_header(
        &mut self,
        input: &mut &[u8],
    ) -> Result<Option<(ChunkHeader, Mark)>, FrameError> {
        let torn = self.torn_header.len();
        let bytes = if torn == 0 {
            *input
        } else {
            self.torn_header.extend(input.iter().take(ChunkHeader::MAX_LEN));
            &self.torn_header
        };
        let Some(mut header) = ChunkHeader::decode(bytes, self.dialect())? else {
            if torn == 0 {
                self.torn_header.extend_from_slice(input);
            }
            *input = &[];
            return Ok(None);
        };
        let mut mark = Mark::None;
        if header.dialect == Dialect::V1_1 {
            mark = link::mark_of(&bytes[..header.encoded_len()])?;
            header.envelope.security |= link::is_sealed_login(bytes);
        }
        *input = &input[header.encoded_len() - torn..];
        self.torn_header.clear();
        let &mut (_, first) = self.first.get_or_insert((header, mark));
        if first != Mark::None && self.checks == Checks::All {
            if mark == Mark::None {
                return Err(FrameError::Damaged);
            } else if header.chunk_size > LARGEST_CHUNK {
                let (total, chunk) = (header.total_size as i32, header.chunk_size as i32);
                return Err(FrameError::Sizes { total, chunk });
            }
        }
        self.checksum = match mark {
            Mark::Sealed(due) if self.checks != Checks::None => {
                Some((crc32fast::Hasher::new(), due))
            }
            _ => None,
        };
        Ok(Some((header, mark)))
    }

    fn message_of(&mut self, mut header: ChunkHeader) -> Result<Unfinished, FrameError> {
        let (id, chunk) = (header.envelope.id, header.chunk_size);
        let Some(message) = self.take_unfinished(id) else {
            if let Some((_, more)) = self.announced.take().filter(|&(next, _)| next == id) {
                header.total_size = header.total_size.saturating_add(more);
            }
            if chunk < header.total_size && self.between_chunks.len() >= self.max_partial {
                return Err(FrameError::TooManyPartial(self.max_partial));
            }
            return Ok(Unfinished { first: header, received: 0 });
        };
        let was = message.first.total_size;
        let missing = was - message.received;
        if header.total_size != link::size_in_header(was) {
            Err(FrameError::SizeChanged { id, was, now: header.total_size })
        } else if chunk > missing {
            Err(FrameError::Overrun { id, chunk, missing })
        } else {
            Ok(message)
        }
    }
}
