//! Our requests that wait for acks.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use log::debug;

use super::deadlines::later;
use super::peer::Identity;
use super::{Endpoint, Key, Sockets};
use crate::net::command::{Completion, Outbound};
use crate::net::sink::Sink;
use crate::net::{ConnectionManagerId, NetError};
use crate::wire::{BUSY, Envelope};

/// It holds no payload, so a request that has been written costs only this.
pub(super) struct Pending {
    pub peer: ConnectionManagerId,
    pub ack_has_begun: bool,
    /// Where its ack is to be written, until that ack begins.
    pub sink: Option<Box<dyn Write + Send>>,
    /// From then on: the connection that the ack comes on, and its message id.
    pub spooled_ack: Option<(Key, i32)>,
    size: usize,
    timeout: Duration,
    deadline: Instant,
    /// Set once a connection is lost: what to fail with, unless the ack is already on its way.
    loss: Option<Box<NetError>>,
    completion: Completion,
}

impl Pending {
    pub fn note_progress(&mut self, now: Instant) {
        self.deadline = self.deadline.max(later(now, self.timeout));
    }
}

impl<S: Sockets> Endpoint<S> {
    pub(super) fn send_request(
        &mut self,
        Outbound { peer, body, timeout, sink, completion }: Outbound,
    ) {
        let size = body.len() as usize;
        let connection = match self.stop_at {
            Some(_) => Err(NetError::Shutdown),
            None => self
                .connection_to(peer)
                .map_err(|cause| NetError::Connect { peer, cause: Arc::new(cause) }),
        };
        let key = match connection {
            Ok(key) => key,
            Err(error) => {
                self.settled.add(size);
                return completion(Err(error), &self.sender);
            }
        };
        let mut id = self.ids.issue();
        while self.pending.contains_key(&id) {
            id = self.ids.issue();
        }
        let deadline = self.after(timeout);
        self.pending.insert(
            id,
            Pending {
                peer,
                ack_has_begun: false,
                sink,
                spooled_ack: None,
                size,
                timeout,
                deadline,
                loss: None,
                completion,
            },
        );
        self.arm(deadline);
        let state = self.peers.entry(peer).or_default();
        state.owed += 1;
        if state.owed == 1 {
            self.resume_reading(peer);
        }
        self.enqueue_request(key, id, body);
    }

    pub(super) fn handle_ack(
        &mut self,
        key: Key,
        from: Identity,
        envelope: Envelope,
        body: Result<Bytes, NetError>,
    ) {
        let asked = self.pending.get(&envelope.ack_id).map(|pending| pending.peer);
        let Some(peer) = asked.filter(|&asked| from.speaks_for(asked)) else {
            debug!("{} acked message {}, which is not waiting for it", from.peer, envelope.ack_id);
            self.stats.stray_acks += 1;
            return;
        };
        let outcome = body.and_then(|body| {
            if !envelope.error {
                return Ok(body);
            }
            let text = String::from_utf8_lossy(&body);
            Err(match text.strip_prefix(BUSY) {
                Some(text) => NetError::Busy { peer, text: text.to_owned() },
                None => NetError::Remote { peer, text: text.into_owned() },
            })
        });
        let pending = self.pending.get_mut(&envelope.ack_id).filter(|_| outcome.is_ok());
        match (pending.map(|pending| (pending.sink.take(), pending.spooled_ack)), outcome) {
            (Some((Some(sink), _)), Ok(body)) => {
                self.open_spool(key, from.peer, envelope, Sink::Ack(sink));
                self.spool_piece(key, envelope.id, body, true);
            }
            // Another ack has been written in part, and this one cannot take its place.
            (Some((None, Some(_))), _) => self.stats.stray_acks += 1,
            (_, outcome) => self.settle(envelope.ack_id, outcome),
        }
    }

    pub(super) fn settle(&mut self, id: i32, outcome: Result<Bytes, NetError>) {
        if let Some(completion) = self.take_completion(id) {
            completion(outcome, &self.sender);
        }
    }

    /// The only way out of the table, which is why each promise is settled once.
    pub(super) fn take_completion(&mut self, id: i32) -> Option<Completion> {
        let pending = self.pending.remove(&id)?;
        self.settled.add(pending.size);
        if let Some((key, message_id)) = pending.spooled_ack {
            self.stop_arriving(key, message_id);
        }
        if let Some(peer) = self.peers.get_mut(&pending.peer) {
            peer.owed -= 1;
            if peer.sending.is_none() {
                self.forget_if_idle(pending.peer);
            }
        }
        Some(pending.completion)
    }

    /// Fails the requests to `peer` that have no ack within `grace`. The first cause given stands.
    pub(super) fn fail_requests(
        &mut self,
        peer: ConnectionManagerId,
        error: &NetError,
        grace: Duration,
    ) {
        if self.peers.get(&peer).is_none_or(|peer| peer.owed == 0) {
            return;
        }
        let deadline = self.after(grace);
        for pending in self.pending.values_mut().filter(|pending| pending.peer == peer) {
            pending.loss.get_or_insert_with(|| Box::new(error.clone()));
            pending.deadline = pending.deadline.min(deadline);
        }
        self.arm(deadline);
    }

    pub(super) fn fail_all_requests(&mut self, error: &NetError) {
        for id in self.pending.keys().copied().collect::<Vec<_>>() {
            self.settle(id, Err(error.clone()));
        }
    }

    pub(super) fn expire_requests(&mut self) {
        let expired = self.pending.iter().filter(|(_, pending)| pending.deadline <= self.now);
        let failures: Vec<_> = expired
            .map(|(&id, &Pending { peer, timeout, ref loss, .. })| {
                let timed_out = || NetError::Timeout {
                    peer,
                    after: timeout,
                    dialled_back: self.has_dialled_back(peer),
                };
                (id, loss.as_deref().cloned().unwrap_or_else(timed_out))
            })
            .collect();
        let any_failed = !failures.is_empty();
        for (id, error) in failures {
            self.stats.timeouts += u64::from(matches!(error, NetError::Timeout { .. }));
            self.settle(id, Err(error));
        }
        if any_failed {
            self.release_payloads();
        }
        if let Some(next) = self.pending.values().map(|pending| pending.deadline).min() {
            self.arm(next);
        }
    }

    /// Frees what is queued or half received for requests that nobody waits for any more.
    pub(super) fn release_payloads(&mut self) {
        for connection in self.sending.values_mut() {
            if let Some(early) = &mut connection.early {
                early.held.retain(|(id, _)| self.pending.contains_key(id));
            }
            connection.outbox.withdraw_requests(|id| {
                let unwanted = !self.pending.contains_key(&id);
                if unwanted {
                    connection.feeds.remove(&id);
                }
                unwanted
            });
        }
        for connection in self.receiving.values_mut() {
            connection.arrivals.discard_acks(|ack_id| !self.pending.contains_key(&ack_id));
        }
    }
}
