//! Getting one block.

use bytes::Bytes;

use super::part::Part;
use super::retry::Exchange;
use crate::block::BlockId;
use crate::buffer::{aligned, copy_aligned};
use crate::manager::Error;
use crate::manager::protocol::got_head_len;
use crate::net::{AckUse, Body, ConnectionManagerId, NetError, Resolver};
use crate::wire::{Absence, RecordKind, decode_records};

pub(super) struct Get {
    pub id: BlockId,
    pub part: Part,
    pub resolver: Resolver<Option<Bytes>, Error>,
}

impl Exchange for Get {
    fn request(&mut self) -> Result<(Body, AckUse), NetError> {
        Ok((self.part.request(&self.id), AckUse::Held { aligned_at: got_head_len(&self.id) }))
    }

    fn finish(self, peer: ConnectionManagerId, ack: Result<Bytes, NetError>) -> Option<Self> {
        if let Some(part) = self.part.instead_after(ack.as_ref().err()) {
            return Some(Self { part, ..self });
        }
        let read = |ack| {
            for record in decode_records(ack) {
                let record = record.map_err(|cause| Error::BadReply { peer, cause })?;
                if record.kind == RecordKind::Got && record.id == self.id {
                    return Ok(Some(match self.part.wanted_of(record.data.len()) {
                        all if all.len() == record.data.len() => aligned(record.data),
                        part => copy_aligned(&record.data[part], 0),
                    }));
                }
            }
            Ok(None)
        };
        let result = ack.map_or_else(absent_or_failed, read);
        self.resolver.settle(result);
        None
    }
}

/// The result for one block whose request failed.
pub(super) fn absent_or_failed<T>(error: NetError) -> Result<Option<T>, Error> {
    let says_absent = |text: &str| {
        text.lines().find_map(Absence::parse).is_some_and(|absence| absence.cause.is_none())
    };
    match error {
        NetError::Remote { text, .. } if says_absent(&text) => Ok(None),
        other => Err(other.into()),
    }
}
