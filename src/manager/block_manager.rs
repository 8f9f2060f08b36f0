//! What an engine calls.

use std::fmt;
use std::io::Read;
use std::marker::PhantomData;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::activity::{Activity, Operation};
use super::fetcher::Attempt;
use super::member::{Member, hand_over};
use super::node::{Node, Put, Start};
use super::worker::BlockManagerWorker;
use super::{
    BlockClient, Config, Error, FetchConfig, Fetcher, Handover, Master, Membership, NodeStatus,
    PutReport,
};
use super::{ShuffleFetcher, ShuffleWriter};
use crate::block::{BlockId, BlockSelector, BlockStatus, MapStatus, StorageLevel};
use crate::master::{Location, MasterError, RemoteMaster};
use crate::net::{ConnectionManager, ConnectionManagerId, Promise};
use crate::store::{
    BlockStore, BlockValue, Content, FileSegment, Found, Origin, StoreConfig, StoreError,
    StoreStats, ValueType,
};
use crate::threads::Threads;
use std::ops::Range;
use std::time::Duration;

/// Handlers wait for the disk, for memory and for each other's puts, so peers could block any number.
const MOST_HANDLER_THREADS: usize = 128;

/// One node: it keeps blocks, serves them to its peers, replicates them and finds them elsewhere.
///
/// Share it between threads by reference or in an `Arc`. Dropping it shuts it down, and its blocks
/// go with it.
///
/// ```
/// use blockwire::{BlockId, BlockManager, Config, StorageLevel};
///
/// let (a, b) = (BlockManager::start(Config::default())?, BlockManager::start(Config::default())?);
/// let id = BlockId::rdd(0, 0);
/// a.put(&id, "partition", StorageLevel::MEMORY_AND_DISK_SER)?;
/// assert_eq!(b.client().get(a.id(), &id)?.unwrap(), "partition");
/// # Ok::<(), blockwire::Error>(())
/// ```
pub struct BlockManager<Mode = Online> {
    node: Arc<Node>,
    /// Present exactly when the mode is [`Online`].
    connections: Option<ConnectionManager>,
    mode: PhantomData<Mode>,
}

/// The mode of a [`BlockManager`] that listens.
#[derive(Debug)]
pub enum Online {}

/// The mode of a [`BlockManager`] that has no socket and no thread.
#[derive(Debug)]
pub enum Offline {}

impl BlockManager<Offline> {
    /// The stores alone.
    ///
    /// ```
    /// use blockwire::{BlockId, BlockManager, StorageLevel};
    ///
    /// let (manager, id) = (BlockManager::offline(Default::default())?, BlockId::new("log")?);
    /// manager.put_stream(&id, &b"a stream of any length"[..], StorageLevel::DISK_ONLY)?;
    /// let stream = manager.get_local_stream(&id)?.expect("it was just put");
    /// assert_eq!(std::io::read_to_string(stream)?, "a stream of any length");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn offline(config: StoreConfig) -> Result<Self, Error> {
        let node = Arc::new(Node {
            store: BlockStore::open(&config, None)?,
            member: None,
            network: None,
            activity: Activity::new(false),
        });
        Ok(Self { node, connections: None, mode: PhantomData })
    }
}

