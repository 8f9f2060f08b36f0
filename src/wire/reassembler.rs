//! Following the messages that are unfinished on one connection.

use std::collections::BTreeMap;

use super::deframer::Item;
use super::link::{Frame, Mark};
use super::{Checks, ChunkHeader, Deframer, Dialect, FrameError, Piece, Position};

/// A [`Deframer`] that keeps a `T` for each unfinished message, such as a buffer or a parser.
///
/// A `T` is dropped when its message ends, or when its sender gives that message up.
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
        self.receive_on_link(input, |_| {}, |piece, _, kept| take(piece, kept))
    }

    /// The same for the node, which also hears of the frames that come first.
    pub(crate) fn receive_on_link<R>(
        &mut self,
        input: &mut &[u8],
        mut take_frame: impl FnMut(Frame),
        take: impl FnOnce(Piece<'_>, Position, &mut Option<T>) -> R,
    ) -> Result<Option<R>, FrameError> {
        let piece = loop {
            match self.deframer.next_item(input)? {
                None => return Ok(None),
                Some(Item::Piece(piece)) => break piece,
                Some(Item::Frame(Some(Frame::Reset { id }))) => _ = self.unfinished.remove(&id),
                Some(Item::Frame(frame)) => frame.into_iter().for_each(&mut take_frame),
            }
        };
        let chunk_left = self.current_chunk().map_or(0, |(_, left)| left);
        let position = Position { chunk_left, is_link: self.is_link() };
        let envelope = piece.header.envelope;
        if envelope.error
            && let Some(abandoned) = self.deframer.abandon_replaced_by(envelope)
        {
            self.unfinished.remove(&abandoned);
        }
        let mut kept = self.unfinished.remove(&envelope.id);
        let result = take(piece, position, &mut kept);
        if let Some(kept) = kept
            && !piece.is_last()
        {
            self.unfinished.insert(envelope.id, kept);
        }
        Ok(Some(result))
    }

    pub(crate) fn with_checks(self, checks: Checks) -> Self {
        Self { deframer: self.deframer.with_checks(checks), ..self }
    }

    pub(crate) fn first_header(&self) -> Option<ChunkHeader> {
        self.deframer.first_header().map(|(header, _)| header)
    }

    /// Whether the stream's first header offered or took a [link](super::link).
    pub fn is_link(&self) -> bool {
        self.deframer.first_header().is_some_and(|(_, mark)| mark != Mark::None)
    }

    /// Whether the stream began with a login that offered TLS.
    pub fn offers_encryption(&self) -> bool {
        matches!(self.deframer.first_header(), Some((_, Mark::LoginOffer { encrypts: true })))
    }

    /// Whether the next byte starts a header.
    pub fn is_between_chunks(&self) -> bool {
        self.deframer.is_between_chunks()
    }

    /// Checks the next bytes of the current chunk, which `find` gives from what is kept for its
    /// message, and then has `take` count them as that message's.
    pub(crate) fn receive_in_place(
        &mut self,
        find: impl FnOnce(&mut T) -> &[u8],
        take: impl FnOnce(i32, &mut T),
    ) -> Result<(), FrameError> {
        let Some((id, left)) = self.current_chunk() else { return Ok(()) };
        let Some(kept) = self.unfinished.get_mut(&id) else { return Ok(()) };
        let bytes = find(kept);
        let count = bytes.len();
        self.deframer.check(bytes, left)?;
        take(id, kept);
        self.skip(count);
        Ok(())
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
