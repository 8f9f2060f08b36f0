//! Fetching many blocks from many nodes within a memory bound.

mod schedule;

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use parking_lot::{Condvar, Mutex, MutexGuard};

pub use self::schedule::FetchConfig;
use self::schedule::{Request, Schedule, Wanted, charge_for};
use super::client::BatchResults;
use super::failover::Failover;
use super::node::Node;
use super::{BlockClient, Error};
use crate::block::BlockId;
use crate::buffer::aligned;
use crate::net::{CancelOnDrop, ConnectionManagerId, Promise};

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
pub struct Fetcher(Arc<Fetch>, #[allow(dead_code, reason = "it is only dropped")] CancelOnDrop);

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
        let (client, cancel) = client.cancellable();
        let fetch = Arc::new(Fetch {
            node,
            client: client.for_follow_ups(),
            own_id,
            state,
            arrival: Condvar::new(),
        });
        fetch.send_what_fits(fetch.state.lock());
        Self(fetch, cancel)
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
        let Fetcher(fetch, _) = &self.0;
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

    /// Queues a block that a holder has not delivered at its next holder, or fails it.
    fn fail_over(
        &mut self,
        mut block: Wanted,
        mut failover: Box<Failover>,
        failure: Option<Error>,
    ) {
        let noted = failover.note_miss(failure);
        if let (Ok(()), Some(holder)) = (&noted, failover.next_holder()) {
            block.failover = Some(failover);
            return self.schedule.add(holder, block);
        }
        let error = match noted.and_then(|()| failover.conclude(&block.id)) {
            Ok(()) => Error::NotFound { id: block.id.clone() },
            // With one holder, its own failure says it all.
            Err(Error::Unreachable { mut failures, .. }) if failures.len() == 1 => {
                failures.remove(0)
            }
            Err(error) => error,
        };
        self.arrived.push_back(((block.id, Err(error)), 0));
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
        let store = self.node.store.clone();
        let (resolver, promise) = self.client.sender().promise();
        let read = move || {
            resolver
                .settle(Ok(ids.iter().map(|id| Ok(store.get_bytes(id)?.map(aligned))).collect()));
        };
        self.client.sender().threads().handlers.run(read);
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
            match (result, block.failover.take()) {
                (Ok(Some(bytes)), _) => state.deliver(block, bytes),
                (missed, Some(failover)) => state.fail_over(block, failover, missed.err()),
                (missed, None) => first_failures.push((block, missed.err())),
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
        blocks: Vec<(Wanted, Option<Error>)>,
    ) {
        let ids = || blocks.iter().map(|(block, _)| block.id.clone()).collect();
        let holders = self.node.cluster.as_ref().map_or_else(
            || Promise::settled(Ok(Vec::new())),
            |cluster| cluster.lookup.locate(ids()),
        );
        let fetch = Arc::downgrade(self);
        holders.then(move |holders| {
            let Some(fetch) = fetch.upgrade() else { return };
            let mut answers = holders.map(Vec::into_iter);
            let mut state = fetch.state.lock();
            for (block, mut failure) in blocks {
                let listed = answers.as_mut().ok().and_then(Iterator::next);
                // Once the master has dropped its only holder, asking again cannot help.
                failure.take_if(|failure| {
                    failure.is_retryable() && listed.as_ref().is_some_and(Vec::is_empty)
                });
                let own = fetch.node.store.describe(&block.id).map(|_| fetch.own_id);
                let holders = own.into_iter().chain(listed.unwrap_or_default());
                let mut failover =
                    Box::new(Failover::new(holders.filter(|&holder| holder != failed).collect()));
                let last =
                    failover.note_miss(failure).err().or_else(|| answers.as_ref().err().cloned());
                state.fail_over(block, failover, last);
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
