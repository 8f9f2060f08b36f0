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
    silence_limit: Option<Duration>,
    /// When it was sent, or last moved. `None` once the ack is whole, and only waits for its sink.
    moved_at: Option<Instant>,
    /// Set once a connection is lost: what to fail with and when, unless the ack is already on its way.
    loss: Option<Box<(NetError, Instant)>>,
    /// `None` once an ack has begun.
    target: Option<AckTarget>,
    is_cancelled: Option<Arc<AtomicBool>>,
    completion: Completion,
}

impl Debt {
    fn note_moved(&mut self, (id, serial, now): (i32, u64, Instant), calls: &Map<i32, Call>) {
        let is_ahead = |(id, older, at): (i32, u64, Instant)| {
            older < serial && now - at < PAUSED_AFTER && calls.contains_key(&id)
        };
        if !self.front.is_some_and(is_ahead) {
            self.front = Some((id, serial, now));
        }
    }
}

impl Call {
    /// When it times out, and when its peer has been silent for too long, given when that was last `heard`.
    fn deadlines(&self, debt: Option<&Debt>, heard: Option<Instant>) -> Option<[Instant; 2]> {
        let mut moved_at = self.moved_at?;
        if let Some(loss) = &self.loss {
            return Some([loss.1; 2]);
        }
        // A call that may be queued behind an older one has its time from when that last moved.
        if let Some((_, serial, at)) = debt.and_then(|debt| debt.front)
            && serial < self.serial
        {
            moved_at = moved_at.max(at);
        }
        let silence = self.silence_limit.unwrap_or(self.timeout);
        Some([
            later(moved_at, self.timeout),
            later(heard.unwrap_or(moved_at).max(moved_at), silence),
        ])
    }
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
        let Outbound { peer, body, timeout, silence_limit, target, is_cancelled, completion } =
            request;
        let mut id = self.context.next_id();
        while self.contains(id) {
            id = self.context.next_id();
        }
        let (size, target) = (body.held_len(), Some(target));
        self.arm(later(now, silence_limit.unwrap_or(timeout).min(timeout)));
        self.by_id.insert(
            id,
            Call {
                peer,
                serial: self.serial,
                size,
                timeout,
                silence_limit,
                moved_at: Some(now),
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

    /// The request or its ack has moved, so its time starts again.
    pub fn note_progress(&mut self, id: i32, now: Instant) {
        let Some(call) = self.by_id.get_mut(&id) else { return };
        call.moved_at = call.moved_at.and(Some(now));
        // An ack that is still coming on another socket than the one that was lost gets its time.
        if let Some(loss) = &mut call.loss {
            loss.1 = loss.1.max(later(now, call.timeout));
        }
        let (peer, serial) = (call.peer, call.serial);
        if let Some(debt) = self.owed.get_mut(&peer) {
            debt.note_moved((id, serial, now), &self.by_id);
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
    pub fn finish_ack(&mut self, ack: Envelope, body: Bytes, now: Instant) {
        self.note_progress(ack.ack_id, now);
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
        call.moved_at = None;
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
                let loss = call.loss.get_or_insert_with(|| Box::new((error.clone(), deadline)));
                loss.1 = loss.1.min(deadline);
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
        if let Some(call) = self.by_id.get_mut(&id) {
            call.moved_at = call.moved_at.and(Some(now));
        }
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        self.alarm
    }

    /// Fails the calls whose time is up, and returns whether there were any.
    pub fn expire(
        &mut self,
        now: Instant,
        heard_at: impl Fn(ConnectionManagerId) -> Option<Instant>,
        timeout_of: impl Fn(ConnectionManagerId, Duration) -> NetError,
    ) -> bool {
        let (mut failures, mut next) = (Vec::new(), None::<Instant>);
        for (&id, call @ &Call { peer, .. }) in &self.by_id {
            let heard = call.silence_limit.and_then(|_| heard_at(peer));
            let Some([timeout, silence]) = call.deadlines(self.owed.get(&peer), heard) else {
                continue;
            };
            match (&call.loss, call.silence_limit) {
                _ if now < timeout.min(silence) => {
                    next = next.into_iter().chain([timeout, silence]).min();
                }
                (Some(loss), _) => failures.push((id, loss.0.clone())),
                (None, Some(after)) if now < timeout => {
                    failures.push((id, NetError::Silent { peer, after }));
                }
                (None, _) => failures.push((id, timeout_of(peer, call.timeout))),
            }
        }
        let any_failed = !failures.is_empty();
        for (id, error) in failures {
            self.context.counters().timeouts +=
                u64::from(matches!(error, NetError::Timeout { .. } | NetError::Silent { .. }));
            self.settle(id, Err(error));
        }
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

    fn arm(&mut self, deadline: Instant) {
        self.alarm = Some(self.alarm.map_or(deadline, |alarm| alarm.min(deadline)));
    }
}
