//! The calls that one node makes of others.

use std::io::{self, Write};
use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use log::warn;
use serde::de::DeserializeOwned;

use super::batch::BatchGet;
use super::control::Control;
use super::get::Get;
use super::get_outputs::{OutputsGet, SliceResults};
use super::get_streamed::StreamedGet;
use super::part::Part;
use super::put::{Put, PutReceipt};
use super::retry::{Exchange, Patience, Retrying};
use super::stream::{BlockStream, Channel};
use crate::block::{BlockId, BlockSelector, StorageLevel};
use crate::cluster::{Failover, Step};
use crate::manager::lookup::{Lookup, pass_listing, pass_miss};
use crate::manager::protocol::NodeCall;
use crate::manager::{BlockPage, Error, NodeStatus};
use crate::master::RemoteMaster;
use crate::net::{Body, CancelOnDrop, ConnectionManagerId, MessageSender, Promise, Resolver};
use crate::wire::{GetOutputs, Replica};

/// Puts blocks to other nodes and gets them back. The nodes may be blockwire or Spark.
///
/// A refused or lost connection is retried twice, a silent one once, and a busy node for half a minute.
///
/// ```
/// use blockwire::{BlockClient, BlockId, BlockManager, ConnectionManager, StorageLevel};
///
/// let node = BlockManager::start(Default::default())?;
/// let connections = ConnectionManager::start(Default::default())?;
/// let client = BlockClient::new(connections.sender());
///
/// let id = BlockId::new("greeting")?;
/// client.put(node.id(), &id, "hello", StorageLevel::MEMORY_AND_DISK_SER)?;
/// assert_eq!(client.get(node.id(), &id)?.unwrap(), "hello");
/// # Ok::<(), blockwire::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct BlockClient {
    sender: MessageSender,
    patience: Patience,
    lookup: Option<Arc<Lookup>>,
}

impl BlockClient {
    /// A client that sends through `sender`, with its timeout and its way of waiting for room.
    pub fn new(sender: MessageSender) -> Self {
        Self {
            sender,
            patience: Patience { reconnects: 2, while_busy: Duration::from_secs(30) },
            lookup: None,
        }
    }

    /// The same client, which retries a refused or lost connection this many times, and a busy
    /// node for this long.
    #[must_use]
    pub fn with_retries(self, reconnects: u8, while_busy: Duration) -> Self {
        Self { patience: Patience { reconnects, while_busy }, ..self }
    }

    /// The same client, which asks `master` where a block is once the holders that a get or a stream
    /// was given have not delivered it. It need be given none.
    #[must_use]
    pub fn with_master(self, master: RemoteMaster) -> Self {
        let (sender, thread) = (self.sender.clone(), self.sender.threads().engine.clone());
        self.with_lookup(Lookup::new(Arc::new(master.without_waiting()), sender, thread))
    }

    /// Stores a block at `peer`. Success means that the node holds a block of that name.
    pub fn put(
        &self,
        peer: ConnectionManagerId,
        id: &BlockId,
        data: impl Into<Bytes>,
        level: StorageLevel,
    ) -> Result<PutReceipt, Error> {
        self.put_async(peer, id, data, level).wait()
    }

    /// [`put`](Self::put) without waiting.
    pub fn put_async(
        &self,
        peer: ConnectionManagerId,
        id: &BlockId,
        data: impl Into<Bytes>,
        level: StorageLevel,
    ) -> Promise<PutReceipt, Error> {
        let data = data.into();
        self.put_own_async(peer, id, move || data.clone().into(), level, None)
    }

    /// Like [`put_async`](Self::put_async), for a block that is not in memory. `data` is called for
    /// each attempt, and usually sets up a [reader](Body::from_reader). Both may block.
    pub fn put_streamed_async(
        &self,
        peer: ConnectionManagerId,
        id: &BlockId,
        data: impl Fn() -> Body + Send + 'static,
        level: StorageLevel,
    ) -> Promise<PutReceipt, Error> {
        self.try_put_streamed_async(peer, id, move || Ok(data()), level)
    }

