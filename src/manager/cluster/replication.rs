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
use crate::net::{Body, ConnectionManagerId, Promise, Resolver};

/// One block on its way to its replicas.
pub(super) struct Replication {
    cluster: Arc<Cluster>,
    id: BlockId,
    level: StorageLevel,
    data: Box<dyn Fn() -> Body + Send + Sync>,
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
    /// The peers that have taken a copy from it.
    copied_to: Vec<ConnectionManagerId>,
    /// Not empty once the block has been removed here. Dropping them tells the removal that it is done.
    withdrawals: Vec<Arc<Resolver<(), Error>>>,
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
        self.replicate(id, level, Vec::new(), origin, move || bytes.clone().into())
    }

    pub(super) fn replicate(
        self: &Arc<Self>,
        id: &BlockId,
        level: StorageLevel,
        mut holders: Vec<ConnectionManagerId>,
        origin: Origin,
        data: impl Fn() -> Body + Send + Sync + 'static,
    ) -> Promise<u8, Error> {
        let (resolver, promise) = self.promise();
        holders.push(self.id());
        let progress = Progress {
            holders,
            failed: Vec::new(),
            outstanding: 0,
            has_refreshed: false,
            resolver: Some(resolver),
            copied_to: Vec::new(),
            withdrawals: Vec::new(),
        };
        let cluster = Arc::clone(self);
        let id = id.clone();
        let data = Box::new(data);
        let began = Instant::now();
        let mut replications = self.replications.lock();
        let slot = replications.vacant_key();
        let progress = Mutex::new(progress);
        let replication = Arc::new(Replication { cluster, id, level, data, began, slot, progress });
        replications.insert(Arc::downgrade(&replication));
        drop(replications);
        replication.advance(origin);
        self.refresh_peers_if_old(began);
        promise
    }

    /// Takes back the replicas of `blocks` that are on their way, or a removed block would reappear.
    /// The promise ends once they are gone, and its result means nothing.
    pub fn withdraw_replicas(&self, blocks: &BlockSelector) -> Promise<(), Error> {
        let (resolver, promise) = self.promise();
        let done = Arc::new(resolver);
        let all = self
            .replications
            .lock()
            .iter()
            .filter_map(|(_, weak)| weak.upgrade())
            .collect::<Vec<_>>();
        for replication in all.iter().filter(|replication| blocks.matches(&replication.id)) {
            replication.progress.lock().withdrawals.push(Arc::clone(&done));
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
    /// Sends to as many peers as copies are lacking, or ends if nothing more can be done.
    fn advance(self: Arc<Self>, origin: Origin) {
        let mut progress = self.progress.lock();
        let lacks_copies =
            |progress: &Progress| progress.holders.len() < self.level.replication().into();
        // Two silent peers in a row use the time up, so the put is answered before its sender gives up.
        let has_time = progress.failed.is_empty()
            || self.began.elapsed() < self.cluster.replication_timeout.saturating_mul(3) / 2;
        let may_go_on = has_time && progress.withdrawals.is_empty();
        let mut targets = Vec::new();
        while may_go_on
            && lacks_copies(&progress)
            && let Some(peer) =
                self.cluster.peers.lock().choose(&progress.holders, &progress.failed)
        {
            progress.holders.push(peer);
            targets.push(peer);
        }
        let must_refresh = may_go_on
            && lacks_copies(&progress)
            && !std::mem::replace(&mut progress.has_refreshed, true);
        progress.outstanding += targets.len() + usize::from(must_refresh);
        let copies = if progress.withdrawals.is_empty() {
            progress.holders.len().min(u8::MAX.into()) as u8
        } else {
            1
        };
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
            Err(cause) => {
                if self.cluster.peers.lock().distrust(peer) {
                    warn!("cannot replicate block {}: {cause}", self.id);
                }
                false
            }
        };
        let mut progress = self.progress.lock();
        progress.outstanding -= 1;
        if is_copy {
            progress.copied_to.push(peer);
        } else {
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
        let Progress { copied_to, withdrawals, .. } = self.progress.get_mut();
        for &peer in copied_to.iter().filter(|_| !withdrawals.is_empty()) {
            let waiting = withdrawals.clone();
            self.cluster
                .replica_client(Origin::Peer)
                .remove_async(peer, &self.id)
                .then(|_| drop(waiting));
        }
    }
}
