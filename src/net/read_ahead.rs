//! Reading streamed bodies off the loop, a little ahead of their sockets.

use std::collections::VecDeque;
use std::sync::Arc;

use super::command::{Command, Shared};
use super::pairing::Peers;
use super::route::Route;
use super::session::{Demand, has_room};

/// Shares the budget's `read_ahead` among the peers.
pub(super) struct ReadAhead {
    shared: Arc<Shared>,
    /// The peers that hold none of it and wait for some, in the order of their turns: the quick
    /// ones, and the slow ones.
    starved: [VecDeque<Route>; 2],
}

impl ReadAhead {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, starved: Default::default() }
    }

    /// Reads on in each message to `peer` that is running low, as far as the budget allows.
    pub fn start_reads(&mut self, peers: &mut Peers, peer: Route) {
        let Some(key) = peers.sending_key(peer) else { return };
        let (now, is_contended) = (peers.now(), self.starved.iter().any(|queue| !queue.is_empty()));
        while peers.sending(key).is_some_and(|connection| connection.has_streams())
            && let Some(demand) =
                peers.sending_mut(key).and_then(|c| c.poll_demand(is_contended, now))
        {
            let (message_id, mut feed, permit) = match demand {
                Demand::Read { message_id, feed, permit } => (message_id, feed, permit),
                Demand::Starved { is_slow } => {
                    let queue = &mut self.starved[usize::from(is_slow)];
                    return queue.extend((!queue.contains(&peer)).then_some(peer));
                }
            };
            let (shared, threads) = (Arc::clone(&self.shared), &self.shared.threads);
            let pool = if feed.has_engine_code() { &threads.engine } else { &threads.disk };
            let may_skip_reading = peers.sending(key).is_some_and(|c| c.may_send_unread());
            pool.run(move || {
                let piece = feed
                    .next_piece(&shared.pool, permit, may_skip_reading)
                    .map(|parts| (parts, feed));
                shared.mailbox.send(Command::Fed { connection: key, message_id, piece });
            });
        }
    }

    /// A peer that waited for the budget, and need no longer.
    pub fn poll_starved(&mut self) -> Option<Route> {
        let budget = &self.shared.budget;
        for (queue, is_slow) in self.starved.iter_mut().zip([false, true]) {
            if !queue.is_empty() && has_room(&budget.read_ahead, is_slow) {
                return queue.pop_front();
            } else if !queue.is_empty() {
                budget.note_shortage();
            }
        }
        None
    }
}
