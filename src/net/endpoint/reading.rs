//! Accepting and reading connections.

use log::warn;

use super::arrival::{Arrived, Intake};
use super::receiving::ReceivingConnection;
use super::{Endpoint, Key, Sockets, Stream};
use crate::net::{ConnectionManagerId, Refusal};

// How much one connection may read before the others, and our own writes, get a turn.
const READS_PER_TURN: usize = 16;
const BYTES_PER_TURN: usize = 512 << 10;
const MESSAGES_PER_TURN: usize = 32;

impl<S: Sockets> Endpoint<S> {
    pub fn handle_accepted(&mut self, mut stream: S::Stream) {
        let from = stream.link().from;
        let limit = self.limits().connections;
        let Some(key) = self.receiving.next_key(limit) else {
            self.stats.connections_rejected += 1;
            return warn!(
                "closing the connection from {from}: this node is at its limit of {limit} connections"
            );
        };
        if let Err(cause) = self.sockets.watch(&mut stream, key) {
            return warn!("closing the connection from {from}: {cause}");
        }
        let log_in_by = self.after(self.shared.config.login_timeout);
        self.receiving.insert(
            key,
            ReceivingConnection::new(stream, &self.shared.config, self.now, log_in_by),
        );
        self.stats.connections_accepted += 1;
        self.arm_receiving(key);
        self.schedule_read(key);
    }

    pub(super) fn schedule_read(&mut self, key: Key) {
        if let Some(connection) =
            self.receiving.get_mut(key).filter(|connection| !connection.is_scheduled)
        {
            connection.is_scheduled = true;
            self.readable.push(key);
        }
    }

    /// No event will come for bytes that arrived during a pause, so resuming needs a read.
    pub(super) fn resume_reading(&mut self, peer: ConnectionManagerId) {
        for key in self.peers.get(&peer).map(|peer| peer.receiving.clone()).unwrap_or_default() {
            if self.receiving.get(key).is_some_and(|connection| connection.is_paused) {
                self.schedule_read(key);
            }
        }
    }

    pub(super) fn read(&mut self, key: Key) {
        let Some(connection) = self.receiving.get_mut(key) else { return };
        connection.is_scheduled = false;
        let (bytes, messages) = (self.stats.bytes_received, self.stats.messages_received);
        for _ in 0..READS_PER_TURN {
            if self.pause_if_behind(key) || !self.read_once(key) {
                return self.arm_receiving(key);
            }
            if self.stats.bytes_received - bytes >= BYTES_PER_TURN as u64
                || self.stats.messages_received - messages >= MESSAGES_PER_TURN as u64
            {
                break;
            }
        }
        self.schedule_read(key);
    }

    fn pause_if_behind(&mut self, key: Key) -> bool {
        let identity = self.receiving.get(key).and_then(|connection| connection.identity);
        let must_pause = identity.is_some_and(|identity| self.is_behind_with(identity));
        if let Some(connection) = self.receiving.get_mut(key)
            && std::mem::replace(&mut connection.is_paused, must_pause)
        {
            connection.last_progress = self.now;
        }
        must_pause
    }

    /// Returns whether the socket may have more.
    fn read_once(&mut self, key: Key) -> bool {
        let Some(connection) = self.receiving.get_mut(key) else { return false };
        let config = &self.shared.config;
        let mut arrived = std::mem::take(&mut self.arrived);
        let mut intake = Intake {
            now: self.now,
            limits: &config.limits,
            pool: &self.pool,
            is_roomy: self.usage.transit() <= config.limits.transit() / 2,
            is_logged_in: connection.login.is_done(),
            handler: self.handler.as_deref(),
            pending: &mut self.pending,
            arrived: &mut arrived,
        };
        self.usage.partial_messages -= connection.arrivals.len();
        self.usage.partial_bytes -= connection.arrivals.charge();
        let outcome = connection.read(&mut self.read_buffer, config, &mut intake);
        self.usage.partial_messages += connection.arrivals.len();
        self.usage.partial_bytes += connection.arrivals.charge();

        arrived.drain(..).for_each(|arrived| self.handle_arrived(key, arrived));
        self.arrived = arrived;
        match outcome {
            Ok(outcome) => {
                self.stats.bytes_received += outcome.bytes as u64;
                self.enforce_budget(key);
                outcome.may_have_more
            }
            Err(cause) => {
                self.lose_receiving(key, cause);
                false
            }
        }
    }

    fn handle_arrived(&mut self, key: Key, arrived: Arrived) {
        let Some(connection) = self.receiving.get(key) else { return };
        let Some(from) = connection.identity else { return };
        let is_logged_in = connection.login.is_done();
        self.stats.messages_received += u64::from(matches!(arrived, Arrived::Message(..)));
        match arrived {
            Arrived::FirstHeader(header) => self.pair(key, from, header),
            Arrived::Message(envelope, body) if envelope.security => {
                self.handle_login_message(key, from, envelope, &body);
            }
            Arrived::Message(envelope, _) | Arrived::RefusedAck(envelope, _) if !is_logged_in => {
                self.handle_before_login(key, from, envelope);
            }
            _ if !is_logged_in => {}
            Arrived::Message(envelope, body) if envelope.is_ack() => {
                self.handle_ack(key, from, envelope, Ok(body));
            }
            Arrived::Message(envelope, body) => self.handle_request(from.peer, envelope.id, body),
            Arrived::RefusedAck(envelope, error) => {
                self.handle_ack(key, from, envelope, Err(error));
            }
            Arrived::RefusedRequest(id, refusal) => self.refuse_arriving(key, id, refusal),
            Arrived::SpoolOpened(envelope, sink) => self.open_spool(key, from.peer, envelope, sink),
            Arrived::SpoolPiece { id, data, is_last } => self.spool_piece(key, id, data, is_last),
        }
    }

    /// Refuses a request before its end has come.
    pub(super) fn refuse_arriving(&mut self, key: Key, id: i32, refusal: Refusal) {
        self.stop_arriving(key, id);
        if let Some(from) =
            self.receiving.get(key).filter(|c| c.login.is_done()).and_then(|c| c.identity)
        {
            self.send_answer(from.peer, id, Err(refusal));
            self.serve(from.peer);
        }
    }

    /// Frees what has come of a message, and discards the rest.
    pub(super) fn stop_arriving(&mut self, key: Key, id: i32) {
        let Some(connection) = self.receiving.get_mut(key) else { return };
        self.usage.partial_bytes -= connection.arrivals.charge();
        connection.arrivals.discard(id);
        self.usage.partial_bytes += connection.arrivals.charge();
        if let Some(position) = connection.spools.iter().position(|&(spooled, _)| spooled == id) {
            let (_, slot) = connection.spools.swap_remove(position);
            self.cancel_spool(slot);
        }
    }
}
