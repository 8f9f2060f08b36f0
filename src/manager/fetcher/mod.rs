//! Fetching many blocks from many nodes within a memory bound.

mod schedule;

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use parking_lot::{Condvar, Mutex, MutexGuard};

use self::schedule::{Request, Schedule, Search, Wanted, charge_for};
use super::client::BatchResults;
use super::node::Node;
use super::{BlockClient, Error};
use crate::block::BlockId;
use crate::net::{ConnectionManagerId, Promise};

/// Bounds on one [`Fetcher`]. Start from the default and set the fields you need.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct FetchConfig {
    /// The bytes that are asked for or have arrived, and that the consumer has not taken.
    /// A larger block is fetched alone. The default is Spark's 48 MiB.
    pub bytes_in_flight: u64,
    /// The requests out to one node. The default is 4.
    pub requests_per_peer: usize,
    /// The blocks in them. The default is 4096.
    pub blocks_per_peer: usize,
}

impl Default for FetchConfig {
    fn default() -> Self {
        Self { bytes_in_flight: 48 << 20, requests_per_peer: 4, blocks_per_peer: 4096 }
    }
}

/// Yields exactly one result for each block, in the order of arrival. It is an iterator, and
/// [`into_stream`](Self::into_stream) suits asynchronous code. Dropping it cancels what has not been asked for.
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
pub struct Fetcher(Arc<Fetch>);

type Fetched = (BlockId, Result<Bytes, Error>);

/// Requests that are out refer to it weakly, so dropping the fetcher ends their work.
struct Fetch {
    node: Arc<Node>,
    client: BlockClient,
    own_id: ConnectionManagerId,
    state: Mutex<State>,
    arrival: Condvar,
}

struct State {
    schedule: Schedule,
    /// Each with its charge, which is released when the consumer takes it.
    arrived: VecDeque<(Fetched, u64)>,
    untaken: usize,
    waker: Option<Waker>,
}

impl Fetcher {
    pub(super) fn start(
        node: Arc<Node>,
        client: BlockClient,
        own_id: ConnectionManagerId,
        blocks: impl IntoIterator<Item = (ConnectionManagerId, BlockId, u64)>,
        config: FetchConfig,
    ) -> Self {
        let mut schedule = Schedule::new(config);
        let mut untaken = 0;
        for (peer, id, size) in blocks {
            schedule.add(peer, Wanted::new(id, size));
            untaken += 1;
        }
        schedule.shuffle_turns();
        let state = Mutex::new(State { schedule, arrived: VecDeque::new(), untaken, waker: None });
        let fetch = Arc::new(Fetch {
            node,
            client: client.for_follow_ups(),
            own_id,
            state,
            arrival: Condvar::new(),
        });
        fetch.send_what_fits(fetch.state.lock());
        Self(fetch)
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
        let mut state = self.0.state.lock();
        self.0.arrival.wait_while(&mut state, |state| state.must_wait());
        self.0.take(state)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let untaken = self.0.state.lock().untaken;
        (untaken, Some(untaken))
    }
}

impl futures_core::Stream for FetchStream {
    type Item = (BlockId, Result<Bytes, Error>);

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Fetched>> {
        let Fetcher(fetch) = &self.0;
        let mut state = fetch.state.lock();
        if state.must_wait() {
            state.waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(fetch.take(state))
    }
}

impl fmt::Debug for Fetcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetcher")
            .field("untaken", &self.0.state.lock().untaken)
            .finish_non_exhaustive()
    }
}

impl State {
    fn must_wait(&self) -> bool {
        self.arrived.is_empty() && self.untaken > 0
    }

    /// Sizes are the caller's estimates, so a block that turns out larger is charged for that.
    fn deliver(&mut self, block: Wanted, bytes: Bytes) {
        let charge = block.charge.max(charge_for(bytes.len() as u64));
        self.schedule.charged += charge;
        self.arrived.push_back(((block.id, Ok(bytes)), charge));
    }

    /// Queues a block at its next holder, or fails it if it has none.
    fn try_next_holder(&mut self, mut block: Wanted) {
        let Some(search) = &mut block.search else { return };
        if let Some(holder) = search.untried.pop() {
            return self.schedule.add(holder, block);
        }
        let id = block.id;
        let mut failures = std::mem::take(&mut search.failures);
        failures.retain(|failure| !matches!(failure, Error::NotFound { .. }));
        let error = match failures.len() {
            0 | 1 => failures.pop().unwrap_or_else(|| Error::NotFound { id: id.clone() }),
            _ => Error::Unreachable { id: id.clone(), failures },
        };
        self.arrived.push_back(((id, Err(error)), 0));
    }
}

