//! Splitting one connection's byte stream into pieces of messages.

use std::collections::{BTreeMap, BTreeSet};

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
    dialect: Option<Dialect>,
    /// The start of a header whose end has not arrived.
    torn_header: Vec<u8>,
    /// The message whose chunk is being read, and how much of that chunk is to come.
    current: Option<(Unfinished, usize)>,
    between_chunks: BTreeMap<i32, Unfinished>,
    /// The acks among those, as ack id and message id.
    unfinished_acks: BTreeSet<(i32, i32)>,
    max_partial: usize,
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
            dialect: None,
            torn_header: Vec::new(),
            current: None,
            between_chunks: BTreeMap::new(),
            unfinished_acks: BTreeSet::new(),
            max_partial,
        }
    }

    /// The dialect of the stream, once its first header has arrived.
    pub fn dialect(&self) -> Option<Dialect> {
        self.dialect
    }

    /// Whether the stream could end here without cutting a message short.
    pub fn is_idle(&self) -> bool {
        self.current.is_none() && self.torn_header.is_empty() && self.between_chunks.is_empty()
    }

    /// Inside a chunk: the id of its message, and how many of its bytes are to come.
    pub fn current_chunk(&self) -> Option<(i32, usize)> {
        self.current.map(|(message, left)| (message.first.envelope.id, left))
    }

    /// Takes the next piece off the front of `input`. `None` means that `input` is used up.
    pub fn next_piece<'a>(
        &mut self,
        input: &mut &'a [u8],
    ) -> Result<Option<Piece<'a>>, FrameError> {
        let (message, left) = match self.current {
            Some(current) => current,
            None => match self.take_header(input)? {
                Some(header) => (self.message_of(header)?, header.chunk_size),
                None => return Ok(None),
            },
        };
        let (data, rest) = input.split_at(left.min(input.len()));
        *input = rest;
        self.advance(message, left, data.len());
        let piece = Piece { header: message.first, offset: message.received, data };
        Ok((!data.is_empty() || left == 0).then_some(piece))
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

    fn take_header(&mut self, input: &mut &[u8]) -> Result<Option<ChunkHeader>, FrameError> {
        let torn = self.torn_header.len();
        let bytes = if torn == 0 {
            *input
        } else {
            self.torn_header.extend(input.iter().take(ChunkHeader::MAX_LEN));
            &self.torn_header
        };
        let Some(header) = ChunkHeader::decode(bytes, self.dialect)? else {
            if torn == 0 {
                self.torn_header.extend_from_slice(input);
            }
            *input = &[];
            return Ok(None);
        };
        *input = &input[header.encoded_len() - torn..];
        self.torn_header.clear();
        self.dialect = Some(header.dialect);
        Ok(Some(header))
    }

    fn message_of(&mut self, header: ChunkHeader) -> Result<Unfinished, FrameError> {
        let (id, chunk) = (header.envelope.id, header.chunk_size);
        let Some(message) = self.take_unfinished(id) else {
            if chunk < header.total_size && self.between_chunks.len() >= self.max_partial {
                return Err(FrameError::TooManyPartial(self.max_partial));
            }
            return Ok(Unfinished { first: header, received: 0 });
        };
        let was = message.first.total_size;
        let missing = was - message.received;
        if header.total_size != was {
            Err(FrameError::SizeChanged { id, was, now: header.total_size })
        } else if chunk > missing {
            Err(FrameError::Overrun { id, chunk, missing })
        } else {
            Ok(message)
        }
    }
}
