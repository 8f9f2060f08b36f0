//! Following the messages that are unfinished on one connection.

use std::collections::BTreeMap;

use super::{Deframer, Dialect, FrameError, Piece};

/// A [`Deframer`] that keeps a `T` for each unfinished message, such as a buffer or a parser.
///
/// A `T` is dropped when its message ends, or when its sender gives an ack up for an error ack.
///
/// ```
/// use blockwire::wire::{Dialect, Envelope, Outbox, Reassembler};
///
/// let mut outbox = Outbox::new(Dialect::V1_1, "127.0.0.1:7337".parse()?);
/// outbox.push(Envelope::request(2), [vec![0; 1 << 20].into()]);
/// let mut stream = Vec::new();
/// while outbox.write_to(&mut stream)? > 0 {}
///
/// let (mut reassembler, mut input, mut counts) = (Reassembler::default(), &stream[..], Vec::new());
/// while let Some(count) = reassembler.receive(&mut input, |_, count| {
///     *count.insert(count.unwrap_or(0) + 1)
/// })? {
///     counts.push(count);
/// }
/// assert_eq!(counts, [1, 2, 3, 4]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Reassembler<T> {
    deframer: Deframer,
    unfinished: BTreeMap<i32, T>,
}

impl<T> Default for Reassembler<T> {
    fn default() -> Self {
        Self::new(usize::MAX)
    }
}

impl<T> Reassembler<T> {
    /// A reassembler that allows `max_partial` messages to be unfinished at once.
    pub fn new(max_partial: usize) -> Self {
        Self { deframer: Deframer::new(max_partial), unfinished: BTreeMap::new() }
    }

    /// Gives the next piece of `input` to `take`, with what was kept for its message. `take` may
    /// set, change or clear that. `None` means that `input` is used up.
    pub fn receive<R>(
        &mut self,
        input: &mut &[u8],
        take: impl FnOnce(Piece<'_>, &mut Option<T>) -> R,
    ) -> Result<Option<R>, FrameError> {
        let Some(piece) = self.deframer.next_piece(input)? else { return Ok(None) };
        let envelope = piece.header.envelope;
        if envelope.error
            && let Some(abandoned) = self.deframer.abandon_replaced_by(envelope)
        {
            self.unfinished.remove(&abandoned);
        }
        let mut kept = self.unfinished.remove(&envelope.id);
        let result = take(piece, &mut kept);
        if let Some(kept) = kept
            && !piece.is_last()
        {
            self.unfinished.insert(envelope.id, kept);
        }
        Ok(Some(result))
    }

    /// Passes over up to `count` bytes of the current chunk, which the caller has read elsewhere.
    pub fn skip(&mut self, count: usize) {
        let Some((id, _)) = self.current_chunk() else { return };
        self.deframer.skip(count);
        if !self.deframer.is_unfinished(id) {
            self.unfinished.remove(&id);
        }
    }

    /// What is kept for message `id`.
    pub fn get(&self, id: i32) -> Option<&T> {
        self.unfinished.get(&id)
    }

    /// The same, to change.
    pub fn get_mut(&mut self, id: i32) -> Option<&mut T> {
        self.unfinished.get_mut(&id)
    }

    /// Stops keeping anything for message `id`. Its further pieces come with nothing.
    pub fn remove(&mut self, id: i32) -> Option<T> {
        self.unfinished.remove(&id)
    }

    /// All that is kept, by message id.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (i32, &T)> {
        self.unfinished.iter().map(|(&id, kept)| (id, kept))
    }

    /// All that is kept, to change.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.unfinished.values_mut()
    }

    /// See [`Deframer::dialect`].
    pub fn dialect(&self) -> Option<Dialect> {
        self.deframer.dialect()
    }

    /// See [`Deframer::is_idle`].
    pub fn is_idle(&self) -> bool {
        self.deframer.is_idle()
    }

    /// See [`Deframer::current_chunk`].
    pub fn current_chunk(&self) -> Option<(i32, usize)> {
        self.deframer.current_chunk()
    }

    /// See [`Deframer::drop_torn_header`].
    pub fn drop_torn_header(&mut self) {
        self.deframer.drop_torn_header();
    }
}