    /// The same with a `data` that can fail, which fails the put with [`Body`](crate::NetError::Body).
    ///
    /// ```
    /// # use blockwire::{BlockId, BlockManager, Body, StorageLevel};
    /// # let node = BlockManager::start(Default::default())?;
    /// let open = || {
    ///     let file = std::fs::File::open("README.md")?;
    ///     let len = file.metadata()?.len();
    ///     Ok(Body::from_reader(file, len))
    /// };
    /// let id = BlockId::new("readme")?;
    /// node.client().try_put_streamed_async(node.id(), &id, open, StorageLevel::DISK_ONLY).wait()?;
    /// # Ok::<(), blockwire::Error>(())
    /// ```
    pub fn try_put_streamed_async(
        &self,
        peer: ConnectionManagerId,
        id: &BlockId,
        data: impl Fn() -> io::Result<Body> + Send + 'static,
        level: StorageLevel,
    ) -> Promise<PutReceipt, Error> {
        self.begin(peer, |resolver| Put {
            id: id.clone(),
            data,
            has_engine_code: true,
            level,
            replica: None,
            resolver,
        })
    }

    /// A block from `peer`, or `None` if it has none of that name. From 4 KiB on, its bytes start
    /// on a 64-byte boundary, as do those of every other get and fetch.
    pub fn get(&self, peer: ConnectionManagerId, id: &BlockId) -> Result<Option<Bytes>, Error> {
        self.get_async(peer, id).wait()
    }

    /// [`get`](Self::get) without waiting.
    pub fn get_async(
        &self,
        peer: ConnectionManagerId,
        id: &BlockId,
    ) -> Promise<Option<Bytes>, Error> {
        self.get_range_async(peer, id, ..)
    }

    /// The bytes of a block in `range`, as far as the block goes. Spark and nodes of the first
    /// release send all of it, and it is cut here.
    ///
    /// ```
    /// # use blockwire::{BlockId, BlockManager, StorageLevel};
    /// # let node = BlockManager::start(Default::default())?;
    /// let id = BlockId::new("greeting")?;
    /// node.put(&id, "hello", StorageLevel::DISK_ONLY)?;
    /// assert_eq!(node.client().get_range(node.id(), &id, 3..100)?.unwrap(), "lo");
    /// # Ok::<(), blockwire::Error>(())
    /// ```
    pub fn get_range(
        &self,
        peer: ConnectionManagerId,
        id: &BlockId,
        range: impl RangeBounds<u64>,
    ) -> Result<Option<Bytes>, Error> {
        self.get_range_async(peer, id, range).wait()
    }

    /// [`get_range`](Self::get_range) without waiting.
    pub fn get_range_async(
        &self,
        peer: ConnectionManagerId,
        id: &BlockId,
        range: impl RangeBounds<u64>,
    ) -> Promise<Option<Bytes>, Error> {
        self.begin(peer, |resolver| Get { id: id.clone(), part: Part::of(range), resolver })
    }

    /// Several blocks from `peer` in few messages. There is one result for each id, in order, and
    /// a block that is missing or damaged does not fail the others.
    ///
    /// Blocks of 16 KiB or more may share the buffer that they came in.
    ///
    /// ```
    /// # use blockwire::{BlockId, BlockManager, StorageLevel};
    /// # let node = BlockManager::start(Default::default())?;
    /// let ids = [BlockId::rdd(0, 0), BlockId::rdd(0, 1)];
    /// node.put(&ids[1], "x", StorageLevel::DISK_ONLY)?;
    /// let results = node.client().get_many(node.id(), &ids)?;
    /// assert!(matches!(results[..], [Ok(None), Ok(Some(_))]));
    /// # Ok::<(), blockwire::Error>(())
    /// ```
    pub fn get_many(
        &self,
        peer: ConnectionManagerId,
        ids: &[BlockId],
    ) -> Result<Vec<Result<Option<Bytes>, Error>>, Error> {
        self.get_many_async(peer, ids).wait()
    }

    /// [`get_many`](Self::get_many) without waiting.
    pub fn get_many_async(
        &self,
        peer: ConnectionManagerId,
        ids: &[BlockId],
    ) -> Promise<Vec<Result<Option<Bytes>, Error>>, Error> {
        if ids.is_empty() {
            return Promise::settled(Ok(Vec::new()));
        }
        self.begin(peer, |resolver| BatchGet::new(ids.to_vec(), resolver))
    }

    /// A block from the first of `holders` that delivers it. `None` means that they all lack it,
    /// and [`Error::Unreachable`] that some could not say.
    pub fn get_from_any_async(
        &self,
        holders: Vec<ConnectionManagerId>,
        id: &BlockId,
    ) -> Promise<Option<Bytes>, Error> {
        let (resolver, promise) = self.sender.promise();
        self.clone().try_holders(self.failover(holders), id.clone(), Self::get_async, resolver);
        promise
    }

