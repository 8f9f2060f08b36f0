//! Sending copies of a block to other nodes.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use log::warn;
use parking_lot::Mutex;

use super::Cluster;
use crate::block::{BlockId, BlockSelector, StorageLevel};
use crate::manager::node::Origin;
use crate::manager::{BlockClient, Error, PutReceipt};
use crate::net::{Body, ConnectionManagerId, NetError, Promise, Resolver};

/// Gives the block's bytes afresh for each peer.
pub(super) type Source = Box<dyn Fn() -> Body + Send + Sync>;

/// What is known of a block's other copies.
#[derive(Default)]
pub(super) struct Elsewhere {
    /// The nodes that count as having it.
    pub holders: Vec<ConnectionManagerId>,
    /// Nodes that hold a block of its name. They are sent it first, and count if the bytes agree.
    pub namesakes: Vec<ConnectionManagerId>,
}

/// One block on its way to its replicas.
pub(super) struct Replication {
    cluster: Arc<Cluster>,
    id: BlockId,
    level: StorageLevel,
    data: Source,
    began: Instant,
    /// Its place among the cluster's replications.
    slot: usize,
    progress: Mutex<Progress>,
}

struct Progress {
    /// The nodes that have the block or are being sent it, this one included.
    holders: Vec<ConnectionManagerId>,
    failed: Vec<ConnectionManagerId>,
    /// Puts and look-ups that are out.
    outstanding: usize,
    has_refreshed: bool,
    resolver: Option<Resolver<u8, Error>>,
    namesakes: Vec<ConnectionManagerId>,
    /// Not empty once the block has been removed here. Dropping them lets those removals end.
    removals: Vec<Arc<Resolver<(), Error>>>,
}

impl Cluster {
    /// The promise is of the number of copies, this node's included.
    pub fn replicate_new(
        self: &Arc<Self>,
        id: &BlockId,
        bytes: Bytes,
        level: StorageLevel,
        origin: Origin,
    ) -> Promise<u8, Error> {
        let (replication, promise) = self.prepare_replication(
            id,
            level,
            Elsewhere::default(),
            Box::new(move || bytes.clone().into()),
        );
        replication.start(origin);
        promise
    }

    /// From here on, a removal of the block waits for the replication.
    pub(super) fn prepare_replication(
        self: &Arc<Self>,
        id: &BlockId,
        level: StorageLevel,
        Elsewhere { mut holders, namesakes }: Elsewhere,
        data: Source,
    ) -> (Arc<Replication>, Promise<u8, Error>) {
        let (resolver, promise) = self.promise();
        holders.push(self.id());
        let progress = Progress {
            holders,
            failed: Vec::new(),
            outstanding: 0,
            has_refreshed: false,
            resolver: Some(resolver),
            namesakes,
            removals: Vec::new(),
        };
        let cluster = Arc::clone(self);
        let id = id.clone();
        let began = Instant::now();
        let mut replications = self.replications.lock();
        let slot = replications.vacant_key();
        let progress = Mutex::new(progress);
        let replication = Arc::new(Replication { cluster, id, level, data, began, slot, progress });
        replications.insert(Arc::downgrade(&replication));
        (replication, promise)
    }

    /// The promise ends once the replicas of `blocks` that are on their way have landed, and its
    /// result means nothing. They are not taken back, since a peer may have had the block before.
    pub fn stop_replicating(&self, blocks: &BlockSelector) -> Promise<(), Error> {
        let (resolver, promise) = self.promise();
        let done = Arc::new(resolver);
        let all = self
            .replications
            .lock()
            .iter()
            .filter_map(|(_, weak)| weak.upgrade())
            .collect::<Vec<_>>();
        for replication in all.iter().filter(|replication| blocks.matches(&replication.id)) {
            replication.progress.lock().removals.push(Arc::clone(&done));
        }
        promise
    }

    fn replica_client(&self, origin: Origin) -> BlockClient {
        let sender = self.client.sender().clone().with_ack_timeout(self.replication_timeout);
        let client = BlockClient::new(sender).with_retries(0, self.replication_timeout / 2);
        if origin == Origin::Caller { client } else { client.for_follow_ups() }
    }
}

impl Replication {
    pub fn start(self: Arc<Self>, origin: Origin) {
        Arc::clone(&self).advance(origin);
        self.cluster.refresh_peers_if_old(self.began);
    }

    /// Sends to as many peers as copies are lacking, or ends if nothing more can be done.
    fn advance(self: Arc<Self>, origin: Origin) {
        let mut progress = self.progress.lock();
        let lacks_copies =
            |progress: &Progress| progress.holders.len() < self.level.replication().into();
        // Two silent peers in a row use the time up, so the put is answered before its sender gives up.
        let has_time = progress.failed.is_empty()
            || self.began.elapsed() < self.cluster.replication_timeout.saturating_mul(3) / 2;
        let may_go_on = has_time && progress.removals.is_empty();
        let mut targets = Vec::new();
        while may_go_on
            && lacks_copies(&progress)
            && let Some(peer) = progress
                .namesakes
                .pop()
                .or_else(|| self.cluster.peers.lock().choose(&progress.holders, &progress.failed))
        {
            progress.holders.push(peer);
            targets.push(peer);
        }
        let must_refresh = may_go_on
            && lacks_copies(&progress)
            && !std::mem::replace(&mut progress.has_refreshed, true);
        progress.outstanding += targets.len() + usize::from(must_refresh);
        let copies = progress.holders.len().min(u8::MAX.into()) as u8;
        let is_over = progress.outstanding == 0;
        let finished = progress.resolver.take_if(|_| is_over);
        drop(progress);

        if let Some(resolver) = finished {
            return resolver.settle(Ok(copies));
        }
        for peer in targets {
            let (source, this) = (Arc::clone(&self), Arc::clone(&self));
            let client = self.cluster.replica_client(origin);
            let put = client.put_streamed_async(
                peer,
                &self.id,
                move || (source.data)(),
                self.level.unreplicated(),
            );
            put.then(move |receipt| this.note_answer(peer, receipt));
        }
        if must_refresh {
            let wanted_at = Instant::now();
            Arc::clone(&self.cluster).on_lookup_thread(move |cluster| {
                cluster.refresh_peers(wanted_at);
                self.progress.lock().outstanding -= 1;
                self.advance(Origin::Peer);
            });
        }
    }

    fn note_answer(self: Arc<Self>, peer: ConnectionManagerId, receipt: Result<PutReceipt, Error>) {
        let is_copy = match &receipt {
            Ok(receipt) if receipt.other_bytes_held => {
                warn!(
                    "cannot replicate block {}: {peer} holds other bytes under its name",
                    self.id
                );
                false
            }
            Ok(_) => true,
            // Our own file is gone, which is no fault of the peer's.
            Err(Error::Net(NetError::Body(_))) => false,
            Err(cause) => {
                if self.cluster.peers.lock().distrust(peer) {
                    warn!("cannot replicate block {}: {cause}", self.id);
                }
                false
            }
        };
        let mut progress = self.progress.lock();
        progress.outstanding -= 1;
        if !is_copy {
            progress.holders.retain(|&holder| holder != peer);
            progress.failed.push(peer);
        }
        drop(progress);
        self.advance(Origin::Peer);
    }
}

impl Drop for Replication {
    fn drop(&mut self) {
        self.cluster.replications.lock().remove(self.slot);
    }
}
