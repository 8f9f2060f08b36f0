//! Spark's strings: a count of UTF-16 units, then the units, big-endian.

use bytes::{Buf, BufMut};
use smol_str::SmolStr;

#[derive(Debug)]
pub(super) enum TextError {
    Truncated,
    LoneSurrogate,
}

pub(super) fn encoded_len(text: &str) -> usize {
    4 + 2 * unit_count(text)
}

fn unit_count(text: &str) -> usize {
    if text.is_ascii() { text.len() } else { text.encode_utf16().count() }
}

pub(super) fn encode(text: &str, out: &mut Vec<u8>) {
    out.put_i32(unit_count(text) as i32);
    for unit in text.encode_utf16() {
        out.extend_from_slice(&unit.to_be_bytes());
    }
}

pub(super) fn decode(input: &mut &[u8]) -> Result<SmolStr, TextError> {
    let units = input.try_get_u32().map_err(|_| TextError::Truncated)? as usize;
    let bytes = input.split_off(..units.saturating_mul(2)).ok_or(TextError::Truncated)?;
    let units = bytes.as_chunks().0.iter().map(|&pair| u16::from_be_bytes(pair));
    char::decode_utf16(units).collect::<Result<_, _>>().map_err(|_| TextError::LoneSurrogate)
}
