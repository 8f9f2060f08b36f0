//! Peers' requests, from arrival to ack.
//!
//! A request starts only when its peer's earlier acks have drained, and each peer has only a few
//! on the workers. So one that floods us, or never reads, holds up nobody but itself.

use std::sync::Arc;

use bytes::Bytes;
use log::{debug, warn};

use super::peer::{Identity, Peer};
use super::receiving::malformed;
use super::writing::MESSAGE_OVERHEAD;
use super::{Endpoint, Sockets};
use crate::net::command::{Command, Shared};
use crate::net::handler::{Ticket, guarded};
use crate::net::{Body, ConnectionManagerId, NetError, Refusal, Request, Responder};
use crate::printable;
use crate::wire::Envelope;

/// We stop reading from a peer when this much of its work is waiting.
const BACKLOG_PER_PEER: usize = 8 << 20;
/// This much is taken from any peer even when others have used the budget up.
const GUARANTEED_BACKLOG: usize = 8 << 10;
/// Up to this many queued acks, a small answer may pass the large ones.
const ACKS_WHILE_CROWDED: usize = 256;

impl<S: Sockets> Endpoint<S> {
    pub(super) fn handle_request(
        &mut self,
        sender: ConnectionManagerId,
        request_id: i32,
        body: Bytes,
    ) {
        let Some(peer) = self.peers.get(&sender).filter(|peer| self.is_serving(peer)) else {
            return;
        };
        let may_start = peer.waiting_for_room.is_empty() && self.has_room_for_acks(peer);
        let mut request =
            Request { sender, dialect: self.dialect_of(sender), body, is_crowded: !may_start };
        if (may_start
            || self.queued_acks(peer) < self.limits().queued_replies.min(ACKS_WHILE_CROWDED))
            && let Some(answer) = self.answer_on_loop(&request)
        {
            return self.send_answer(sender, request_id, answer);
        }
        request.is_crowded = false;

        let charge = request.body.len() + MESSAGE_OVERHEAD;
        let limit = self.limits().transit();
        // One that waits for its peer to read may wait long, and cannot be shed meanwhile.
        let waiting =
            if may_start { peer.backlog_bytes } else { self.usage.backlog_bytes + charge };
        let is_over = self.usage.held_bytes + charge > limit || waiting > limit / 2;
        if is_over && (peer.backlog_bytes + charge > GUARANTEED_BACKLOG || peer.unanswered > 32) {
            return self.send_answer(sender, request_id, Err(self.over_budget()));
        }
        let ticket = self.issue_ticket(sender, request_id, charge);
        let peer = self.peers.entry(sender).or_default();
        peer.backlog_bytes += charge;
        self.usage.backlog_bytes += charge;
        let queue =
            if may_start { &mut peer.waiting_for_worker } else { &mut peer.waiting_for_room };
        queue.push_back((ticket, request));
        self.start_waiting(sender);
    }

    pub(super) fn is_serving(&self, peer: &Peer) -> bool {
        peer.closing_by.is_none() && self.stop_at.is_none()
    }

    pub(super) fn issue_ticket(
        &mut self,
        id: ConnectionManagerId,
        request_id: i32,
        charge: usize,
    ) -> Ticket {
        let peer = self.peers.entry(id).or_default();
        peer.unanswered += 1;
        self.usage.held_bytes += charge;
        Ticket { peer: id, request_id, epoch: peer.epoch, charge }
    }

    /// Call this after anything that may have made room for a peer.
    pub(super) fn serve(&mut self, id: ConnectionManagerId) {
        self.start_waiting(id);
        self.resume_reading(id);
        self.close_if_flushed(id);
        self.forget_if_idle(id);
    }

    fn start_waiting(&mut self, id: ConnectionManagerId) {
        let is_ready =
            |peer: &Peer| !peer.waiting_for_worker.is_empty() || !peer.waiting_for_room.is_empty();
        while self.peers.get(&id).is_some_and(|peer| is_ready(peer) && self.has_room_for_acks(peer))
        {
            let peer = self.peers.entry(id).or_default();
            if peer.on_workers < self.shared.config.workers.max(1) * 4
                && let Some((ticket, request)) = peer.waiting_for_worker.pop_front()
            {
                peer.on_workers += 1;
                self.run_on_worker(ticket, request);
                continue;
            }
            let Some((ticket, request)) = peer.waiting_for_room.pop_front() else { return };
            match self.answer_on_loop(&request) {
                Some(answer) => {
                    self.leave_backlog(ticket);
                    self.redeem(ticket, answer);
                }
                None => self
                    .peers
                    .entry(id)
                    .or_default()
                    .waiting_for_worker
                    .push_back((ticket, request)),
            }
        }
    }

    fn answer_on_loop(&self, request: &Request) -> Option<Result<Body, Refusal>> {
        match &self.handler {
            Some(handler) => guarded(|| handler.answer_on_loop(request).transpose()).transpose(),
            // An empty ack would tell the sender of a put that its block is stored.
            None if !request.body.is_empty() => {
                Some(Err(Refusal::busy("this node does not take requests")))
            }
            None => Some(Ok(Body::default())),
        }
    }

