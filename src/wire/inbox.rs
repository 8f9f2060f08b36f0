//! Putting messages together from their chunks.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{ChunkHeader, Deframer, FrameError};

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
#[derive(Debug, Default)]
pub struct Inbox {
    deframer: Deframer,
    bodies: BTreeMap<i32, Vec<u8>>,
}

impl Inbox {
    /// An inbox at the start of a stream in either dialect.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the stream could end here without cutting a message short.
    pub fn is_idle(&self) -> bool {
        self.deframer.is_idle()
    }

    /// Consumes `input` up to the end of the next message. `None` means that `input` is used up.
    pub fn receive(&mut self, input: &mut &[u8]) -> Result<Option<Message>, FrameError> {
        while let Some(piece) = self.deframer.next_piece(input)? {
            let envelope = piece.header.envelope;
            let mut body = self.bodies.remove(&envelope.id).unwrap_or_default();
            body.extend_from_slice(piece.data);
            if !piece.is_last() {
                self.bodies.insert(envelope.id, body);
                continue;
            }
            if envelope.error
                && let Some(abandoned) = self.deframer.abandon_replaced_by(envelope)
            {
                self.bodies.remove(&abandoned);
            }
            return Ok(Some(Message { header: piece.header, body: body.into() }));
        }
        Ok(None)
    }
}
