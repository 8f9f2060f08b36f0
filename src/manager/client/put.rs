//! Putting a block to another node.

use std::io;

use bytes::Bytes;

use super::retry::{Exchange, open_stream};
use crate::block::{BlockId, StorageLevel};
use crate::manager::Error;
use crate::manager::protocol::record_body;
use crate::net::{AckUse, Body, ConnectionManagerId, NetError, Resolver};
use crate::wire::{PutResult, RecordKind, Replica, decode_records, encode_records};

/// What a node says of a put that it accepted. Spark says nothing, which reads as all being well.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PutReceipt {
    /// The node already held other bytes under this name, and kept them.
    pub other_bytes_held: bool,
    /// How many nodes hold the block. It is below the level's factor if peers were lacking.
    pub copies: u8,
}

pub(super) struct Put<F> {
    pub id: BlockId,
    pub data: F,
    pub has_engine_code: bool,
    pub level: StorageLevel,
    /// Dropped for a peer that has no link, and so would not know the record.
    pub replica: Option<Replica>,
    pub resolver: Resolver<PutReceipt, Error>,
}

impl<F: Fn() -> io::Result<Body> + Send + 'static> Exchange for Put<F> {
    fn request(&mut self) -> Result<(Body, AckUse), NetError> {
        let data = open_stream(&self.data).map_err(NetError::Body)?;
        let put = record_body(RecordKind::Put(self.level.into()), &self.id, data);
        // Any other peer would keep a map output as a block, and could serve no reducer from it.
        let put = if self.id.is_map_output() { put.only_on_link() } else { put };
        let Some(replica) = self.replica else { return Ok((put, AckUse::Incidental)) };
        let mut body = Body::from(encode_records([&replica.to_record()]));
        body.append(put);
        Ok((body.only_on_link(), AckUse::Incidental))
    }

    fn has_engine_code(&self) -> bool {
        self.has_engine_code
    }

    fn finish(self, peer: ConnectionManagerId, ack: Result<Bytes, NetError>) -> Option<Self> {
        if self.replica.is_some() && matches!(ack, Err(NetError::NoLink { .. })) {
            return Some(Self { replica: None, ..self });
        }
        let read = |ack| {
            let mut receipt =
                PutReceipt { other_bytes_held: false, copies: self.level.replication() };
            for record in decode_records(ack) {
                let record = record.map_err(|cause| Error::BadReply { peer, cause })?;
                if let Some(PutResult { other_bytes_held, copies, .. }) =
                    PutResult::from_record(&record)
                {
                    receipt = PutReceipt { other_bytes_held, copies };
                }
            }
            Ok(receipt)
        };
        let receipt = ack.map_err(Error::Net).and_then(read);
        self.resolver.settle(receipt);
        None
    }
}
