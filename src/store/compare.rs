//! Whether a second put of a name brings the same bytes as the first.

use std::iter;
use std::sync::Arc;

use bytes::Bytes;

use super::disk::SPAN;
use super::{Content, Found, StoreError};
use crate::block::BlockId;

/// Which side of a comparison could not be read.
pub(super) enum Mismatch {
    Held(StoreError),
    New(StoreError),
}

pub(super) fn have_same_bytes(id: &BlockId, held: Found, new: Found) -> Result<bool, Mismatch> {
    if let (
        Found::Memory(Content::Value { value: held, .. }),
        Found::Memory(Content::Value { value: new, .. }),
    ) = (&held, &new)
        && Arc::ptr_eq(held, new)
    {
        return Ok(true);
    }
    let (mut held, mut new) = (spans(held, id), spans(new, id));
    let mut is_same = true;
    loop {
        let Some(held_span) = held.next().transpose().map_err(Mismatch::Held)? else {
            return Ok(is_same && new.next().is_none());
        };
        // The held block is read to its end even once it differs, in case it is damaged further on.
        is_same = is_same && new.next().transpose().map_err(Mismatch::New)? == Some(held_span);
    }
}

/// The block's bytes in runs of one length, so that two blocks can be compared run by run.
fn spans(found: Found, id: &BlockId) -> Box<dyn Iterator<Item = Result<Bytes, StoreError>>> {
    let content = match found {
        Found::File(mut reader) => {
            return Box::new(iter::from_fn(move || reader.next_span().transpose()));
        }
        Found::Memory(content) => content,
    };
    match content.into_bytes(id) {
        Ok(bytes) => {
            let starts = (0..bytes.len()).step_by(SPAN);
            Box::new(starts.map(move |start| Ok(bytes.slice(start..bytes.len().min(start + SPAN)))))
        }
        Err(error) => Box::new(iter::once(Err(error))),
    }
}
