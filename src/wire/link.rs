//! The link between blockwire nodes, an extension: what it keeps in the header fields that Spark ignores.
//!
//! ```
//! use blockwire::wire::link::{self, Frame, Mark};
//!
//! let stop = Frame::Stop { id: 7 }.encode("127.0.0.1:7337".parse()?);
//! assert_eq!(link::mark_of(&stop)?, Mark::Frame(Some(Frame::Stop { id: 7 })));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::net::SocketAddr;

use super::{ChunkHeader, Dialect, Envelope, FrameError, MAX_MESSAGE_SIZE};

/// How much of each message may be sent before its receiver has granted more.
pub const INITIAL_WINDOW: usize = 2 << 20;
/// A receiver holds a chunk whole until it has checked it.
pub const LARGEST_CHUNK: usize = 1 << 20;
/// The largest body on a link: 4 TiB.
pub const LARGEST_MESSAGE: usize = 4_usize.saturating_mul(GIB).saturating_mul(1024);
/// A window's limit is rounded up to a multiple of this.
pub const WINDOW_UNIT: usize = 4096;

const GIB: usize = 1 << 30;
/// The top 12 bits of the security flag. A kind follows in 4 bits, and the header's check in 16.
const MAGIC: u16 = 0xb5c0;
const DATA: u16 = 0;
const LOGIN: u16 = 1;
/// A login's first step needs the flag 1 for Spark, so its offer is in the padding: of a link, or of
/// one with TLS.
const LOGIN_OFFERS: [u32; 2] = [0xb101_0ffe, 0xb1fe_715a];
const FLAG_AT: usize = 25;

/// What the two ends of a link tell each other beside their messages. Each is one header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Frame {
    /// Its sender is alive.
    Ping,
    /// Message `id` may be sent up to this many bytes of its body.
    Window { id: i32, limit: usize },
    /// Its receiver wants no more of message `id`.
    Stop { id: i32 },
    /// Its sender will send no more of message `id`.
    Reset { id: i32 },
    /// The next chunk begins message `id`, which is longer than its headers say by this many bytes.
    Length { id: i32, more: usize },
    /// The side that accepted goes on only with TLS.
    Encrypt,
    /// The side that dialled checks what it gets, so files may be sent to it unread.
    Unread,
    /// Request `id` is still arriving or being worked on, so its time starts again.
    Working { id: i32 },
}

/// What a header says of the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mark {
    /// Nothing: it is as Spark writes it.
    None,
    /// It is a step of a login that offers the link, and perhaps to encrypt it.
    #[allow(missing_docs, reason = "the variant describes it")]
    LoginOffer { encrypts: bool },
    /// Its chunk must have this CRC-32.
    Sealed(u32),
    /// It is a frame. `None` is one of a later release, which is ignored.
    Frame(Option<Frame>),
}

impl Frame {
    /// The frame's bytes, from the node that listens at `sender`.
    pub fn encode(self, sender: SocketAddr) -> Vec<u8> {
        let (kind, id, ack_id) = match self {
            Self::Ping => (2, 1, 0),
            Self::Window { id, limit } => (3, id, limit.div_ceil(WINDOW_UNIT) as i32),
            Self::Stop { id } => (4, id, 0),
            Self::Reset { id } => (5, id, 0),
            Self::Length { id, more } => (6, id, (more / GIB) as i32),
            Self::Encrypt => (7, 1, 0),
            Self::Unread => (8, 1, 0),
            Self::Working { id } => (9, id, 0),
        };
        frame_of(kind, Envelope::ack(id, ack_id), sender)
    }

    fn decode(kind: u16, id: i32, ack_id: i32) -> Option<Self> {
        let bytes = |unit: usize| unit.saturating_mul(ack_id.max(0) as usize).min(LARGEST_MESSAGE);
        match kind {
            2 => Some(Self::Ping),
            3 => Some(Self::Window { id, limit: bytes(WINDOW_UNIT) }),
            4 => Some(Self::Stop { id }),
            5 => Some(Self::Reset { id }),
            6 => Some(Self::Length { id, more: bytes(GIB) }),
            7 => Some(Self::Encrypt),
            8 => Some(Self::Unread),
            9 => Some(Self::Working { id }),
            _ => None,
        }
    }
}