impl BlockManager<Online> {
    /// Opens the stores, listens, and registers with the master if there is one and it answers.
    /// If it does not, the node carries on and keeps trying: see [`is_registered`](Self::is_registered).
    pub fn start(config: Config) -> Result<Self, Error> {
        let store = BlockStore::open(&config.store, config.net.limits.transit_bytes)?;
        let threads =
            Threads::new(config.net.workers, MOST_HANDLER_THREADS.max(config.net.workers));
        let (budget, pool) = (Arc::clone(store.budget()), Arc::clone(store.pool()));
        let connections =
            ConnectionManager::start_within(config.net.clone(), budget, pool, threads)?;

        let remote = |address| {
            let sender =
                connections.sender().with_ack_timeout(config.master_timeout).for_follow_ups();
            Arc::new(RemoteMaster::named(sender, address).without_waiting())
        };
        let master = config.master.clone().map(|master| match master {
            Master::InProcess(master) => master,
            Master::Remote(peer) => remote(peer.into()),
            Master::Named(address) => remote(address),
        });
        // A remote master says under which address it lists this node.
        let id = match (&config.master, &config.net.advertise) {
            (Some(Master::InProcess(_)), Some(address)) => address.resolve()?[0],
            _ => connections.id(),
        };
        let activity = Activity::new(config.measure_latency);
        let join =
            |master| Member::join(master, &store, &activity, id, connections.sender(), &config);
        let member = master.map(join);
        let node = Arc::new(Node {
            store,
            member,
            activity,
            network: Some((connections.sender(), connections.id())),
        });
        connections.set_handler(BlockManagerWorker::new(Arc::clone(&node), connections.sender()));
        // Registering comes last: peers send replicas as soon as the master lists this node.
        let manager = Self { node, connections: Some(connections), mode: PhantomData };
        manager.is_registered();
        Ok(manager)
    }

    /// Whether the master lists this node and all its blocks. If that is in doubt, it asks the
    /// master first. The cause of a failure is logged.
    pub fn is_registered(&self) -> bool {
        self.node
            .member
            .as_ref()
            .is_some_and(|member| member.reporter.reported().wait().unwrap_or(false))
    }

    /// The address at which peers reach this node.
    pub fn id(&self) -> ConnectionManagerId {
        self.node.address().expect("an online manager has an address")
    }

    /// The node's transport. Giving it another callback would stop the node from serving blocks.
    pub fn connection_manager(&self) -> &ConnectionManager {
        self.connections.as_ref().expect("an online manager has a connection manager")
    }

    /// A client for putting to and getting from particular nodes.
    pub fn client(&self) -> BlockClient {
        BlockClient::new(self.connection_manager().sender())
    }

    /// [`get`](Self::get) without waiting. A hit in memory is settled at once.
    pub fn get_async(&self, id: &BlockId) -> Promise<Option<Bytes>, Error> {
        let (sender, timer) =
            (self.connection_manager().sender(), self.node.activity.time(Operation::Get));
        let found = match self.node.store.find_now(id, Origin::Caller) {
            Ok(None) => return self.node.or_remote(id, Ok(None), timer),
            Ok(Some(Found::Memory(Content::Bytes(bytes)))) => {
                return Promise::settled(Ok(Some(bytes)));
            }
            found => found.ok().flatten(),
        };
        let id = id.clone();
        let node = Arc::clone(&self.node);
        let (resolver, promise) = sender.promise();
        sender.threads().handlers.run(move || {
            let local = match found {
                Some(Found::File(mut reader)) => reader
                    .read_all()
                    .map(Some)
                    .or_else(|e| if reader.is_gone() { node.store.get_bytes(&id) } else { Err(e) }),
                _ => node.store.get_bytes(&id),
            };
            node.or_remote(&id, local, timer).then(|result| resolver.settle(result));
        });
        promise
    }

    /// The holders of each of `blocks`, as the master knows them. With no master, only this node counts.
    pub fn locations(&self, blocks: &[BlockId]) -> Result<Vec<Vec<Location>>, Error> {
        self.node.locations(blocks)
    }

    /// [`locations`](Self::locations) without waiting.
    pub fn locations_async(&self, blocks: &[BlockId]) -> Promise<Vec<Vec<Location>>, Error> {
        let (node, blocks) = (Arc::clone(&self.node), blocks.to_vec());
        self.node.in_background(move || node.locations(&blocks))
    }

