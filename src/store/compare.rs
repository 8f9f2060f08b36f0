//! Whether a second put of a name brings the same bytes as the first.

use std::sync::Arc;

use bytes::Bytes;

use super::reader::Found;
use super::{Content, StoreError};
use crate::block::BlockId;

/// Reads the block that is held in step with the new bytes.
pub(super) struct Comparison {
    /// `None` once it has all been read.
    held: Option<Found>,
    unmatched: Bytes,
    is_same: bool,
}

impl Comparison {
    pub fn new(held: Found) -> Self {
        Self { held: Some(held), unmatched: Bytes::new(), is_same: true }
    }

    /// `None` if the block that was held turns out to be lost.
    pub fn of_whole(id: &BlockId, held: Found, new: Found) -> Result<Option<bool>, StoreError> {
        if let (
            Found::Memory(Content::Value { value: held, .. }),
            Found::Memory(Content::Value { value: new, .. }),
        ) = (&held, &new)
            && Arc::ptr_eq(held, new)
        {
            return Ok(Some(true));
        }
        let (mut comparison, mut new) = (Self::new(held), Some(new));
        let mut fed = Ok(());
        while fed.is_ok()
            && comparison.is_same
            && let Some(bytes) = next_run(&mut new, id)?
        {
            fed = comparison.feed(id, &bytes);
        }
        match fed.and_then(|()| comparison.finish(id)) {
            Err(StoreError::Lost { .. }) => Ok(None),
            other => other.map(Some),
        }
    }

    pub fn feed(&mut self, id: &BlockId, mut new: &[u8]) -> Result<(), StoreError> {
        while self.is_same && !new.is_empty() {
            if self.unmatched.is_empty() {
                self.unmatched = next_run(&mut self.held, id)?.unwrap_or_default();
            }
            let held = self.unmatched.split_to(new.len().min(self.unmatched.len()));
            self.is_same = !held.is_empty() && new.split_off(..held.len()) == Some(&held);
        }
        Ok(())
    }

    /// The held block is read to its end even if it differs, in case it is damaged further on.
    pub fn finish(mut self, id: &BlockId) -> Result<bool, StoreError> {
        while let Some(more) = next_run(&mut self.held, id)? {
            self.is_same &= more.is_empty();
        }
        Ok(self.is_same && self.unmatched.is_empty())
    }
}

fn next_run(block: &mut Option<Found>, id: &BlockId) -> Result<Option<Bytes>, StoreError> {
    if let Some(Found::File(reader)) = block {
        return reader.next_span();
    }
    match block.take() {
        Some(Found::Memory(content)) => content.into_bytes(id).map(Some),
        _ => Ok(None),
    }
}
