//! What every fetch does: it keeps requests out within its bound, and fails over.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use slab::Slab;

use super::schedule::{Request, Schedule, Wanted};
use crate::cluster::{Failover, Step};
use crate::manager::lookup::{Listing, pass_listing, pass_miss};
use crate::manager::node::Node;
use crate::manager::{BlockClient, Error};
use crate::master::Location;
use crate::net::{CancelOnDrop, ConnectionManagerId, Promise};

/// What is fetched, and how it is asked for.
pub(super) trait Cargo: Sized + Send + 'static {
    /// What is wanted under one name, and what a node delivers for it.
    type Want: Send;
    type Delivery: Clone + Send;
    /// What the consumer takes.
    type Item: Send;

    fn ask(
        client: &BlockClient,
        peer: ConnectionManagerId,
        request: &Request<Self::Want>,
    ) -> Promise<Deliveries<Self>, Error>;

    /// Returns the work of reading them from this node's own stores.
    fn read(
        node: Arc<Node>,
        request: &Request<Self::Want>,
    ) -> impl FnOnce() -> Result<Deliveries<Self>, Error> + Send + 'static;

    /// Whether `holder` has the very bytes that are wanted.
    fn accepts(want: &mut Self::Want, holder: &Location) -> bool;

    fn conclude(
        &mut self,
        wanted: Wanted<Self::Want>,
        outcome: Result<(ConnectionManagerId, Self::Delivery), Error>,
        queues: &mut Queues<Self>,
    );
}

/// One for each name in a request. `None` means that the node lacks it.
pub(super) type Deliveries<C> = Vec<Result<Option<<C as Cargo>::Delivery>, Error>>;

/// Requests that are out refer to it weakly, so dropping its owner ends their work.
pub(super) struct Fetch<C: Cargo> {
    node: Arc<Node>,
    client: BlockClient,
    own_id: Option<ConnectionManagerId>,
    state: Mutex<State<C>>,
    arrival: Condvar,
}

/// What is yet to be asked for, and what is yet to be taken.
pub(super) struct Queues<C: Cargo> {
    schedule: Schedule<C::Want>,
    silence_limit: Option<Duration>,
    /// Each with its charge, which is released when the consumer takes it.
    arrived: VecDeque<(C::Item, u64)>,
    /// How many wants have not been concluded.
    open: usize,
}

struct State<C: Cargo> {
    cargo: C,
    queues: Queues<C>,
    /// Present while a task waits for a block, with the time at which it began to.
    waker: Option<(Waker, Instant)>,
    /// The blocks that the master is to be asked about after a pause, and those of each query that is out.
    to_locate: (Vec<Searched<C>>, Duration),
    locating: Slab<Vec<Searched<C>>>,
    /// Dropping it ends the requests that are out. It is gone once the deadline has passed.
    transfers: Option<CancelOnDrop>,
}

/// A block that its first node has not delivered.
type Searched<C> = (Wanted<<C as Cargo>::Want>, Box<Failover<Error>>);

impl<C: Cargo> Queues<C> {
    pub fn new(schedule: Schedule<C::Want>, client: &BlockClient) -> Self {
        let silence_limit = client.lookup().map(|_| client.sender().config().failover_timeout);
        Self { schedule, silence_limit, arrived: VecDeque::new(), open: 0 }
    }

    pub fn want(&mut self, peer: ConnectionManagerId, wanted: Wanted<C::Want>) {
        self.schedule.add(peer, wanted, self.silence_limit);
        self.open += 1;
    }

    pub fn hand_over(&mut self, item: C::Item, charge: u64) {
        self.schedule.charged += charge;
        self.arrived.push_back((item, charge));
    }

    fn must_wait(&self) -> bool {
        self.arrived.is_empty() && self.open > 0
    }
}

impl<C: Cargo> State<C> {
    fn conclude(
        &mut self,
        wanted: Wanted<C::Want>,
        outcome: Result<(ConnectionManagerId, C::Delivery), Error>,
    ) {
        self.queues.open -= 1;
        self.cargo.conclude(wanted, outcome, &mut self.queues);
    }

