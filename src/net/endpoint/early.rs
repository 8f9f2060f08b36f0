//! Keeping requests back from a peer that has yet to log in.
//!
//! Spark 1.0 and 1.1 block one of 20 threads for each ack that waits for their own login, and need
//! a free one to finish it. So until a peer has logged in, it gets only a few requests.

use std::time::Duration;

use super::sending::SendingConnection;
use super::{Endpoint, Key, Sockets};
use crate::net::Body;
use crate::wire::Envelope;

const EARLY_REQUESTS: usize = 8;
/// Any peer whose first answers are slow gets the others after this long.
pub(super) const EARLY_REQUEST_PATIENCE: Duration = Duration::from_secs(2);

/// Our requests to a peer that has yet to log in.
#[derive(Default)]
pub(super) struct EarlyRequests {
    sent: usize,
    pub held: Vec<(i32, Body)>,
}

impl<S: Sockets> Endpoint<S> {
    /// Queues a request, or keeps it back until the peer has logged in.
    pub(super) fn enqueue_request(&mut self, key: Key, id: i32, body: Body) {
        if let Some(early) = self.sending.get_mut(key).and_then(|c| c.early.as_mut()) {
            if early.sent == EARLY_REQUESTS {
                early.held.push((id, body));
                return self.arm(self.after(EARLY_REQUEST_PATIENCE));
            }
            early.sent += 1;
        }
        self.enqueue(key, Envelope::request(id), body);
    }

    pub(super) fn release_early_requests(&mut self, key: Key) {
        let early = self.sending.get_mut(key).and_then(|connection| connection.early.take());
        for (id, body) in early.into_iter().flat_map(|early| early.held) {
            if self.pending.contains_key(&id) {
                self.enqueue(key, Envelope::request(id), body);
            }
        }
    }

    pub(super) fn check_early_requests(&mut self, key: Key) {
        let holds_some = |c: &&SendingConnection<_>| {
            !c.login.is_under_way() && c.early.as_ref().is_some_and(|early| !early.held.is_empty())
        };
        match self
            .sending
            .get(key)
            .filter(holds_some)
            .map(|c| c.last_progress + EARLY_REQUEST_PATIENCE)
        {
            Some(due) if due <= self.now => self.release_early_requests(key),
            Some(due) => self.arm(due),
            None => {}
        }
    }
}
