//! Getting the blocks of many map outputs from one node.

use bytes::Bytes;

use super::retry::Exchange;
use crate::buffer::aligned_at_any_size;
use crate::manager::Error;
use crate::manager::protocol::got_head_len;
use crate::net::{AckUse, Body, ConnectionManagerId, NetError, Resolver};
use crate::wire::{GetOutputs, Offered, RecordError, decode_records, encode_records};

/// One result for each slice asked for. `None` is an output that the node lacks.
pub(in crate::manager) type SliceResults = Vec<Result<Option<Vec<Offered<Bytes>>>, Error>>;

pub(super) struct OutputsGet {
    pub request: GetOutputs,
    pub resolver: Resolver<SliceResults, Error>,
    /// An answer that breaks off at a damaged block is asked for again. That output is then absent.
    pub retries: u8,
}

impl Exchange for OutputsGet {
    fn request(&mut self) -> Result<(Body, AckUse), NetError> {
        let record = self.request.to_record();
        Ok((
            Body::from(encode_records([&record])).only_on_link(),
            AckUse::Held { aligned_at: got_head_len(&record.id) },
        ))
    }

    fn finish(self, peer: ConnectionManagerId, ack: Result<Bytes, NetError>) -> Option<Self> {
        if let (Err(NetError::Remote { .. }), Some(retries)) = (&ack, self.retries.checked_sub(1)) {
            return Some(Self { retries, ..self });
        }
        let read = |ack| {
            let got = decode_records(ack).next().unwrap_or(Err(RecordError::Truncated))?;
            Ok(self
                .request
                .decode_answer(&aligned_at_any_size(got.data))?
                .into_iter()
                .map(Ok)
                .collect())
        };
        let results = ack
            .map_err(Error::Net)
            .and_then(|ack| read(ack).map_err(|cause| Error::BadReply { peer, cause }));
        self.resolver.settle(results);
        None
    }
}
