//! The header in front of every chunk.

use std::net::{IpAddr, SocketAddr};

use bytes::{Buf, BufMut};

use super::Dialect;

/// The largest body that a header can describe: 2 GiB less a byte.
pub const MAX_MESSAGE_SIZE: usize = i32::MAX as usize;

/// The part of a header that says which message a chunk belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The sender's id for this message.
    pub id: i32,
    /// The id of the request that this message answers, or 0.
    pub ack_id: i32,
    /// Whether that request failed. Dialect 1.0 cannot carry this.
    pub error: bool,
    /// Whether the message is part of a login.
    pub security: bool,
}

impl Envelope {
    /// A message that expects an ack.
    pub const fn request(id: i32) -> Self {
        Self { id, ack_id: 0, error: false, security: false }
    }

    /// The answer to request `ack_id`.
    pub const fn ack(id: i32, ack_id: i32) -> Self {
        Self { ack_id, ..Self::request(id) }
    }

    /// The answer to request `ack_id`, which failed.
    pub const fn error_ack(id: i32, ack_id: i32) -> Self {
        Self { error: true, ..Self::ack(id, ack_id) }
    }

    /// One step of a login.
    pub const fn security(id: i32) -> Self {
        Self { security: true, ..Self::request(id) }
    }

    /// Whether the message answers a request.
    pub const fn is_ack(&self) -> bool {
        self.ack_id != 0
    }
}

/// Message ids: an endless count that wraps through the negatives and skips 0.
#[derive(Clone, Debug)]
pub struct MessageIds {
    last: i32,
}

impl MessageIds {
    /// The ids that follow `last`.
    pub const fn after(last: i32) -> Self {
        Self { last }
    }

    /// The next id.
    pub fn issue(&mut self) -> i32 {
        self.last = if self.last == -1 { 1 } else { self.last.wrapping_add(1) };
        self.last
    }
}

/// One chunk's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkHeader {
    /// The layout.
    pub dialect: Dialect,
    /// The message that the chunk belongs to.
    pub envelope: Envelope,
    /// The size of that message's body.
    pub total_size: usize,
    /// How many of those bytes follow this header.
    pub chunk_size: usize,
    /// Where the sender says it listens.
    pub sender: SocketAddr,
}

/// Why a byte stream is not a run of chunks. Nothing after it on that stream can be trusted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum FrameError {
    #[error("the bytes \"{}\" do not start a chunk header: this is another protocol", .0.escape_ascii())]
    NotThisProtocol(Vec<u8>),
    #[error("a header gives an address of {0} bytes, not 4 or 16: is it in another dialect?")]
    AddressLength(i32),
    #[error("a header gives the listening port {0}")]
    Port(i32),
    #[error("a header gives a chunk of {chunk} bytes in a message of {total}")]
    Sizes { total: i32, chunk: i32 },
    #[error("a request has the id 0, which no ack can name")]
    ZeroId,
    #[error("message {id} changed its size from {was} to {now} bytes")]
    SizeChanged { id: i32, was: usize, now: usize },
    #[error("message {id} got a chunk of {chunk} bytes when only {missing} were missing")]
    Overrun { id: i32, chunk: usize, missing: usize },
    #[error("more than {0} messages are unfinished at once")]
    TooManyPartial(usize),
    #[error("a checksum differs: the bytes were damaged at the peer or on the way")]
    Damaged,
}

impl FrameError {
    pub(crate) fn is_damage(error: &std::io::Error) -> bool {
        error.get_ref().and_then(|cause| cause.downcast_ref()) == Some(&Self::Damaged)
    }
}

impl ChunkHeader {
    /// The first eight bytes of every header.
    pub const MAGIC: [u8; 8] = 1_111_111_111_i64.to_be_bytes();
    /// The length of the longest header, which is dialect 1.1 with an IPv6 address.
    pub const MAX_LEN: usize = 57;

    /// The length of this header on the wire.
    pub fn encoded_len(&self) -> usize {
        address_offset(self.dialect) + if self.sender.is_ipv4() { 4 } else { 16 } + 8
    }

    /// Appends the header. Sizes must not exceed [`MAX_MESSAGE_SIZE`].
    pub fn encode(&self, out: &mut impl BufMut) {
        debug_assert!(self.total_size <= MAX_MESSAGE_SIZE);
        out.put_slice(&Self::MAGIC);
        out.put_i32(self.envelope.id);
        out.put_i32(self.total_size as i32);
        out.put_i32(self.chunk_size as i32);
        out.put_i32(self.envelope.ack_id);
        if self.dialect.has_error_acks() {
            out.put_u8(self.envelope.error.into());
        }
        out.put_i32(self.envelope.security.into());
        match self.sender.ip() {
            IpAddr::V4(ip) => {
                out.put_i32(4);
                out.put_slice(&ip.octets());
            }
            IpAddr::V6(ip) => {
                out.put_i32(16);
                out.put_slice(&ip.octets());
            }
        }
        out.put_i32(self.sender.port().into());
        out.put_i32(0);
    }

    /// Reads the header at the start of `bytes`, or `None` if it is not all there yet.
    /// With no `dialect` given, the header itself tells which it is.
    pub fn decode(bytes: &[u8], dialect: Option<Dialect>) -> Result<Option<Self>, FrameError> {
        if !bytes.starts_with(&Self::MAGIC) && !Self::MAGIC.starts_with(bytes) {
            return Err(FrameError::NotThisProtocol(bytes.iter().copied().take(8).collect()));
        }
        if bytes.len() < address_offset(Dialect::V1_1) {
            return Ok(None);
        }
        // Byte 31 ends the address length in the short form, and is a leading zero in the long one.
        let dialect = dialect.unwrap_or(if bytes[31] == 0 { Dialect::V1_1 } else { Dialect::V1_0 });

        let mut rest = &bytes[8..];
        let id = rest.get_i32();
        let total = rest.get_i32();
        let chunk = rest.get_i32();
        let ack_id = rest.get_i32();
        let error = dialect.has_error_acks() && rest.get_u8() != 0;
        let security = rest.get_i32() == 1;
        if chunk < 0 || chunk > total || (chunk == 0 && total != 0) {
            return Err(FrameError::Sizes { total, chunk });
        }
        if id == 0 && ack_id == 0 && !security {
            return Err(FrameError::ZeroId);
        }
        let ip = match rest.get_i32() {
            4 if rest.len() >= 12 => IpAddr::from(rest.get_u32().to_be_bytes()),
            16 if rest.len() >= 24 => IpAddr::from(rest.get_u128().to_be_bytes()),
            4 | 16 => return Ok(None),
            other => return Err(FrameError::AddressLength(other)),
        };
        let port = match rest.get_i32() {
            port @ 1..=0xffff => port as u16,
            other => return Err(FrameError::Port(other)),
        };
        Ok(Some(Self {
            dialect,
            envelope: Envelope { id, ack_id, error, security },
            total_size: total as usize,
            chunk_size: chunk as usize,
            sender: SocketAddr::new(ip, port),
        }))
    }
}

const fn address_offset(dialect: Dialect) -> usize {
    32 + dialect.has_error_acks() as usize
}
