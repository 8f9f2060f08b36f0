//! Puts, gets and removals as a member of a cluster sees them. The public API and the worker share this.

use bytes::Bytes;
use log::warn;

use super::Error;
use super::cluster::Cluster;
use crate::block::{BlockId, BlockSelector, BlockStatus, StorageLevel};
use crate::net::Promise;
use crate::store::{
    BlockStore, BlockWriter, Content, Origin, Prior, StoreError, Stored, ValueType,
};

/// What a put did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PutReport {
    /// Whether the block was already there. If so, nothing was stored.
    pub prior: Prior,
    /// Where this node keeps the block.
    pub status: BlockStatus,
    /// The blocks that were dropped from memory to make room, and where each is now.
    pub displaced: Vec<(BlockId, BlockStatus)>,
    /// How many nodes hold the block. Below the level's factor, a warning is logged too.
    pub copies: u8,
    /// False if there is a master and it could not be told. It is told when it is back.
    pub is_reported: bool,
}

pub(super) struct Node {
    pub store: BlockStore,
    pub cluster: Option<Cluster>,
}

impl Node {
    /// Returns once the local write is done. The promise is of the replicas and the master's ack.
    pub fn put(
        &self,
        id: &BlockId,
        content: Content,
        level: StorageLevel,
        value_type: Option<ValueType>,
        origin: Origin,
    ) -> Result<Promise<PutReport, Error>, StoreError> {
        let cluster = if level.replication() > 1 { self.cluster.as_ref() } else { None };
        let bytes = cluster.map(|_| content.clone().into_bytes(id)).transpose()?;
        let content = match &bytes {
            Some(bytes) if !level.is_deserialized() => Content::Bytes(bytes.clone()),
            _ => content,
        };
        // A caller that outruns the network waits here, before readers of the name would wait with it.
        if let (Some(cluster), Some(bytes), Origin::Caller) = (cluster, &bytes, origin) {
            cluster.sender.wait_for_room(bytes.len());
        }
        let replicate = || {
            let (cluster, bytes) = cluster.zip(bytes.clone())?;
            Some(cluster.replicator.replicate_new(id, bytes, level))
        };
        // Replicas travel during a disk write. A memory-only put is quick and may well be refused,
        // so it goes first, and a refusal leaves no copy behind.
        let mut replicas = None;
        let on_claimed = || replicas = level.uses_disk().then(replicate).flatten();
        let stored = self.store.put(id, content, level, value_type, origin, on_claimed)?;
        if stored.prior == Prior::Absent && !level.uses_disk() {
            replicas = replicate();
        }
        Ok(self.complete(id, level, stored, replicas))
    }

    pub fn finish_streamed(
        &self,
        id: &BlockId,
        level: StorageLevel,
        writer: BlockWriter,
    ) -> Result<Promise<PutReport, Error>, StoreError> {
        Ok(self.complete(id, level, writer.finish()?, None))
    }

    fn complete(
        &self,
        id: &BlockId,
        level: StorageLevel,
        stored: Stored,
        replicas: Option<Promise<u8, Error>>,
    ) -> Promise<PutReport, Error> {
        let Stored { prior, status, displaced } = stored;
        let report = move |id: &BlockId, copies, is_reported| {
            if copies < level.replication() && prior != Prior::OtherBytes {
                warn!(
                    "block {id} is on {copies} of the {} nodes that its level asks for",
                    level.replication()
                );
            }
            PutReport { prior, status, displaced, copies, is_reported }
        };
        let Some(cluster) = &self.cluster else { return Promise::settled(Ok(report(id, 1, true))) };
        let copies = replicas.unwrap_or_else(|| match prior {
            Prior::Absent | Prior::SameBytes if level.replication() > 1 => {
                cluster.repairer.top_up(id, level.replication(), prior)
            }
            _ => Promise::settled(Ok(1)),
        });
        let id = id.clone();
        let reported = cluster.reporter.reported();
        let (resolver, promise) = cluster.sender.promise();
        copies.then(move |copies| {
            reported.then(move |reported| {
                resolver
                    .settle(copies.map(|copies| report(&id, copies, reported.unwrap_or(false))));
            });
        });
        promise
    }

    /// The promise is settled once the master knows, and no replica of ours is on its way.
    pub fn remove(&self, blocks: &BlockSelector) -> (usize, Promise<bool, Error>) {
        let count = self.store.remove(blocks);
        let Some(cluster) = &self.cluster else { return (count, Promise::settled(Ok(true))) };
        let landed = cluster.replicator.stop_replicating(blocks);
        let reported = cluster.reporter.reported();
        let (resolver, promise) = cluster.sender.promise();
        landed.then(|_| reported.then(|reported| resolver.settle(reported)));
        (count, promise)
    }

    /// Carries a get on to the other holders, unless the local read has delivered.
    pub fn or_remote(
        &self,
        id: &BlockId,
        local: Result<Option<Bytes>, StoreError>,
    ) -> Promise<Option<Bytes>, Error> {
        let (Some(cluster), Ok(None) | Err(StoreError::Lost { .. })) = (&self.cluster, &local)
        else {
            return Promise::settled(local.map_err(Error::Store));
        };
        cluster.lookup.get_elsewhere(id, local.err().map(Error::Store))
    }
}