    /// The status of each of a shuffle's `maps`, as a [`LocalMaster`](crate::LocalMaster) knows it, for an
    /// engine whose scheduler keeps none. `None` is a map task that is yet to run, or to run again.
    pub fn map_statuses_async(
        &self,
        shuffle: u32,
        maps: u32,
    ) -> Promise<Vec<Option<MapStatus>>, Error> {
        let node = Arc::clone(&self.node);
        self.node.in_background(move || {
            let status = |(holders, map): (Vec<Location>, u32)| {
                let Location { node, status, output, .. } = *nearest(&holders, node.address())?;
                let (mark, node, size) = (output?, Some(node.addr()), status.size());
                Some(MapStatus {
                    shuffle,
                    map,
                    reducers: mark.reducers(),
                    size,
                    digest: mark.digest(),
                    node,
                    is_replacement: mark.is_replacement(),
                    is_accepted: true,
                })
            };
            let ids = Vec::from_iter((0..maps).map(|map| BlockId::map_output(shuffle, map)));
            Ok(node.locations(&ids)?.into_iter().zip(0..).map(status).collect())
        })
    }

    /// Fetches the blocks for `reducers` from each of `outputs`. See [`ShuffleFetcher`].
    pub fn fetch_outputs(
        &self,
        outputs: &[MapStatus],
        reducers: Range<u32>,
        config: FetchConfig,
    ) -> ShuffleFetcher {
        let own = [self.id(), self.connection_manager().id()];
        ShuffleFetcher::start(
            Arc::clone(&self.node),
            self.fetching_client(),
            own,
            outputs,
            reducers,
            config,
        )
    }

    /// Fetches `blocks`, each given as its node, its id and its approximate size. This node's own
    /// are read directly. A block that fails is looked for among its replicas.
    pub fn fetch(
        &self,
        blocks: impl IntoIterator<Item = (ConnectionManagerId, BlockId, u64)>,
        config: FetchConfig,
    ) -> Fetcher {
        let blocks = blocks.into_iter().map(|(node, id, size)| (node, id, size, Attempt::Original));
        Fetcher::start(Arc::clone(&self.node), self.fetching_client(), blocks, config)
    }

    /// Like [`fetch`](Self::fetch), with the nodes and sizes that the master knows.
    ///
    /// ```
    /// # use blockwire::{BlockId, BlockManager, Config, LocalMaster, Master};
    /// # let mut config = Config::default();
    /// # config.master = Some(Master::InProcess(std::sync::Arc::new(LocalMaster::default())));
    /// # let (mapper, reducer) = (BlockManager::start(config.clone())?, BlockManager::start(config)?);
    /// let mut writer = mapper.shuffle_writer(0, 0, 1);
    /// writer.write(0, b"output")?;
    /// writer.commit()?;
    ///
    /// for (_, bytes) in reducer.fetch_by_id(&[BlockId::shuffle(0, 0, 0)], Default::default())? {
    ///     assert_eq!(bytes?, "output");
    /// }
    /// # Ok::<(), blockwire::Error>(())
    /// ```
    pub fn fetch_by_id(&self, ids: &[BlockId], config: FetchConfig) -> Result<Fetcher, Error> {
        fetch_by_id(Arc::clone(&self.node), self.fetching_client(), self.id(), ids, config)
    }

    /// [`fetch_by_id`](Self::fetch_by_id) without waiting for the master.
    pub fn fetch_by_id_async(
        &self,
        ids: &[BlockId],
        config: FetchConfig,
    ) -> Promise<Fetcher, Error> {
        let (node, client, own, ids) =
            (Arc::clone(&self.node), self.fetching_client(), self.id(), ids.to_vec());
        self.node.in_background(move || fetch_by_id(node, client, own, &ids, config))
    }

    /// Runs any other call that waits, such as [`put_stream`](Self::put_stream) or
    /// [`decommission`](Self::decommission), on a thread that is kept for the engine's code.
    pub fn run_async<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Promise<T, Error> {
        let manager = Arc::clone(self);
        self.node.in_background(move || work(&manager))
    }

