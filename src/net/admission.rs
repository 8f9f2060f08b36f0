//! Which of the peers' requests may start, which wait, and which are refused.
//!
//! A request starts only when its peer's earlier acks have drained, and each peer has only a few
//! with the handlers. So one that floods us, or never reads, holds up nobody but itself.

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::context::{Context, MESSAGE_OVERHEAD, Map};
use super::route::Route;
use super::session::PING_EVERY;
use super::{Refusal, Request};
use crate::budget::{Account, Budget, Permit};
use crate::reactor::Timers;
use crate::wire::QueuedAcks;

/// Up to these bytes and this number, a peer's requests may use the budget's reserve.
const RESERVED_FOR: (usize, usize) = (8 << 10, 32);
/// Up to this many queued acks, a small answer may pass the large ones.
const PASSABLE_ACKS: usize = 256;
/// Once the budget for acks is half used, only peers whose acks weigh less than this get more.
const LIGHT_ACKS: usize = 32 << 10;
/// How long a close that we chose waits for handlers to answer.
const PATIENCE_BEFORE_CLOSING: Duration = Duration::from_secs(5);
/// A peer gets twice the handlers if none of its own has returned for this long, since they may
/// be waiting for its later requests.
const WIDEN_AFTER: Duration = Duration::from_millis(100);

pub(super) struct Admission {
    context: Rc<Context>,
    /// Only the peers that have a request unanswered or with a handler, or are being closed.
    queues: Map<Route, Queue>,
    /// Requests that wait or are with a handler. They drain without help from any other node.
    backlog: Account,
    /// The peers that wait for other peers' acks to drain.
    starved: VecDeque<Route>,
    /// The most handlers that one peer can come to have.
    most_handlers: usize,
    alarms: Timers<Route>,
    is_closed: bool,
}

struct Queue {
    for_room: VecDeque<Waiting>,
    for_handler: VecDeque<Waiting>,
    running: usize,
    handlers: usize,
    /// While requests wait for a handler: when to look again, and whether one has returned since the last look.
    watch: Option<(Instant, bool)>,
    unanswered: usize,
    /// The requests that are being worked on, and when to tell the peer so.
    working: BTreeSet<i32>,
    tell_at: Option<Instant>,
    backlog: Account,
    /// Rises whenever acks may have been lost, after which the peer may be another process.
    epoch: u64,
    /// Set once a request has failed in dialect 1.0: when to stop waiting for the other answers.
    close_by: Option<Instant>,
    is_starved: bool,
}

/// How large an answer a peer's acks leave room for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Room {
    Any,
    Small,
    None,
}

/// The right to answer one request, which counts in the budget until then.
pub(super) struct Ticket {
    pub peer: Route,
    pub request_id: i32,
    epoch: u64,
    _held: Permit,
}

/// A request's place in its peer's backlog.
pub(super) struct Running {
    pub peer: Route,
    _backlog: Permit,
}

pub(super) struct Waiting {
    pub request: Request,
    pub ticket: Ticket,
    pub running: Running,
}

pub(super) enum Start {
    /// It is [redeemed](Admission::redeem) or [passed on](Admission::pass_to_handler).
    OnLoop(Waiting),
    /// It counts as running until [`Admission::handle_returned`].
    OnHandler(Waiting),
}

impl Admission {
    pub fn new(context: Rc<Context>, most_handlers: usize) -> Self {
        let (queues, starved) = Default::default();
        let (backlog, alarms) = (Account::unlimited(), Timers::new());
        Self { context, queues, backlog, starved, most_handlers, alarms, is_closed: false }
    }

    /// `None` if the peer's requests are being dropped.
    pub fn room_for(&self, peer: Route, acks: QueuedAcks) -> Option<Room> {
        let queue = self.queues.get(&peer);
        let passable = self.context.config.limits.queued_replies.min(PASSABLE_ACKS);
        if self.is_closed || queue.is_some_and(|queue| queue.close_by.is_some()) {
            None
        } else if queue.is_none_or(|q| q.for_room.is_empty()) && has_room(&self.context, acks) {
            Some(Room::Any)
        } else if acks.count < passable && has_budget(&self.context.budget, acks) {
            Some(Room::Small)
        } else {
            Some(Room::None)
        }
    }

