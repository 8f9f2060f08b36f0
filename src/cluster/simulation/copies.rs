//! Drives a node's [`Copier`](crate::cluster::Copier), and takes the copies that others send.

use std::time::Duration;

use super::clock::{Failure, Network, Party, Reply};
use super::store::Content;
use super::world::{CopyWaiter, World, listed_address, party_at};
use super::{master, reports};
use crate::block::{BlockId, Verdict};
use crate::cluster::{Action, JobId, Purpose, Sent, Task};
use crate::net::ConnectionManagerId;
use crate::store::{Birth, Prior};
use crate::wire::Replica;

const REPLICATION_TIMEOUT: Duration = Duration::from_secs(10);

pub fn begin(world: &mut World, party: Party, id: &BlockId, purpose: Purpose, waiter: CopyWaiter) {
    let node = &mut world.nodes[party];
    let (held, heard) = (node.store.get(id).unwrap(), node.recollection.heard());
    let task = Task::of(id, &held.description);
    node.copier.begin(task, purpose, world.clock.now, |payload| {
        payload.content = payload.content.or((purpose == Purpose::NewPut).then_some(held.content));
        payload.heard_at_start = payload.heard_at_start.max(heard);
        payload.waiters.push(waiter);
    });
    drive(world, party);
}

pub fn drive(world: &mut World, party: Party) {
    let own = world.as_seen_by(party, listed_address(party));
    loop {
        let node = &mut world.nodes[party];
        match node.copier.poll_action(&node.store) {
            None => return,
            Some(Action::Send { job, peer, after_report: false }) => send(world, party, job, peer),
            Some(Action::Send { job, peer, .. }) => {
                reports::reported(world, party, move |world, _| send(world, party, job, peer));
            }
            Some(Action::Locate(blocks)) => {
                let (jobs, ids): (Vec<_>, Vec<_>) = blocks.into_iter().unzip();
                let answer = move |world: &mut World| {
                    Vec::from_iter(ids.iter().map(|id| master::locate(world, party, id).0))
                };
                master::ask(world, party, answer, move |world, mut holders| {
                    for (position, job) in jobs.into_iter().enumerate() {
                        let others = holders.as_mut().ok().map(|holders| &mut holders[position]);
                        let others = others.map(|others| {
                            Vec::from_iter(others.drain(..).filter(|holder| holder.node != own))
                        });
                        world.nodes[party].copier.handle_located(job, others.as_deref());
                    }
                    drive(world, party);
                });
            }
            Some(Action::ListPeers) => master::ask(
                world,
                party,
                |world| world.directory().nodes(),
                move |world, nodes| {
                    let nodes = nodes.ok().map(|nodes| {
                        Vec::from_iter(nodes.into_iter().map(|node| world.as_seen_by(party, node)))
                    });
                    world.nodes[party].copier.handle_peers(
                        own,
                        nodes.as_deref(),
                        true,
                        world.clock.now,
                    );
                    drive(world, party);
                },
            ),
            Some(Action::Finish { payload, elsewhere }) => {
                for waiter in payload.waiters {
                    waiter(world, elsewhere, &payload.takers.borrow());
                }
            }
        }
    }
}

fn send(world: &mut World, party: Party, job: JobId, peer: ConnectionManagerId) {
    let (node, to) = (&world.nodes[party], party_at(party, peer));
    let (Task { id, generation, level, .. }, payload) = node.copier.job(job);
    let held = node.store.get(id).filter(|held| held.description.generation == *generation);
    let held = held.filter(|held| !id.is_map_output() || held.verdict != Verdict::Open);
    let conclude = move |world: &mut World, sent| {
        let copier = &mut world.nodes[party].copier;
        if sent == Sent::Copied && to != party {
            copier.job(job).1.takers.borrow_mut().insert(to);
        }
        copier.handle_sent(job, peer, sent, world.clock.now);
        drive(world, party);
    };
    let Some(content) = payload.content.or(held.map(|held| held.content)) else {
        return world.after(party, Duration::ZERO, move |world| conclude(world, Sent::Unreadable));
    };
    let (id, level, birth) = (id.clone(), *level, held.map(|held| held.description.birth));
    let replica = node.recollection.vouch(|| birth, payload.heard_at_start, level.replication());
    // A block that has no stamp yet is copied as if it had just been put.
    if !matches!(birth, Some(Birth::Stamped(_))) {
        let as_of = replica.map(|replica| world.time_of(replica.stamp) + Duration::from_millis(1));
        world.model.prolong_put(&id, content, as_of.unwrap_or(world.clock.now));
    }
    let is_slow = world.nodes[party].slow_until.max(world.nodes[to].slow_until) > world.clock.now;
    let transfer = world.clock.time_up_to(Duration::from_millis(if is_slow { 40_000 } else { 20 }));
    let serve = move |world: &mut World, reply| {
        take(world, to, id, content, replica.map(|replica| (replica, level)), reply);
    };
    world.call((party, to), [transfer, REPLICATION_TIMEOUT], serve, move |world, answer| {
        conclude(
            world,
            answer.unwrap_or_else(|failure| {
                if failure == Failure::Silent { Sent::Silent } else { Sent::Gone }
            }),
        );
    });
}

fn take(
    world: &mut World,
    party: Party,
    id: BlockId,
    content: Content,
    copy: Option<(Replica, crate::block::StorageLevel)>,
    reply: Reply<World, Sent>,
) {
    let (node, now) = (&mut world.nodes[party], world.clock.now);
    let (replica, level) = copy.unzip();
    let is_barred = move |world: &World, id: &BlockId| {
        replica.is_some_and(|replica| world.nodes[party].recollection.bars(id, replica))
    };
    if node.is_leaving {
        return reply(world, Sent::Gone);
    } else if node.full_until > now {
        return reply(world, Sent::Refused);
    } else if is_barred(world, &id) {
        return reply(world, Sent::Stale);
    }
    if replica.is_none() {
        world.model.prolong_put(&id, content, now);
    }
    let level = level.unwrap_or(crate::block::StorageLevel::DISK_ONLY);
    if world.nodes[party].store.put(
        &id,
        content,
        level,
        replica.map_or(Birth::Here(now), |replica| Birth::Stamped(replica.stamp)),
        now,
    ) == Prior::OtherBytes
    {
        return reply(world, Sent::OtherBytes);
    }
    reports::reported(world, party, move |world, _| {
        reply(world, if is_barred(world, &id) { Sent::Stale } else { Sent::Copied });
    });
}
