//! The end of connections, and of the endpoint.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use log::{Level, debug, log, warn};

use super::login::ClientLogin;
use super::{Endpoint, Key, Sockets, Stream};
use crate::net::{ConnectionManagerId, NetError};
use crate::wire::sasl::SaslError;

// Acks travel on the other socket of the pair, so they can come after the news of a loss.
const GRACE_WITH_RETURN_CONNECTION: Duration = Duration::from_millis(500);
const GRACE_WITHOUT: Duration = Duration::from_millis(100);
/// How long a close that we chose waits for handlers to answer.
const PATIENCE_AFTER_FAILURE: Duration = Duration::from_secs(5);
const PATIENCE_AT_SHUTDOWN: Duration = Duration::from_millis(500);

impl<S: Sockets> Endpoint<S> {
    pub(super) fn lose_sending(&mut self, key: Key, cause: io::Error) {
        let Some(connection) = self.sending.get(key) else { return };
        let peer = connection.peer;
        let dialled_back = self.has_dialled_back(peer);
        if !connection.is_established {
            return self.close_sending(
                key,
                &NetError::Connect { peer, cause: cause.into() },
                Duration::ZERO,
            );
        }
        // Closing is all that a server says to a wrong response.
        if matches!(connection.login, ClientLogin::Responded(_))
            && cause.kind() == io::ErrorKind::UnexpectedEof
        {
            return self.fail_login(key, SaslError::WrongSecret.into());
        }
        let can_still_ack = self.peers.get(&peer).is_some_and(|peer| !peer.receiving.is_empty());
        let error = NetError::ConnectionLost {
            peer,
            cause: cause.into(),
            dialect: self.dialect_of(peer),
            dialled_back,
        };
        self.close_sending(
            key,
            &error,
            if can_still_ack { GRACE_WITH_RETURN_CONNECTION } else { GRACE_WITHOUT },
        );
    }

    pub(super) fn close_sending(&mut self, key: Key, error: &NetError, grace: Duration) {
        let Some(connection) = self.sending.get(key) else { return };
        let peer = connection.peer;
        // A client that goes away in the middle of an answer is no news, but one that cannot be dialled is.
        let has_gone_away =
            matches!(error, NetError::ConnectionLost { cause, .. } if !is_peers_fault(cause));
        let drops_acks = connection.reply_bytes > 0 && !has_gone_away;
        // A connection that never had data of ours was there for the peer's login.
        let peer_relied_on_it =
            connection.has_carried_acks || matches!(connection.login, ClientLogin::NotStarted);
        log!(if drops_acks { Level::Warn } else { Level::Debug }, "{error}");
        self.remove_sending(key);
        self.fail_requests(peer, error, grace);
        if peer_relied_on_it {
            self.lose_acks(peer);
        }
        self.serve(peer);
    }

    pub(super) fn remove_sending(&mut self, key: Key) {
        if let Some(connection) = self.sending.remove(key) {
            self.usage.reply_bytes -= connection.reply_bytes;
            self.usage.read_ahead_bytes -= connection.read_ahead_bytes;
            self.wake_hungry();
            self.peers.entry(connection.peer).and_modify(|peer| peer.sending = None);
        }
    }

    /// Closes the peer's connections to us, or it would wait for acks that will never come.
    /// They get this turn's read, and no more: closing one later would make the peer close the
    /// connection that we have dialled since, and so on for ever.
    pub(super) fn lose_acks(&mut self, id: ConnectionManagerId) {
        self.stop_serving(id);
        for &key in self.peers.get(&id).into_iter().flat_map(|peer| &peer.receiving) {
            if let Some(connection) = self.receiving.get_mut(key) {
                connection.is_doomed = true;
            }
        }
        self.arm(self.now);
    }

    pub(super) fn lose_receiving(&mut self, key: Key, cause: io::Error) {
        let Some(connection) = self.receiving.remove(key) else { return };
        let from = connection.stream.link().from;
        if is_peers_fault(&cause) {
            self.stats.connections_rejected += 1;
            warn!("closing the connection from {from}: {cause}");
        } else {
            debug!("the connection from {from} has ended: {cause}");
        }
        self.usage.partial_messages -= connection.arrivals.len();
        self.usage.partial_bytes -= connection.arrivals.charge();
        connection.spools.iter().for_each(|&(_, slot)| self.cancel_spool(slot));

        let cause = Arc::new(cause);
        for id in connection.identity.iter().flat_map(|identity| identity.names()) {
            let Some(peer) = self.peers.get_mut(&id) else { continue };
            peer.receiving.retain(|&mut other| other != key);
            let sending = peer.sending;
            let was_last = peer.receiving.is_empty();
            // Only a connection that has logged in can have lost an ack.
            if connection.login.is_done() && !self.has_logged_in(id) {
                let grace = if sending.is_some() { GRACE_WITHOUT } else { Duration::ZERO };
                let cause = Arc::clone(&cause);
                let dialect = self.dialect_of(id);
                self.fail_requests(
                    id,
                    &NetError::ConnectionLost { peer: id, cause, dialect, dialled_back: true },
                    grace,
                );
            }
            // One that was dialled only for its login has no use now, and a stranger could keep it open.
            let is_unused = |&key: &Key| {
                self.sending.get(key).is_some_and(|c| matches!(c.login, ClientLogin::NotStarted))
            };
            if was_last && let Some(key) = sending.filter(is_unused) {
                self.remove_sending(key);
            }
            self.serve(id);
        }
    }

    /// Dialect 1.0's only way to say that a request failed.
    pub(super) fn close_once_flushed(&mut self, id: ConnectionManagerId) {
        let by = self.after(PATIENCE_AFTER_FAILURE);
        let peer = self.peers.entry(id).or_default();
        peer.closing_by.get_or_insert(by);
        if let Some(key) = peer.sending {
            self.schedule_write(key);
        }
        self.arm(by);
    }

    pub(super) fn close_if_flushed(&mut self, id: ConnectionManagerId) {
        let Some(peer) = self.peers.get(&id) else { return };
        if !peer.closing_by.is_some_and(|by| peer.unanswered == 0 || by <= self.now) {
            return;
        }
        let (sending, receiving) = (peer.sending, peer.receiving.clone());
        if sending
            .and_then(|key| self.sending.get(key))
            .is_some_and(|c| !c.is_established || !c.outbox.is_empty())
        {
            return;
        }
        let cause = || io::Error::other("we closed it, because one of its requests failed");
        self.stop_serving(id);
        if let Some(key) = sending {
            self.lose_sending(key, cause());
        }
        receiving.into_iter().for_each(|key| self.lose_receiving(key, cause()));
    }

    pub(super) fn begin_shutdown(&mut self) {
        if self.stop_at.is_none() {
            self.stop_at = Some(self.after(PATIENCE_AT_SHUTDOWN));
            self.shared.gate.close();
            self.timers.clear();
            self.fail_all_requests(&NetError::Shutdown);
            self.release_payloads();
        }
    }

    /// Whether shutdown has begun, and the acks that were due have gone or had their time.
    pub fn is_finished(&self) -> bool {
        self.stop_at.is_some_and(|stop_at| {
            let is_answering = self.peers.values().any(|peer| peer.on_workers > 0);
            let is_writing =
                self.sending.iter().any(|(_, c)| c.has_carried_acks && !c.outbox.is_empty());
            stop_at <= self.now || !(is_answering || is_writing)
        })
    }
}

fn is_peers_fault(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::InvalidData | io::ErrorKind::TimedOut)
}
