//! Keeping unfinished requests within the budget.
//!
//! They drain only if we read on, so the cure for too many is never to pause. Some are refused as
//! busy instead: those that have held the most for the longest, so that hoarding starves nobody.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::context::Context;
use super::pairing::Peers;
use super::session::{Fault, Holding, PARTIAL_MESSAGE_OVERHEAD};
use crate::reactor::Key;

/// A request that has made progress within this time is still moving.
const MOVING: Duration = Duration::from_millis(250);

/// The messages to refuse after a read from `key`, as their connections and ids.
pub(super) fn excess_after_read(context: &Context, peers: &Peers, key: Key) -> Vec<(Key, i32)> {
    let (own, all) = (peers.receiving(key).map(|c| c.arriving()), &context.budget.requests);
    let (account, only) = match own {
        Some(own) if own.excess() > all.excess() => (own, Some(key)),
        _ if all.excess() > 0 => (all, None),
        _ => return Vec::new(),
    };
    let connections = peers.all_receiving().filter(|&(key, _)| only.is_none_or(|only| key == only));
    let holdings = connections.flat_map(|(key, c)| c.holdings().map(move |held| (key, held)));
    choose(holdings.collect(), account.excess(), account.limit(), peers.now())
}

fn choose(
    mut holdings: Vec<(Key, Holding)>,
    excess: usize,
    limit: usize,
    now: Instant,
) -> Vec<(Key, i32)> {
    // The oldest that is moving goes last, or senders that all retry could keep each other from finishing.
    let can_finish = |held: &Holding| held.size <= limit / 2 && now - held.last_progress < MOVING;
    let moving = holdings.iter().filter(|(_, held)| can_finish(held));
    let spared = moving.min_by_key(|(_, held)| held.began).map(|(key, held)| (*key, held.id));
    holdings.sort_by_cached_key(|(key, held)| {
        let age = now - held.began + Duration::from_millis(1);
        (Some((*key, held.id)) == spared, Reverse(held.charge as u128 * age.as_micros()))
    });
    let (mut chosen, mut freed) = (Vec::new(), 0);
    for (key, held) in holdings {
        // Freeing a little more than is needed keeps this scan from running for every read.
        let margin = if Some((key, held.id)) == spared { 0 } else { limit / 32 };
        if freed >= excess + margin {
            break;
        }
        freed += held.charge;
        chosen.push((key, held.id));
    }
    chosen
}

/// A message that is being discarded still has to be followed, so only closing frees that.
pub(super) fn limit_unfinished(context: &Context, peers: &mut Peers) {
    let followed = &context.budget.partial_messages;
    let most =
        context.config.limits.partial_messages.min(followed.limit() / PARTIAL_MESSAGE_OVERHEAD);
    if followed.used() / PARTIAL_MESSAGE_OVERHEAD > most
        && let Some((key, _)) = peers.all_receiving().max_by_key(|(_, c)| c.unfinished())
    {
        peers.lose(
            key,
            Fault::peer(format!("this node is at its limit of {most} unfinished messages")),
        );
    }
}