    fn run_on_worker(&self, ticket: Ticket, request: Request) {
        /// Reports the handler's return even when it panics.
        struct Running(Arc<Shared>, Ticket);
        impl Drop for Running {
            fn drop(&mut self) {
                self.0.command(Command::Handled(self.1));
            }
        }
        let running = Running(Arc::clone(&self.shared), ticket);
        let handler = self.handler.clone();
        self.threads.workers.run(move || {
            let responder = Responder::new(Arc::clone(&running.0), ticket);
            if let Some(handler) = handler {
                handler.handle(request, responder);
            }
            drop(running);
        });
    }

    pub(super) fn handle_returned(&mut self, ticket: Ticket) {
        self.peers.entry(ticket.peer).and_modify(|peer| peer.on_workers -= 1);
        self.leave_backlog(ticket);
        self.serve(ticket.peer);
    }

    pub(super) fn handle_answer(&mut self, ticket: Ticket, answer: Result<Body, Refusal>) {
        self.redeem(ticket, answer);
        self.serve(ticket.peer);
    }

    fn leave_backlog(&mut self, ticket: Ticket) {
        self.peers.entry(ticket.peer).and_modify(|peer| peer.backlog_bytes -= ticket.charge);
        self.usage.backlog_bytes -= ticket.charge;
    }

    fn redeem(&mut self, ticket: Ticket, answer: Result<Body, Refusal>) {
        if self.release(ticket) {
            self.send_answer(ticket.peer, ticket.request_id, answer);
        }
    }

    /// Returns whether the peer is still the one that asked.
    fn release(&mut self, ticket: Ticket) -> bool {
        self.usage.held_bytes -= ticket.charge;
        let peer = self.peers.entry(ticket.peer).or_default();
        peer.unanswered -= 1;
        peer.epoch == ticket.epoch
    }

    /// Drops the requests of `id` that have not started, and the answers of those that have.
    pub(super) fn stop_serving(&mut self, id: ConnectionManagerId) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        peer.epoch += 1;
        peer.closing_by = None;
        let waiting = [
            std::mem::take(&mut peer.waiting_for_room),
            std::mem::take(&mut peer.waiting_for_worker),
        ];
        for (ticket, _) in waiting.into_iter().flatten() {
            self.leave_backlog(ticket);
            self.release(ticket);
        }
    }

    pub(super) fn send_answer(
        &mut self,
        peer: ConnectionManagerId,
        request_id: i32,
        answer: Result<Body, Refusal>,
    ) {
        let key = match self.connection_to(peer) {
            Ok(key) => key,
            Err(cause) => {
                warn!("cannot dial {peer} back: {cause}");
                return self.lose_acks(peer);
            }
        };
        let id = self.ids.issue();
        let limit = self.limits().largest_message();
        let answer = answer.and_then(|body| match body.len() {
            size if size > limit as u64 => Err(NetError::TooLarge { size, limit }.into()),
            _ => Ok(body),
        });
        let mut text = match answer {
            Ok(body) => return self.enqueue(key, Envelope::ack(id, request_id), body),
            Err(Refusal(text)) => text,
        };
        self.stats.requests_failed += 1;
        text.truncate(text.floor_char_boundary(limit));
        let cause = printable(text.lines().next().unwrap_or_default()).to_string();
        if !self.dialect_of(peer).has_error_acks() {
            warn!("closing the connections with {peer}, as dialect 1.0 has no error ack: {cause}");
            return self.close_once_flushed(peer);
        }
        debug!("request {request_id} from {peer} failed: {cause}");
        self.enqueue(key, Envelope::error_ack(id, request_id), text.into());

        // Refusals do not wait for room. A peer like us never has more requests open than this.
        let most = self.limits().queued_replies.saturating_add(self.limits().pending_requests);
        if self.peers.get(&peer).is_some_and(|peer| self.queued_acks(peer) > most) {
            self.lose_sending(key, malformed("it keeps asking, and does not read the answers"));
        }
    }

    fn queued_acks(&self, peer: &Peer) -> usize {
        peer.sending
            .and_then(|key| self.sending.get(key))
            .map_or(0, |connection| connection.outbox.queued_acks().0)
    }

    fn has_room_for_acks(&self, peer: &Peer) -> bool {
        let Some(connection) = peer.sending.and_then(|key| self.sending.get(key)) else {
            return true;
        };
        let limits = self.limits();
        let (count, _) = connection.outbox.queued_acks();
        count == 0
            || (count < limits.queued_replies
                && connection.reply_bytes < limits.queued_reply_bytes.min(limits.transit() / 4)
                && self.usage.reply_bytes < limits.transit() / 2)
    }

    /// Whether to stop reading from a peer. Acks share its socket, so while it owes us one, only
    /// our own disk is waited for, and requests past the budget are refused instead.
    pub(super) fn is_behind_with(&self, identity: Identity) -> bool {
        let Some(peer) = self.peers.get(&identity.peer) else { return false };
        let quarter = self.limits().transit() / 4;
        let has_backlog = peer.backlog_bytes > BACKLOG_PER_PEER.min(quarter)
            || (peer.backlog_bytes > 0 && self.usage.backlog_bytes > quarter);
        let has_spools = peer.spool_bytes > BACKLOG_PER_PEER.min(quarter)
            || (peer.spool_bytes > 0 && self.usage.held_bytes > quarter);
        has_spools || (has_backlog && !self.owes_us(identity))
    }
}
