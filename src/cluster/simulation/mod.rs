//! A whole cluster on a virtual clock: the real directory, reporting, copier and failover, over
//! stores and a network that are models.
//!
//! Each answer is checked as it is given against the promises in `docs/cluster.md`. Promise 4 is
//! about what happens in the end, so it is checked once the trouble is over.

mod clock;
mod copies;
mod engine;
mod master;
mod model;
mod reports;
mod shuffle;
mod store;
mod world;

use std::collections::BTreeMap;
use std::time::Duration;

use self::clock::{MASTER, Network, Party};
use self::world::{Fault, NODES, World};
use crate::block::{BlockId, BlockSelector};

const STEPS: usize = 300;
/// The longest wait between two repairs of a block, a slow copy, and some to spare.
const TIME_TO_MEND: Duration = Duration::from_secs(400);

fn run(seed: u64, fault: Option<Fault>) -> World {
    let mut world = World::new(seed, fault);
    master::start(&mut world);
    (1..NODES).for_each(|party| reports::start_node(&mut world, party));
    let (trouble_in, removal_in) = (world.clock.random.u32(4..40), world.clock.random.u32(5..60));
    for _ in 0..STEPS {
        let pause = Duration::from_millis(if world.clock.random.bool() { 3 } else { 1500 });
        let pause = world.clock.time_up_to(pause);
        world.run_for(pause);
        if world.clock.random.u32(..trouble_in) == 0 {
            make_trouble(&mut world);
        } else {
            let is_removal = world.clock.random.u32(..removal_in) == 0;
            work(&mut world, is_removal);
        }
    }
    if seed.is_multiple_of(8) {
        squeeze(&mut world);
    }
    mend(&mut world);
    world
}

fn some_block(world: &mut World) -> BlockId {
    BlockId::rdd(world.clock.random.u32(..3), world.clock.random.u32(..4))
}

fn work(world: &mut World, is_removal: bool) {
    let (party, id, choice) =
        (world.clock.random.usize(1..=NODES), some_block(world), world.clock.random.u8(..11));
    world.after(party, Duration::ZERO, move |world| match (is_removal, choice) {
        (true, 0) => engine::remove(world, party, BlockSelector::Prefix(id.name()[..5].into())),
        (true, 3) => engine::remove(world, party, BlockSelector::Shuffle(0)),
        (true, 1 | 2) => engine::remove(world, party, BlockSelector::family_of(&id).unwrap()),
        (true, _) => engine::remove(world, party, id.into()),
        (false, 0..3) => engine::put(world, party, &id, choice + 1),
        (false, 9) => shuffle::run_map_task(world, party),
        (false, 10) => shuffle::check_listing(world, party),
        (false, _) => engine::read(world, party, id),
    });
}

fn make_trouble(world: &mut World) {
    let (party, id) = (world.clock.random.usize(1..=NODES), some_block(world));
    let most = Duration::from_secs([1, 8, 20, 120][world.clock.random.usize(..4)]);
    let lasts = world.clock.time_up_to(most);
    let (until, process) = (world.clock.now + lasts, world.clock.parties[party]);
    let extend = |end: &mut std::time::Instant| *end = until.max(*end);
    match world.clock.random.u8(..12) {
        0 | 1 => extend(&mut world.clock.parties[party].paused_until),
        2 | 3 => extend(&mut world.clock.parties[party].cut_off_until),
        4 => extend(&mut world.clock.parties[MASTER].paused_until),
        5 => restart(world, MASTER, lasts),
        6 => restart(world, party, lasts),
        7 => extend(&mut world.nodes[party].full_until),
        8 => extend(&mut world.nodes[party].slow_until),
        9 => _ = world.nodes[party].store.drop_block(&id, true),
        10 => {
            world.model.evicted.extend(world.nodes[party].store.drop_block(&id, false).map(|_| id));
        }
        _ if !process.is_running => {}
        _ => {
            world.after(party, Duration::ZERO, move |world| engine::leave(world, party));
            world.after(party, Duration::from_secs(25), move |world| restart(world, party, lasts));
        }
    }
}

fn restart(world: &mut World, party: Party, down_for: Duration) {
    if std::mem::take(&mut world.clock.parties[party].is_running) {
        world.clock.schedule(world.clock.now + down_for, move |world| {
            if party == MASTER { master::start(world) } else { reports::start_node(world, party) }
        });
    }
}

/// A node is lost while no other has room for its blocks, for longer than many repairs.
fn squeeze(world: &mut World) {
    let lasts = Duration::from_secs(700);
    for node in &mut world.nodes {
        node.full_until = world.clock.now + lasts;
    }
    restart(world, 2, lasts);
    world.run_for(lasts);
}

/// Promise 4, once all trouble has passed and an empty node has joined.
fn mend(world: &mut World) {
    world.run_for(Duration::from_secs(20));
    if !world.clock.parties[NODES].is_running {
        reports::start_node(world, NODES);
    }
    let mut lacking = None;
    for _ in 0..TIME_TO_MEND.as_secs() / 5 {
        world.run_for(Duration::from_secs(5));
        let mut blocks = BTreeMap::<BlockId, (u8, u8)>::new();
        for party in world.running_nodes() {
            for (id, held) in world.nodes[party].store.blocks.borrow().iter() {
                let (copies, factor) = blocks.entry(id.clone()).or_default();
                (*copies, *factor) =
                    (*copies + 1, held.description.level.replication().max(*factor));
            }
        }
        lacking = blocks
            .into_iter()
            .find(|(id, (copies, factor))| copies < factor && !world.model.evicted.contains(id));
        if lacking.is_none() {
            break;
        }
    }
    world.check(4, lacking.is_none(), || format!("a block stays below its factor: {lacking:?}"));
}

#[test]
fn the_promises_hold() {
    let mut checks = [0; 7];
    for seed in crate::simulation_seeds(0..60) {
        let world = run(seed, None);
        assert_eq!(world.breach, None, "seed {seed}");
        checks = std::array::from_fn(|promise| checks[promise] + world.checks[promise]);
    }
    println!("checks of each promise: {:?}", &checks[1..]);
    assert!(checks[1..].iter().all(|&count| count > 0));
}

#[test]
fn they_hold_when_a_removal_is_forgotten_or_a_report_overtakes_a_loss() {
    for seed in [14_856, 31_486, 69_457, 95_269] {
        assert_eq!(run(seed, None).breach, None, "seed {seed}");
    }
}

#[test]
fn each_planted_fault_breaks_its_promise() {
    use Fault::*;
    for (fault, promise) in [
        (CopiesHaveNoAge, 2),
        (NewMasterIsSure, 1),
        (LoopbackIsPassedOn, 3),
        (DamageIsEviction, 4),
        (RepairGivesUp, 4),
        (LatestCommitWins, 5),
    ] {
        let breaks = |seed: &u64| {
            run(*seed, Some(fault)).breach.is_some_and(|(broken, _)| broken == promise)
        };
        let seed = (0..500).find(breaks).unwrap_or_else(|| panic!("{fault:?} goes unnoticed"));
        assert_eq!(run(seed, None).breach, None);
        println!("{fault:?} is caught at seed {seed}");
    }
}
