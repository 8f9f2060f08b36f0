//! The direction of a connection that we write: our requests and our acks to one peer.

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
use crate::wire::link::Frame;
use crate::wire::sasl::{Secret, SecurityMessage};
use crate::wire::{BUSY, Dialect, Envelope, Framing, Outbox, Parts, QueuedAcks};

/// Spark 1.0 and 1.1 block one of 20 threads for each ack that waits for their own login, and need
/// a free one to finish it. So until a peer has logged in, it gets only this many requests.
const REQUESTS_BEFORE_PEER_LOGIN: usize = 8;
/// Any peer whose first answers are slow gets the others after this long.
const PATIENCE_FOR_PEER_LOGIN: Duration = Duration::from_secs(2);

pub(in crate::net) struct SendingConnection {
    context: Rc<Context>,
    link: Link,
    peer: ConnectionManagerId,
    outbox: Outbox,
    streams: Streams,
    login: ClientLogin,
    /// Until the peer has logged in: how many requests it has had, and those that are kept back.
    early: Option<(usize, Vec<(i32, Body)>)>,
    /// The requests that only a link can carry, while there is none.
    awaiting_link: Vec<(i32, Body)>,
    /// Answers to the peer's own login. Nothing may follow our offer of TLS until that is answered.
    kept_tokens: Option<Vec<SecurityMessage>>,
    /// Whether the peer has sent a frame or a token, after which it is too late to ask for TLS.
    has_heard: bool,
    /// Whether we have yet to tell the peer that it may send files unread, and whether it has told us so.
    allows_unread: bool,
    may_send_unread: bool,
    is_established: bool,
    /// When it was dialled, connected, or began or ended its login.
    stage_began: Instant,
    /// Present while the socket takes no more.
    blocked: Option<Progress>,
    has_carried_acks: bool,
    /// Present while acks go at the pace of their sinks.
    paced: Option<Progress>,
    /// The weight of its queued acks.
    replies: Permit,
    /// The capacity that its outbox keeps between writes.
    kept: Permit,
}

pub(in crate::net) enum Expiry {
    Login(Duration),
    Fault(Fault),
}

impl SendingConnection {
    pub fn dialled(context: Rc<Context>, link: Link, dialect: Dialect, now: Instant) -> Self {
        let Context { config, budget, .. } = &*context;
        let has_secret = config.secret.is_some();
        let mut outbox =
            Outbox::new(dialect, SocketAddr::new(link.from.ip(), config.listen.port()));
        outbox.hold(has_secret);
        Self {
            link,
            peer: link.to.into(),
            outbox,
            streams: Streams::new(budget.read_ahead.clone()),
            login: if has_secret { ClientLogin::Unused } else { ClientLogin::Done },
            early: has_secret.then(Default::default),
            awaiting_link: Vec::new(),
            kept_tokens: None,
            has_heard: false,
            allows_unread: false,
            may_send_unread: false,
            is_established: false,
            stage_began: now,
            blocked: None,
            has_carried_acks: false,
            paced: None,
            replies: budget.replies.take(0),
            kept: budget.connections.take(0),

            context,
        }
    }

    /// The way back on a link that `peer` has dialled. Its one login proves both sides.
    pub fn on_accepted(
        context: Rc<Context>,
        link: Link,
        peer: ConnectionManagerId,
        now: Instant,
    ) -> Self {
        let back = Link { from: link.to, to: link.from };
        let mut connection = Self {
            peer,
            login: ClientLogin::Done,
            ..Self::dialled(context, back, Dialect::V1_1, now)
        };
        connection.handle_connected(now);
        connection.handle_secured(now);
        connection
    }

    pub fn peer(&self) -> ConnectionManagerId {
        self.peer
    }

    pub fn has_offered(&self) -> bool {
        matches!(self.outbox.framing(), Framing::Offered { .. })
    }

    pub fn may_send_unread(&self) -> bool {
        self.may_send_unread
    }

    pub fn allow_unread(&mut self) {
        self.allows_unread = true;
    }

    pub fn has_offered_tls(&self) -> bool {
        self.kept_tokens.is_some()
    }

    pub fn is_link(&self) -> bool {
        self.outbox.framing() == Framing::Linked
    }

    pub fn offer_link(&mut self) {
        self.outbox
            .set_framing(Framing::Offered { encrypts: self.context.encryptor.is_possible() });
    }

    pub fn withdraw_offer(&mut self) {
        self.outbox.set_framing(Framing::Plain);
        self.release_tokens();
    }

    pub fn begin_encrypting(&mut self, now: Instant) {
        (self.login, self.stage_began) = (ClientLogin::Encrypting, now);
        self.outbox.hold(true);
    }

    pub fn handle_secured(&mut self, now: Instant) {
        self.login = ClientLogin::Done;
        self.outbox.hold(false);
        self.handle_offer_taken(now);
        self.release_tokens();
    }

    pub fn handle_offer_taken(&mut self, now: Instant) {
        self.outbox.set_framing(Framing::Linked);
        self.handle_peer_logged_in(now);
        for (id, body) in std::mem::take(&mut self.awaiting_link) {
            self.send_request(id, body, now);
        }
    }

