//! The fields that frames and calls are made of. All numbers are big-endian.

use bytes::{Buf, BufMut};

/// Why bytes are no frame or no call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Malformed {
    #[error("a frame gives the length {0}: is it TLS, or another protocol?")]
    Length(i64),
    #[error("a frame of {size} bytes is over the limit of {limit}")]
    TooLong { size: u64, limit: usize },
    #[error("a frame has the unknown type {0}")]
    FrameType(u8),
    #[error("Unknown message type: {0}")]
    CallType(u8),
    #[error("a message is cut short, or has a negative count")]
    Truncated,
    #[error("a message has text that is not UTF-8")]
    Text,
    #[error("a fetch is malformed: {0}")]
    Fetch(&'static str),
}

pub(super) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn byte(&mut self) -> Result<u8, Malformed> {
        self.0.try_get_u8().map_err(|_| Malformed::Truncated)
    }

    pub fn int(&mut self) -> Result<i32, Malformed> {
        self.0.try_get_i32().map_err(|_| Malformed::Truncated)
    }

    pub fn long(&mut self) -> Result<i64, Malformed> {
        self.0.try_get_i64().map_err(|_| Malformed::Truncated)
    }

    pub fn size(&mut self) -> Result<u64, Malformed> {
        self.long()?.try_into().map_err(|_| Malformed::Truncated)
    }

    /// The number of elements that follow, each of which takes at least `least` bytes.
    pub fn count(&mut self, least: usize) -> Result<usize, Malformed> {
        usize::try_from(self.int()?)
            .ok()
            .filter(|&count| count <= self.0.len() / least)
            .ok_or(Malformed::Truncated)
    }

    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..len).ok_or(Malformed::Truncated)
    }

    pub fn bytes(&mut self) -> Result<&'a [u8], Malformed> {
        self.count(1).and_then(|len| self.take(len))
    }

    pub fn text(&mut self) -> Result<&'a str, Malformed> {
        str::from_utf8(self.bytes()?).map_err(|_| Malformed::Text)
    }

    pub fn texts(&mut self) -> Result<Vec<&'a str>, Malformed> {
        (0..self.count(4)?).map(|_| self.text()).collect()
    }

    /// All that is left, after a size that Spark does not read either.
    pub fn body(&mut self) -> Result<&'a [u8], Malformed> {
        self.int().map(|_| self.0)
    }
}

pub(crate) fn put_bytes(out: &mut Vec<u8>, bytes: impl AsRef<[u8]>) {
    out.put_i32(bytes.as_ref().len() as i32);
    out.put_slice(bytes.as_ref());
}
