//! What goes over a connection: a length that counts itself, a type, and fields.

use bytes::BufMut;

use super::fields::{Fields, Malformed, put_bytes};

/// One frame. A block's bytes are not part of it: [`data_len`](Self::data_len) more follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Frame<'a> {
    /// Asks for the next chunk of a stream that a fetch has opened.
    ChunkRequest { stream: i64, index: i32 },
    /// Begins that chunk.
    Chunk { stream: i64, index: i32, len: u64 },
    /// Fails it, and every later one.
    ChunkFailure { stream: i64, index: i32, error: &'a str },
    /// Its body is a [`Call`](super::Call) or a [`Login`](super::Login).
    Rpc { id: i64, body: &'a [u8] },
    /// Answers it.
    RpcResponse { id: i64, body: &'a [u8] },
    /// Fails it, or an upload, or a request for merged blocks.
    RpcFailure { id: i64, error: &'a str },
    /// Asks for the chunk `STREAM_INDEX`, which may then be of any size.
    StreamRequest { name: &'a str },
    /// Begins that chunk.
    Stream { name: &'a str, len: u64 },
    /// Fails it.
    StreamFailure { name: &'a str, error: &'a str },
    /// A call that is never answered.
    OneWay { body: &'a [u8] },
    /// Begins a pushed block.
    Upload { id: i64, meta: &'a [u8], len: u64 },
    /// Asks about a merged block, or answers that.
    MergedMeta { id: i64, is_answer: bool },
}

impl<'a> Frame<'a> {
    /// What goes before the bytes of a chunk.
    pub const CHUNK_HEAD: usize = 21;
    /// The longest chunk. A longer block needs a [`StreamRequest`](Self::StreamRequest).
    pub const LARGEST_CHUNK: u64 = i32::MAX as u64 - 14;

    /// The frame that `input` begins with and its length, or `None` if more bytes are needed.
    pub fn decode(input: &'a [u8], limit: usize) -> Result<Option<(Self, usize)>, Malformed> {
        let mut fields = Fields(input);
        let Ok(length) = fields.long() else { return Ok(None) };
        if !(9..i64::from(i32::MAX) + 8).contains(&length) {
            return Err(Malformed::Length(length));
        }
        let Ok(kind) = fields.byte() else { return Ok(None) };
        let len = if kind == 1 { Self::CHUNK_HEAD.min(length as usize) } else { length as usize };
        if kind > 12 {
            return Err(Malformed::FrameType(kind));
        } else if len > limit {
            return Err(Malformed::TooLong { size: len as u64, limit });
        }
        let Some(mut fields) = input.get(9..len).map(Fields) else { return Ok(None) };
        let frame = match kind {
            0 => Self::ChunkRequest { stream: fields.long()?, index: fields.int()? },
            1 => Self::Chunk {
                stream: fields.long()?,
                index: fields.int()?,
                len: length as u64 - len as u64,
            },
            2 => Self::ChunkFailure {
                stream: fields.long()?,
                index: fields.int()?,
                error: fields.text()?,
            },
            3 => Self::Rpc { id: fields.long()?, body: fields.body()? },
            4 => Self::RpcResponse { id: fields.long()?, body: fields.body()? },
            5 => Self::RpcFailure { id: fields.long()?, error: fields.text()? },
            6 => Self::StreamRequest { name: fields.text()? },
            7 => Self::Stream { name: fields.text()?, len: fields.size()? },
            8 => Self::StreamFailure { name: fields.text()?, error: fields.text()? },
            9 => Self::OneWay { body: fields.body()? },
            10 => Self::Upload { id: fields.long()?, meta: fields.bytes()?, len: fields.size()? },
            _ => Self::MergedMeta { id: fields.long()?, is_answer: kind == 12 },
        };
        Ok(Some((frame, len)))
    }

    /// How many bytes of a block follow it.
    pub fn data_len(&self) -> u64 {
        match *self {
            Self::Chunk { len, .. } | Self::Stream { len, .. } | Self::Upload { len, .. } => len,
            _ => 0,
        }
    }

    /// The stream and the chunk that a [`StreamRequest`](Self::StreamRequest) names.
    pub fn chunk_named(name: &str) -> Option<(i64, i32)> {
        let (stream, index) = name.split_once('_')?;
        stream.parse().ok().zip(index.parse().ok())
    }

    /// The frame that begins a chunk.
    pub fn chunk_head(stream: i64, index: i32, len: u64) -> [u8; Frame::CHUNK_HEAD] {
        let mut head = [0; Frame::CHUNK_HEAD];
        let mut out = &mut head[..];
        out.put_u64(len.wrapping_add(Self::CHUNK_HEAD as u64));
        out.put_u8(1);
        out.put_i64(stream);
        out.put_i32(index);
        head
    }

    /// Appends it to `out`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        let mut begin = |kind: u8, numbers: &[&[u8]]| {
            out.extend([0; 8]);
            out.push(kind);
            for number in numbers.iter() {
                out.put_slice(number);
            }
        };
        let (texts, len): (&[&[u8]], _) = match *self {
            Self::Chunk { stream, index, len } => {
                return out.extend(Self::chunk_head(stream, index, len));
            }
            Self::ChunkRequest { stream, index } => {
                begin(0, &[&stream.to_be_bytes(), &index.to_be_bytes()]);
                (&[], None)
            }
            Self::ChunkFailure { stream, index, error } => {
                begin(2, &[&stream.to_be_bytes(), &index.to_be_bytes()]);
                (&[error.as_bytes()], None)
            }
            Self::Rpc { id, body } | Self::RpcResponse { id, body } => {
                begin(if let Self::Rpc { .. } = self { 3 } else { 4 }, &[&id.to_be_bytes()]);
                (&[body], None)
            }
            Self::RpcFailure { id, error } => {
                begin(5, &[&id.to_be_bytes()]);
                (&[error.as_bytes()], None)
            }
            Self::StreamRequest { name } => {
                begin(6, &[]);
                (&[name.as_bytes()], None)
            }
            Self::Stream { name, len } => {
                begin(7, &[]);
                (&[name.as_bytes()], Some(len))
            }
            Self::StreamFailure { name, error } => {
                begin(8, &[]);
                (&[name.as_bytes(), error.as_bytes()], None)
            }
            Self::OneWay { body } => {
                begin(9, &[]);
                (&[body], None)
            }
            Self::Upload { id, meta, len } => {
                begin(10, &[&id.to_be_bytes()]);
                (&[meta], Some(len))
            }
            Self::MergedMeta { id, is_answer } => {
                begin(11 + u8::from(is_answer), &[&id.to_be_bytes()]);
                (&[], None)
            }
        };
        for text in texts {
            put_bytes(out, text);
        }
        out.extend(len.into_iter().flat_map(u64::to_be_bytes));
        let length = (out.len() - start) as u64;
        out[start..][..8].copy_from_slice(&length.to_be_bytes());
    }
}
