//! Puts, gets and removals as a member of a cluster sees them. The public API and the worker share this.

use std::sync::Arc;

use bytes::Bytes;

use super::activity::{Activity, Timer};
use super::member::Member;
use super::protocol::{Membership, NodeStatus};
use super::{BlockClient, Error};
use crate::block::{BlockId, BlockSelector, BlockStatus, StorageLevel};
use crate::cluster::{Purpose, Task};
use crate::master::{Location, OutputMark, once_complete};
use crate::net::{ConnectionManagerId, MessageSender, NetStats, Promise};
use crate::store::{Birth, Reserved};
use crate::store::{
    BlockStore, BlockWriter, Content, Label, Observer, Origin, Prior, StoreError, Stored, ValueType,
};
use crate::threads::catch_panic;
use crate::wire::Replica;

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
    /// How many nodes hold the block. Below the level's factor, a warning is logged too, once in ten seconds.
    pub copies: u8,
    /// False if there is a master and it could not be told. It is told when it is back.
    pub is_reported: bool,
}

/// A put, apart from its bytes.
pub(super) struct Put {
    pub id: BlockId,
    pub level: StorageLevel,
    /// Present if another node is making a copy of its block.
    pub replica: Option<Replica>,
    pub timer: Option<Timer>,
}

pub(super) struct Node {
    pub store: BlockStore,
    pub member: Option<Member>,
    pub activity: Activity,
    /// With the address that it listens at. An offline node has none.
    pub network: Option<(MessageSender, ConnectionManagerId)>,
}

/// Who has begun a put.
pub(super) enum Start {
    ForPeer,
    Blocking,
    /// The caller does not wait, and may have claimed the name.
    Detached(Option<Reserved>),
}

impl Node {
    /// Returns once the local write is done. The promise is of the replicas and the master's ack.
    pub fn put(
        &self,
        put: Put,
        content: Content,
        value_type: Option<ValueType>,
        start: Start,
    ) -> Result<Promise<PutReport, Error>, StoreError> {
        let (id, level) = (&put.id, put.level);
        let member = if level.replication() > 1 { self.member.as_ref() } else { None };
        let bytes = member.map(|_| content.clone().into_bytes(id)).transpose()?;
        let content = match &bytes {
            Some(bytes) if !level.is_deserialized() => Content::Bytes(bytes.clone()),
            _ => content,
        };
        // A caller that outruns the network waits here, before readers of the name would wait with it.
        if let (Some(member), Some(bytes), Start::Blocking) = (member, &bytes, &start) {
            member.sender.wait_for_room(bytes.len());
        }
        let size = content.size();
        let replicate = |generation| {
            Some(member?.replicator.copy(
                Task { id: id.clone(), generation, level, size },
                Purpose::NewPut,
                bytes.clone(),
            ))
        };
        // Replicas travel during a disk write. A memory-only put is quick and may well be refused,
        // so it goes first, and a refusal leaves no copy behind.
        let (mut replicas, mut claimed) = (None, None);
        let on_claimed = |generation| {
            if level.uses_disk() {
                replicas = replicate(generation);
            } else {
                claimed = Some(generation);
            }
        };
        let label = Label {
            level,
            value_type,
            birth: put.replica.map(|replica| Birth::Stamped(replica.stamp)),
        };
        let (origin, reserved) = match start {
            Start::ForPeer => (Origin::Peer, None),
            Start::Blocking => (Origin::Caller, None),
            Start::Detached(reserved) => (Origin::Caller, reserved),
        };
        let stored = self
            .admit(&put)
            .and_then(|()| self.store.put(id, content, label, origin, reserved, on_claimed));
        let stored = stored.inspect_err(|cause| self.activity.note_refusal(cause))?;
        let replicas = replicas.or_else(|| replicate(claimed?));
        Ok(self.complete(put, stored, replicas))
    }

    /// For a peer's put of `size` bytes. This never blocks.
    pub fn writer_for_peer(&self, put: &Put, size: usize) -> Result<BlockWriter, StoreError> {
        let writer = self
            .admit(put)
            .and_then(|()| self.store.writer_for_peer(put.id.clone(), put.level, size));
        Ok(writer
            .inspect_err(|cause| self.activity.note_refusal(cause))?
            .with_stamp(put.replica.map(|replica| replica.stamp)))
    }

    pub fn finish_streamed(
        &self,
        put: Put,
        writer: BlockWriter,
    ) -> Result<Promise<PutReport, Error>, StoreError> {
        let stored = self.admit(&put).and_then(|()| writer.finish());
        Ok(self.complete(put, stored.inspect_err(|cause| self.activity.note_refusal(cause))?, None))
    }

    /// The promise is settled once the master knows, and no replica of ours is on its way.
    pub fn remove(&self, blocks: &BlockSelector) -> (usize, Promise<bool, Error>) {
        let count = self.store.remove(blocks, None);
        let Some(member) = &self.member else { return (count, Promise::settled(Ok(true))) };
        let landed = member.replicator.stop_replicating(blocks);
        let reported = member.reporter.reported();
        let (resolver, promise) = member.sender.promise();
        landed.then(|_| reported.then(|reported| resolver.settle(reported)));
        (count, promise)
    }

    pub fn remove_everywhere(&self, blocks: BlockSelector) -> Result<usize, Error> {
        let (here, reported) = self.remove(&blocks);
        let _ = reported.wait();
        let elsewhere = self.member.as_ref().map(|member| {
            BlockClient::new(member.sender.clone()).remove_everywhere(&*member.master, blocks)
        });
        Ok(here.saturating_add(elsewhere.transpose()?.unwrap_or(0)))
    }

