//! Our requests that wait for acks: their ids, promises and deadlines.

use std::collections::hash_map::Entry;
use std::io::Write;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use log::debug;

use super::command::{AckTarget, Command, Completion, Outbound, Shared};
use super::context::{Context, Map};
use super::gate::Load;
use super::identity::Identity;
use super::spooler::Spooler;
use super::{Body, ConnectionManagerId, NetError};
use crate::reactor::later;
use crate::wire::{BUSY, Envelope};

/// Each alarm scans every call, so the next one is at least this far off.
const RESOLUTION: Duration = Duration::from_millis(10);
/// A call that has not moved for this long holds up no other.
const PAUSED_AFTER: Duration = Duration::from_millis(250);

pub(super) struct Calls {
    context: Rc<Context>,
    shared: Arc<Shared>,
    by_id: Map<i32, Call>,
    /// How many calls have been opened.
    serial: u64,
    owed: Map<ConnectionManagerId, Debt>,
    /// The peers that have come to owe none.
    cleared: Vec<ConnectionManagerId>,
    /// No deadline is earlier. So setting one costs a comparison, and meeting one costs nothing.
    alarm: Option<Instant>,
    /// Calls that have ended, which the gate has yet to hear of.
    settled: Map<ConnectionManagerId, Load>,
}

#[derive(Default)]
struct Debt {
    acks: usize,
    /// The oldest call that is known to be moving: its id, its serial number, and when it last moved.
    front: Option<(i32, u64, Instant)>,
}

/// It holds no payload, so a request that has been written costs only this.
struct Call {
    peer: ConnectionManagerId,
    serial: u64,
    size: usize,
    timeout: Duration,
    /// `None` once the ack is whole, and only waits for its sink.
    deadline: Option<Instant>,
    /// Set once a connection is lost: what to fail with, unless the ack is already on its way.
    loss: Option<Box<NetError>>,
    /// `None` once an ack has begun.
    target: Option<AckTarget>,
    is_cancelled: Option<Arc<AtomicBool>>,
    completion: Completion,
}

