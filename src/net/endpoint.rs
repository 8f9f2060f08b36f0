//! Spark's NIO protocol on the reactor: which part hears of each command and event.
//!
//! Each of those concerns a peer, which is then [reviewed](Endpoint::review). So a part that makes
//! room or changes its mind has nobody to wake.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use log::warn;

use super::admission::over_budget;
use super::body::Feed;
use super::calls::Calls;
use super::command::{Command, Outbound, Shared};
use super::context::Context;
use super::identity::Identity;
use super::pairing::{Loss, Peers};
use super::read_ahead::ReadAhead;
use super::route::Route;
use super::server::Server;
use super::session::{Arrived, Connection, Expiry, Fault, Intake, PARTIAL_MESSAGE_OVERHEAD};
use super::{
    AckUse, Body, ConnectionManagerId, MessageSender, NetError, NetStats, login, shedding,
};
use crate::reactor::{Connections, Dialler, Event, Key, Protocol, Timers, Transport, later};
use crate::threads::Job;
use crate::wire::{Envelope, MAX_MESSAGE_SIZE, MessageIds, Parts};

const TRIM_WHEN_IDLE_FOR: Duration = Duration::from_secs(2);
const PATIENCE_AT_SHUTDOWN: Duration = Duration::from_millis(500);

pub(super) struct Endpoint {
    context: Rc<Context>,
    shared: Arc<Shared>,
    peers: Peers,
    calls: Calls,
    server: Server,
    read_ahead: ReadAhead,
    timers: Timers<Job>,
    to_review: VecDeque<Route>,
    /// Kept between reads for its capacity.
    arrived: Vec<Arrived>,
    /// When to free spare buffers, unless there is traffic first.
    trim_at: Option<Instant>,
    /// Set by shutdown: when to stop even if acks are still due.
    stop_at: Option<Instant>,
}

impl Protocol for Endpoint {
    type Session = Connection;
    type Command = Command;

    fn connections(&mut self) -> &mut Connections<Connection> {
        self.peers.connections()
    }

    fn handle_accepted(&mut self, transport: Box<dyn Transport>) {
        self.peers.accept(transport);
    }

    fn handle_event(&mut self, key: Key, event: Event<'_>) {
        let now = self.peers.now();
        self.trim_at = Some(now + TRIM_WHEN_IDLE_FOR);
        let Some(connection) = self.peers.connections().get_mut(key) else { return };
        let outcome = match event {
            Event::Connected => {
                connection
                    .sending_mut()
                    .into_iter()
                    .for_each(|sending| sending.handle_connected(now));
                Ok(())
            }
            Event::Secured => {
                connection.handle_secured(now);
                Ok(())
            }
            Event::Sent { bytes, is_blocked } => {
                let advanced = connection.handle_sent(bytes, is_blocked, now);
                advanced.for_each(|id| self.calls.note_progress(id, now));
                Ok(())
            }
            Event::Received { direct, scratch } => self.handle_received(key, direct, scratch),
            Event::Deadline => self.handle_deadline(key),
            Event::Ended(cause) => Err(Fault::of_transport(cause)),
        };
        if let Err(fault) = outcome {
            self.peers.lose(key, fault);
        }
        self.peers.route_of(key).inspect(|&peer| self.mark(peer));
        self.review_all();
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Send(request) => self.send(request),
            Command::Answer(ticket, answer) => {
                self.mark(ticket.peer);
                self.server.redeem(&mut self.peers, ticket, answer);
            }
            Command::Working(peer, id, is_working) => {
                self.mark(peer);
                self.server.admission.set_working(peer, id, is_working);
            }
            Command::Handled(running) => {
                self.mark(running.peer);
                self.server.admission.handle_returned(running);
            }
            Command::Fed { connection, message_id, piece } => {
                self.handle_fed(connection, message_id, piece);
            }
            Command::AckWritten(id, written) => {
                let outcome = written.map_err(|cause| NetError::Sink(cause.into()));
                self.calls.settle(id, outcome.map(|()| Bytes::new()));
            }
            Command::Nudge(peer) => self.mark(peer),
            Command::DropCancelled => {
                if self.calls.fail_cancelled() {
                    self.release_payloads();
                }
            }
            Command::SetHandler(handler) => self.server.set_handler(handler),
            Command::SetDialect(peer, dialect) => self.peers.set_dialect(peer, dialect),
            Command::After(delay, job) => {
                self.timers.set(later(self.peers.now(), delay), job);
            }
            Command::PublishStats(published) => {
                self.publish_stats();
                published.settle(Ok(()));
            }
            Command::Shutdown => self.begin_shutdown(),
        }
        self.take_losses();
    }

    fn poll(&mut self) {
        let now = self.peers.now();
        while let Some(job) = self.timers.pop_due(now) {
            job();
        }
        if self.calls.is_due(now) {
            self.expire_calls();
        }
        while let Some(peer) = self.server.admission.poll_alarm(now) {
            self.mark(peer);
        }
        if self.trim_at.take_if(|at| *at <= now).is_some() {
            self.context.pool.trim();
            self.calls.trim();
            self.peers.for_each_connection(|_, connection| connection.trim());
        }
        self.review_all();
        self.calls.release_gate();
    }

    fn poll_deadline(&self) -> Option<Instant> {
        let parts = [self.calls.poll_deadline(), self.server.admission.poll_deadline()];
        [self.timers.next_due(), self.trim_at, self.stop_at]
            .into_iter()
            .chain(parts)
            .flatten()
            .min()
    }

    /// Whether shutdown has begun, and the acks that were due have gone or had their time.
    fn is_finished(&self) -> bool {
        self.stop_at.is_some_and(|stop_at| {
            let is_writing = self.peers.all_sending().any(|(_, c)| c.queued_acks().count > 0);
            stop_at <= self.peers.now() || !(is_writing || self.server.admission.is_any_running())
        })
    }
}

