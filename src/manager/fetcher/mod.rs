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
use super::lookup::{Listing, pass_listing, pass_miss};
use super::node::Node;
use super::{BlockClient, Error};
use crate::block::BlockId;
use crate::buffer::aligned;
use crate::cluster::{Failover, Step};
use crate::net::{CancelOnDrop, ConnectionManagerId, Promise};
use slab::Slab;
use std::time::{Duration, Instant};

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
    /// Present while a task waits for a block, with the time at which it began to.
    waker: Option<(Waker, Instant)>,
    /// The blocks that the master is yet to be asked about, and those of each query that is out.
    to_locate: (Vec<Searched>, Duration),
    locating: Slab<Vec<Searched>>,
    /// Dropping it ends the requests that are out. It is gone once the deadline has passed.
    transfers: Option<CancelOnDrop>,
}

/// A block that its first node has not delivered.
type Searched = (Wanted, Box<Failover<Error>>);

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
        let silence_limit = client.lookup().map(|_| client.sender().config().failover_timeout);
        for (peer, id, size) in blocks {
            schedule.add(peer, Wanted::new(id, size), silence_limit);
            untaken += 1;
        }
        schedule.shuffle_turns();
        let ((client, cancel), (arrived, waker, to_locate, locating)) =
            (client.cancellable(), Default::default());
        let state = Mutex::new(State {
            schedule,
            arrived,
            untaken,
            waker,
            to_locate,
            locating,
            transfers: Some(cancel),
        });
        let fetch = Arc::new(Fetch {
            node,
            client: client.for_follow_ups(),
            own_id,
            state,
            arrival: Condvar::new(),
        });
        fetch.send_what_fits(fetch.state.lock());
        if let Some(deadline) = config.deadline {
            let weak = Arc::downgrade(&fetch);
            fetch
                .client
                .sender()
                .after(deadline, move || weak.upgrade().iter().for_each(Fetch::expire));
        }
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
        if state.must_wait() {
            let since = Instant::now();
            self.0.arrival.wait_while(&mut state, |state| state.must_wait());
            self.0.node.activity.note_fetch_wait(since);
        }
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
            let since = state.waker.as_ref().map_or_else(Instant::now, |(_, since)| *since);
            state.waker = Some((context.waker().clone(), since));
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

    fn fail(&mut self, id: BlockId, error: Error) {
        self.arrived.push_back(((id, Err(error)), 0));
    }

    /// Queues a block at its next holder or for the master, or fails it.
    fn search(&mut self, (mut block, mut failover): Searched) {
        match failover.poll_step() {
            _ if self.transfers.is_none() => {
                self.fail(block.id.clone(), Error::Deadline { id: block.id });
            }
            Step::Ask { holder, silence_limit, .. } => {
                block.failover = Some(failover);
                self.schedule.add(holder, block, silence_limit);
            }
            Step::Locate { pause, .. } => {
                self.to_locate.0.push((block, failover));
                self.to_locate.1 = self.to_locate.1.max(pause);
            }
            Step::GiveUp { mut failures, lost_holder } => {
                let id = block.id.clone();
                // Once the master has dropped its only holder, asking again cannot help.
                let lost_holder = lost_holder.filter(|_| failures.iter().all(Error::is_retryable));
                let error = match (failures.len(), lost_holder) {
                    (0, _) | (_, Some(_)) => Error::NotFound { id, lost_holder },
                    // With one holder, its own failure says it all.
                    (1, _) => failures.remove(0),
                    _ => Error::Unreachable { id, failures },
                };
                self.fail(block.id, error);
            }
        }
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
                self.client.hasty(request.silence_limit).get_many_async(peer, &ids)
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
        state.schedule.charged -= request.charge;
        state.schedule.end_request(peer);
        let results = results.unwrap_or_else(|error| {
            blocks.extend(state.schedule.give_up_on(peer));
            vec![Err(error); blocks.len()]
        });
        for (block, result) in blocks.into_iter().zip(results) {
            match result {
                Ok(Some(bytes)) => state.deliver(block, bytes),
                missed => self.handle_miss(&mut state, block, peer, missed.err()),
            }
        }
        self.carry_on(state);
    }

    fn handle_miss(
        &self,
        state: &mut State,
        mut block: Wanted,
        peer: ConnectionManagerId,
        failure: Option<Error>,
    ) {
        let mut failover = block.failover.take().unwrap_or_else(|| {
            let is_here = peer != self.own_id && self.node.store.describe(&block.id).is_some();
            Box::new(self.client.failover(Vec::from_iter(is_here.then_some(self.own_id))))
        });
        match (pass_miss(&mut failover, peer, failure.clone()), failure, self.client.lookup()) {
            (Err(own), ..) if state.transfers.is_some() => return state.fail(block.id, own),
            (Ok(()), Some(cause), Some(lookup)) => lookup.note_failover(&block.id, &cause),
            _ => {}
        }
        state.search((block, failover));
    }

    fn handle_listing(self: &Arc<Self>, query: usize, listing: &Result<Listing, Error>) {
        let mut state = self.state.lock();
        for (position, (block, mut failover)) in
            state.locating.try_remove(query).into_iter().flatten().enumerate()
        {
            pass_listing(&mut failover, listing, position);
            state.search((block, failover));
        }
        self.carry_on(state);
    }

    fn expire(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let transfers = state.transfers.take();
        let mut blocks = state.schedule.give_up_on_all();
        blocks.extend(state.locating.drain().flatten().map(|(block, _)| block));
        for Wanted { id, .. } in blocks {
            state.fail(id.clone(), Error::Deadline { id });
        }
        self.carry_on(state);
        drop(transfers);
    }

    fn carry_on(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let (blocks, pause) = std::mem::take(&mut state.to_locate);
        let ids = Vec::from_iter(blocks.iter().map(|(block, _)| block.id.clone()));
        let query = (!ids.is_empty()).then(|| state.locating.insert(blocks));
        let has_arrivals = !state.arrived.is_empty();
        let waker = state.waker.take_if(|_| has_arrivals);
        self.arrival.notify_one();
        self.send_what_fits(state);
        if let Some((waker, since)) = waker {
            self.node.activity.note_fetch_wait(since);
            waker.wake();
        }
        if let Some((query, lookup)) = query.zip(self.client.lookup()) {
            let fetch = Arc::downgrade(self);
            lookup.locate(ids, true, pause).then(move |listing| {
                fetch.upgrade().iter().for_each(|fetch| fetch.handle_listing(query, &listing));
            });
        }
    }
}