impl Fetch {
    fn take(self: &Arc<Self>, mut state: MutexGuard<'_, State>) -> Option<Fetched> {
        let (fetched, charge) = state.arrived.pop_front()?;
        state.schedule.charged -= charge;
        state.untaken -= 1;
        self.send_what_fits(state);
        Some(fetched)
    }

    fn send_what_fits(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let ready: Vec<_> = std::iter::from_fn(|| state.schedule.next_request()).collect();
        drop(state);
        for (peer, request) in ready {
            let ids: Vec<_> = request.blocks.iter().map(|block| block.id.clone()).collect();
            let results = if peer == self.own_id {
                self.read_locally(ids)
            } else {
                self.client.get_many_async(peer, &ids)
            };
            let fetch = Arc::downgrade(self);
            results.then(move |results| {
                if let Some(fetch) = fetch.upgrade() {
                    fetch.handle_results(peer, request, results);
                }
            });
        }
    }

    fn read_locally(&self, ids: Vec<BlockId>) -> Promise<BatchResults, Error> {
        let store = Arc::clone(&self.node.store);
        let (resolver, promise) = self.client.sender().promise();
        let read =
            move || resolver.settle(Ok(ids.iter().map(|id| Ok(store.get_bytes(id)?)).collect()));
        self.client.sender().run_on_worker(read);
        promise
    }

    fn handle_results(
        self: &Arc<Self>,
        peer: ConnectionManagerId,
        request: Request,
        results: Result<BatchResults, Error>,
    ) {
        let mut blocks = request.blocks;
        let mut state = self.state.lock();
        let mut first_failures = Vec::new();
        state.schedule.charged -= request.charge;
        state.schedule.end_request(peer);
        let results = results.unwrap_or_else(|error| {
            blocks.extend(state.schedule.give_up_on(peer));
            vec![Err(error); blocks.len()]
        });
        for (mut block, result) in blocks.into_iter().zip(results) {
            let failure = match result {
                Ok(Some(bytes)) => {
                    state.deliver(block, bytes);
                    continue;
                }
                missed => missed.err().unwrap_or_else(|| Error::NotFound { id: block.id.clone() }),
            };
            match &mut block.search {
                Some(search) => {
                    search.failures.push(failure);
                    state.try_next_holder(block);
                }
                None => first_failures.push((block, failure)),
            }
        }
        self.carry_on(state);
        if !first_failures.is_empty() {
            self.search_elsewhere(peer, first_failures);
        }
    }

    fn search_elsewhere(
        self: &Arc<Self>,
        failed: ConnectionManagerId,
        blocks: Vec<(Wanted, Error)>,
    ) {
        let ids = || blocks.iter().map(|(block, _)| block.id.clone()).collect();
        let holders = self
            .node
            .cluster
            .as_ref()
            .map_or_else(|| Promise::settled(Ok(Vec::new())), |cluster| cluster.locate(ids()));
        let fetch = Arc::downgrade(self);
        holders.then(move |holders| {
            let Some(fetch) = fetch.upgrade() else { return };
            let mut answers = holders.map(Vec::into_iter);
            let mut state = fetch.state.lock();
            for (mut block, failure) in blocks {
                let listed = answers.as_mut().ok().and_then(Iterator::next);
                // Once the master has dropped its only holder, asking again cannot help.
                let is_gone = failure.is_retryable() && listed.as_ref().is_some_and(Vec::is_empty);
                let failure =
                    if is_gone { Error::NotFound { id: block.id.clone() } } else { failure };
                let mut untried = listed.unwrap_or_default();
                untried.extend(fetch.node.store.describe(&block.id).map(|_| fetch.own_id));
                untried.retain(|&holder| holder != failed);
                let failures =
                    [failure].into_iter().chain(answers.as_ref().err().cloned()).collect();
                block.search = Some(Box::new(Search { untried, failures }));
                state.try_next_holder(block);
            }
            fetch.carry_on(state);
        });
    }

    fn carry_on(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let waker = state.waker.take();
        self.arrival.notify_one();
        self.send_what_fits(state);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}
