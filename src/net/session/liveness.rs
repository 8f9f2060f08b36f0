//! Telling a silent peer from a busy one.
//!
//! The side that dialled pings while it waits and hears nothing. The side that accepted gives a
//! sign of life each second in which it has heard something or chosen not to read.

use std::time::{Duration, Instant};

use crate::reactor::later;

pub(in crate::net) const PING_EVERY: Duration = Duration::from_secs(1);

pub(super) enum Liveness {
    Dialler {
        is_waiting: bool,
        quiet_since: Instant,
        pinged_at: Option<Instant>,
        timeout: Duration,
    },
    Acceptor {
        has_heard: bool,
        quiet_since: Instant,
    },
}

pub(super) enum Due {
    Ping,
    Silent(Duration),
}

impl Liveness {
    pub fn of_dialler(timeout: Duration, now: Instant) -> Self {
        Self::Dialler { is_waiting: true, quiet_since: now, pinged_at: None, timeout }
    }

    /// The first that it hears is to be answered at once, which tells the dialler that it has a link.
    pub fn of_acceptor(now: Instant) -> Self {
        Self::Acceptor { has_heard: false, quiet_since: now.checked_sub(PING_EVERY).unwrap_or(now) }
    }

    pub fn note_heard(&mut self, now: Instant) {
        match self {
            Self::Dialler { quiet_since, pinged_at, .. } => {
                (*quiet_since, *pinged_at) = (now, None);
            }
            Self::Acceptor { has_heard, .. } => *has_heard = true,
        }
    }

    /// When a dialler last heard from its peer, or began to wait for it.
    pub fn heard_at(&self) -> Option<Instant> {
        if let Self::Dialler { quiet_since, .. } = self { Some(*quiet_since) } else { None }
    }

    pub fn note_sent(&mut self, now: Instant) {
        if let Self::Acceptor { has_heard, quiet_since } = self {
            (*has_heard, *quiet_since) = (false, now);
        }
    }

    /// Whether the dialler expects something from its peer. An idle link has no timer.
    pub fn set_waiting(&mut self, waits: bool, now: Instant) {
        if let Self::Dialler { is_waiting, .. } = self
            && std::mem::replace(is_waiting, waits) != waits
        {
            self.note_heard(now);
        }
    }

    pub fn poll_deadline(&self, is_paused: bool) -> Option<Instant> {
        match *self {
            Self::Dialler { is_waiting, .. } if !is_waiting || is_paused => None,
            // The time runs from the ping, so a pause of our own is not taken for the peer's.
            Self::Dialler { pinged_at: Some(at), timeout, .. } => {
                Some(later(at, timeout - PING_EVERY.min(timeout / 4)))
            }
            Self::Dialler { quiet_since, timeout, .. } => {
                Some(quiet_since + PING_EVERY.min(timeout / 4))
            }
            Self::Acceptor { has_heard, quiet_since } => {
                (has_heard || is_paused).then(|| quiet_since + PING_EVERY)
            }
        }
    }

    pub fn handle_deadline(&mut self, is_paused: bool, now: Instant) -> Option<Due> {
        self.poll_deadline(is_paused).filter(|&deadline| deadline <= now)?;
        match self {
            Self::Dialler { pinged_at: Some(_), timeout, .. } => {
                return Some(Due::Silent(*timeout));
            }
            Self::Dialler { pinged_at, .. } => *pinged_at = Some(now),
            Self::Acceptor { .. } => self.note_sent(now),
        }
        Some(Due::Ping)
    }
}
