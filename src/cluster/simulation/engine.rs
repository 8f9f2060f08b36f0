//! The engine's puts, removals and reads, each checked against the model.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::clock::{Failure, MASTER, Network, Party, Reply};
use super::model::TakenRemoval;
use super::store::Content;
use super::world::{FAILOVER_TIMEOUT, World, listed_address, party_at};
use super::{copies, master, reports};
use crate::block::{BlockId, BlockSelector, StorageLevel};
use crate::cluster::{Failover, Miss, Purpose, Step};
use crate::master::{BlockReport, Fact, NoticeBody, Order};
use crate::store::{Birth, Prior};

/// What a read may take beyond its waits for silent holders.
const ROUND_TRIPS: Duration = Duration::from_millis(500);

pub fn put(world: &mut World, party: Party, id: &BlockId, factor: u8) {
    let (now, level) = (world.clock.now, StorageLevel::DISK_ONLY.with_replication(factor).unwrap());
    if world.nodes[party].full_until > now || world.nodes[party].is_leaving {
        return;
    }
    let content = world.model.begin_put(id);
    let purpose = match world.nodes[party].store.put(id, content, level, Birth::Here(now), now) {
        Prior::Absent => Purpose::NewPut,
        Prior::SameBytes => Purpose::RepeatedPut,
        Prior::OtherBytes => return world.model.end_put(content, now),
    };
    let name = id.clone();
    reports::reported(world, party, |_, _| {});
    let finish = move |world: &mut World, elsewhere: u8, takers: &BTreeSet<Party>| {
        // Promise 3.
        world.check(3, usize::from(elsewhere) <= takers.len(), || {
            format!("{name} counts {elsewhere} other copies, and only {takers:?} took it")
        });
        world.model.end_put(content, world.clock.now);
    };
    copies::begin(world, party, id, purpose, Box::new(finish));
}

pub fn remove(world: &mut World, party: Party, blocks: BlockSelector) {
    let take = move |world: &mut World| {
        let report = BlockReport::of(Fact::Remove { blocks: blocks.clone(), by: u64::MAX });
        let Order::Notice(notice) =
            world.directory().report(listed_address(MASTER), &[report]).ok()??.pop()?
        else {
            return None;
        };
        let NoticeBody::Removed(removed) = *notice.body else { return None };
        world.known_to_master.insert(world.model.removals.len());
        world.model.removals.push(TakenRemoval {
            blocks,
            taken_at: world.clock.now,
            has_returned: false,
        });
        Some((world.model.removals.len() - 1, removed.nodes))
    };
    master::ask(world, party, take, move |world, answer| {
        let Ok(Some((place, nodes))) = answer else { return };
        let open = Rc::new(Cell::new(nodes.len()));
        for node in nodes {
            let (to, open) = (party_at(party, world.as_seen_by(party, node)), Rc::clone(&open));
            let catch_up = move |world: &mut World, reply: Reply<World, bool>| {
                reports::reported(world, to, reply);
            };
            world.call(
                (party, to),
                [Duration::ZERO, FAILOVER_TIMEOUT],
                catch_up,
                move |world, _| {
                    if open.replace(open.get() - 1) == 1 {
                        world.model.end_removal(place);
                    }
                },
            );
        }
    });
}

struct Read {
    party: Party,
    id: BlockId,
    began: Instant,
    failover: Failover<Failure>,
    /// The last removal that had returned, and that the master must know of.
    removed_at: Option<Instant>,
    /// The nodes that the master had listed when it was first asked, and the generation at each.
    first_listed: Option<Vec<(Party, Option<u64>)>>,
}

pub fn read(world: &mut World, party: Party, id: BlockId) {
    let removed_at = world.model.removed_at(&id, &world.known_to_master);
    let failover = Failover::new(Vec::new(), true, FAILOVER_TIMEOUT, Duration::from_secs(30));
    take_step(
        world,
        Read { party, id, began: world.clock.now, failover, removed_at, first_listed: None },
    );
}