    fn time_out(&mut self, wanted: Wanted<C::Want>) {
        let id = wanted.id.clone();
        self.conclude(wanted, Err(Error::Deadline { id }));
    }

    /// Queues a block at its next holder or for the master, or fails it.
    fn search(&mut self, (mut wanted, mut failover): Searched<C>) {
        match failover.poll_step() {
            _ if self.transfers.is_none() => self.time_out(wanted),
            Step::Ask { holder, silence_limit, .. } => {
                wanted.failover = Some(failover);
                self.queues.schedule.add(holder, wanted, silence_limit);
            }
            Step::Locate { pause, .. } => {
                self.to_locate.0.push((wanted, failover));
                self.to_locate.1 = self.to_locate.1.max(pause);
            }
            Step::GiveUp { mut failures, lost_holder } => {
                let id = wanted.id.clone();
                // Once the master has dropped its only holder, asking again cannot help.
                let lost_holder = lost_holder.filter(|_| failures.iter().all(Error::is_retryable));
                let error = match (failures.len(), lost_holder) {
                    (0, _) | (_, Some(_)) => Error::NotFound { id, lost_holder },
                    // With one holder, its own failure says it all.
                    (1, _) => failures.remove(0),
                    _ => Error::Unreachable { id, failures },
                };
                self.conclude(wanted, Err(error));
            }
        }
    }
}

impl<C: Cargo> Fetch<C> {
    pub fn start(
        node: Arc<Node>,
        client: BlockClient,
        cargo: C,
        mut queues: Queues<C>,
        deadline: Option<Duration>,
    ) -> Arc<Self> {
        queues.schedule.shuffle_turns();
        let ((client, cancel), (waker, to_locate, locating)) =
            (client.cancellable(), Default::default());
        let state = Mutex::new(State {
            cargo,
            queues,
            waker,
            to_locate,
            locating,
            transfers: Some(cancel),
        });
        let fetch = Arc::new(Self {
            own_id: node.address(),
            node,
            client: client.for_follow_ups(),
            state,
            arrival: Condvar::new(),
        });
        fetch.send_what_fits(fetch.state.lock());
        if let Some(deadline) = deadline {
            let weak = Arc::downgrade(&fetch);
            fetch
                .client
                .sender()
                .after(deadline, move || weak.upgrade().iter().for_each(Self::expire));
        }
        fetch
    }

    pub fn next(self: &Arc<Self>) -> Option<C::Item> {
        let mut state = self.state.lock();
        if state.queues.must_wait() {
            let since = Instant::now();
            self.arrival.wait_while(&mut state, |state| state.queues.must_wait());
            self.node.activity.note_fetch_wait(since);
        }
        self.take(state)
    }

    pub fn poll_next(self: &Arc<Self>, context: &Context<'_>) -> Poll<Option<C::Item>> {
        let mut state = self.state.lock();
        if state.queues.must_wait() {
            let since = state.waker.as_ref().map_or_else(Instant::now, |(_, since)| *since);
            state.waker = Some((context.waker().clone(), since));
            return Poll::Pending;
        }
        Poll::Ready(self.take(state))
    }

    /// The wants that are open, and the items that have arrived.
    pub fn untaken(&self) -> usize {
        let queues = &self.state.lock().queues;
        queues.open + queues.arrived.len()
    }

    fn take(self: &Arc<Self>, mut state: MutexGuard<'_, State<C>>) -> Option<C::Item> {
        let (item, charge) = state.queues.arrived.pop_front()?;
        state.queues.schedule.charged -= charge;
        self.send_what_fits(state);
        Some(item)
    }

