//! Queueing messages on sending connections, and writing them.

use super::{Endpoint, Key, Sockets};
use crate::net::Body;
use crate::wire::Envelope;

/// What a queued message costs beyond its body.
pub(super) const MESSAGE_OVERHEAD: usize = 256;

impl<S: Sockets> Endpoint<S> {
    /// The size of `body` has been checked.
    pub(super) fn enqueue(&mut self, key: Key, envelope: Envelope, body: Body) {
        if !envelope.security {
            self.begin_login(key);
        }
        let Some(connection) = self.sending.get_mut(key) else { return };
        let size = body.len() as usize;
        let (parts, feed) = body.into_start();
        connection.outbox.push_start(envelope, size, parts);
        if feed.is_some() {
            connection.feeds.insert(envelope.id, (envelope, feed));
        }
        if envelope.is_ack() {
            connection.has_carried_acks = true;
            connection.reply_bytes += size + MESSAGE_OVERHEAD;
            self.usage.reply_bytes += size + MESSAGE_OVERHEAD;
        }
        self.stats.messages_sent += 1;
        self.schedule_write(key);
    }

    /// An idle socket gives no new event, so whoever queues something schedules the write.
    pub(super) fn schedule_write(&mut self, key: Key) {
        if let Some(connection) =
            self.sending.get_mut(key).filter(|connection| !connection.is_scheduled)
        {
            connection.is_scheduled = true;
            self.writable.push(key);
        }
    }

    pub(super) fn write(&mut self, key: Key) {
        let Some(connection) = self.sending.get_mut(key) else { return };
        connection.is_scheduled = false;
        let was_blocked = connection.outbox.is_mid_write();
        let (written, has_more) = match connection.write() {
            Ok(outcome) => outcome,
            Err(cause) => return self.lose_sending(key, cause),
        };
        let is_waiting = connection.outbox.is_mid_write();
        if written > 0 || (is_waiting && !was_blocked) {
            connection.last_progress = self.now;
        }
        self.stats.bytes_sent += written as u64;
        for id in connection.outbox.drain_advanced() {
            self.pending.entry(id).and_modify(|pending| pending.note_progress(self.now));
        }
        let (acks, ack_bytes) = connection.outbox.queued_acks();
        let reply_bytes = ack_bytes + acks * MESSAGE_OVERHEAD;
        self.usage.reply_bytes -=
            std::mem::replace(&mut connection.reply_bytes, reply_bytes) - reply_bytes;

        let peer = connection.peer;
        if is_waiting {
            self.arm(self.after(self.shared.config.stall_timeout));
        }
        if has_more {
            self.schedule_write(key);
        }
        self.read_ahead(key);
        self.wake_hungry();
        self.serve(peer);
    }
}