    /// Queues a request that was not answered at once.
    pub fn enqueue(
        &mut self,
        peer: Route,
        request_id: i32,
        request: Request,
        room: Room,
    ) -> Result<(), Refusal> {
        let charge = request.body.len() + MESSAGE_OVERHEAD;
        let Context { held, budget, .. } = &*self.context;
        let (own_backlog, unanswered) =
            self.queues.get(&peer).map_or((0, 0), |queue| (queue.backlog.used(), queue.unanswered));
        // One that waits for its peer to read may wait long, and cannot be shed meanwhile.
        let waiting = if room == Room::Any { own_backlog } else { self.backlog.used() + charge };
        let fits = charge <= held.room() && waiting <= held.limit() / 2;
        let fits_reserve = own_backlog + charge <= RESERVED_FOR.0
            && unanswered <= RESERVED_FOR.1
            && held.excess() + charge <= budget.request_reserve;
        if !fits && !fits_reserve {
            return Err(Refusal::busy(over_budget(budget)));
        }
        let ticket = self.issue_ticket(peer, request_id, charge);
        let queue = self.queue(peer);
        let running = Running { peer, _backlog: queue.backlog.take(charge) };
        let line = if room == Room::Any { &mut queue.for_handler } else { &mut queue.for_room };
        line.push_back(Waiting { request, ticket, running });
        Ok(())
    }

    pub fn issue_ticket(&mut self, peer: Route, request_id: i32, charge: usize) -> Ticket {
        let held = self.context.held.take(charge);
        let queue = self.queue(peer);
        queue.unanswered += 1;
        Ticket { peer, request_id, epoch: queue.epoch, _held: held }
    }

    /// The next request of `peer` that may start.
    pub fn poll_start(&mut self, peer: Route, acks: QueuedAcks, now: Instant) -> Option<Start> {
        let queue = self.queues.get_mut(&peer)?;
        if !has_room(&self.context, acks) {
            let has_waiting = !queue.for_room.is_empty() || !queue.for_handler.is_empty();
            if has_waiting && self.context.budget.replies.is_full() && !queue.is_starved {
                queue.is_starved = true;
                self.starved.push_back(peer);
            }
            return None;
        }
        if let Some((_, false)) = queue.watch.take_if(|(at, _)| *at <= now) {
            queue.handlers = self.most_handlers.min(2 * queue.handlers);
        }
        if queue.running < queue.handlers
            && let Some(waiting) = queue.for_handler.pop_front()
        {
            queue.running += 1;
            return Some(Start::OnHandler(waiting));
        }
        if !queue.for_handler.is_empty()
            && queue.handlers < self.most_handlers
            && queue.watch.is_none()
        {
            queue.watch = Some((now + WIDEN_AFTER, false));
            self.alarms.set(now + WIDEN_AFTER, peer);
        }
        queue.for_room.pop_front().map(Start::OnLoop)
    }

    /// A peer whose requests waited for other peers' acks, and need no longer.
    pub fn poll_starved(&mut self) -> Option<Route> {
        let peer = *self.starved.front()?;
        if self.context.budget.replies.is_full() {
            self.context.budget.note_shortage();
            return None;
        }
        self.queues.entry(peer).and_modify(|queue| queue.is_starved = false);
        self.starved.pop_front()
    }

    pub fn set_working(&mut self, peer: Route, id: i32, is_working: bool) {
        let working = &mut self.queue(peer).working;
        if is_working {
            working.insert(id)
        } else {
            working.remove(&id)
        };
    }

    /// The requests of which `peer` is due to hear that they are being worked on.
    pub fn poll_working(&mut self, peer: Route, now: Instant) -> Vec<i32> {
        let Some(queue) = self.queues.get_mut(&peer).filter(|queue| !queue.working.is_empty())
        else {
            return Vec::new();
        };
        let is_due = queue.tell_at.take_if(|at| *at <= now).is_some();
        if queue.tell_at.is_none() {
            self.alarms.set(*queue.tell_at.insert(now + PING_EVERY), peer);
        }
        if is_due { queue.working.iter().copied().collect() } else { Vec::new() }
    }

    pub fn pass_to_handler(&mut self, waiting: Waiting) {
        self.queue(waiting.ticket.peer).for_handler.push_back(waiting);
    }