    /// Like [`get_from_any_async`](Self::get_from_any_async), for a block that is too large to hold.
    /// `open` makes a writer for each attempt, and both may block. The promise is of the writer that
    /// got the whole block. The others are dropped.
    ///
    /// ```
    /// # use blockwire::{BlockId, BlockManager, Body, StorageLevel};
    /// # let node = BlockManager::start(Default::default())?;
    /// let (client, id) = (node.client(), BlockId::new("sevens")?);
    /// let sevens = || Body::from_reader(std::io::repeat(7), 5 << 20);
    /// client.put_streamed_async(node.id(), &id, sevens, StorageLevel::DISK_ONLY).wait()?;
    /// let written = client.get_streamed_async(vec![node.id()], &id, Vec::new).wait()?;
    /// assert_eq!(written.unwrap().len(), 5 << 20);
    /// # Ok::<(), blockwire::Error>(())
    /// ```
    pub fn get_streamed_async<W: Write + Send + 'static>(
        &self,
        holders: Vec<ConnectionManagerId>,
        id: &BlockId,
        open: impl Fn() -> W + Send + Sync + 'static,
    ) -> Promise<Option<W>, Error> {
        self.try_get_streamed_async(holders, id, .., move || Ok(open()))
    }

    /// The same for a `range` of the block, with an `open` that can fail, which fails the get with [`Sink`](crate::NetError::Sink).
    pub fn try_get_streamed_async<W: Write + Send + 'static>(
        &self,
        holders: Vec<ConnectionManagerId>,
        id: &BlockId,
        range: impl RangeBounds<u64>,
        open: impl Fn() -> io::Result<W> + Send + Sync + 'static,
    ) -> Promise<Option<W>, Error> {
        let (open, part) = (Arc::new(open), Part::of(range));
        let (resolver, promise) = self.sender.promise();
        let get = move |client: &Self, holder, id: &BlockId| {
            client.begin(holder, |resolver| StreamedGet {
                id: id.clone(),
                part: part.clone(),
                open: Arc::clone(&open),
                writer: None,
                furthest: Default::default(),
                resolver,
            })
        };
        self.clone().try_holders(self.failover(holders), id.clone(), get, resolver);
        promise
    }

    /// A `range` of a block, or with `..` all of it, as a stream that the caller pulls. It comes
    /// from the first of `holders` that delivers it.
    pub fn stream(
        &self,
        holders: Vec<ConnectionManagerId>,
        id: &BlockId,
        range: impl RangeBounds<u64>,
    ) -> BlockStream {
        let ((client, cancel), channel) = (self.clone().cancellable(), Arc::<Channel>::default());
        let (writers, ending, name) = (Arc::clone(&channel), Arc::clone(&channel), id.clone());
        let whole =
            client.try_get_streamed_async(holders, id, range, move || Ok(writers.begin_attempt()));
        whole.then(move |outcome| ending.end(name, outcome));
        BlockStream::new(channel, cancel)
    }

    /// Removes blocks from `peer`, and says how many it had.
    pub fn remove_async(
        &self,
        peer: ConnectionManagerId,
        blocks: impl Into<BlockSelector>,
    ) -> Promise<usize, Error> {
        self.control(peer, NodeCall::Remove { blocks: blocks.into() })
    }

    /// Page `number` of the blocks at `peer` whose names start with `prefix`. The first is 0.
    pub fn list_async(
        &self,
        peer: ConnectionManagerId,
        prefix: &str,
        number: usize,
    ) -> Promise<BlockPage, Error> {
        self.control(peer, NodeCall::List { prefix: prefix.into(), page: number })
    }

    /// The counters of `peer`.
    pub fn status_async(&self, peer: ConnectionManagerId) -> Promise<NodeStatus, Error> {
        self.control(peer, NodeCall::Status)
    }

    /// A put whose `data` is ours, and so may be called on the loop.
    pub(in crate::manager) fn put_own_async(
        &self,
        peer: ConnectionManagerId,
        id: &BlockId,
        data: impl Fn() -> Body + Send + 'static,
        level: StorageLevel,
        replica: Option<Replica>,
    ) -> Promise<PutReceipt, Error> {
        let data = move || Ok(data());
        self.begin(peer, |resolver| Put {
            id: id.clone(),
            data,
            has_engine_code: false,
            level,
            replica,
            resolver,
        })
    }

    pub(in crate::manager) fn get_outputs_async(
        &self,
        peer: ConnectionManagerId,
        request: GetOutputs,
    ) -> Promise<SliceResults, Error> {
        self.begin(peer, |resolver| OutputsGet { request, resolver, retries: 3 })
    }

    /// A `range` of the block `name`, from `holder` or another that has `output`, and who has delivered it.
    pub(in crate::manager) fn get_piece_async(
        &self,
        first: Option<ConnectionManagerId>,
        output: BlockId,
        name: BlockId,
        range: Range<u64>,
    ) -> Promise<Option<(ConnectionManagerId, Bytes)>, Error> {
        let get = move |client: &Self, holder, _: &BlockId| {
            let (resolver, promise) = client.sender.promise();
            client
                .get_range_async(holder, &name, range.clone())
                .then(move |piece| resolver.settle(piece.map(|piece| Some((holder, piece?)))));
            promise
        };
        let (resolver, promise) = self.sender.promise();
        self.clone().try_holders(self.failover(Vec::from_iter(first)), output, get, resolver);
        promise
    }

    pub(in crate::manager) fn sender(&self) -> &MessageSender {
        &self.sender
    }

    /// The same client for work that earlier work bounds, and that may be sent from the loop.
    pub(in crate::manager) fn for_follow_ups(self) -> Self {
        Self { sender: self.sender.for_follow_ups(), ..self }
    }

    pub(in crate::manager) fn cancellable(self) -> (Self, CancelOnDrop) {
        let (sender, cancel) = self.sender.cancellable();
        (Self { sender, ..self }, cancel)
    }

    pub(in crate::manager) fn with_lookup(self, lookup: Arc<Lookup>) -> Self {
        Self { lookup: Some(lookup), ..self }
    }

    pub(in crate::manager) fn lookup(&self) -> Option<&Arc<Lookup>> {
        self.lookup.as_ref()
    }

    pub(in crate::manager) fn failover(
        &self,
        holders: Vec<ConnectionManagerId>,
    ) -> Failover<Error> {
        Failover::new(
            holders,
            self.lookup.is_some(),
            self.sender.config().failover_timeout,
            self.sender.ack_timeout(),
        )
    }

    /// The same client, whose requests fail once their peer has been silent for `limit`.
    pub(in crate::manager) fn hasty(&self, limit: Option<Duration>) -> Self {
        Self { sender: self.sender.clone().with_silence_limit(limit), ..self.clone() }
    }

    pub(super) fn control<T: DeserializeOwned + Send + 'static>(
        &self,
        peer: ConnectionManagerId,
        call: NodeCall,
    ) -> Promise<T, Error> {
        self.begin(peer, |resolver| Control { call, resolver })
    }

    fn begin<T, X: Exchange>(
        &self,
        peer: ConnectionManagerId,
        exchange: impl FnOnce(Resolver<T, Error>) -> X,
    ) -> Promise<T, Error> {
        let (resolver, promise) = self.sender.promise();
        Retrying::begin(exchange(resolver), peer, self.patience, &self.sender);
        promise
    }

    fn try_holders<T: Send + 'static>(
        self,
        mut failover: Failover<Error>,
        id: BlockId,
        get: impl Fn(&Self, ConnectionManagerId, &BlockId) -> Promise<Option<T>, Error> + Send + 'static,
        resolver: Resolver<Option<T>, Error>,
    ) {
        match failover.poll_step() {
            Step::Ask { holder, silence_limit, has_others } => {
                let client = self.hasty(silence_limit);
                // Another holder is a better bet than dialling this one again.
                let client = if has_others {
                    client.with_retries(0, Duration::from_secs(1))
                } else {
                    client
                };
                get(&client, holder, &id).then(move |result| {
                    let failure = match result {
                        Ok(Some(block)) => return resolver.settle(Ok(Some(block))),
                        missed => missed.err(),
                    };
                    match (pass_miss(&mut failover, holder, failure.clone()), failure, &self.lookup)
                    {
                        (Err(own), ..) => return resolver.settle(Err(own)),
                        (_, Some(cause), Some(lookup)) => lookup.note_failover(&id, &cause),
                        (_, Some(cause), None) if has_others => {
                            warn!("looking for block {id} elsewhere: {cause}");
                        }
                        _ => {}
                    }
                    self.for_follow_ups().try_holders(failover, id, get, resolver);
                });
            }
            Step::Locate { pause, is_first } => {
                let lookup =
                    self.lookup.as_ref().expect("only a failover with a master asks for it");
                lookup.locate(vec![id.clone()], !is_first, pause).then(move |listing| {
                    pass_listing(&mut failover, &listing, 0, |_| true);
                    self.for_follow_ups().try_holders(failover, id, get, resolver);
                });
            }
            Step::GiveUp { mut failures, .. } => resolver.settle(match failures[..] {
                [] => Ok(None),
                [Error::Master(_)] => Err(failures.remove(0)),
                _ => Err(Error::Unreachable { id, failures }),
            }),
        }
    }
}