impl Calls {
    pub fn new(context: Rc<Context>, shared: Arc<Shared>) -> Self {
        let (by_id, owed, settled) = Default::default();
        Self { context, shared, by_id, serial: 0, owed, cleared: Vec::new(), alarm: None, settled }
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn contains(&self, id: i32) -> bool {
        self.by_id.contains_key(&id)
    }

    pub fn peer_of(&self, id: i32) -> Option<ConnectionManagerId> {
        Some(self.by_id.get(&id)?.peer)
    }

    pub fn is_owed_by(&self, peer: ConnectionManagerId) -> bool {
        self.owed.contains_key(&peer)
    }

    /// Returns the id and the body to send.
    pub fn open(&mut self, request: Outbound, now: Instant) -> (i32, Body) {
        let Outbound { peer, body, timeout, target, is_cancelled, completion } = request;
        let mut id = self.context.next_id();
        while self.contains(id) {
            id = self.context.next_id();
        }
        let (size, target) = (body.held_len(), Some(target));
        let deadline = Some(self.arm(later(now, timeout)));
        self.by_id.insert(
            id,
            Call {
                peer,
                serial: self.serial,
                size,
                timeout,
                deadline,
                loss: None,
                target,
                is_cancelled,
                completion,
            },
        );
        self.serial += 1;
        self.owed.entry(peer).or_default().acks += 1;
        (id, body)
    }

    /// A long request or its ack has moved, so its time starts again.
    pub fn note_progress(&mut self, id: i32, now: Instant) {
        self.restart_time(id, now);
        let Some(&Call { peer, serial, .. }) = self.by_id.get(&id) else { return };
        let Some(Debt { front, .. }) = self.owed.get_mut(&peer) else { return };
        let is_ahead = |(id, older, at): (i32, u64, Instant)| {
            older < serial && now - at < PAUSED_AFTER && self.by_id.contains_key(&id)
        };
        if !front.is_some_and(is_ahead) {
            *front = Some((id, serial, now));
        }
    }

    /// Where an ack that begins to arrive goes. `None` means that no call waits for it.
    pub fn begin_ack(&mut self, from: Identity, ack: Envelope) -> Option<AckTarget> {
        let call = self.by_id.get_mut(&ack.ack_id).filter(|call| from.speaks_for(call.peer));
        // An error ack may take the place of one that has begun.
        let target = call
            .and_then(|call| if ack.error { Some(AckTarget::Budget) } else { call.target.take() });
        if target.is_none() {
            debug!("{} acked message {}, which is not waiting for it", from.peer, ack.ack_id);
            self.context.counters().stray_acks += 1;
        }
        target
    }

    /// Takes an ack that has [begun](Self::begin_ack) and is now whole.
    pub fn finish_ack(&mut self, ack: Envelope, body: Bytes) {
        if !ack.error {
            return self.settle(ack.ack_id, Ok(body));
        }
        let Some(&Call { peer, .. }) = self.by_id.get(&ack.ack_id) else { return };
        let text = String::from_utf8_lossy(&body);
        let error = match text.strip_prefix(BUSY) {
            Some(text) => NetError::Busy { peer, text: text.to_owned() },
            None => NetError::Remote { peer, text: text.into_owned() },
        };
        self.settle(ack.ack_id, Err(error));
    }

    /// The same for an ack that goes to a sink. Only shutdown can now fail the call, or the sink.
    pub fn finish_writing(&mut self, id: i32, spooler: Spooler<dyn Write + Send>, last: Bytes) {
        let Some(call) = self.by_id.get_mut(&id) else { return };
        call.deadline = None;
        let mailbox = Arc::clone(&self.shared.mailbox);
        spooler.finish(last, move |sink| mailbox.send(Command::AckWritten(id, sink.map(drop))));
    }

    /// The only way out of the table, which is why each promise is settled once.
    pub fn settle(&mut self, id: i32, outcome: Result<Bytes, NetError>) {
        let Some(call) = self.by_id.remove(&id) else { return };
        self.settled.entry(call.peer).or_default().add(call.size);
        if let Entry::Occupied(mut owed) = self.owed.entry(call.peer) {
            owed.get_mut().acks -= 1;
            if owed.get().acks == 0 {
                self.cleared.push(owed.remove_entry().0);
            }
        }
        (call.completion)(outcome, &self.shared);
    }

    /// Fails the calls to `peer` that have no ack by `deadline`. The first cause given stands.
    pub fn fail_by(&mut self, peer: ConnectionManagerId, error: &NetError, deadline: Instant) {
        if self.is_owed_by(peer) {
            for call in self.by_id.values_mut().filter(|call| call.peer == peer) {
                call.loss.get_or_insert_with(|| Box::new(error.clone()));
                call.deadline = call.deadline.min(Some(deadline));
            }
            self.arm(deadline);
        }
    }

    pub fn fail_all(&mut self, error: &NetError) {
        for id in self.by_id.keys().copied().collect::<Vec<_>>() {
            self.settle(id, Err(error.clone()));
        }
    }

    /// Returns whether there were any.
    pub fn fail_cancelled(&mut self) -> bool {
        let is_cancelled =
            |call: &Call| call.is_cancelled.as_ref().is_some_and(|flag| flag.load(Relaxed));
        let ids: Vec<_> =
            self.by_id.iter().filter(|(_, call)| is_cancelled(call)).map(|(&id, _)| id).collect();
        for &id in &ids {
            self.settle(id, Err(NetError::Cancelled));
        }
        !ids.is_empty()
    }

    /// Whether [`expire`](Self::expire) may fail some.
    pub fn is_due(&self, now: Instant) -> bool {
        self.alarm.is_some_and(|alarm| alarm <= now)
    }

    /// The call has waited only for a live link or for us, so its time starts again.
    pub fn excuse(&mut self, id: i32, now: Instant) {
        if self.by_id.get(&id).is_some_and(|call| call.loss.is_none()) {
            self.restart_time(id, now);
        }
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        self.alarm
    }

    /// Fails the calls whose time is up, and returns whether there were any.
    pub fn expire(
        &mut self,
        now: Instant,
        timeout_of: impl Fn(ConnectionManagerId, Duration) -> NetError,
    ) -> bool {
        // A call that may be queued behind an older one has its time from when that last moved.
        for call in self.by_id.values_mut().filter(|call| call.loss.is_none()) {
            if let Some((_, serial, at)) = self.owed.get(&call.peer).and_then(|debt| debt.front)
                && serial < call.serial
            {
                call.deadline = call.deadline.map(|deadline| deadline.max(later(at, call.timeout)));
            }
        }
        let error_of = |&Call { peer, timeout: after, ref loss, .. }| match loss {
            Some(loss) => (**loss).clone(),
            None => timeout_of(peer, after),
        };
        let is_due = |call: &Call| call.deadline.is_some_and(|deadline| deadline <= now);
        let due = self.by_id.iter().filter(|(_, call)| is_due(call));
        let failures: Vec<_> = due.map(|(&id, call)| (id, error_of(call))).collect();
        let any_failed = !failures.is_empty();
        for (id, error) in failures {
            self.context.counters().timeouts +=
                u64::from(matches!(error, NetError::Timeout { .. }));
            self.settle(id, Err(error));
        }
        let next = self.by_id.values().filter_map(|call| call.deadline).min();
        self.alarm = next.map(|next| next.max(now + RESOLUTION));
        any_failed
    }

    /// A peer that has come to owe nothing.
    pub fn poll_cleared(&mut self) -> Option<ConnectionManagerId> {
        self.cleared.pop()
    }

    /// Lets in as many callers as calls have ended.
    pub fn release_gate(&mut self) {
        if !self.settled.is_empty() {
            self.shared.gate.leave(self.settled.drain());
        }
    }

    pub fn trim(&mut self) {
        self.by_id.shrink_to_fit();
    }

    fn restart_time(&mut self, id: i32, now: Instant) {
        if let Some(Call { deadline: Some(deadline), timeout, .. }) = self.by_id.get_mut(&id) {
            *deadline = later(now, *timeout).max(*deadline);
        }
    }

    fn arm(&mut self, deadline: Instant) -> Instant {
        self.alarm = Some(self.alarm.map_or(deadline, |alarm| alarm.min(deadline)));
        deadline
    }
}
