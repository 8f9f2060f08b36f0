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
    if text.is_ascii() {
        out.extend(text.bytes().flat_map(|byte| [0, byte]));
    } else {
        out.extend(text.encode_utf16().flat_map(u16::to_be_bytes));
    }
}

pub(super) fn decode(input: &mut &[u8]) -> Result<SmolStr, TextError> {
    let units = input.try_get_u32().map_err(|_| TextError::Truncated)? as usize;
    let bytes = input.split_off(..units.saturating_mul(2)).ok_or(TextError::Truncated)?;
    let pairs: &[[u8; 2]] = bytes.as_chunks().0;
    let units = || pairs.iter().map(|&pair| u16::from_be_bytes(pair));
    // Nearly every name is short ASCII, which is several times as fast to narrow as to decode.
    if let Some(narrow) =
        [0; 64].get_mut(..pairs.len()).filter(|_| units().fold(0, |all, unit| all | unit) < 0x80)
    {
        narrow.iter_mut().zip(pairs).for_each(|(byte, [_, low])| *byte = *low);
        return str::from_utf8(narrow).map(SmolStr::new).map_err(|_| TextError::LoneSurrogate);
    }
    char::decode_utf16(units()).collect::<Result<_, _>>().map_err(|_| TextError::LoneSurrogate)
}
