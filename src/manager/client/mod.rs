//! Asking other nodes for blocks.

mod batch;
mod control;
mod get;
mod get_streamed;
mod put;
mod retry;

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use self::control::Control;
use self::get_streamed::StreamedGet;
pub use self::put::PutReceipt;
use self::retry::{Exchange, Patience};
use super::protocol::NodeCall;
use super::{Error, NodeStatus};
use crate::block::{BlockId, BlockSelector, StorageLevel};
use crate::master::BlockManagerMaster;
use crate::net::{Body, ConnectionManagerId, MessageSender, Promise, Resolver};

/// Enough for a replica, and a repair from that replica. Puts that keep coming cannot prolong it.
const REMOVAL_ROUNDS: usize = 3;

/// Puts blocks to other nodes and gets them back. The nodes may be blockwire or Spark.
///
/// A refused or lost connection is retried twice, and a busy node for half a minute.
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
}

/// One result for each block asked for, in the same order. `None` is a block that the node lacks.
pub(super) type BatchResults = Vec<Result<Option<Bytes>, Error>>;

impl BlockClient {
    /// A client that sends through `sender`, with its timeout and its way of waiting for room.
    pub fn new(sender: MessageSender) -> Self {
        Self { sender, patience: Patience { reconnects: 2, while_busy: Duration::from_secs(30) } }
    }

    /// The same client, which retries a refused or lost connection this many times, and a busy
    /// node for this long.
    #[must_use]
    pub fn with_retries(self, reconnects: u8, while_busy: Duration) -> Self {
        Self { patience: Patience { reconnects, while_busy }, ..self }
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
        self.put_streamed_async(peer, id, move || data.clone().into(), level)
    }

    /// Like [`put_async`](Self::put_async), for a block that is not in memory. `data` is called for
    /// each attempt, perhaps on the event loop, so it should only set up a [reader](Body::from_reader).
    pub fn put_streamed_async(
        &self,
        peer: ConnectionManagerId,
        id: &BlockId,
        data: impl Fn() -> Body + Send + 'static,
        level: StorageLevel,
    ) -> Promise<PutReceipt, Error> {
        self.begin(peer, |resolver| put::Put { id: id.clone(), data, level, resolver })
    }

    /// A block from `peer`, or `None` if it has none of that name.
    pub fn get(&self, peer: ConnectionManagerId, id: &BlockId) -> Result<Option<Bytes>, Error> {
        self.get_async(peer, id).wait()
    }

    /// [`get`](Self::get) without waiting.
    pub fn get_async(
        &self,
        peer: ConnectionManagerId,
        id: &BlockId,
    ) -> Promise<Option<Bytes>, Error> {
        self.begin(peer, |resolver| get::Get { id: id.clone(), resolver })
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
        self.begin(peer, |resolver| batch::BatchGet::new(ids.to_vec(), resolver))
    }

    /// A block from the first of `holders` that delivers it. `None` means that they all lack it,
    /// and [`Error::Unreachable`] that some could not say.
    pub fn get_from_any_async(
        &self,
        holders: Vec<ConnectionManagerId>,
        id: &BlockId,
    ) -> Promise<Option<Bytes>, Error> {
        let (resolver, promise) = self.sender.promise();
        get::try_holders(
            self.clone(),
            holders.into(),
            id.clone(),
            Self::get_async,
            Vec::new(),
            resolver,
        );
        promise
    }

    /// Like [`get_from_any_async`](Self::get_from_any_async), for a block that is too large to hold. `open` makes
    /// a writer for each attempt, perhaps on the event loop, so it should only set one up. The promise
    /// is of the writer that got the whole block. The others are dropped.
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
        let open = Arc::new(open);
        let (resolver, promise) = self.sender.promise();
        let get = move |client: &Self, holder, id: &BlockId| {
            client.begin(holder, |resolver| StreamedGet {
                id: id.clone(),
                open: Arc::clone(&open),
                writer: None,
                resolver,
            })
        };
        get::try_holders(self.clone(), holders.into(), id.clone(), get, Vec::new(), resolver);
        promise
    }

    /// Removes blocks from `peer`, and says how many it had.
    pub fn remove_async(
        &self,
        peer: ConnectionManagerId,
        blocks: impl Into<BlockSelector>,
    ) -> Promise<usize, Error> {
        self.begin(peer, |resolver| Control {
            call: NodeCall::Remove { blocks: blocks.into() },
            resolver,
        })
    }

    /// Removes blocks from every node that holds any, and says how many copies went.
    /// If a node cannot be reached, the others are still cleared.
    pub fn remove_everywhere(
        &self,
        master: &dyn BlockManagerMaster,
        blocks: impl Into<BlockSelector>,
    ) -> Result<usize, Error> {
        let blocks = blocks.into();
        let (mut total, mut failures) = (0_usize, Vec::new());
        // A node answers once its replicas have landed, and the next round finds those.
        for _ in 0..REMOVAL_ROUNDS {
            let mut holders = master.holders(&blocks)?;
            holders.retain(|holder| failures.iter().all(|(failed, _)| failed != holder));
            if holders.is_empty() {
                break;
            }
            let remove = |peer| (peer, self.remove_async(peer, blocks.clone()));
            for (peer, removal) in holders.into_iter().map(remove).collect::<Vec<_>>() {
                match removal.wait() {
                    Ok(count) => total = total.saturating_add(count),
                    Err(cause) => failures.push((peer, cause)),
                }
            }
        }
        failures.pop().map_or(Ok(total), |(_, cause)| Err(cause))
    }

    /// The counters of `peer`.
    pub fn status_async(&self, peer: ConnectionManagerId) -> Promise<NodeStatus, Error> {
        self.begin(peer, |resolver| Control { call: NodeCall::Status, resolver })
    }

    pub(super) fn sender(&self) -> &MessageSender {
        &self.sender
    }

    /// The same client for work that earlier work bounds, and that may be sent from the loop.
    pub(super) fn for_follow_ups(self) -> Self {
        Self { sender: self.sender.for_follow_ups(), ..self }
    }

    fn begin<T, X: Exchange>(
        &self,
        peer: ConnectionManagerId,
        exchange: impl FnOnce(Resolver<T, Error>) -> X,
    ) -> Promise<T, Error> {
        let (resolver, promise) = self.sender.promise();
        self.run(peer, exchange(resolver));
        promise
    }
}