    fn send_what_fits(self: &Arc<Self>, mut state: MutexGuard<'_, State<C>>) {
        let ready: Vec<_> = std::iter::from_fn(|| state.queues.schedule.next_request()).collect();
        drop(state);
        for (peer, request) in ready {
            let results = if Some(peer) == self.own_id {
                let ((resolver, promise), read) =
                    (self.client.sender().promise(), C::read(Arc::clone(&self.node), &request));
                self.client.sender().threads().handlers.run(move || resolver.settle(read()));
                promise
            } else {
                C::ask(&self.client.hasty(request.silence_limit), peer, &request)
            };
            let fetch = Arc::downgrade(self);
            results.then(move |results| {
                if let Some(fetch) = fetch.upgrade() {
                    fetch.handle_results(peer, request, results);
                }
            });
        }
    }

    fn handle_results(
        self: &Arc<Self>,
        peer: ConnectionManagerId,
        request: Request<C::Want>,
        results: Result<Deliveries<C>, Error>,
    ) {
        let (mut blocks, mut state) = (request.blocks, self.state.lock());
        state.queues.schedule.charged -= request.charge;
        state.queues.schedule.end_request(peer);
        let results = results.unwrap_or_else(|error| {
            blocks.extend(state.queues.schedule.give_up_on(peer));
            vec![Err(error); blocks.len()]
        });
        for (wanted, result) in blocks.into_iter().zip(results) {
            match result {
                Ok(Some(delivery)) => state.conclude(wanted, Ok((peer, delivery))),
                missed => self.handle_miss(&mut state, wanted, peer, missed.err()),
            }
        }
        self.carry_on(state);
    }

    fn handle_miss(
        &self,
        state: &mut State<C>,
        mut wanted: Wanted<C::Want>,
        peer: ConnectionManagerId,
        failure: Option<Error>,
    ) {
        let mut failover = wanted.failover.take().unwrap_or_else(|| {
            let own = self
                .node
                .own_location(&wanted.id)
                .filter(|own| own.node != peer && C::accepts(&mut wanted.want, own));
            Box::new(self.client.failover(Vec::from_iter(own.map(|own| own.node))))
        });
        match (pass_miss(&mut failover, peer, failure.clone()), failure, self.client.lookup()) {
            (Err(own), ..) if state.transfers.is_some() => return state.conclude(wanted, Err(own)),
            (Ok(()), Some(cause), Some(lookup)) => lookup.note_failover(&wanted.id, &cause),
            _ => {}
        }
        state.search((wanted, failover));
    }

    fn handle_listing(self: &Arc<Self>, query: usize, listing: &Result<Listing, Error>) {
        let mut state = self.state.lock();
        for (position, (mut wanted, mut failover)) in
            state.locating.try_remove(query).into_iter().flatten().enumerate()
        {
            pass_listing(&mut failover, listing, position, |holder| {
                C::accepts(&mut wanted.want, holder)
            });
            state.search((wanted, failover));
        }
        self.carry_on(state);
    }

    fn expire(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let transfers = state.transfers.take();
        let mut late = state.queues.schedule.give_up_on_all();
        late.extend(state.locating.drain().flatten().map(|(wanted, _)| wanted));
        for wanted in late {
            state.time_out(wanted);
        }
        self.carry_on(state);
        drop(transfers);
    }

    fn carry_on(self: &Arc<Self>, mut state: MutexGuard<'_, State<C>>) {
        let (blocks, pause) = std::mem::take(&mut state.to_locate);
        let ids = Vec::from_iter(blocks.iter().map(|(wanted, _)| wanted.id.clone()));
        let query = (!ids.is_empty()).then(|| state.locating.insert(blocks));
        let must_wait = state.queues.must_wait();
        let waker = state.waker.take_if(|_| !must_wait);
        self.arrival.notify_one();
        self.send_what_fits(state);
        if let Some((waker, since)) = waker {
            self.node.activity.note_fetch_wait(since);
            waker.wake();
        }
        if let Some((query, lookup)) = query.zip(self.client.lookup()) {
            let fetch = Arc::downgrade(self);
            lookup.locate(ids, true, pause).then(move |listing| {
                if let Some(fetch) = fetch.upgrade() {
                    fetch.handle_listing(query, &listing);
                }
            });
        }
    }
}