    pub fn locations(&self, blocks: &[BlockId]) -> Result<Vec<Vec<Location>>, Error> {
        match &self.member {
            Some(member) => Ok(once_complete(|| member.master.locations(blocks))?),
            None => Ok(blocks.iter().map(|id| Vec::from_iter(self.own_location(id))).collect()),
        }
    }

    /// Carries a get on to the other holders, unless the local read has delivered.
    pub fn or_remote(
        &self,
        id: &BlockId,
        local: Result<Option<Bytes>, StoreError>,
        timer: Option<Timer>,
    ) -> Promise<Option<Bytes>, Error> {
        let (Some(member), Ok(None) | Err(StoreError::Lost { .. })) = (&self.member, &local) else {
            return Promise::settled(local.map_err(Error::Store));
        };
        let client =
            BlockClient::new(member.sender.clone()).with_lookup(Arc::clone(&member.lookup));
        let (resolver, promise) = member.sender.promise();
        client.get_from_any_async(Vec::new(), id).then(move |remote| {
            drop(timer);
            match (remote, local) {
                (Ok(None) | Err(Error::Master(_)), Err(loss)) => resolver.settle(Err(loss.into())),
                (remote, _) => resolver.settle(remote),
            }
        });
        promise
    }

    /// The address at which peers reach this node.
    pub fn address(&self) -> Option<ConnectionManagerId> {
        self.member
            .as_ref()
            .map(|member| member.reporter.id())
            .or(self.network.as_ref().map(|(_, listening)| *listening))
    }

    /// This node's copy, as a master would list it.
    pub fn own_location(&self, id: &BlockId) -> Option<Location> {
        let mut own = Location::new(self.address()?, self.store.describe(id)?.status);
        let output =
            self.store.output(&id.in_output().map_or_else(|| id.clone(), |(output, ..)| output));
        own.output = output.map(|output| OutputMark::of(&output.outline()));
        Some(own)
    }

    /// Runs `work` on a thread that is kept for the engine. An offline node has none, and runs it here.
    pub fn in_background<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Promise<T, Error> {
        self.start_in_background(|| Promise::settled(work()))
    }

    /// The same for work that ends with a promise.
    pub fn start_in_background<T: Send + 'static>(
        &self,
        start: impl FnOnce() -> Promise<T, Error> + Send + 'static,
    ) -> Promise<T, Error> {
        let Some((sender, _)) = &self.network else { return start() };
        let (resolver, promise) = sender.promise();
        sender.threads().engine.run(move || match catch_panic(start) {
            Ok(started) => started.then(|outcome| resolver.settle(outcome)),
            Err(message) => resolver.settle(Err(Error::Panicked { message })),
        });
        promise
    }

    pub fn status(&self, traffic: NetStats) -> NodeStatus {
        let mut activity = self.activity.stats();
        if let Some(member) = &self.member {
            activity.failovers = member.lookup.failovers();
            activity.blocks_to_copy = member.replicator.backlog() as u64;
        }
        NodeStatus {
            store: self.store.stats(),
            traffic,
            activity,
            membership: Some(self.membership()),
        }
    }

    pub fn membership(&self) -> Membership {
        match &self.member {
            _ if self.store.is_leaving() => Membership::Leaving,
            None => Membership::Alone,
            Some(member) if member.reporter.is_listed() => Membership::Registered,
            Some(_) => Membership::Unregistered,
        }
    }

    fn admit(&self, put: &Put) -> Result<(), StoreError> {
        let is_barred = self
            .member
            .as_ref()
            .zip(put.replica)
            .is_some_and(|(member, replica)| member.recollection.bars(&put.id, replica));
        if is_barred { Err(StoreError::RemovedCopy) } else { Ok(()) }
    }

    fn complete(
        &self,
        put: Put,
        stored: Stored,
        replicas: Option<Promise<u8, Error>>,
    ) -> Promise<PutReport, Error> {
        let (Put { id, level, replica, timer }, Stored { prior, status, displaced }) =
            (put, stored);
        let factor = replica.map_or(level.replication(), |replica| replica.replication);
        let activity =
            (level.replication() > 1 && prior != Prior::OtherBytes).then(|| self.activity.clone());
        let report = move |id: &BlockId, copies, is_reported| {
            drop(timer);
            activity.inspect(|activity| activity.note_copies(id, copies, level.replication()));
            PutReport { prior, status, displaced, copies, is_reported }
        };
        let Some(member) = &self.member else { return Promise::settled(Ok(report(&id, 1, true))) };
        let replicas = replicas.or_else(|| {
            let held = (factor > 1 && prior != Prior::OtherBytes)
                .then(|| self.store.raise_replication(&id, factor))??;
            member.reporter.changed(&id, false);
            let purpose =
                if prior == Prior::Absent { Purpose::NewPut } else { Purpose::RepeatedPut };
            let task = Task::of(&id, &held);
            replica.is_none().then(|| member.replicator.copy(task, purpose, None))
        });
        let (reported, recollection) =
            (member.reporter.reported(), Arc::clone(&member.recollection));
        let (resolver, promise) = member.sender.promise();
        let finish = move |elsewhere: Result<u8, Error>| {
            reported.then(move |reported| {
                // The answer to that report may have brought a removal that the copy is older than.
                if replica.is_some_and(|replica| recollection.bars(&id, replica)) {
                    return resolver.settle(Err(StoreError::RemovedCopy.into()));
                }
                resolver.settle(elsewhere.map(|elsewhere| {
                    report(&id, elsewhere.saturating_add(1), reported.unwrap_or(false))
                }));
            });
        };
        match replicas {
            Some(replicas) => replicas.then(finish),
            None => finish(Ok(0)),
        }
        promise
    }
}
