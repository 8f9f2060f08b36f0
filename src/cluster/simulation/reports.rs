//! Drives a node's [`Reporting`](crate::cluster::Reporting).

use std::mem;
use std::time::{Duration, Instant};

use super::clock::{MASTER, Network, Party};
use super::world::{Fault, HEARTBEAT, Node, Waiter, World, listed_address};
use super::{copies, master};
use crate::block::BlockSelector;
use crate::cluster::{Call, Cleanup};
use crate::master::{BlockReport, Born, Order};

struct Round {
    party: Party,
    began: Instant,
    waiters: Vec<Waiter>,
}

pub fn start_node(world: &mut World, party: Party) {
    let (now, seed) = (world.clock.now, world.clock.random.u64(..));
    let process = &mut world.clock.parties[party];
    (process.incarnation, process.is_running, process.started_at) =
        (process.incarnation + 1, true, now);
    world.nodes[party] = Node::new(seed, now);
    heartbeat(world, party);
}

fn heartbeat(world: &mut World, party: Party) {
    reported(world, party, |_, _| {});
    world.nodes[party].copier.handle_heartbeat(world.clock.now);
    copies::drive(world, party);
    world.after(party, HEARTBEAT, move |world| heartbeat(world, party));
}

pub fn reported(world: &mut World, party: Party, then: impl FnOnce(&mut World, bool) + 'static) {
    world.nodes[party].waiters.push(Box::new(then));
    begin_round(world, party);
}

fn begin_round(world: &mut World, party: Party) {
    let node = &mut world.nodes[party];
    if !node.waiters.is_empty() && !mem::replace(&mut node.is_in_round, true) {
        let tells_losses = world.fault != Some(Fault::DamageIsEviction);
        node.reporting.set_standing(node.is_leaving, node.copier.backlog() > 0);
        node.reporting.begin_round(
            node.store
                .changes
                .take()
                .into_iter()
                .map(|(id, is_lost)| (id, is_lost && tells_losses)),
            true,
        );
        let round = Round { party, began: world.clock.now, waiters: mem::take(&mut node.waiters) };
        make_call(world, round);
    }
}

fn make_call(world: &mut World, round: Round) {
    let (party, sent_at) = (round.party, world.clock.now);
    let node = &mut world.nodes[party];
    match node.reporting.poll_call(&node.store, sent_at) {
        None => end_round(world, round),
        Some(Call::Register) => {
            let register =
                move |world: &mut World| world.directory().register(listed_address(party));
            master::ask(world, party, register, move |world, answer| match answer {
                Ok(()) => {
                    let node = &mut world.nodes[party];
                    node.heard_at_joining = node.recollection.heard();
                    node.reporting.handle_registered(world.clock.now);
                    make_call(world, round);
                }
                Err(_) => fail_round(world, round),
            });
        }
        Some(Call::Report(mut reports)) => {
            let unstamped = |report: &BlockReport| match report.born? {
                Born::Ago(age) => Some((
                    report.id.clone(),
                    node.store.get(&report.id)?.content,
                    Duration::from_micros(age),
                )),
                Born::At(_) => None,
            };
            let unstamped = Vec::from_iter(reports.iter().filter_map(unstamped));
            if world.fault == Some(Fault::CopiesHaveNoAge) {
                for report in reports.iter_mut() {
                    report.born = None;
                }
            }
            if world.fault == Some(Fault::LatestCommitWins) {
                for report in reports.iter_mut().filter(|report| report.outline.is_some()) {
                    report.born = Some(Born::At(u64::MAX));
                }
            }
            let answer = move |world: &mut World| {
                for (id, content, age) in unstamped {
                    world.model.prolong_put(
                        &id,
                        content,
                        world.clock.now - age + age / 999 + Duration::from_millis(1),
                    );
                }
                let mut orders = world.directory().report(listed_address(party), &reports).unwrap();
                for orders in orders.iter_mut() {
                    orders.retain(|order| is_passed_on(world, order));
                }
                (orders, world.known_to_master.clone(), world.clock.parties[MASTER].incarnation)
            };
            master::ask(world, party, answer, move |world, answer| {
                let Ok((orders, known, master)) = answer else { return fail_round(world, round) };
                let node = &mut world.nodes[party];
                let duties = node.reporting.handle_answer(orders, &node.store);
                if node.reporting.is_registered() {
                    node.known_removals.extend(known);
                    if world.clock.parties[MASTER].incarnation == master {
                        world.known_to_master.extend(&node.known_removals);
                    }
                }
                if !node.is_leaving {
                    node.copier.repair(duties.repairs);
                }
                clean_up(world, party, duties.cleanup);
                copies::drive(world, party);
                make_call(world, round);
            });
        }
    }
}

fn is_passed_on(world: &mut World, order: &Order) -> bool {
    let Order::Repair { id, .. } = order else { return true };
    let count = world.repairs_ordered.entry(id.clone()).or_default();
    *count += 1;
    world.fault != Some(Fault::RepairGivesUp) || *count <= 6
}

fn fail_round(world: &mut World, round: Round) {
    world.nodes[round.party].reporting.handle_failure();
    end_round(world, round);
}

fn end_round(world: &mut World, Round { party, began, waiters }: Round) {
    let node = &mut world.nodes[party];
    let is_listed = node.reporting.is_listed();
    node.is_in_round = false;
    node.reported_up_to = node.reported_up_to.max(is_listed.then_some(began));
    for waiter in waiters {
        waiter(world, is_listed);
    }
    if world.clock.parties[party].is_running {
        begin_round(world, party);
    }
}

fn clean_up(world: &mut World, party: Party, cleanup: Cleanup) {
    let takes = world.clock.time_up_to(Duration::from_millis(300));
    let node = &mut world.nodes[party];
    if cleanup.is_quick() && node.cleanups.is_empty() {
        return cleanup.apply(&node.store, &node.recollection);
    }
    node.cleanups.push_back((cleanup, node.heard_at_joining));
    world.after(party, takes, move |world| {
        let node = &mut world.nodes[party];
        let (cleanup, heard) = node.cleanups.pop_front().unwrap();
        cleanup.apply(&node.store, &node.recollection);
        for (id, held, removal) in node.store.dropped.take() {
            // Promise 2: a node drops a block only for a removal of it, or for one that it has missed.
            let heard =
                heard.map_or(world.clock.parties[party].started_at, |heard| world.time_of(heard));
            let has_missed_one = world
                .model
                .removals
                .iter()
                .any(|removal| removal.taken_at + Duration::from_millis(1) > heard);
            let is_due = id.is_map_output()
                || world.model.may_be_removed(
                    &id,
                    if held.is_original { held.put_at } else { world.clock.start },
                );
            let is_floor = removal.blocks == BlockSelector::Prefix(String::new())
                || removal.stamp <= world.nodes[party].recollection.floor();
            world.check(2, is_due || is_floor && has_missed_one, || {
                format!("node {party} has dropped {id} for {removal:?}")
            });
        }
    });
}