fn take_step(world: &mut World, mut read: Read) {
    let (party, id) = (read.party, read.id.clone());
    match read.failover.poll_step() {
        Step::Locate { pause, .. } => world.after(party, pause, move |world| {
            let locate = move |world: &mut World| {
                let (holders, is_complete) = master::locate(world, party, &id);
                let nodes = Vec::from_iter(holders.iter().map(|holder| holder.node));
                let truth = |&node| {
                    Some(party_at(party, node))
                        .map(|holder| (holder, generation_at(world, holder, &id)))
                };
                (Vec::from_iter(nodes.iter().filter_map(truth)), nodes, is_complete)
            };
            master::ask(world, party, locate, move |world, answer| {
                let is_answered = answer.is_ok_and(|(truth, nodes, is_complete)| {
                    read.first_listed.get_or_insert(truth);
                    read.failover.handle_listing(&nodes, is_complete)
                });
                if !is_answered {
                    read.failover.handle_master_failure(Failure::Silent);
                }
                take_step(world, read);
            });
        }),
        Step::Ask { holder, silence_limit, .. } => {
            let to = party_at(party, holder);
            let serve = move |world: &mut World, reply: Reply<World, Option<Content>>| {
                reply(world, world.nodes[to].store.get(&id).map(|held| held.content));
            };
            world.call(
                (party, to),
                [Duration::ZERO, silence_limit.unwrap_or(FAILOVER_TIMEOUT * 4)],
                serve,
                move |world, answer| {
                    let miss = match answer {
                        Ok(Some(content)) => return end_read(world, &read, Some(content)),
                        Ok(None) => Miss::Absent,
                        Err(Failure::Silent) => Miss::Silent(Failure::Silent),
                        Err(refused) => Miss::Failed(refused),
                    };
                    read.failover.handle_miss(holder, miss);
                    take_step(world, read);
                },
            );
        }
        Step::GiveUp { .. } => end_read(world, &read, None),
    }
}

fn end_read(
    world: &mut World,
    Read { party, id, began, removed_at, first_listed, .. }: &Read,
    content: Option<Content>,
) {
    let parties = world.clock.parties.clone();
    // Promise 2. A master that has restarted meanwhile may not have been told of the removal yet.
    if let Some((content, removed_at)) =
        content.zip(*removed_at).filter(|_| parties[MASTER].started_at <= *began)
    {
        world.check(2, !world.model.was_put_before(content, removed_at), || {
            format!("node {party} has read {id} as it was before its removal")
        });
    }
    // Promise 6.
    let listed = first_listed.as_deref().unwrap_or_default();
    let is_sound = |&&(holder, generation): &&(Party, Option<u64>)| {
        parties[holder].is_well_since(*began)
            && generation.is_some()
            && generation == generation_at(world, holder, id)
    };
    let sound = listed.iter().filter(is_sound).count();
    if sound > 0 && [MASTER, *party].iter().all(|&party| parties[party].is_well_since(*began)) {
        let (took, allowed) = (
            world.clock.now - *began,
            FAILOVER_TIMEOUT * (listed.len() - sound) as u32 + ROUND_TRIPS,
        );
        world.check(6, content.is_some() && took <= allowed, || {
            format!("reading {id} from {listed:?} gave {content:?} after {took:?}")
        });
    }
}

fn generation_at(world: &World, party: Party, id: &BlockId) -> Option<u64> {
    world.nodes[party].store.get(id).map(|held| held.description.generation)
}

pub fn leave(world: &mut World, party: Party) {
    world.nodes[party].is_leaving = true;
    let copier = &mut world.nodes[party].copier;
    copier.begin_leaving(copier.peers().to_vec());
    reports::reported(world, party, move |world, _| {
        let ids = Vec::from_iter(world.nodes[party].store.blocks.borrow().keys().cloned());
        for id in ids {
            copies::begin(world, party, &id, Purpose::TopUp, Box::new(|_, _, _| {}));
        }
    });
}
