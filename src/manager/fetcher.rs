//! Fetching many blocks from many nodes within a memory bound.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::client::BatchResults;
use super::node::Node;
use super::{BlockClient, Error};
use crate::block::BlockId;
use crate::net::{ConnectionManagerId, Promise};

/// What a block counts at least, so that empty ones are bounded too.
const LEAST_CHARGE: u64 = 128;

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

/// Yields exactly one result for each block, in the order of arrival. It is an iterator, and a
/// `Stream` for asynchronous code. Dropping it cancels what has not been asked for.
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

struct Fetch {
    node: Arc<Node>,
    client: BlockClient,
    own_id: ConnectionManagerId,
    config: FetchConfig,
    state: Mutex<State>,
    arrival: Condvar,
}

#[derive(Default)]
struct State {
    peers: Vec<Peer>,
    /// The peers that may be sent a request, in the order of their turns.
    turns: VecDeque<usize>,
    /// Each with its charge, which is released when the consumer takes it.
    arrived: VecDeque<(Fetched, u64)>,
    charged: u64,
    untaken: usize,
    waker: Option<Waker>,
}

struct Peer {
    id: ConnectionManagerId,
    requests: VecDeque<Request>,
    requests_out: usize,
}

#[derive(Default)]
struct Request {
    ids: Vec<BlockId>,
    charges: Vec<u64>,
    total: u64,
}

impl FetchConfig {
    fn requests_at_once(&self) -> usize {
        self.requests_per_peer.min(self.blocks_per_peer).max(1)
    }

    /// A request is at most a fifth of the budget, so that five nodes can be read at once.
    fn has_room(&self, request: &Request, charge: u64) -> bool {
        request.total.saturating_add(charge) <= self.bytes_in_flight / 5
            && request.ids.len() < self.blocks_per_peer / self.requests_at_once()
    }
}

impl Fetcher {
    pub(super) fn start(
        node: Arc<Node>,
        client: BlockClient,
        own_id: ConnectionManagerId,
        blocks: impl IntoIterator<Item = (ConnectionManagerId, BlockId, u64)>,
        config: FetchConfig,
    ) -> Self {
        let (mut state, mut by_peer) =
            (State::default(), HashMap::<_, VecDeque<Request>>::default());
        for (peer, id, size) in blocks {
            let (requests, charge) =
                (by_peer.entry(peer).or_default(), size.clamp(LEAST_CHARGE, u32::MAX.into()));
            let mut request = requests
                .pop_back_if(|request| config.has_room(request, charge))
                .unwrap_or_default();
            request.ids.push(id);
            request.charges.push(charge);
            request.total += charge;
            requests.push_back(request);
            state.untaken += 1;
        }
        state.peers = by_peer
            .into_iter()
            .map(|(id, requests)| Peer { id, requests, requests_out: 0 })
            .collect();
        // Every reducer starts at another node.
        fastrand::shuffle(&mut state.peers);
        state.turns = (0..state.peers.len()).collect();

        let client = client.for_follow_ups();
        let fetch = Arc::new(Fetch {
            node,
            client,
            own_id,
            config,
            state: Mutex::new(state),
            arrival: Condvar::new(),
        });
        fetch.send_what_fits(fetch.state.lock());
        Self(fetch)
    }