    /// A request that has turned out not to be one for this peer, with its size.
    pub fn poll_unsendable(&mut self) -> Option<(i32, u64)> {
        let is_plain = self.outbox.framing() == Framing::Plain;
        self.awaiting_link.pop_if(|_| is_plain).map(|(id, body)| (id, body.len()))
    }

    pub fn send_frame(&mut self, frame: Frame) {
        self.allow_unread_once();
        self.outbox.push_frame(frame);
    }

    pub fn handle_frame(&mut self, frame: Frame, now: Instant) {
        match frame {
            Frame::Window { id, limit } => self.outbox.grant(id, limit),
            Frame::Stop { id } => self.abandon(id),
            Frame::Unread => self.may_send_unread = self.context.config.tap.is_none(),
            Frame::Encrypt if !self.has_heard => self.login = ClientLogin::AskedToEncrypt,
            Frame::Encrypt
            | Frame::Working { .. }
            | Frame::Ping
            | Frame::Reset { .. }
            | Frame::Length { .. } => {}
        }
        self.has_heard = true;
        self.watch_paced_acks(now);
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
        if body.needs_link() && !self.is_link() {
            return self.awaiting_link.push((id, body));
        }
        self.allow_unread_once();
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
        if let Some(kept) = &mut self.kept_tokens {
            kept.push(message.clone());
        } else {
            self.outbox.push(Envelope::security(id), [message.encode()]);
            self.context.counters().messages_sent += 1;
        }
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
        is_to_self: bool,
        now: Instant,
    ) -> Result<(), LoginFailure> {
        self.release_tokens();
        // A node that sends to itself does meet its own nonce.
        let is_own = |nonce: &str| nonce.starts_with(&self.context.nonce_prefix) && !is_to_self;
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
        self.watch_paced_acks(now);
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

    pub fn needs_windows(&self) -> bool {
        self.outbox.needs_windows()
    }

    pub fn queued_requests(&self) -> impl Iterator<Item = i32> {
        self.outbox.queued_requests()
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
        [
            limit,
            check,
            self.paced.map(|p| p.next_check()),
            self.early_deadline(),
            self.streams.poll_deadline(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub fn handle_deadline(&mut self, now: Instant) -> Result<(), Expiry> {
        self.streams.pass_over_stuck(&mut self.outbox, now);
        self.check_paced_acks(now);
        if self.early_deadline().is_some_and(|deadline| deadline <= now) {
            self.handle_peer_logged_in(now);
        }
        let has_acks = self.queued_acks().count > 0;
        if self
            .blocked
            .as_mut()
            .is_some_and(|p| has_acks && p.must_give_way(now, &self.context.budget))
        {
            return Err(Expiry::Fault(Fault::stalled(STALL_UNDER_SHORTAGE)));
        }
        match self.time_limit().filter(|&(since, limit)| later(since, limit) <= now) {
            None => Ok(()),
            Some((_, limit)) if self.is_established && self.login.is_under_way() => {
                Err(Expiry::Login(limit))
            }
            Some((_, limit)) => Err(Expiry::Fault(Fault::stalled(limit))),
        }
    }

    pub fn retain_requests(&mut self, is_open: impl Fn(i32) -> bool) {
        if let Some((_, kept_back)) = &mut self.early {
            kept_back.retain(|&(id, _)| is_open(id));
        }
        self.awaiting_link.retain(|&(id, _)| is_open(id));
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

    fn allow_unread_once(&mut self) {
        if self.allows_unread && self.is_link() && !self.login.is_under_way() {
            self.allows_unread = false;
            self.outbox.push_frame(Frame::Unread);
        }
    }

    /// The peer has answered our offer.
    fn release_tokens(&mut self) {
        self.has_heard = true;
        for token in self.kept_tokens.take().unwrap_or_default() {
            self.send_token(&token);
        }
    }

    fn abandon(&mut self, id: i32) {
        self.outbox.abandon(id);
        self.streams.remove(id);
        self.recount();
    }

    fn watch_paced_acks(&mut self, now: Instant) {
        if self.paced.is_none() && self.outbox.has_paced_acks() {
            self.paced = Some(Progress::new(now, &self.context.budget));
        }
    }

    /// An ack whose sink has paused keeps its block in memory only until others lack that memory.
    fn check_paced_acks(&mut self, now: Instant) {
        let Some(mut paced) = self.paced.take_if(|paced| paced.next_check() <= now) else { return };
        let idle = self.outbox.idle_acks();
        if paced.must_give_way(now, &self.context.budget) {
            for ack in idle {
                self.abandon(ack.id);
                let text = format!("{BUSY}the answer stood still while memory was short");
                self.send_ack(
                    Envelope::error_ack(self.context.next_id(), ack.ack_id),
                    text.into(),
                    now,
                );
            }
        }
        self.watch_paced_acks(now);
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
            self.kept_tokens =
                (self.outbox.framing() == Framing::Offered { encrypts: true }).then(Vec::new);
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
