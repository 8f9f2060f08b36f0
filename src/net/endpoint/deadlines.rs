//! Time limits.
//!
//! Requests and connections carry their own deadlines, and one alarm stands for the earliest.
//! Setting a deadline costs a comparison, meeting one costs nothing, and no dead timer is left.

use std::io;
use std::time::{Duration, Instant};

use super::receiving::ReceivingConnection;
use super::sending::SendingConnection;
use super::{Endpoint, Key, Sockets};
use crate::net::NetError;

/// Each alarm scans every table, so the ones that it sets are at least this far off.
const RESOLUTION: Duration = Duration::from_millis(10);
/// How long a peer may sit on read-ahead that other peers are waiting for.
pub(super) const STALL_WHILE_OTHERS_WAIT: Duration = Duration::from_secs(2);
const TRIM_WHEN_IDLE_FOR: Duration = Duration::from_secs(2);

/// Any duration can be configured, and none overflows.
pub(super) fn later(now: Instant, delay: Duration) -> Instant {
    now + delay.min(Duration::from_secs(10 * 365 * 24 * 3600))
}

impl<S: Sockets> Endpoint<S> {
    /// When [`work`](Self::work) must be called even if nothing happens.
    pub fn next_deadline(&self) -> Option<Instant> {
        let timer = self.timers.first_key_value().map(|(&(due, _), _)| due);
        [self.alarm, timer, self.stop_at].into_iter().flatten().min()
    }

    pub(super) fn after(&self, delay: Duration) -> Instant {
        later(self.now, delay)
    }

    pub(super) fn arm(&mut self, deadline: Instant) {
        self.alarm = Some(self.alarm.map_or(deadline, |alarm| alarm.min(deadline)));
    }

    pub(super) fn arm_receiving(&mut self, key: Key) {
        if let Some(deadline) = self.receiving.get(key).and_then(|c| self.receiving_deadline(c)) {
            self.arm(deadline);
        }
    }

    pub(super) fn note_traffic(&mut self) {
        if self.last_traffic.replace(self.now).is_none() {
            self.arm(self.after(TRIM_WHEN_IDLE_FOR));
        }
    }

    pub(super) fn meet_deadlines(&mut self) {
        while let Some(timer) = self.timers.first_entry().filter(|timer| timer.key().0 <= self.now)
        {
            timer.remove()();
        }
        if self.alarm.take_if(|alarm| *alarm <= self.now).is_none() {
            return;
        }
        self.sending.keys().into_iter().for_each(|key| self.check_sending(key));
        self.receiving.keys().into_iter().for_each(|key| self.check_receiving(key));
        let closing: Vec<_> =
            self.peers.iter().filter_map(|(&id, peer)| Some((id, peer.closing_by?))).collect();
        for (id, by) in closing {
            if by <= self.now { self.serve(id) } else { self.arm(by) }
        }
        self.expire_requests();
        self.trim_if_idle();
        self.alarm = self.alarm.map(|alarm| alarm.max(self.after(RESOLUTION)));
    }

    fn sending_deadline(
        &self,
        connection: &SendingConnection<S::Stream>,
    ) -> Option<(Instant, Duration)> {
        let config = &self.shared.config;
        let limit = if !connection.is_established || connection.login.is_under_way() {
            config.connect_timeout
        } else if !connection.outbox.is_mid_write() {
            return None;
        } else if connection.read_ahead_bytes > 0 && !self.hungry.is_empty() {
            config.stall_timeout.min(STALL_WHILE_OTHERS_WAIT)
        } else {
            config.stall_timeout
        };
        Some((later(connection.last_progress, limit), limit))
    }

    fn check_sending(&mut self, key: Key) {
        self.check_early_requests(key);
        let Some(connection) = self.sending.get(key) else { return };
        let Some((deadline, after)) = self.sending_deadline(connection) else { return };
        let peer = connection.peer;
        if deadline > self.now {
            self.arm(deadline);
        } else if connection.is_established && connection.login.is_under_way() {
            let error =
                NetError::Timeout { peer, after, dialled_back: self.has_dialled_back(peer) };
            self.close_sending(key, &error, Duration::ZERO);
        } else {
            self.lose_sending(key, stalled(after));
        }
    }

    fn stall_deadline(&self, connection: &ReceivingConnection<S::Stream>) -> Option<Instant> {
        let is_due = connection.is_mid_message() && !connection.is_paused;
        is_due.then(|| later(connection.last_progress, self.shared.config.stall_timeout))
    }

    fn receiving_deadline(&self, connection: &ReceivingConnection<S::Stream>) -> Option<Instant> {
        let log_in_by = (!connection.login.is_done()).then_some(connection.log_in_by);
        [self.stall_deadline(connection), log_in_by].into_iter().flatten().min()
    }

    fn check_receiving(&mut self, key: Key) {
        let Some(connection) = self.receiving.get(key) else { return };
        let config = &self.shared.config;
        if connection.is_doomed {
            return self.lose_receiving(
                key,
                io::Error::other("we closed it, because our answers could not be sent"),
            );
        }
        if self.stall_deadline(connection).is_some_and(|deadline| deadline <= self.now) {
            // The link may be dead both ways, so the next send starts afresh.
            let peer = connection
                .identity
                .filter(|_| connection.login.is_done())
                .map(|identity| identity.peer);
            let sending = peer.and_then(|peer| self.peers.get(&peer)?.sending);
            let limit = config.stall_timeout;
            self.lose_receiving(key, stalled(limit));
            if let Some(sending) =
                sending.filter(|_| peer.is_some_and(|peer| !self.has_logged_in(peer)))
            {
                self.lose_sending(sending, stalled(limit));
            }
            return;
        }
        if !connection.login.is_done() && connection.log_in_by <= self.now {
            // A peer logs in only once it has our ack ready, however long that takes.
            if !connection.identity.is_some_and(|identity| self.owes_us(identity)) {
                return self.lose_receiving(
                    key,
                    io::Error::new(io::ErrorKind::TimedOut, "it did not log in in time"),
                );
            }
            let log_in_by = self.after(config.login_timeout);
            if let Some(connection) = self.receiving.get_mut(key) {
                connection.log_in_by = log_in_by;
            }
        }
        self.arm_receiving(key);
    }

    fn trim_if_idle(&mut self) {
        match self.last_traffic.map(|last| last + TRIM_WHEN_IDLE_FOR) {
            Some(due) if due > self.now => self.arm(due),
            _ => {
                self.last_traffic = None;
                self.pool.trim();
                self.pending.shrink_to_fit();
                self.sending.values_mut().for_each(|connection| connection.outbox.trim());
            }
        }
    }
}

fn stalled(limit: Duration) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("no progress for {limit:?}"))
}
