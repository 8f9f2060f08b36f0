//! Reading streamed bodies on the I/O threads, a little ahead of their sockets.

use std::io;
use std::sync::Arc;

use super::deadlines::STALL_WHILE_OTHERS_WAIT;
use super::{Endpoint, Key, Sockets};
use crate::net::NetError;
use crate::net::body::{Feed, PIECE_SIZE};
use crate::net::command::Command;
use crate::net::handler::guarded_io;
use crate::wire::Parts;

impl<S: Sockets> Endpoint<S> {
    /// Reads on in each streamed message that is running low, as far as the budget allows.
    pub(super) fn read_ahead(&mut self, key: Key) {
        let budget = self.read_ahead_budget();
        let Some(connection) = self.sending.get_mut(key).filter(|c| c.is_established) else {
            return;
        };
        loop {
            let bytes = connection.outbox.read_ahead_bytes(PIECE_SIZE);
            self.usage.read_ahead_bytes += bytes;
            self.usage.read_ahead_bytes -=
                std::mem::replace(&mut connection.read_ahead_bytes, bytes);
            // One that holds some will be back when that has been read or written.
            if self.usage.read_ahead_bytes > budget || (bytes > 0 && !self.hungry.is_empty()) {
                if bytes == 0 && !connection.feeds.is_empty() && !self.hungry.contains(&key) {
                    self.hungry.push_back(key);
                    self.arm(self.after(STALL_WHILE_OTHERS_WAIT));
                }
                return;
            }
            let Some(message_id) = connection.outbox.poll_demand() else { return };
            let Some(mut feed) =
                connection.feeds.get_mut(&message_id).and_then(|(_, feed)| feed.take())
            else {
                continue;
            };
            let shared = Arc::clone(&self.shared);
            let pool = Arc::clone(&self.pool);
            self.threads.io.run(move || {
                let piece = guarded_io(|| feed.next_piece(&pool));
                shared.command(Command::Fed {
                    connection: key,
                    message_id,
                    piece: piece.map(|parts| (parts, feed)),
                });
            });
        }
    }

    pub(super) fn wake_hungry(&mut self) {
        while self.usage.read_ahead_bytes <= self.read_ahead_budget()
            && let Some(key) = self.hungry.pop_front()
        {
            self.read_ahead(key);
        }
    }

    fn read_ahead_budget(&self) -> usize {
        self.limits().transit() / 4
    }

    pub(super) fn handle_fed(
        &mut self,
        key: Key,
        message_id: i32,
        piece: io::Result<(Parts, Feed)>,
    ) {
        // The read has used the pool, which must be trimmed even if nothing is written after all.
        self.note_traffic();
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
        let peer = connection.peer;
        let had_started = connection.outbox.abandon(message_id);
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
