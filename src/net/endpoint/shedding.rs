//! Keeping unfinished requests within the transit budget.
//!
//! They drain only if we read on, so the cure for too many is never to pause. Some are refused as
//! busy instead: those that have held the most for the longest, so that hoarding starves nobody.

use std::cmp::Reverse;
use std::time::Duration;

use super::arrival::Holding;
use super::receiving::malformed;
use super::{Endpoint, Key, PARTIAL_MESSAGE_OVERHEAD, Sockets};
use crate::net::Refusal;

/// A request that has come a stride further within this time is still moving.
const MOVING: Duration = Duration::from_millis(250);

impl<S: Sockets> Endpoint<S> {
    /// Call this after reading from `key`.
    pub(super) fn enforce_budget(&mut self, key: Key) {
        let own_limit = self.limits().transit_per_connection();
        let limit = self.limits().transit();
        let own_charge =
            self.receiving.get(key).map_or(0, |connection| connection.arrivals.charge());
        if own_charge > own_limit {
            self.shed(&[key], own_charge - own_limit, own_limit);
        }
        if self.usage.transit() > limit / 2 && self.pool.bytes() + self.usage.transit() > limit {
            self.pool.trim();
        }
        if self.usage.transit() > limit && self.usage.partial_bytes > 0 {
            self.shed(&self.receiving.keys(), self.usage.transit() - limit, limit);
        }
        let most = self.limits().partial_messages.min(limit / 8 / PARTIAL_MESSAGE_OVERHEAD);
        if self.usage.partial_messages > most
            && let Some((hoarder, _)) = self.receiving.iter().max_by_key(|(_, c)| c.arrivals.len())
        {
            self.lose_receiving(
                hoarder,
                malformed(format!("this node is at its limit of {most} unfinished messages")),
            );
        }
    }

    fn shed(&mut self, keys: &[Key], excess: usize, limit: usize) {
        let of_connection = |&key| {
            self.receiving
                .get(key)
                .into_iter()
                .flat_map(move |c| c.arrivals.holdings().map(move |held| (key, held)))
        };
        let mut holdings: Vec<_> = keys.iter().flat_map(of_connection).collect();
        // The oldest that is moving goes last, or senders that all retry could keep each other from finishing.
        let is_healthy =
            |held: &&Holding| held.size <= limit / 2 && self.now - held.last_stride < MOVING;
        let spared = holdings
            .iter()
            .map(|(_, held)| held)
            .filter(is_healthy)
            .map(|held| (held.began, held.id))
            .min();
        holdings.sort_by_cached_key(|(_, held)| {
            let burden = held.charge as u128
                * (self.now - held.began + Duration::from_millis(1)).as_micros();
            (Some((held.began, held.id)) == spared, Reverse(burden))
        });
        // Freeing a little more than is needed keeps this scan from running for every read.
        let mut freed = 0;
        for (key, held) in holdings {
            let is_spared = Some((held.began, held.id)) == spared;
            if freed >= excess + if is_spared { 0 } else { limit / 32 } {
                break;
            }
            freed += held.charge;
            self.refuse_arriving(key, held.id, self.over_budget());
        }
    }

    pub(super) fn over_budget(&self) -> Refusal {
        Refusal::busy(format_args!(
            "its budget of {} bytes for messages in transit is used up",
            self.limits().transit()
        ))
    }
}
