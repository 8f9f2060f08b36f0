//! A connection that we dialled. It carries our requests and our acks to one peer.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::fault::Fault;
use super::login::ClientLogin;
use super::progress::{Progress, STALL_UNDER_SHORTAGE};
use super::streams::{Broken, Demand, Streams};
use crate::budget::Permit;
use crate::buffer::SendQueue;
use crate::net::body::Feed;
use crate::net::context::{Context, MESSAGE_OVERHEAD};
use crate::net::{Body, ConnectionManagerId, LoginFailure};
use crate::reactor::{Link, later};
use crate::wire::sasl::{Secret, SecurityMessage};
use crate::wire::{Dialect, Envelope, Outbox, Parts, QueuedAcks};

/// A peer has nothing to say on this socket, so more than a little is another protocol.
const STRAY_BYTES_ALLOWED: usize = 64 << 10;
/// Spark 1.0 and 1.1 block one of 20 threads for each ack that waits for their own login, and need
/// a free one to finish it. So until a peer has logged in, it gets only this many requests.
const REQUESTS_BEFORE_PEER_LOGIN: usize = 8;
/// Any peer whose first answers are slow gets the others after this long.
const PATIENCE_FOR_PEER_LOGIN: Duration = Duration::from_secs(2);

pub(in crate::net) struct SendingConnection {
    context: Rc<Context>,
    link: Link,
    outbox: Outbox,
    streams: Streams,
    login: ClientLogin,
    /// Until the peer has logged in: how many requests it has had, and those that are kept back.
    early: Option<(usize, Vec<(i32, Body)>)>,
    is_established: bool,
    /// When it was dialled, connected, or began or ended its login.
    stage_began: Instant,
    /// Present while the socket takes no more.
    blocked: Option<Progress>,
    has_carried_acks: bool,
    stray_bytes: usize,
    /// The weight of its queued acks.
    replies: Permit,
    /// The capacity that its outbox keeps between writes.
    kept: Permit,
    _overhead: Permit,
}

pub(in crate::net) enum Expiry {
    Login(Duration),
    Stalled(Duration),
}

impl SendingConnection {
    pub fn new(
        context: Rc<Context>,
        link: Link,
        dialect: Dialect,
        overhead: Permit,
        now: Instant,
    ) -> Self {
        let Context { config, budget, .. } = &*context;
        let has_secret = config.secret.is_some();
        let mut outbox =
            Outbox::new(dialect, SocketAddr::new(link.from.ip(), config.listen.port()));
        outbox.hold(has_secret);
        Self {
            link,
            outbox,
            streams: Streams::new(budget.read_ahead.clone()),
            login: if has_secret { ClientLogin::Unused } else { ClientLogin::Done },
            early: has_secret.then(Default::default),
            is_established: false,
            stage_began: now,
            blocked: None,
            has_carried_acks: false,
            stray_bytes: 0,
            replies: budget.replies.take(0),
            kept: budget.connections.take(0),
            _overhead: overhead,
            context,
        }
    }

    pub fn peer(&self) -> ConnectionManagerId {
        self.link.to.into()
    }

    pub fn link(&self) -> Link {
        self.link
    }

    pub fn dialect(&self) -> Dialect {
        self.outbox.dialect()
    }

    pub fn login(&self) -> &ClientLogin {
        &self.login
    }

    /// Spark wants `HOST_PORT_COUNTER`, with a counter that fits a Java `int`.
    pub fn login_id(&self) -> String {
        let from = self.link.from;
        format!("{}_{}_{}", from.ip(), self.context.config.listen.port(), from.port())
    }

    pub fn is_established(&self) -> bool {
        self.is_established
    }

    pub fn is_empty(&self) -> bool {
        self.outbox.is_empty()
    }

    pub fn has_streams(&self) -> bool {
        self.is_established && !self.streams.is_empty()
    }

    pub fn has_carried_acks(&self) -> bool {
        self.has_carried_acks
    }