    /// Refuses new puts from now on, and copies each block to other nodes until as many of them hold
    /// it as its level asks for. Reads are still served. It returns after `grace` at the latest, and
    /// logs what could not be saved. Shut the node down afterwards.
    ///
    /// ```
    /// # use blockwire::{BlockId, BlockManager, Config, LocalMaster, Master, StorageLevel};
    /// # let mut config = Config::default();
    /// # config.master = Some(Master::InProcess(std::sync::Arc::new(LocalMaster::default())));
    /// let (leaving, staying) = (BlockManager::start(config.clone())?, BlockManager::start(config)?);
    /// let id = BlockId::rdd(0, 0);
    /// leaving.put(&id, "the only copy", StorageLevel::DISK_ONLY)?;
    /// assert_eq!(leaving.decommission(std::time::Duration::from_secs(25)).unsaved, []);
    /// drop(leaving);
    /// assert_eq!(staying.get(&id)?.unwrap(), "the only copy");
    /// # Ok::<(), blockwire::Error>(())
    /// ```
    pub fn decommission(&self, grace: Duration) -> Handover {
        hand_over(&self.node.store, self.node.member.as_ref(), grace)
    }

    /// Where this node stands with its master, as of its last report. This never waits.
    pub fn membership(&self) -> Membership {
        self.node.membership()
    }

    /// Every figure of this node: those that `blockwire status` and `serve --metrics` show.
    pub fn node_status(&self) -> NodeStatus {
        self.node.status(self.connection_manager().stats())
    }

    fn fetching_client(&self) -> BlockClient {
        self.node
            .member
            .iter()
            .fold(self.client(), |client, member| client.with_lookup(Arc::clone(&member.lookup)))
    }
}

fn fetch_by_id(
    node: Arc<Node>,
    client: BlockClient,
    own: ConnectionManagerId,
    ids: &[BlockId],
    config: FetchConfig,
) -> Result<Fetcher, Error> {
    let holders = match node.member.as_ref().map(|member| member.master.locations(ids)) {
        Some(Ok(known) | Err(MasterError::Incomplete { known })) => known,
        Some(Err(cause)) => return Err(cause.into()),
        None => node.locations(ids)?,
    };
    let wanted = |(holders, id): (Vec<Location>, &BlockId)| match nearest(&holders, Some(own)) {
        Some(holder) => (
            holder.node,
            id.clone(),
            holder.status.size(),
            holder.output.map_or(Attempt::Original, |output| Attempt::Digest(output.digest())),
        ),
        // It is looked for here, and then waits for the master on its own.
        None => (own, id.clone(), 0, Attempt::Any),
    };
    Ok(Fetcher::start(
        node,
        client,
        holders.into_iter().chain(std::iter::repeat(Vec::new())).zip(ids).map(wanted),
        config,
    ))
}

/// This node, or else any.
fn nearest(holders: &[Location], own: Option<ConnectionManagerId>) -> Option<&Location> {
    holders.iter().min_by_key(|holder| (Some(holder.node) != own, fastrand::u32(..)))
}

impl<Mode> BlockManager<Mode> {
    /// Stores a block here, and on other nodes if the level says so. When it returns, the master
    /// knows. Blocks are immutable: if the name is taken, its bytes stay and the report says so.
    /// Putting the same bytes again can only make them safer: a higher factor adds the copies that
    /// are lacking, and a level with disk lets a memory-only block spill.
    ///
    /// `data` is kept as it is, so a small slice of a large buffer keeps all of that alive.
    pub fn put(
        &self,
        id: &BlockId,
        data: impl Into<Bytes>,
        level: StorageLevel,
    ) -> Result<PutReport, Error> {
        self.node
            .put(self.begin_put(id, level), Content::Bytes(data.into()), None, Start::Blocking)?
            .wait()
    }

