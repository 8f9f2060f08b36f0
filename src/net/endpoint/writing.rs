//! Queueing messages on sending connections, and writing them.

use std::io;
use std::sync::Arc;

use super::{Endpoint, Key, Sockets};
use crate::net::body::Feed;
use crate::net::command::Command;
use crate::net::handler::guarded;
use crate::net::{Body, NetError};
use crate::wire::{Envelope, Parts};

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
        self.serve(peer);
    }

    /// Has the I/O threads read on in each streamed message that is running low.
    fn read_ahead(&mut self, key: Key) {
        let Some(connection) = self.sending.get_mut(key).filter(|c| c.is_established) else {
            return;
        };
        while let Some(message_id) = connection.outbox.poll_demand() {
            let Some(mut feed) =
                connection.feeds.get_mut(&message_id).and_then(|(_, feed)| feed.take())
            else {
                continue;
            };
            let (shared, pool) = (Arc::clone(&self.shared), Arc::clone(&self.pool));
            self.threads.io.run(move || {
                let read = guarded(|| Ok(feed.next_piece(&pool)));
                let piece = read.unwrap_or_else(|_| Err(io::Error::other("its reader panicked")));
                shared.command(Command::Fed {
                    connection: key,
                    message_id,
                    piece: piece.map(|parts| (parts, feed)),
                });
            });
        }
    }

    pub(super) fn handle_fed(
        &mut self,
        key: Key,
        message_id: i32,
        piece: io::Result<(Parts, Feed)>,
    ) {
        self.schedule_write(key);
        let Some(connection) = self.sending.get_mut(key) else { return };
        let Some((envelope, _)) = connection.feeds.remove(&message_id) else { return };
        let cause = match piece {
            Ok((parts, feed)) => {
                connection.outbox.supply(message_id, parts);
                if !feed.is_finished() {
                    connection.feeds.insert(message_id, (envelope, Some(feed)));
                }
                return;
            }
            Err(cause) => cause,
        };
        let (peer, had_started) = (connection.peer, connection.outbox.abandon(message_id));
        if envelope.is_ack() {
            return self.send_answer(peer, envelope.ack_id, Err(cause.into()));
        }
        self.settle(message_id, Err(NetError::Body(cause.into())));
        // Only the end of the connection can tell the peer to free the part that it has.
        if had_started {
            self.lose_sending(
                key,
                io::Error::other("we closed it, because another message could not be read"),
            );
        }
    }
}
