//! The master's process, and calls to it.

use std::time::Duration;

use super::clock::{Failure, MASTER, Network, Party};
use super::world::{Fault, HEARTBEAT, MASTER_TIMEOUT, NODE_TIMEOUT, World, listed_address};
use crate::block::BlockId;
use crate::master::{BlockReport, Directory, Fact, Location, MasterError};

pub fn start(world: &mut World) {
    let now = world.clock.now;
    let process = &mut world.clock.parties[MASTER];
    (process.incarnation, process.is_running, process.started_at) =
        (process.incarnation + 1, true, now);
    world.directory =
        Directory::new(NODE_TIMEOUT, now, (now - world.clock.start).as_micros() as u64);
    world.known_to_master.clear();
    if world.fault != Some(Fault::NewMasterIsSure) {
        world.directory.report(listed_address(MASTER), &[BlockReport::of(Fact::Serving)]).unwrap();
    }
    tick(world);
}

fn tick(world: &mut World) {
    world.directory();
    world.after(MASTER, HEARTBEAT / 2, tick);
}

pub fn ask<T: 'static>(
    world: &mut World,
    from: Party,
    answer: impl FnOnce(&mut World) -> T + 'static,
    done: impl FnOnce(&mut World, Result<T, Failure>) + 'static,
) {
    let serve = |world: &mut World, reply: super::clock::Reply<World, T>| {
        let answer = answer(world);
        reply(world, answer);
    };
    world.call((from, MASTER), [Duration::ZERO, MASTER_TIMEOUT], serve, done);
}

/// The holders of `id` as `party` is told them, and whether the directory is complete.
pub fn locate(world: &mut World, party: Party, id: &BlockId) -> (Vec<Location>, bool) {
    let ids = [id.clone(), crate::master::nameless_block()];
    let (mut known, is_complete) = match world.directory().locations(&ids) {
        Err(MasterError::Incomplete { known }) => (known, false),
        known => (known.unwrap(), true),
    };
    let mut holders = known.swap_remove(0);
    if holders.is_empty() && is_complete && !id.is_map_output() {
        check_nobody_has(world, id);
    }
    for holder in &mut holders {
        holder.node = world.as_seen_by(party, holder.node);
    }
    world.clock.random.shuffle(&mut holders);
    (holders, is_complete)
}

/// Promise 1: no node that has been well since its last report holds a copy that it has reported, and that no removal may mean.
fn check_nobody_has(world: &mut World, id: &BlockId) {
    let holds_it = |&party: &Party| {
        let node = &world.nodes[party];
        let is_due = |held: super::store::Held| {
            // A copy may be older than its arrival, and a removal on its way to a node may be older than its stamp.
            let since = if held.is_original { held.put_at } else { world.clock.start };
            Some(held.put_at) < node.reported_up_to
                && !world.model.may_be_removed(id, since)
                && node.cleanups.is_empty()
                && node.recollection.heard().is_some_and(|heard| {
                    world
                        .model
                        .removals
                        .iter()
                        .filter(|removal| removal.taken_at > world.time_of(heard))
                        .count()
                        < 2
                })
        };
        node.reported_up_to
            .is_some_and(|reported| world.clock.parties[party].is_well_since(reported))
            && !node.is_leaving
            && node.store.get(id).is_some_and(is_due)
    };
    let holder = world.running_nodes().into_iter().find(holds_it);
    world.check(1, holder.is_none(), || {
        format!("the master says that nobody has {id}, and node {holder:?} does")
    });
}