    /// The next result, for asynchronous code that does not use `Stream`.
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

impl futures_core::Stream for Fetcher {
    type Item = (BlockId, Result<Bytes, Error>);

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Fetched>> {
        let mut state = self.0.state.lock();
        if state.must_wait() {
            state.waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(self.0.take(state))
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

    /// No request overtakes the one whose turn it is, so a large one is not starved.
    fn next_request(&mut self, config: &FetchConfig) -> Option<(usize, Request)> {
        let index = *self.turns.front()?;
        let (peer, charged) = (&mut self.peers[index], self.charged);
        let request = peer.requests.pop_front_if(|request| {
            charged == 0 || charged + request.total <= config.bytes_in_flight
        })?;
        self.charged += request.total;
        peer.requests_out += 1;
        self.turns.pop_front();
        if !peer.requests.is_empty() && peer.requests_out < config.requests_at_once() {
            self.turns.push_back(index);
        }
        Some((index, request))
    }
}

impl Fetch {
    fn take(self: &Arc<Self>, mut state: MutexGuard<'_, State>) -> Option<Fetched> {
        let (fetched, charge) = state.arrived.pop_front()?;
        state.charged -= charge;
        state.untaken -= 1;
        self.send_what_fits(state);
        Some(fetched)
    }

    fn send_what_fits(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let mut ready = Vec::new();
        while let Some((index, request)) = state.next_request(&self.config) {
            ready.push((index, state.peers[index].id, request));
        }
        drop(state);
        for (index, peer, request) in ready {
            let results = if peer == self.own_id {
                self.read_locally(&request.ids)
            } else {
                self.client.get_many_async(peer, &request.ids)
            };
            let fetch = Arc::downgrade(self);
            results.then(move |results| {
                let results = results.unwrap_or_else(|error| vec![Err(error); request.ids.len()]);
                fetch
                    .upgrade()
                    .inspect(|fetch| fetch.handle_results(index, peer, request, results));
            });
        }
    }

    fn read_locally(&self, ids: &[BlockId]) -> Promise<BatchResults, Error> {
        let (ids, store, (resolver, promise)) =
            (ids.to_vec(), Arc::clone(&self.node.store), self.client.sender().promise());
        let read =
            move || resolver.settle(Ok(ids.iter().map(|id| Ok(store.get_bytes(id)?)).collect()));
        self.client.sender().run_on_worker(read);
        promise
    }

    fn handle_results(
        self: &Arc<Self>,
        index: usize,
        peer: ConnectionManagerId,
        request: Request,
        results: BatchResults,
    ) {
        let (mut done, mut elsewhere) = (Vec::with_capacity(results.len()), Vec::new());
        for ((id, charge), result) in request.ids.into_iter().zip(request.charges).zip(results) {
            let result =
                result.and_then(|found| found.ok_or_else(|| Error::NotFound { id: id.clone() }));
            match (result, &self.node.cluster) {
                (Err(first_error), Some(cluster)) => {
                    let (resolver, replica) = cluster.promise();
                    elsewhere.push((id.clone(), resolver));
                    replica.then(Self::on_replica(Arc::downgrade(self), id, charge, first_error));
                }
                (result, _) => done.push(((id, result), charge)),
            }
        }
        if let Some(cluster) = self.node.cluster.as_ref().filter(|_| !elsewhere.is_empty()) {
            cluster.get_elsewhere(elsewhere, Some(peer), None);
        }
        let mut state = self.deliver(done);
        let peer = &mut state.peers[index];
        peer.requests_out -= 1;
        if !peer.requests.is_empty() && peer.requests_out + 1 == self.config.requests_at_once() {
            state.turns.push_back(index);
        }
        self.send_what_fits(state);
    }

    fn on_replica(
        fetch: Weak<Self>,
        id: BlockId,
        charge: u64,
        first_error: Error,
    ) -> impl FnOnce(Result<Option<Bytes>, Error>) {
        move |replica| {
            let result = match replica {
                Ok(Some(bytes)) => Ok(bytes),
                Err(unreachable @ Error::Unreachable { .. }) => Err(unreachable),
                _ => Err(first_error),
            };
            fetch.upgrade().inspect(|fetch| drop(fetch.deliver(vec![((id, result), charge)])));
        }
    }

    /// Sizes are the caller's estimates, so a block that turns out larger is charged for that.
    fn deliver(&self, results: Vec<(Fetched, u64)>) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        for (fetched, estimate) in results {
            let charge =
                fetched.1.as_ref().map_or(estimate, |bytes| estimate.max(bytes.len() as u64));
            state.charged += charge - estimate;
            state.arrived.push_back((fetched, charge));
        }
        self.arrival.notify_one();
        if let Some(waker) = state.waker.take() {
            MutexGuard::unlocked(&mut state, || waker.wake());
        }
        state
    }
}
