//! Putting messages together from their chunks.

use bytes::Bytes;

use super::{Checks, ChunkHeader, FrameError, Piece, Reassembler};

/// A whole message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Its first header.
    pub header: ChunkHeader,
    /// Its body.
    pub body: Bytes,
}

/// Turns one connection's byte stream into messages, however it is split and interleaved.
/// Memory grows with the bytes received, never with the sizes that headers claim.
/// A chunk that has a checksum must match it.
#[derive(Debug)]
pub struct Inbox(Reassembler<Vec<u8>>);

impl Default for Inbox {
    fn default() -> Self {
        Self(Reassembler::default().with_checks(Checks::Sealed))
    }
}

impl Inbox {
    /// An inbox at the start of a stream in either dialect.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the stream could end here without cutting a message short.
    pub fn is_idle(&self) -> bool {
        self.0.is_idle()
    }

    /// Consumes `input` up to the end of the next message. `None` means that `input` is used up.
    pub fn receive(&mut self, input: &mut &[u8]) -> Result<Option<Message>, FrameError> {
        while let Some(message) = self.0.receive(input, append)? {
            if message.is_some() {
                return Ok(message);
            }
        }
        Ok(None)
    }
}

fn append(piece: Piece<'_>, body: &mut Option<Vec<u8>>) -> Option<Message> {
    body.get_or_insert_default().extend_from_slice(piece.data);
    let whole = body.take_if(|_| piece.is_last())?;
    Some(Message { header: piece.header, body: whole.into() })
}
