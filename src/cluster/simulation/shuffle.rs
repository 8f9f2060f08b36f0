//! Map tasks that run more than once, and promise 5.

use std::time::{Duration, Instant};

use super::clock::{MASTER, Network, Party};
use super::store::Content;
use super::world::{World, party_at};
use super::{master, reports};
use crate::block::{BlockId, StorageLevel, Verdict};
use crate::store::{Birth, Prior};

/// How long an answer or a report may be on its way when nobody is paused or cut off.
const TRANSIT: Duration = Duration::from_millis(250);

struct Commit {
    party: Party,
    id: BlockId,
    content: Content,
    generation: u64,
    /// When its writer began, and when it was committed at its node.
    began: Instant,
    stored_at: Instant,
}

fn some_output(world: &mut World) -> BlockId {
    BlockId::map_output(0, world.clock.random.u32(..2))
}

pub fn run_map_task(world: &mut World, party: Party) {
    let (id, content, began) = (some_output(world), world.clock.random.u32(..3), world.clock.now);
    let (takes, factor) =
        (world.clock.time_up_to(Duration::from_secs(4)), world.clock.random.u8(1..3));
    world.model.writers.push((id.clone(), began));
    world.after(party, takes, move |world| {
        let (node, level, stored_at) = (
            &mut world.nodes[party],
            StorageLevel::DISK_ONLY.with_replication(factor).unwrap(),
            world.clock.now,
        );
        if !node.is_leaving
            && node.store.put(&id, content, level, Birth::Here(began), stored_at) == Prior::Absent
        {
            let generation = node.store.get(&id).unwrap().description.generation;
            await_verdict(world, Commit { party, id, content, generation, began, stored_at });
        }
    });
}

fn await_verdict(world: &mut World, commit: Commit) {
    reports::reported(world, commit.party, move |world, is_reported| {
        let verdict =
            world.nodes[commit.party].store.verdicts.borrow().get(&commit.generation).copied();
        match verdict {
            Some(Verdict::Accepted { is_replacement }) => {
                check_success(world, commit, is_replacement);
            }
            Some(Verdict::LostTo(winner)) => {
                world.check(5, winner.digest != u64::from(commit.content), || {
                    format!("{} has lost to its own bytes", commit.id)
                });
            }
            None if is_reported && world.clock.now < commit.stored_at + Duration::from_secs(30) => {
                world.after(commit.party, Duration::from_millis(500), move |world| {
                    await_verdict(world, commit);
                });
            }
            _ => {}
        }
    });
}

fn check_success(
    world: &mut World,
    Commit { party, id, content, began, stored_at, .. }: Commit,
    is_replacement: bool,
) {
    let (now, parties) = (world.clock.now, world.clock.parties.clone());
    let earlier = world.model.winners.insert(id.clone(), (content, began, now));
    if !parties[party].is_well_since(began) || !parties[MASTER].is_well_since(began) {
        world.model.winners.remove(&id);
        return;
    }
    // It may still agree with an output that was committed after the removal.
    let removed_at = world
        .model
        .removed_at(&id, &world.known_to_master)
        .filter(|&at| began + TRANSIT < at && at < stored_at)
        // A writer is judged by the removals that the master still remembers.
        .filter(|&at| world.time_of(world.directory.horizon()) + TRANSIT < at);
    let is_anywhere = |world: &World, at| {
        world.model.writers.iter().any(|(other, began)| *other == id && *began + TRANSIT >= at)
    };
    world.check(5, removed_at.is_none_or(|at| is_anywhere(world, at)), || {
        format!("{id} was committed by a writer from before its removal")
    });

    let Some((winner, since, accepted_at)) = earlier
        .filter(|&(winner, since, _)| winner != content && !world.model.may_be_removed(&id, since))
    else {
        return;
    };
    let still_has_it = |&other: &Party| {
        let held = world.nodes[other].store.get(&id).filter(|held| {
            held.content == winner && held.put_at <= accepted_at && held.verdict != Verdict::Open
        });
        parties[other].is_well_since(since) && held.is_some()
    };
    let holder = world.running_nodes().into_iter().find(still_has_it);
    let must_say_so = parties[MASTER].started_at <= since;
    world.check(5, holder.is_none() && (is_replacement || !must_say_so), || format!("{id} has won with {content} after {winner}, which {holder:?} holds; replacement: {is_replacement}"));
}

/// Whoever is listed for an output has the winner's bytes, unless it has lost or replaced them since it was listed.
pub fn check_listing(world: &mut World, party: Party) {
    let id = some_output(world);
    let check = move |world: &mut World| {
        for holder in master::locate(world, party, &id).0 {
            let node = &world.nodes[party_at(party, holder.node)];
            let held = node.store.get(&id).filter(|held| {
                held.verdict != Verdict::Open && Some(held.put_at) < node.reported_up_to
            });
            let agrees = held
                .zip(holder.output)
                .is_none_or(|(held, mark)| mark.digest() == u64::from(held.content));
            world.check(5, agrees, || {
                format!("{} is listed for other bytes of {id} than it has", holder.node)
            });
        }
    };
    master::ask(world, party, check, |_, _| {});
}
