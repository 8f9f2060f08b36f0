//! Matching each request with its ack, which travels on another connection.

use std::collections::hash_map::Entry;
use std::mem;

use foldhash::HashMap;

use super::Message;

/// Past this weight of waiting messages, the older half is given up.
const MAX_WAITING_BYTES: usize = 32 << 20;
/// The same for one key, which nodes on different hosts may share.
const MAX_PER_KEY: usize = 1024;

/// The requester's port, the responder's port and the request's id. The IPs are not part of it,
/// because a node may go by several.
type Key = (u16, u16, i32);

/// The messages that wait for their partner. Acks wait too, as a capture may hold them out of order.
#[derive(Default)]
pub struct Pairing {
    waiting: HashMap<Key, Vec<Message>>,
    weight: usize,
    given_up: Vec<Message>,
}

impl Pairing {
    /// The request that `message` answers, or the ack that answers it, if that is waiting.
    pub fn take_partner(&mut self, message: &Message) -> Option<Message> {
        let Entry::Occupied(mut entry) = self.waiting.entry(key(message)?) else { return None };
        let fit = |other| if message.is_ack() { fit(other, message) } else { fit(message, other) };
        let candidates = entry.get().iter().enumerate();
        let (_, best) = candidates.filter_map(|(at, other)| Some((fit(other)?, at))).max()?;
        let partner = entry.get_mut().remove(best);
        if entry.get().is_empty() {
            entry.remove();
        }
        self.weight -= partner.footprint();
        Some(partner)
    }

    /// Keeps a message that has no partner yet.
    pub fn wait(&mut self, message: Message) {
        let Some(key) = key(&message) else { return };
        self.weight += message.footprint();
        let waiting = self.waiting.entry(key).or_insert_with(|| Vec::with_capacity(1));
        // An id comes round again when its sender restarts, and then the first is never answered.
        let route = |m: &Message| (m.is_ack(), m.source, m.receiver);
        let stale = waiting.iter().position(|other| route(other) == route(&message));
        if let Some(at) = stale.or((waiting.len() == MAX_PER_KEY).then_some(0)) {
            self.weight -= waiting[at].footprint();
            self.given_up.push(waiting.remove(at));
        }
        waiting.push(message);
        if self.weight > MAX_WAITING_BYTES {
            let mut all = self.take_all();
            let newer = all.split_off(all.len().div_ceil(2));
            self.given_up.append(&mut all);
            for message in newer {
                self.wait(message);
            }
        }
    }

    /// Gives up on all that still wait.
    pub fn finish(&mut self) {
        let mut all = self.take_all();
        self.given_up.append(&mut all);
    }

    /// The messages that will never have a partner.
    pub fn drain_given_up(&mut self) -> impl Iterator<Item = Message> {
        self.given_up.drain(..)
    }

    fn take_all(&mut self) -> Vec<Message> {
        self.weight = 0;
        let mut all: Vec<_> = mem::take(&mut self.waiting).into_values().flatten().collect();
        all.sort_unstable_by_key(|message| message.number);
        all
    }
}

fn key(message: &Message) -> Option<Key> {
    let envelope = message.header.envelope;
    let from = message.header.sender.port();
    let to = message.receiver.port();
    if message.is_ack() {
        Some((to, from, envelope.ack_id))
    } else {
        message.is_request().then_some((from, to, envelope.id))
    }
}

/// `None` if `ack` cannot answer `request`. Otherwise whether it also comes from the IP that was
/// asked, which it need not when the responder has several.
fn fit(request: &Message, ack: &Message) -> Option<bool> {
    let goes_to = |message: &Message, sender_of: &Message| {
        [sender_of.source, sender_of.header.sender.ip()].contains(&message.receiver.ip())
    };
    let possible = request.is_request() && ack.is_ack() && request.started <= ack.finished;
    (possible && goes_to(ack, request)).then(|| goes_to(request, ack))
}
