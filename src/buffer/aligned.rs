//! Blocks that Arrow and SIMD code can use where they lie.

use bytes::Bytes;

pub(crate) const ALIGNMENT: usize = 64;
/// A smaller block is cheap to copy, and the slack would count.
pub(crate) const ALIGNED_FROM: usize = 4096;

/// How many bytes must come first in `memory`, for the byte `offset` after them to be aligned.
pub(super) fn slack_before(memory: &[u8], offset: usize) -> usize {
    memory.as_ptr().addr().wrapping_add(offset).wrapping_neg() % ALIGNMENT
}

/// A buffer of `len` bytes that `fill` writes, in which the byte at `offset` is aligned.
pub(crate) fn fill_aligned<E>(
    len: usize,
    offset: usize,
    fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
) -> Result<Bytes, E> {
    let is_aligned = len >= ALIGNED_FROM;
    let mut memory = vec![0; len + if is_aligned { ALIGNMENT } else { 0 }];
    let start = if is_aligned { slack_before(&memory, offset) } else { 0 };
    fill(&mut memory[start..][..len])?;
    let whole = Bytes::from(memory);
    Ok(if is_aligned { whole.slice(start..start + len) } else { whole })
}

/// A copy in which the byte at `offset` is aligned.
pub(crate) fn copy_aligned(bytes: &[u8], offset: usize) -> Bytes {
    if bytes.len() < ALIGNED_FROM {
        Bytes::copy_from_slice(bytes)
    } else {
        copy_with_slack(bytes, offset)
    }
}

fn copy_with_slack(bytes: &[u8], offset: usize) -> Bytes {
    let mut memory = Vec::with_capacity(bytes.len() + ALIGNMENT);
    let start = slack_before(&memory, offset);
    memory.resize(start, 0);
    memory.extend_from_slice(bytes);
    Bytes::from(memory).slice(start..)
}

/// The same block, copied only if it is not aligned yet.
pub(crate) fn aligned(block: Bytes) -> Bytes {
    if block.len() < ALIGNED_FROM || slack_before(&block, 0) == 0 {
        block
    } else {
        copy_aligned(&block, 0)
    }
}

/// Like [`aligned`], for a buffer whose parts must be aligned however small it is.
pub(crate) fn aligned_at_any_size(bytes: Bytes) -> Bytes {
    if slack_before(&bytes, 0) == 0 { bytes } else { copy_with_slack(&bytes, 0) }
}
