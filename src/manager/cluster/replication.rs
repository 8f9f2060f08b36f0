//! Sending copies of a block to other nodes.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use log::warn;
use parking_lot::Mutex;
use slab::Slab;

use super::peers::PeerList;
use super::reporter::Reporter;
use crate::block::{BlockId, BlockSelector, StorageLevel};
use crate::manager::{BlockClient, Error, PutReceipt};
use crate::net::{Body, ConnectionManagerId, MessageSender, NetError, Promise, Resolver};

/// Gives the block's bytes afresh for each peer.
pub(super) type Source = Box<dyn Fn() -> Body + Send + Sync>;

/// What is known of a block's other copies.
#[derive(Default)]
pub(super) struct Elsewhere {
    /// The nodes that count as having it.
    pub holders: Vec<ConnectionManagerId>,
    /// Nodes that hold a block of its name. They are sent it first, and count if the bytes agree.
    pub to_compare: Vec<ConnectionManagerId>,
}

pub(in crate::manager) struct Replicator {
    peers: Arc<PeerList>,
    reporter: Arc<Reporter>,
    client: BlockClient,
    timeout: Duration,
    replications: Mutex<Slab<Weak<Replication>>>,
}

/// One block on its way to its replicas.
pub(super) struct Replication {
    replicator: Arc<Replicator>,
    id: BlockId,
    level: StorageLevel,
    data: Source,
    began: Instant,
    /// Its place among the replicator's replications.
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
    to_compare: Vec<ConnectionManagerId>,
    /// Not empty once the block has been removed here. Dropping them lets those removals end.
    removals: Vec<Arc<Resolver<(), Error>>>,
}

impl Replicator {
    pub(super) fn new(
        peers: Arc<PeerList>,
        reporter: Arc<Reporter>,
        sender: &MessageSender,
        timeout: Duration,
    ) -> Arc<Self> {
        // One new connection gets past a firewall that has forgotten the last.
        let client = BlockClient::new(sender.clone().with_silence_limit(Some(timeout)))
            .with_retries(1, timeout / 2);
        Arc::new(Self { peers, reporter, client, timeout, replications: Mutex::default() })
    }

    /// The promise is of the number of copies, this node's included.
    pub fn replicate_new(
        self: &Arc<Self>,
        id: &BlockId,
        bytes: Bytes,
        level: StorageLevel,
    ) -> Promise<u8, Error> {
        let (replication, promise) =
            self.prepare(id, level, Elsewhere::default(), Box::new(move || bytes.clone().into()));
        replication.start();
        promise
    }

    /// From here on, a removal of the block waits for the replication.
    pub(super) fn prepare(
        self: &Arc<Self>,
        id: &BlockId,
        level: StorageLevel,
        Elsewhere { mut holders, to_compare }: Elsewhere,
        data: Source,
    ) -> (Arc<Replication>, Promise<u8, Error>) {
        let (resolver, promise) = self.client.sender().promise();
        holders.push(self.reporter.id());
        let progress = Progress {
            holders,
            failed: Vec::new(),
            outstanding: 0,
            has_refreshed: false,
            resolver: Some(resolver),
            to_compare,
            removals: Vec::new(),
        };
        let replicator = Arc::clone(self);
        let id = id.clone();
        let began = Instant::now();
        let mut replications = self.replications.lock();
        let slot = replications.vacant_key();
        let progress = Mutex::new(progress);
        let replication =
            Arc::new(Replication { replicator, id, level, data, began, slot, progress });
        replications.insert(Arc::downgrade(&replication));
        (replication, promise)
    }

    /// The promise ends once the replicas of `blocks` that are on their way have landed, and its
    /// result means nothing. They are not taken back, since a peer may have had the block before.
    pub fn stop_replicating(&self, blocks: &BlockSelector) -> Promise<(), Error> {
        let (resolver, promise) = self.client.sender().promise();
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
}

impl Replication {
    pub fn start(self: Arc<Self>) {
        Arc::clone(&self).advance();
        self.replicator.peers.refresh_if_old(self.began);
    }

    /// Sends to as many peers as copies are lacking, or ends if nothing more can be done.
    fn advance(self: Arc<Self>) {
        let mut progress = self.progress.lock();
        let lacks_copies =
            |progress: &Progress| progress.holders.len() < self.level.replication().into();
        // Two silent peers in a row use the time up, so the put is answered before its sender gives up.
        let has_time = progress.failed.is_empty()
            || self.began.elapsed() < self.replicator.timeout.saturating_mul(3) / 2;
        let may_go_on = has_time && progress.removals.is_empty();
        let mut targets = Vec::new();
        while may_go_on
            && lacks_copies(&progress)
            && let Some(peer) = progress
                .to_compare
                .pop()
                .or_else(|| self.replicator.peers.choose(&progress.holders, &progress.failed))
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
            let put = self.replicator.client.put_own_async(
                peer,
                &self.id,
                move || (source.data)(),
                self.level.unreplicated(),
            );
            put.then(move |receipt| this.note_answer(peer, receipt));
        }
        if must_refresh {
            Arc::clone(&self.replicator).peers.refresh_then(move || {
                self.progress.lock().outstanding -= 1;
                self.advance();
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
                if self.replicator.peers.distrust(peer) {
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
        self.advance();
    }
}

impl Drop for Replication {
    fn drop(&mut self) {
        self.replicator.replications.lock().remove(self.slot);
    }
}
