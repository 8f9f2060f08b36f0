//! Getting one block.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;

use super::{BlockClient, Exchange};
use crate::block::BlockId;
use crate::manager::Error;
use crate::manager::protocol::record_body;
use crate::net::{Body, ConnectionManagerId, NetError, Promise, Resolver};
use crate::wire::{Absence, RecordKind, decode_records};

pub(super) struct Get {
    pub id: BlockId,
    pub resolver: Resolver<Option<Bytes>, Error>,
}

impl Exchange for Get {
    fn request(&self) -> Body {
        record_body(RecordKind::Get, &self.id, Body::default())
    }

    fn finish(self, peer: ConnectionManagerId, ack: Result<Bytes, NetError>) -> Option<Self> {
        let read = |ack| {
            for record in decode_records(ack) {
                let record = record.map_err(|cause| Error::BadReply { peer, cause })?;
                if record.kind == RecordKind::Got && record.id == self.id {
                    return Ok(Some(record.data));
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

pub(super) fn try_holders<T: Send + 'static>(
    client: BlockClient,
    mut holders: VecDeque<ConnectionManagerId>,
    id: BlockId,
    get: impl Fn(&BlockClient, ConnectionManagerId, &BlockId) -> Promise<Option<T>, Error>
    + Send
    + 'static,
    mut failures: Vec<Error>,
    resolver: Resolver<Option<T>, Error>,
) {
    let Some(holder) = holders.pop_front() else {
        return resolver.settle(if failures.is_empty() {
            Ok(None)
        } else {
            Err(Error::Unreachable { id, failures })
        });
    };
    // Another holder is a better bet than dialling this one again.
    let hasty =
        (!holders.is_empty()).then(|| client.clone().with_retries(0, Duration::from_secs(1)));
    get(hasty.as_ref().unwrap_or(&client), holder, &id).then(move |result| match result {
        Ok(Some(bytes)) => resolver.settle(Ok(Some(bytes))),
        Err(stopped @ Error::Net(NetError::Shutdown | NetError::QueueFull | NetError::Sink(_))) => {
            resolver.settle(Err(stopped));
        }
        missed => {
            failures.extend(missed.err());
            try_holders(client.for_follow_ups(), holders, id, get, failures, resolver);
        }
    });
}
