//! The streamed messages of one connection, and which of them to read on in.

use std::io;
use std::time::{Duration, Instant};

use crate::budget::{Account, Permit};
use crate::net::body::{Feed, piece_size};
use crate::net::context::Map;
use crate::wire::{Envelope, Outbox, Parts};

/// How long other messages wait for one whose reader is the engine's and has not returned.
const STUCK_AFTER: Duration = Duration::from_millis(250);
/// A peer that has kept its socket blocked for the first time counts as slow for the second.
const SLOW: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(20));

pub(super) struct Streams {
    by_id: Map<i32, (Envelope, State)>,
    /// The budget's row for all connections, and this one's part of it.
    all: Account,
    own: Account,
    /// When to look for readers that are stuck.
    check_at: Option<Instant>,
    slow_until: Option<Instant>,
}

enum State {
    Idle(Feed),
    /// A job has the feed. If the engine's code may block it, this is when it counts as stuck.
    Reading(Option<Instant>),
}

pub(in crate::net) enum Demand {
    /// Read a piece of about the permit's size.
    Read { message_id: i32, feed: Feed, permit: Permit },
    /// Other connections hold all of the budget that this one may use.
    Starved { is_slow: bool },
}

/// A streamed message that could not be read to its end.
pub(in crate::net) struct Broken {
    pub envelope: Envelope,
    pub cause: io::Error,
    /// Whether only the end of the connection can tell the peer to free the part that it has.
    pub is_held_by_peer: bool,
}

impl Streams {
    pub fn new(all: Account) -> Self {
        Self {
            by_id: Map::default(),
            own: all.subaccount(usize::MAX),
            all,
            check_at: None,
            slow_until: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn insert(&mut self, envelope: Envelope, feed: Feed) {
        self.by_id.insert(envelope.id, (envelope, State::Idle(feed)));
    }

    pub fn remove(&mut self, id: i32) {
        self.by_id.remove(&id);
    }

    pub fn note_blocked_since(&mut self, since: Instant, now: Instant) {
        if now - since > SLOW.0 {
            self.slow_until = Some(now + SLOW.1);
        }
    }

    /// While the budget is scarce or `is_contended`, each connection gets one piece at a time.
    /// Slow peers hold their pieces for long, so they share half of it.
    pub fn poll_demand(
        &mut self,
        outbox: &Outbox,
        is_contended: bool,
        now: Instant,
    ) -> Option<Demand> {
        let has_its_share = self.own.used() > 0 && (is_contended || self.all.is_half_full());
        let is_slow = self.slow_until.is_some_and(|until| now < until);
        let mut is_starved = false;
        for message_id in outbox.running_low() {
            let Some((_, state)) = self.by_id.get_mut(&message_id) else { continue };
            let State::Idle(feed) = state else { continue };
            // The engine's reader could hold a permit for ever, and what it gives is its own memory.
            let (account, stuck_at) = if feed.has_engine_code() {
                (&Account::unlimited(), Some(now + STUCK_AFTER))
            } else if has_its_share || !has_room(&self.all, is_slow) {
                is_starved = !has_its_share;
                continue;
            } else {
                (&self.own, None)
            };
            let permit = account.take(feed.len().min(piece_size(&self.all)));
            let feed = std::mem::take(feed);
            *state = State::Reading(stuck_at);
            self.check_at = self.check_at.or(stuck_at);
            return Some(Demand::Read { message_id, feed, permit });
        }
        is_starved.then_some(Demand::Starved { is_slow })
    }

    pub fn handle_fed(
        &mut self,
        outbox: &mut Outbox,
        id: i32,
        piece: io::Result<(Parts, Feed)>,
    ) -> Result<(), Broken> {
        let Some((envelope, _)) = self.by_id.remove(&id) else { return Ok(()) };
        let (parts, feed) = piece.map_err(|cause| Broken {
            envelope,
            cause,
            is_held_by_peer: outbox.abandon(id),
        })?;
        outbox.supply(id, parts);
        if feed.len() > 0 {
            self.insert(envelope, feed);
        }
        Ok(())
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        self.check_at
    }

    pub fn pass_over_stuck(&mut self, outbox: &mut Outbox, now: Instant) {
        self.check_at = None;
        for (&id, (_, state)) in &mut self.by_id {
            let State::Reading(stuck_at) = state else { continue };
            if stuck_at.take_if(|at| *at <= now).is_some() {
                outbox.pass_over(id);
            }
            self.check_at = self.check_at.into_iter().chain(*stuck_at).min();
        }
    }
}

pub(in crate::net) fn has_room(read_ahead: &Account, is_slow: bool) -> bool {
    !if is_slow { read_ahead.is_half_full() } else { read_ahead.is_full() }
}