    pub fn queued_acks(&self) -> QueuedAcks {
        self.outbox.queued_acks()
    }

    /// Whether it has more acks than a peer like us can have asked for, or than the budget can bear.
    pub fn has_too_many_acks(&self) -> bool {
        let (limits, replies) = (&self.context.config.limits, &self.context.budget.replies);
        let acks = self.queued_acks();
        acks.count > limits.queued_replies.saturating_add(limits.pending_requests)
            || (self.blocked.is_some() && replies.excess() > 1 << 20 && acks.weight > 64 << 10)
    }

    /// What it should count in the budget's row for connections, beside its overhead.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn audit(&self) -> usize {
        if self.is_empty() { self.outbox.capacity() } else { self.kept.bytes() }
    }

    pub fn send_request(&mut self, id: i32, body: Body, now: Instant) {
        match &mut self.early {
            Some((REQUESTS_BEFORE_PEER_LOGIN, kept_back)) => return kept_back.push((id, body)),
            Some((sent, _)) => *sent += 1,
            None => {}
        }
        self.send_data(Envelope::request(id), body, 0, now);
    }

    pub fn send_ack(&mut self, envelope: Envelope, body: Body, now: Instant) {
        // A large answer of the engine's is its own memory, and must not stop the answers to others.
        let weight = body.weight().min(self.context.budget.replies.limit() / 8) + MESSAGE_OVERHEAD;
        self.has_carried_acks = true;
        self.send_data(envelope, body, weight, now);
        self.recount();
    }

    /// Returns the message's id.
    pub fn send_token(&mut self, message: &SecurityMessage) -> i32 {
        let id = self.context.next_id();
        self.outbox.push(Envelope::security(id), [message.encode()]);
        self.context.counters().messages_sent += 1;
        id
    }

    pub fn handle_connected(&mut self, now: Instant) {
        (self.is_established, self.stage_began) = (true, now);
    }

    /// Takes the peer's answer to a step of our login.
    pub fn handle_token(
        &mut self,
        secret: &Secret,
        message: SecurityMessage,
        came_on: Link,
        now: Instant,
    ) -> Result<(), LoginFailure> {
        // A node that sends to itself does meet its own nonce.
        let is_own =
            |nonce: &str| nonce.starts_with(&self.context.nonce_prefix) && came_on != self.link;
        if let Some(token) = self.login.handle_token(secret, &message.token, is_own)? {
            self.send_token(&SecurityMessage { token, ..message });
        } else if matches!(self.login, ClientLogin::Done) {
            self.outbox.hold(false);
        }
        self.stage_began = now;
        Ok(())
    }

    pub fn handle_peer_logged_in(&mut self, now: Instant) {
        for (id, body) in self.early.take().unwrap_or_default().1 {
            self.send_request(id, body, now);
        }
    }

    pub fn handle_stray_bytes(&mut self, count: usize) -> Result<(), Fault> {
        self.stray_bytes += count;
        if self.stray_bytes > STRAY_BYTES_ALLOWED { Err(another_protocol()) } else { Ok(()) }
    }

    /// A better account of `fault`, if this connection has one.
    pub fn explain(&self, fault: Fault) -> Fault {
        match fault {
            Fault::Network(_) if self.stray_bytes > 0 => another_protocol(),
            other => other,
        }
    }

    /// Returns the long requests that have moved.
    pub fn handle_sent(
        &mut self,
        bytes: usize,
        is_blocked: bool,
        now: Instant,
    ) -> impl Iterator<Item = i32> {
        let budget = &self.context.budget;
        self.context.counters().bytes_sent += bytes as u64;
        if let Some(progress) = self.blocked {
            self.streams.note_blocked_since(progress.at, now);
        }
        self.blocked = match self.blocked {
            _ if !is_blocked => None,
            Some(progress) if bytes == 0 => Some(progress),
            _ => Some(Progress::new(now, budget)),
        };
        self.recount();
        self.outbox.drain_advanced()
    }

    pub fn handle_fed(&mut self, id: i32, piece: io::Result<(Parts, Feed)>) -> Result<(), Broken> {
        let fed = self.streams.handle_fed(&mut self.outbox, id, piece);
        self.recount();
        fed
    }

    pub fn poll_demand(&mut self, is_contended: bool, now: Instant) -> Option<Demand> {
        self.streams.poll_demand(&self.outbox, is_contended, now)
    }

    pub fn wants_to_write(&self) -> bool {
        self.outbox.is_ready()
    }

    pub fn poll_transmit(&mut self) -> Option<&mut SendQueue> {
        self.outbox.poll_transmit()
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        let has_acks = self.queued_acks().count > 0;
        let check = if has_acks { self.blocked.map(|p| p.next_check()) } else { None };
        let limit = self.time_limit().map(|(since, limit)| later(since, limit));
        [limit, check, self.early_deadline(), self.streams.poll_deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn handle_deadline(&mut self, now: Instant) -> Option<Expiry> {
        self.streams.pass_over_stuck(&mut self.outbox, now);
        if self.early_deadline().is_some_and(|deadline| deadline <= now) {
            self.handle_peer_logged_in(now);
        }
        let has_acks = self.queued_acks().count > 0;
        if self
            .blocked
            .as_mut()
            .is_some_and(|p| has_acks && p.must_give_way(now, &self.context.budget))
        {
            return Some(Expiry::Stalled(STALL_UNDER_SHORTAGE));
        }
        let (_, limit) = self.time_limit().filter(|&(since, limit)| later(since, limit) <= now)?;
        let is_login = self.is_established && self.login.is_under_way();
        Some(if is_login { Expiry::Login(limit) } else { Expiry::Stalled(limit) })
    }

    pub fn retain_requests(&mut self, is_open: impl Fn(i32) -> bool) {
        if let Some((_, kept_back)) = &mut self.early {
            kept_back.retain(|&(id, _)| is_open(id));
        }
        self.outbox.withdraw_requests(|id| {
            if !is_open(id) {
                self.streams.remove(id);
            }
            !is_open(id)
        });
        self.recount();
    }

    pub fn trim(&mut self) {
        if self.is_empty() {
            self.outbox.trim();
            self.kept.resize(0);
        }
    }

    /// Brings the permits in line with the outbox.
    fn recount(&mut self) {
        self.replies.resize(self.queued_acks().weight);
        if self.is_empty() {
            self.kept.resize(self.outbox.capacity());
            if self.context.budget.connections.is_half_full() {
                self.trim();
            }
        }
    }

    /// The size of `body` has been checked.
    fn send_data(&mut self, envelope: Envelope, body: Body, weight: usize, now: Instant) {
        if self.login.is_unused() {
            let hello = SecurityMessage { connection_id: self.login_id(), token: Vec::new() };
            self.login = ClientLogin::SaidHello { message_id: self.send_token(&hello) };
            self.stage_began = now;
        }
        let size = body.len() as usize;
        let (parts, feed) = body.into_start();
        self.outbox.push_start(envelope, size, parts, weight);
        if let Some(feed) = feed {
            self.streams.insert(envelope, feed);
        }
        self.context.counters().messages_sent += 1;
    }

    /// Since when it has waited for the peer, and how long it may.
    fn time_limit(&self) -> Option<(Instant, Duration)> {
        if !self.is_established || self.login.is_under_way() {
            return Some((self.stage_began, self.context.config.connect_timeout));
        }
        self.blocked.map(|progress| (progress.at, self.context.config.stall_timeout))
    }

    fn early_deadline(&self) -> Option<Instant> {
        let keeps_some = self.early.as_ref().is_some_and(|(_, kept_back)| !kept_back.is_empty());
        (keeps_some && !self.login.is_under_way())
            .then(|| self.stage_began + PATIENCE_FOR_PEER_LOGIN)
    }
}

fn another_protocol() -> Fault {
    Fault::peer("it wrote back on our socket, so it speaks another protocol")
}