    /// [`put`](Self::put) without waiting. From its return on, a get or a removal of the block waits for
    /// it, though [`contains`](Self::contains) does not. An offline manager has no thread, and does the work first.
    pub fn put_async(
        &self,
        id: &BlockId,
        data: impl Into<Bytes>,
        level: StorageLevel,
    ) -> Promise<PutReport, Error> {
        let (node, put, data) = (Arc::clone(&self.node), self.begin_put(id, level), data.into());
        let is_quick = level.uses_memory() && node.store.has_room_for(id, data.len());
        let reserved = if is_quick { None } else { node.store.reserve(id, level) };
        let start = move || {
            node.put(put, Content::Bytes(data), None, Start::Detached(reserved))
                .unwrap_or_else(|cause| Promise::settled(Err(cause.into())))
        };
        if is_quick { start() } else { self.node.start_in_background(start) }
    }

    /// Stores a typed value. At a deserialized level it is shared, not encoded. See [`BlockValue`].
    pub fn put_value<T: BlockValue>(
        &self,
        id: &BlockId,
        value: Arc<T>,
        level: StorageLevel,
    ) -> Result<PutReport, Error> {
        let value = Content::of_value(value);
        let content =
            if level.is_deserialized() { value } else { Content::Bytes(value.into_bytes(id)?) };
        self.node
            .put(self.begin_put(id, level), content, Some(ValueType::of::<T>()), Start::Blocking)?
            .wait()
    }

    /// Stores all that `source` yields. Unless the level allows only memory, it goes straight to a
    /// file, so it may be of any size.
    pub fn put_stream(
        &self,
        id: &BlockId,
        mut source: impl Read,
        level: StorageLevel,
    ) -> Result<PutReport, Error> {
        if level.uses_memory() && !level.uses_disk() {
            let mut data = Vec::new();
            let enough = self.stats().memory_budget.saturating_add(1);
            let read = source.by_ref().take(enough).read_to_end(&mut data);
            read.map_err(|cause| StoreError::Encode { id: id.clone(), cause: cause.into() })?;
            return self.put(id, data.into_boxed_slice(), level);
        }
        let put = self.begin_put(id, level);
        let written = self
            .node
            .store
            .file_writer(id.clone(), level)
            .and_then(|mut writer| writer.write_from(source).map(|()| writer));
        self.node
            .finish_streamed(
                put,
                written.inspect_err(|cause| self.node.activity.note_refusal(cause))?,
            )?
            .wait()
    }

    /// A writer for the output of one map task. See [`ShuffleWriter`].
    pub fn shuffle_writer(&self, shuffle: u32, map: u32, reducers: u32) -> ShuffleWriter {
        ShuffleWriter::new(Arc::clone(&self.node), shuffle, map, reducers)
    }

    /// A block from this node, or else from any that holds it. `None` means that nobody has it, and
    /// [`Error::Unreachable`] that those who do could not deliver. It waits for a put in progress.
    pub fn get(&self, id: &BlockId) -> Result<Option<Bytes>, Error> {
        let timer = self.node.activity.time(Operation::Get);
        match self.node.store.get_bytes(id) {
            Ok(Some(bytes)) => Ok(Some(bytes)),
            local => self.node.or_remote(id, local, timer).wait(),
        }
    }

    /// A block from this node only.
    pub fn get_local(&self, id: &BlockId) -> Result<Option<Bytes>, Error> {
        Ok(self.node.store.get_bytes(id)?)
    }

    /// Like [`get`](Self::get), as a typed value. A value is shared. Bytes are decoded on
    /// each call, and a replica is bytes.
    pub fn get_value<T: BlockValue>(&self, id: &BlockId) -> Result<Option<Arc<T>>, Error> {
        let timer = self.node.activity.time(Operation::Get);
        let remote = match self.node.store.get_value(id) {
            Ok(Some(value)) => return Ok(Some(value)),
            local => self.node.or_remote(id, local.map(|_| None), timer).wait()?,
        };
        Ok(remote.map(|bytes| Content::Bytes(bytes).into_value(id)).transpose()?)
    }