    pub fn handle_returned(&mut self, running: Running) {
        let queue = self.queue(running.peer);
        queue.running -= 1;
        queue.watch = queue.watch.map(|(at, _)| (at, true));
    }

    /// Returns whether the peer is still the one that asked.
    pub fn redeem(&mut self, ticket: Ticket) -> bool {
        let queue = self.queue(ticket.peer);
        queue.unanswered -= 1;
        queue.working.remove(&ticket.request_id);
        queue.epoch == ticket.epoch
    }

    /// Drops the requests of `peer` that have not started, and the answers of those that have.
    pub fn stop_serving(&mut self, peer: Route) {
        if let Some(queue) = self.queues.get_mut(&peer) {
            queue.epoch += 1;
            queue.close_by = None;
            queue.unanswered -= queue.for_room.drain(..).chain(queue.for_handler.drain(..)).count();
        }
    }

    /// Takes no more requests from `peer`, and has its connections closed once the rest are answered.
    pub fn close_once_answered(&mut self, peer: Route, now: Instant) {
        let by = *self.queue(peer).close_by.get_or_insert(now + PATIENCE_BEFORE_CLOSING);
        self.alarms.set(by, peer);
    }

    pub fn is_due_to_close(&self, peer: Route, now: Instant) -> bool {
        let is_due =
            |queue: &Queue| queue.close_by.is_some_and(|by| queue.unanswered == 0 || by <= now);
        self.queues.get(&peer).is_some_and(is_due)
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        self.alarms.next_due()
    }

    /// A peer that may have become [due to close](Self::is_due_to_close), or due more handlers or some news.
    pub fn poll_alarm(&mut self, now: Instant) -> Option<Route> {
        self.alarms.pop_due(now)
    }

    /// Whether so much of its work waits that we should stop reading from `peer`.
    pub fn is_behind_with(&self, peer: Route) -> bool {
        let own = self.queues.get(&peer).map_or(0, |queue| queue.backlog.used());
        own > self.context.backlog_per_peer()
            || (own > 0 && self.backlog.used() > self.context.budget.per_peer)
    }

    /// Returns whether nothing is left of `peer`.
    pub fn forget_if_idle(&mut self, peer: Route) -> bool {
        let Some(queue) = self.queues.get(&peer) else { return true };
        let is_idle = queue.unanswered + queue.running == 0 && queue.close_by.is_none();
        is_idle && self.queues.remove(&peer).is_some()
    }

    pub fn close(&mut self) {
        self.is_closed = true;
    }

    pub fn is_any_running(&self) -> bool {
        self.queues.values().any(|queue| queue.running > 0)
    }

    /// What the requests that have not started should count in the budget.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn audit(&self) -> usize {
        let waiting = self.queues.values().flat_map(|q| q.for_room.iter().chain(&q.for_handler));
        waiting.map(|waiting| waiting.request.body.len() + MESSAGE_OVERHEAD).sum()
    }

    fn queue(&mut self, peer: Route) -> &mut Queue {
        self.queues.entry(peer).or_insert_with(|| Queue {
            for_room: VecDeque::new(),
            for_handler: VecDeque::new(),
            running: 0,
            handlers: self.context.config.workers.max(1).saturating_mul(4),
            watch: None,
            unanswered: 0,
            working: BTreeSet::new(),
            tell_at: None,
            backlog: self.backlog.subaccount(usize::MAX),
            epoch: 0,
            close_by: None,
            is_starved: false,
        })
    }
}

fn has_room(Context { config, budget, .. }: &Context, acks: QueuedAcks) -> bool {
    let is_within_limits = acks.count < config.limits.queued_replies
        && acks.bytes < config.limits.queued_reply_bytes.min(budget.per_peer);
    (acks.count == 0 || is_within_limits) && has_budget(budget, acks)
}

fn has_budget(Budget { replies, .. }: &Budget, acks: QueuedAcks) -> bool {
    !replies.is_half_full() || (!replies.is_full() && acks.weight < LIGHT_ACKS)
}

pub(super) fn over_budget(budget: &Budget) -> String {
    format!("its budget of {} bytes for messages in transit is used up", budget.requests.limit())
}