impl Endpoint {
    pub fn new(shared: Arc<Shared>, dialler: Dialler, ids: MessageIds, now: Instant) -> Self {
        let mailbox = Arc::clone(&shared.mailbox);
        let nudge = Arc::new(move |peer| mailbox.send(Command::Nudge(peer)));
        let (budget, pool) = (Arc::clone(&shared.budget), Arc::clone(&shared.pool));
        let context = Rc::new(Context::new(
            shared.config.clone(),
            Arc::clone(&shared.encryptor),
            budget,
            pool,
            ids,
            nudge,
        ));
        Self {
            peers: Peers::new(
                Rc::clone(&context),
                Connections::new(dialler, shared.config.tap.clone(), now),
            ),
            calls: Calls::new(Rc::clone(&context), Arc::clone(&shared)),
            server: Server::new(Rc::clone(&context), Arc::clone(&shared)),
            read_ahead: ReadAhead::new(Arc::clone(&shared)),
            timers: Timers::new(),
            to_review: VecDeque::new(),
            arrived: Vec::new(),
            trim_at: None,
            stop_at: None,
            context,
            shared,
        }
    }

    pub fn stats(&self) -> NetStats {
        let [peers, sending_connections, receiving_connections] = self.peers.counts();
        let budget = &self.context.budget;
        NetStats {
            sending_connections,
            receiving_connections,
            peers,
            pending_requests: self.calls.len(),
            partial_messages: budget.partial_messages.used() / PARTIAL_MESSAGE_OVERHEAD,
            transit_bytes: budget.requests.used(),
            queued_reply_bytes: self.peers.all_sending().map(|(_, c)| c.queued_acks().bytes).sum(),
            pooled_bytes: self.context.pool.bytes(),
            ..*self.context.counters()
        }
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn parts(&self) -> (&Context, &Peers, &Server) {
        (&self.context, &self.peers, &self.server)
    }

    fn send(&mut self, request: Outbound) {
        let (peer, now) = (request.peer, self.peers.now());
        self.mark(peer.into());
        let is_cancelled = request.is_cancelled.as_ref().is_some_and(|flag| flag.load(Relaxed));
        let (id, body) = self.calls.open(request, now);
        if self.stop_at.is_some() {
            return self.calls.settle(id, Err(NetError::Shutdown));
        } else if is_cancelled {
            return self.calls.settle(id, Err(NetError::Cancelled));
        }
        match self.peers.connection_to(peer) {
            Ok(connection) => {
                let must_ask = body.needs_link() && connection.has_offered();
                connection.send_request(id, body, now);
                // Any peer acks an empty message, and where that ack comes shows whether there is a link.
                if must_ask {
                    let sender = MessageSender::new(Arc::clone(&self.shared)).for_follow_ups();
                    sender.send_then(peer, Body::default(), AckUse::Incidental, |_, _| {});
                }
            }
            Err(cause) => {
                self.calls.settle(id, Err(NetError::Connect { peer, cause: cause.into() }));
            }
        }
    }

    fn handle_fed(&mut self, key: Key, message_id: i32, piece: io::Result<(Parts, Feed)>) {
        // The read has used the pool, which must be trimmed even if nothing is written after all.
        self.trim_at = Some(self.peers.now() + TRIM_WHEN_IDLE_FOR);
        let route = self.peers.route_of(key);
        let Some((peer, connection)) = route.zip(self.peers.sending_mut(key)) else { return };
        let fed = connection.handle_fed(message_id, piece);
        self.mark(peer);
        let Err(broken) = fed else { return };
        if broken.envelope.is_ack() {
            let refusal = broken.cause.into();
            return self.server.answer(&mut self.peers, peer, broken.envelope.ack_id, Err(refusal));
        }
        self.calls.settle(message_id, Err(NetError::Body(broken.cause.into())));
        if broken.is_held_by_peer {
            self.peers.lose(key, Fault::Ours("another message could not be read"));
        }
    }

    fn handle_received(&mut self, key: Key, direct: usize, scratch: &[u8]) -> Result<(), Fault> {
        let now = self.peers.now();
        let Some(connection) = self.peers.connections().get_mut(key) else { return Ok(()) };
        let open_spool = &|start: &[u8], size| self.server.open_spool(start, size);
        let intake =
            Intake { now, key, calls: &mut self.calls, open_spool, arrived: &mut self.arrived };
        // What arrived before an error counts all the same.
        let outcome = connection.handle_received(direct, scratch, intake);
        self.take_arrived(key)?;
        outcome?;
        login::encrypt_if_asked(&mut self.peers, key);
        if self.context.budget.requests.is_half_full() {
            self.context.pool.shrink_to_fit();
        }
        for (key, id) in shedding::excess_after_read(&self.context, &self.peers, key) {
            if let Some(connection) = self.peers.receiving_mut(key) {
                connection.refuse_as_busy(
                    id,
                    &over_budget(&self.context.budget),
                    &mut self.arrived,
                );
            }
            self.take_arrived(key)?;
        }
        shedding::limit_unfinished(&self.context, &mut self.peers);
        Ok(())
    }

    fn handle_deadline(&mut self, key: Key) -> Result<(), Fault> {
        let (owes_us, now) = (self.owes_us(key), self.peers.now());
        let Some(connection) = self.peers.connections().get_mut(key) else { return Ok(()) };
        let outcome = connection.handle_deadline(owes_us, now, &mut self.arrived);
        self.take_arrived(key)?;
        match (outcome, self.peers.route_of(key)) {
            (Err(Expiry::Fault(fault)), _) => return Err(fault),
            (Err(Expiry::Login(after)), Some(Route::Node(peer))) => {
                self.peers.fail_sending_to(peer, self.peers.explain_timeout(peer, after));
            }
            _ => {}
        }
        Ok(())
    }

    fn expire_calls(&mut self) {
        let now = self.peers.now();
        let queued = self
            .peers
            .all_sending()
            .filter(|(_, c)| c.is_link())
            .flat_map(|(_, c)| c.queued_requests());
        let waiting = self
            .peers
            .all_receiving()
            .filter(|(_, c)| c.is_link())
            .flat_map(|(_, c)| c.waiting_acks());
        queued.chain(waiting).for_each(|id| self.calls.excuse(id, now));
        if self.calls.expire(
            now,
            |peer| self.peers.heard_at(peer),
            |peer, after| self.peers.explain_timeout(peer, after),
        ) {
            self.release_payloads();
        }
    }

    /// Acts on what the connection `key` has brought, in order.
    fn take_arrived(&mut self, key: Key) -> Result<(), Fault> {
        let from = self.peers.receiving(key).and_then(|connection| connection.identity());
        let Some((from, peer)) = from.zip(self.peers.route_of(key)) else { return Ok(()) };
        self.mark(peer);
        let mut arrived = std::mem::take(&mut self.arrived);
        let outcome =
            arrived.drain(..).try_for_each(|arrived| self.dispatch(key, from, peer, arrived));
        self.arrived = arrived;
        outcome
    }

    fn dispatch(
        &mut self,
        key: Key,
        from: Identity,
        peer: Route,
        arrived: Arrived,
    ) -> Result<(), Fault> {
        let Self { peers, calls, server, .. } = self;
        if let Arrived::Ack(Envelope { ack_id: id, .. }, _) | Arrived::SpooledAck(id, ..) = arrived
            && peers.sending(key).is_none()
            && let Some(asked) = calls.peer_of(id)
        {
            peers.withdraw_offer(asked);
        }
        match arrived {
            Arrived::FirstHeader(_) | Arrived::Login(..) | Arrived::BeforeLogin(_)
                if peers.receiving(key).is_some_and(|c| c.needs_tls()) =>
            {
                login::ask_for_tls(peers, key)?;
            }
            Arrived::FirstHeader(dialect) => {
                let is_idle = !calls.is_owed_by(from.peer) && server.admission.forget_if_idle(peer);
                peers.pair(key, from, dialect, is_idle);
            }
            Arrived::Login(id, body) => match &self.context.config.secret {
                Some(secret) => login::handle_message(peers, key, from, secret, &body)?,
                None => {
                    warn!("{} wants to log in, but this node has no secret", from.peer);
                    let can_say_so = peers.way_back_to(peer).0.has_error_acks();
                    let answer = if can_say_so {
                        Err("this node has no secret".into())
                    } else {
                        Ok(Body::default())
                    };
                    server.answer(peers, peer, id, answer);
                }
            },
            Arrived::BeforeLogin(envelope) => {
                login::handle_data_before_login(peers, key, from, envelope);
            }
            Arrived::Request(id, body) => server.handle_request(peers, peer, from.peer, id, body),
            Arrived::SpooledRequest(id, spooler, last) => {
                server.finish_spool(peer, id, spooler, last);
            }
            Arrived::RefusedRequest(id, refusal) => {
                server.answer(peers, peer, id, Err(refusal));
            }
            Arrived::Ack(envelope, body) => calls.finish_ack(envelope, body, peers.now()),
            Arrived::SpooledAck(id, spooler, last) => calls.finish_writing(id, spooler, last),
            Arrived::RefusedAck(id, error) => calls.settle(id, Err(error)),
        }
        Ok(())
    }

    fn mark(&mut self, peer: Route) {
        if self.to_review.back() != Some(&peer) {
            self.to_review.push_back(peer);
        }
    }

    fn take_losses(&mut self) {
        while let Some((peer, loss)) = self.peers.poll_loss() {
            self.mark(peer);
            match loss {
                Loss::Calls(error, grace) => {
                    let by = self.peers.now() + grace;
                    peer.node().inspect(|&id| self.calls.fail_by(id, &error, by));
                }
                Loss::Answers => self.server.admission.stop_serving(peer),
                Loss::Nothing => {}
            }
        }
    }

    fn review_all(&mut self) {
        loop {
            self.take_losses();
            let next = (self.server.admission.poll_starved())
                .or_else(|| self.read_ahead.poll_starved())
                .or_else(|| self.to_review.pop_front())
                .or_else(|| self.calls.poll_cleared().map(Route::Node));
            let Some(peer) = next else { return };
            self.review(peer);
        }
    }

    /// Brings all that depends on the state of `peer` up to date.
    fn review(&mut self, peer: Route) {
        let now = self.peers.now();
        self.server.start_waiting(&mut self.peers, peer);
        self.read_ahead.start_reads(&mut self.peers, peer);
        if let Route::Node(id) = peer {
            self.fail_unsendable(id);
        }
        let mut keys = peer.node().map(|id| self.peers.receiving_keys(id)).unwrap_or_default();
        keys.extend(self.peers.sending_key(peer));
        for &key in &keys {
            let (owes_us, must_pause) = (self.owes_us(key), self.must_pause(key));
            let Some(connection) = self.peers.connections().get_mut(key) else { continue };
            connection.update_link(owes_us, now);
            if let Some(receiving) = connection.receiving_mut()
                && receiving.is_paused() != must_pause
            {
                receiving.set_paused(must_pause, now);
            }
        }
        // Closing is dialect 1.0's only way to say that a request failed.
        if self.server.admission.is_due_to_close(peer, now)
            && self.peers.sending_to(peer).is_none_or(|c| c.is_established() && c.is_empty())
        {
            self.server.admission.stop_serving(peer);
            for key in keys.into_iter().rev() {
                self.peers.lose(key, Fault::Ours("one of its requests failed"));
            }
        }
        if self.server.admission.forget_if_idle(peer)
            && let Route::Node(id) = peer
            && !self.calls.is_owed_by(id)
        {
            self.peers.forget_if_unconnected(id);
        }
    }

    fn fail_unsendable(&mut self, peer: ConnectionManagerId) {
        while let Some(key) = self.peers.sending_key(peer)
            && let Some((id, size)) = self.peers.sending_mut(key).and_then(|c| c.poll_unsendable())
        {
            let error = match MAX_MESSAGE_SIZE {
                limit if size > limit as u64 => NetError::TooLarge { size, limit },
                _ => NetError::NoLink { peer },
            };
            self.calls.settle(id, Err(error));
        }
    }

    /// What we wait for from the peer comes on the same socket as its requests: its acks, or on a
    /// link its windows. So while we wait for those, its excess requests are refused instead.
    fn must_pause(&self, key: Key) -> bool {
        let Some((receiving, peer)) = self.peers.receiving(key).zip(self.peers.route_of(key))
        else {
            return false;
        };
        let needs_windows = || self.peers.sending(key).is_some_and(|c| c.needs_windows());
        receiving.is_sink_behind()
            || (self.server.admission.is_behind_with(peer)
                && !self.owes_us(key)
                && !needs_windows())
    }

    /// Whether we wait for an ack or a step of our login on that connection. A peer that we have
    /// dialled with no offer answers on the connection that it has dialled, even if that is a link.
    fn owes_us(&self, key: Key) -> bool {
        let is_logging_in =
            |name| self.peers.sending_to(name).is_some_and(|c| c.login().is_under_way());
        let owes = |name| self.calls.is_owed_by(name) || is_logging_in(name);
        if self.peers.is_dialled(key) {
            return self.peers.sending(key).is_some_and(|connection| owes(connection.peer()));
        }
        let from = self.peers.receiving(key).and_then(|connection| connection.identity());
        from.into_iter()
            .flat_map(Identity::names)
            .any(|name| owes(name) && !self.peers.has_link_to(name))
    }

    /// Frees what is queued or half received for requests that nobody waits for any more.
    fn release_payloads(&mut self) {
        self.peers.for_each_connection(|key, connection| {
            connection.retain_calls(|id| self.calls.contains(id));
            self.to_review.extend(connection.route(key));
        });
    }

    fn begin_shutdown(&mut self) {
        if self.stop_at.is_none() {
            self.stop_at = Some(self.peers.now() + PATIENCE_AT_SHUTDOWN);
            self.shared.gate.close();
            self.server.admission.close();
            self.timers = Timers::new();
            self.calls.fail_all(&NetError::Shutdown);
            self.release_payloads();
        }
    }

    fn publish_stats(&self) {
        *self.shared.stats.lock() = self.stats();
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.begin_shutdown();
        self.context.pool.trim();
        self.publish_stats();
    }
}
