//! Fetching blocks by their names.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;

use super::fetch::{Cargo, Deliveries, Fetch, Queues};
use super::schedule::{FetchConfig, Request, Schedule, Wanted};
use crate::block::BlockId;
use crate::buffer::aligned;
use crate::manager::node::Node;
use crate::manager::{BlockClient, Error};
use crate::master::Location;
use crate::net::{ConnectionManagerId, Promise};

/// What a block takes beyond its bytes while it waits for the consumer.
const OVERHEAD: u64 = 320;

/// Yields exactly one result for each block, in the order of arrival. It is an iterator, and
/// [`into_stream`](Self::into_stream) suits asynchronous code. Dropping it stops its transfers.
///
/// ```
/// use blockwire::{BlockId, BlockManager, StorageLevel};
///
/// let (mapper, reducer) = (BlockManager::start(Default::default())?, BlockManager::start(Default::default())?);
/// let id = BlockId::shuffle(0, 0, 0);
/// mapper.put(&id, "output", StorageLevel::DISK_ONLY)?;
///
/// for (id, bytes) in reducer.fetch([(mapper.id(), id, 6)], Default::default()) {
///     assert_eq!(bytes?, "output");
/// }
/// # Ok::<(), blockwire::Error>(())
/// ```
pub struct Fetcher(Arc<Fetch<ByName>>);

type Fetched = (BlockId, Result<Bytes, Error>);

struct ByName;

/// Which attempt of its map task a block may come from, so that a fetch never mixes two.
#[derive(Clone, Copy)]
pub(in crate::manager) enum Attempt {
    /// The first that the master lists.
    Any,
    /// Not one that has replaced what the block's node had.
    Original,
    Digest(u64),
}

impl Fetcher {
    pub(in crate::manager) fn start(
        node: Arc<Node>,
        client: BlockClient,
        blocks: impl Iterator<Item = (ConnectionManagerId, BlockId, u64, Attempt)>,
        config: FetchConfig,
    ) -> Self {
        let mut queues = Queues::new(Schedule::new(config, u64::MAX), &client);
        for (peer, id, size, attempt) in blocks {
            queues.want(peer, Wanted::new(id, size.min(u32::MAX.into()) + OVERHEAD, attempt));
        }
        Self(Fetch::start(node, client, ByName, queues, config.deadline))
    }

    /// The same results, to await.
    pub fn into_stream(self) -> FetchStream {
        FetchStream(self)
    }
}

/// A [`Fetcher`] as a `Stream`.
///
/// ```
/// # use blockwire::{BlockId, BlockManager, StorageLevel};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), blockwire::Error> {
/// let node = BlockManager::start(Default::default())?;
/// let id = BlockId::shuffle(0, 0, 0);
/// node.put_async(&id, "output", StorageLevel::MEMORY_ONLY_SER).await?;
///
/// let mut blocks = node.fetch([(node.id(), id, 6)], Default::default()).into_stream();
/// while let Some((_, bytes)) = blocks.next_block().await {
///     assert_eq!(bytes?, "output");
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct FetchStream(Fetcher);

impl FetchStream {
    /// The next result, for code that has no `StreamExt` at hand.
    pub async fn next_block(&mut self) -> Option<(BlockId, Result<Bytes, Error>)> {
        std::future::poll_fn(|context| futures_core::Stream::poll_next(Pin::new(self), context))
            .await
    }
}

impl Iterator for Fetcher {
    type Item = (BlockId, Result<Bytes, Error>);

    fn next(&mut self) -> Option<Fetched> {
        self.0.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let untaken = self.0.untaken();
        (untaken, Some(untaken))
    }
}

impl futures_core::Stream for FetchStream {
    type Item = (BlockId, Result<Bytes, Error>);

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Fetched>> {
        self.0.0.poll_next(context)
    }
}

impl fmt::Debug for Fetcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetcher").field("untaken", &self.0.untaken()).finish_non_exhaustive()
    }
}

impl Cargo for ByName {
    type Want = Attempt;
    type Delivery = Bytes;
    type Item = Fetched;

    fn ask(
        client: &BlockClient,
        peer: ConnectionManagerId,
        request: &Request<Attempt>,
    ) -> Promise<Deliveries<Self>, Error> {
        client.get_many_async(peer, &ids_in(request))
    }

    fn read(
        node: Arc<Node>,
        request: &Request<Attempt>,
    ) -> impl FnOnce() -> Result<Deliveries<Self>, Error> + Send + 'static {
        let ids = ids_in(request);
        move || Ok(ids.iter().map(|id| Ok(node.store.get_bytes(id)?.map(aligned))).collect())
    }

    fn accepts(attempt: &mut Attempt, holder: &Location) -> bool {
        let Some(output) = holder.output else { return true };
        match *attempt {
            Attempt::Any => {
                *attempt = Attempt::Digest(output.digest());
                true
            }
            Attempt::Original => !output.is_replacement(),
            Attempt::Digest(digest) => digest == output.digest(),
        }
    }

    /// Sizes are the caller's estimates, so a block that turns out larger is charged for that.
    fn conclude(
        &mut self,
        wanted: Wanted<Attempt>,
        outcome: Result<(ConnectionManagerId, Bytes), Error>,
        queues: &mut Queues<Self>,
    ) {
        let charge = outcome
            .as_ref()
            .map_or(0, |(_, bytes)| wanted.charge.max(bytes.len() as u64 + OVERHEAD));
        queues.hand_over((wanted.id, outcome.map(|(_, bytes)| bytes)), charge);
    }
}

fn ids_in(request: &Request<Attempt>) -> Vec<BlockId> {
    request.blocks.iter().map(|block| block.id.clone()).collect()
}
