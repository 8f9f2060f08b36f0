//! Reading streamed bodies off the loop, a little ahead of their sockets.

use std::collections::VecDeque;
use std::sync::Arc;

use super::ConnectionManagerId;
use super::command::{Command, Shared};
use super::pairing::Peers;
use super::session::Demand;

/// Shares the budget's `read_ahead` among the peers.
pub(super) struct ReadAhead {
    shared: Arc<Shared>,
    /// The peers that hold none of it and wait for some, in the order of their turns.
    starved: VecDeque<ConnectionManagerId>,
}

impl ReadAhead {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, starved: VecDeque::new() }
    }

    /// Reads on in each message to `peer` that is running low, as far as the budget allows.
    pub fn start_reads(&mut self, peers: &mut Peers, peer: ConnectionManagerId) {
        let Some(key) = peers.sending_key(peer) else { return };
        let (now, is_contended) = (peers.now(), !self.starved.is_empty());
        while peers.sending(key).is_some_and(|connection| connection.has_streams())
            && let Some(demand) =
                peers.sending_mut(key).and_then(|c| c.poll_demand(is_contended, now))
        {
            let Demand::Read { message_id, mut feed, permit } = demand else {
                self.starved.extend((!self.starved.contains(&peer)).then_some(peer));
                return;
            };
            let (shared, threads) = (Arc::clone(&self.shared), &self.shared.threads);
            let pool = if feed.has_engine_code() { &threads.engine } else { &threads.disk };
            pool.run(move || {
                let piece = feed.next_piece(&shared.pool, permit).map(|parts| (parts, feed));
                shared.mailbox.send(Command::Fed { connection: key, message_id, piece });
            });
        }
    }

    /// A peer that waited for the budget, and need no longer.
    pub fn poll_starved(&mut self) -> Option<ConnectionManagerId> {
        if !self.starved.is_empty() && self.shared.budget.read_ahead.is_full() {
            self.shared.budget.note_shortage();
            return None;
        }
        self.starved.pop_front()
    }
}