/// A frame of the kind that no release will give a meaning, to test that a peer ignores it.
pub fn reserved_frame(sender: SocketAddr) -> Vec<u8> {
    frame_of(15, Envelope::request(1), sender)
}

fn frame_of(kind: u16, envelope: Envelope, sender: SocketAddr) -> Vec<u8> {
    let mut bytes = Vec::new();
    ChunkHeader { dialect: Dialect::V1_1, envelope, total_size: 0, chunk_size: 0, sender }
        .encode(&mut bytes);
    write_mark(&mut bytes, kind, 0);
    bytes
}

/// What headers give as the total of a message of `size` bytes. A [`Frame::Length`] gives the rest.
pub fn size_in_header(size: usize) -> usize {
    if size > MAX_MESSAGE_SIZE { GIB + size % GIB } else { size }
}

/// Seals `header`, which is all of one in dialect 1.1, for a chunk whose CRC-32 is `checksum`.
pub fn seal(header: &mut [u8], checksum: u32) {
    let kind = if int_at(header, FLAG_AT) == 1 { LOGIN } else { DATA };
    write_mark(header, kind, checksum);
}

/// Has the `header` of a login's first step offer the link.
pub fn offer_with_login(header: &mut [u8], encrypts: bool) {
    let padding_at = header.len() - 4;
    header[padding_at..].copy_from_slice(&LOGIN_OFFERS[usize::from(encrypts)].to_be_bytes());
}

/// Checks `header`, which is all of one in dialect 1.1.
pub fn mark_of(header: &[u8]) -> Result<Mark, FrameError> {
    let flag = int_at(header, FLAG_AT);
    let Some(kind) = kind_of(flag) else {
        let padding = int_at(header, header.len() - 4);
        // Taking a damaged offer for none would leave the connection unchecked.
        let distance = |bits: u32, meant: u32| (bits ^ meant).count_ones();
        let from_offer = LOGIN_OFFERS.map(|offer| distance(padding, offer) + distance(flag, 1));
        return match from_offer {
            [0, _] | [_, 0] => Ok(Mark::LoginOffer { encrypts: from_offer[1] == 0 }),
            [..=4, _] | [_, ..=4] => Err(FrameError::Damaged),
            _ if distance(flag >> 20, u32::from(MAGIC) >> 4) <= 2 => Err(FrameError::Damaged),
            _ => Ok(Mark::None),
        };
    };
    let check = checksum_of(header);
    let checksum = int_at(header, header.len() - 4) ^ check;
    match kind {
        _ if check as u16 != flag as u16 => Err(FrameError::Damaged),
        DATA | LOGIN => Ok(Mark::Sealed(checksum)),
        _ if checksum != 0 || int_at(header, 12) != 0 => Err(FrameError::Damaged),
        _ => Ok(Mark::Frame(Frame::decode(
            kind,
            int_at(header, 8) as i32,
            int_at(header, 20) as i32,
        ))),
    }
}

pub(super) fn is_sealed_login(header: &[u8]) -> bool {
    kind_of(int_at(header, FLAG_AT)) == Some(LOGIN)
}

fn kind_of(flag: u32) -> Option<u16> {
    let top = (flag >> 16) as u16;
    (top & !0xf == MAGIC).then_some(top & 0xf)
}

/// The header's own check lets it be acted on before its chunk has come. The chunk's checksum is
/// apart from it, so that a sender can keep that with a block.
fn write_mark(header: &mut [u8], kind: u16, checksum: u32) {
    header[FLAG_AT..][..2].copy_from_slice(&(MAGIC | kind).to_be_bytes());
    let (check, padding_at) = (checksum_of(header), header.len() - 4);
    header[FLAG_AT + 2..][..2].copy_from_slice(&(check as u16).to_be_bytes());
    header[padding_at..].copy_from_slice(&(checksum ^ check).to_be_bytes());
}

/// Of all between the type and the padding, with zeros in place of the check.
fn checksum_of(header: &[u8]) -> u32 {
    let mut bytes = [0; ChunkHeader::MAX_LEN];
    bytes[..header.len()].copy_from_slice(header);
    bytes[FLAG_AT + 2..][..2].fill(0);
    crc32fast::hash(&bytes[8..header.len() - 4])
}

fn int_at(header: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(std::array::from_fn(|byte| header[at + byte]))
}