    /// A block from this node as a stream, for one that is too large to hold. It is not cached.
    pub fn get_local_stream(
        &self,
        id: &BlockId,
    ) -> Result<Option<impl Read + Send + use<Mode>>, Error> {
        let open = |found| -> Result<Box<dyn Read + Send>, StoreError> {
            Ok(match found {
                Found::Memory(content) => Box::new(content.into_bytes(id)?.reader()),
                Found::File(reader) => Box::new(reader),
            })
        };
        Ok(self.node.store.find(id, Origin::Caller)?.map(open).transpose()?)
    }

    /// Whether this node holds the block. Unlike a get, it does not count as a use.
    pub fn contains(&self, id: &BlockId) -> bool {
        self.status(id).is_some()
    }

    /// Where this node keeps the block.
    pub fn status(&self, id: &BlockId) -> Option<BlockStatus> {
        self.node.store.describe(id).map(|held| held.status)
    }

    /// Every block of this node, in no order.
    pub fn list(&self) -> Vec<(BlockId, BlockStatus)> {
        let mut blocks = Vec::new();
        for (id, status) in self.node.store.list() {
            match id.is_map_output().then(|| self.node.store.output(&id)).flatten() {
                Some(output) => blocks.extend(
                    id.blocks_of_output(output.outline().reducers())
                        .filter_map(|id| self.status(&id).map(|status| (id, status))),
                ),
                None => blocks.push((id, status)),
            }
        }
        blocks
    }

    /// Where the block lies in a file of this node, if it does.
    pub fn file_segment(&self, id: &BlockId) -> Option<FileSegment> {
        self.node.store.file_segment(id)
    }

    /// Removes a block, or those of an RDD, a broadcast, a shuffle or a prefix, from this node. Says how many went.
    pub fn remove_local(&self, blocks: impl Into<BlockSelector>) -> usize {
        let (count, reported) = self.node.remove(&blocks.into());
        let _ = reported.wait();
        count
    }

    /// Removes blocks from this node and every other. Says how many copies went.
    ///
    /// Once it has returned, no read through the master gives those bytes again. A holder that is
    /// away drops its copies when it is back: see [`BlockClient::remove_everywhere`].
    ///
    /// ```
    /// # use blockwire::{BlockId, BlockManager, BlockSelector, StorageLevel};
    /// # let node = BlockManager::start(Default::default())?;
    /// node.put(&BlockId::rdd(3, 0), "partition", StorageLevel::MEMORY_ONLY_SER)?;
    /// assert_eq!(node.remove(BlockSelector::Rdd(3))?, 1);
    /// # Ok::<(), blockwire::Error>(())
    /// ```
    pub fn remove(&self, blocks: impl Into<BlockSelector>) -> Result<usize, Error> {
        self.node.remove_everywhere(blocks.into())
    }

    /// [`remove`](Self::remove) without waiting.
    pub fn remove_async(&self, blocks: impl Into<BlockSelector>) -> Promise<usize, Error> {
        let (node, blocks) = (Arc::clone(&self.node), blocks.into());
        self.node.in_background(move || node.remove_everywhere(blocks))
    }

    /// What the stores hold and have done.
    pub fn stats(&self) -> StoreStats {
        self.node.store.stats()
    }

    /// Leaves the cluster, settles every promise, ends every thread and deletes the node's files.
    /// It waits 2 s at most for the engine's code: see [`ConnectionManager::shutdown`].
    pub fn shutdown(&self) {
        if let Some(member) = &self.node.member {
            member.reporter.stop();
        }
        if let Some(connections) = &self.connections {
            connections.shutdown();
        }
        if let Some(member) = &self.node.member {
            member.finish_threads();
        }
        self.node.store.close();
    }

    fn begin_put(&self, id: &BlockId, level: StorageLevel) -> Put {
        Put { id: id.clone(), level, replica: None, timer: self.node.activity.time(Operation::Put) }
    }
}

impl<Mode> Drop for BlockManager<Mode> {
    fn drop(&mut self) {
        self.shutdown();
    }
}

impl<Mode> fmt::Debug for BlockManager<Mode> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockManager")
            .field("connections", &self.connections)
            .finish_non_exhaustive()
    }
}
