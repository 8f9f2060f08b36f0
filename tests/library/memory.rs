//! The memory store: eviction, typed values, and puts, reads and removals that overlap.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::{fs, io, thread};

use blockwire::{
    BlockId, BlockManager, BlockSelector, BlockStatus, BlockValue, Bytes, Error, Prior, RawLevel,
    StorageLevel, StoreError,
};
use serde_json::Value;

use crate::nodes::{Gated, KIB, MIB, node, store};
use crate::support::{assert_mentions, files_under, fixture, id, noise};

const MEMORY: StorageLevel = StorageLevel::MEMORY_ONLY_SER;
const BOTH: StorageLevel = StorageLevel::MEMORY_AND_DISK_SER;
const BLOCK: usize = 100 * KIB;

fn room_for(blocks: usize) -> usize {
    blocks * (BLOCK + KIB)
}

fn names<Mode>(
    manager: &BlockManager<Mode>,
    is_in_tier: fn(&BlockStatus) -> bool,
) -> BTreeSet<String> {
    manager
        .list()
        .iter()
        .filter(|(_, status)| is_in_tier(status))
        .map(|(id, _)| id.name().to_owned())
        .collect()
}

/// Replays Spark's trace at `manager`, and compares both tiers after every step.
fn replay_trace(
    manager: &BlockManager,
    put: impl Fn(&BlockId, Bytes, StorageLevel),
    get: impl Fn(&BlockId) -> Option<Bytes>,
) {
    let trace = fs::read_to_string(fixture("store-trace.jsonl")).unwrap();
    assert_eq!(trace.lines().count(), 600);
    for line in trace.lines() {
        let step: Value = serde_json::from_str(line).unwrap();
        let block = || id(step["id"].as_str().unwrap());
        let number = |key: &str| step[key].as_u64().unwrap();
        match step["op"].as_str().unwrap() {
            "put" => {
                let level =
                    RawLevel { flags: number("level") as i32, replication: 1 }.try_into().unwrap();
                put(&block(), noise(0, number("size") as usize), level);
            }
            "get" => assert_eq!(
                get(&block()).is_some_and(|bytes| bytes == noise(0, bytes.len())),
                step["hit"],
                "{line}"
            ),
            "remove" => drop(manager.remove(block())),
            _ => drop(manager.remove(BlockSelector::Rdd(number("rdd") as u32))),
        }
        let tiers = [
            names(manager, |status| status.memory.is_some()),
            names(manager, |status| status.disk.is_some()),
        ];
        assert_eq!(
            tiers,
            ["memory", "disk"].map(|tier| serde_json::from_value(step[tier].clone()).unwrap()),
            "{line}"
        );
    }
}

#[test]
fn sparks_trace_agrees_after_every_step() {
    let manager = node(|config| config.store.memory = Some(1_081_344));
    replay_trace(
        &manager,
        |id, bytes, level| drop(manager.put(id, bytes, level)),
        |id| manager.get(id).unwrap(),
    );
}

#[test]
fn sparks_trace_agrees_over_the_wire() {
    let (manager, other) = (node(|config| config.store.memory = Some(1_081_344)), node(|_| {}));
    let (client, peer) = (other.client(), manager.id());
    replay_trace(
        &manager,
        |id, bytes, level| drop(client.put(peer, id, bytes, level)),
        |id| client.get(peer, id).unwrap(),
    );
}

#[test]
fn eviction_skips_the_incoming_rdd_and_evicts_nothing_in_vain() {
    let (manager, _root) = store(room_for(2), |_| {});
    let put = |name, size| manager.put(&id(name), noise(0, size), MEMORY);
    put("rdd_0_0", BLOCK).unwrap();
    put("rdd_1_0", BLOCK).unwrap();
    assert!(matches!(put("rdd_0_9", 2 * BLOCK), Err(Error::Store(StoreError::NoRoom { .. }))));
    assert!(matches!(put("huge", 3 * BLOCK), Err(Error::Store(StoreError::TooLarge { .. }))));
    assert_eq!(put("rdd_0_1", BLOCK).unwrap().displaced, [(id("rdd_1_0"), BlockStatus::default())]);
    assert!(matches!(put("rdd_0_2", BLOCK), Err(Error::Store(StoreError::NoRoom { .. }))));
    assert_eq!(names(&manager, |_| true), ["rdd_0_0", "rdd_0_1"].map(String::from).into());
}

#[test]
fn a_put_reports_where_it_went_what_it_displaced_and_what_was_there() {
    let (manager, _root) = store(room_for(1), |_| {});
    let put = |name, seed| manager.put(&id(name), noise(seed, BLOCK), BOTH).unwrap();
    assert_eq!(
        (put("a", 1).prior, put("a", 1).prior, put("a", 2).prior),
        (Prior::Absent, Prior::SameBytes, Prior::OtherBytes)
    );
    let report = put("b", 3);
    let [(victim, status)] = &report.displaced[..] else { panic!("{report:?}") };
    assert_eq!(
        (report.status.memory, victim, status.memory, status.disk),
        (Some(BLOCK as u64), &id("a"), None, Some(BLOCK as u64))
    );
    assert_eq!((put("a", 1).prior, put("a", 2).prior), (Prior::SameBytes, Prior::OtherBytes));

    assert_eq!(
        (manager.get(&id("a")).unwrap(), manager.get(&id("c")).unwrap()),
        (Some(noise(1, BLOCK)), None)
    );
    let stats = manager.stats();
    assert_eq!(
        (stats.memory.blocks, stats.disk.blocks, stats.disk.bytes),
        (1, 2, 2 * BLOCK as u64)
    );
    assert_eq!((stats.hits, stats.misses, stats.evictions, stats.spills), (1, 1, 2, 2));
}

#[test]
fn removal_takes_a_block_an_rdd_a_broadcast_or_a_shuffle_and_nothing_else() {
    let (manager, root) = store(0, |_| {});
    let all = [
        "rdd_1_0",
        "rdd_1_1",
        "rdd_11_0",
        "broadcast_1",
        "broadcast_1_piece0",
        "broadcast_11",
        "shuffle_1_0_0",
        "shuffle_1_0_0.index",
        "x",
    ];
    for name in &all {
        manager.put(&id(name), "x", BOTH).unwrap();
    }
    let selectors = [
        BlockSelector::Rdd(1),
        BlockSelector::Broadcast(1),
        BlockSelector::Shuffle(1),
        id("x").into(),
        id("x").into(),
    ];
    assert_eq!(selectors.map(|selector| manager.remove(selector).unwrap()), [2, 2, 2, 1, 0]);
    assert_eq!(names(&manager, |_| true), ["broadcast_11", "rdd_11_0"].map(String::from).into());
    assert_eq!(files_under(root.path()).len(), 2);
}

struct Other;

impl BlockValue for Other {
    fn encode(&self) -> io::Result<Bytes> {
        panic!("planted")
    }

    fn decode(_: Bytes) -> io::Result<Self> {
        Err(io::Error::other("not mine"))
    }

    fn size_estimate(&self) -> usize {
        0
    }
}

#[test]
fn a_value_is_shared_until_it_spills_and_keeps_its_type() {
    let (manager, _root) = store(room_for(1), |_| {});
    let (value, gate) = Gated::new(noise(1, BLOCK));
    manager.put_value(&id("v"), value.clone(), StorageLevel::MEMORY_AND_DISK).unwrap();
    let get = || manager.get_value::<Gated>(&id("v")).unwrap().unwrap();
    let is_wrong_type = || {
        matches!(
            manager.get_value::<Other>(&id("v")),
            Err(Error::Store(StoreError::WrongType { .. }))
        )
    };
    assert!(Arc::ptr_eq(&get(), &value) && is_wrong_type() && !gate.was_reached());

    gate.open();
    manager.put(&id("b"), noise(2, BLOCK), BOTH).unwrap();
    assert!(is_wrong_type());
    let decoded = get();
    assert!(decoded.bytes == value.bytes && Arc::ptr_eq(&get(), &decoded));
    assert_mentions(manager.get_value::<Other>(&id("b")).err().unwrap(), "not mine");
}

#[test]
fn an_encoder_that_panics_fails_its_put_and_leaves_the_name_free() {
    let (manager, _root) = store(0, |_| {});
    assert_mentions(
        manager.put_value(&id("v"), Arc::new(Other), StorageLevel::MEMORY_AND_DISK).unwrap_err(),
        "panicked",
    );
    assert_eq!(manager.put(&id("v"), "x", BOTH).unwrap().prior, Prior::Absent);
}

#[test]
fn a_reader_waits_for_a_put_in_progress() {
    let ((manager, _root), (value, gate)) = (store(0, |_| {}), Gated::new("first".into()));
    thread::scope(|scope| {
        scope.spawn(|| manager.put_value(&id("a"), value, StorageLevel::MEMORY_AND_DISK).unwrap());
        gate.wait_until_reached();
        let get = scope.spawn(|| manager.get(&id("a")).unwrap());
        assert!(!manager.contains(&id("a")));
        gate.open();
        assert_eq!(get.join().unwrap().unwrap(), "first");
    });
}

#[test]
fn a_failed_put_releases_its_readers_and_the_next_put_starts_afresh() {
    let ((manager, _root), (value, gate)) = (store(0, |_| {}), Gated::new("first".into()));
    thread::scope(|scope| {
        let first =
            scope.spawn(|| manager.put_value(&id("a"), value, StorageLevel::MEMORY_AND_DISK));
        gate.wait_until_reached();
        let get = scope.spawn(|| manager.get(&id("a")));
        let second = scope.spawn(|| manager.put(&id("a"), "second", BOTH));
        gate.fail();
        assert_mentions(first.join().unwrap().unwrap_err(), "planted failure");
        assert!(get.join().unwrap().unwrap().is_none_or(|bytes| bytes == "second"));
        assert_eq!(second.join().unwrap().unwrap().prior, Prior::Absent);
    });
}

#[test]
fn a_block_on_its_way_to_disk_stays_readable_and_removal_leaves_no_orphan_or_old_bytes() {
    for new_bytes in [None, Some("new")] {
        let (manager, root) = store(room_for(1), |_| {});
        let (value, gate) = Gated::new(noise(1, BLOCK));
        let block = id("a");
        manager.put_value(&block, value.clone(), StorageLevel::MEMORY_AND_DISK).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| manager.put(&id("b"), noise(2, BLOCK), MEMORY).unwrap());
            gate.wait_until_reached();
            assert!(
                manager.contains(&block)
                    && Arc::ptr_eq(&manager.get_value(&block).unwrap().unwrap(), &value)
            );
            assert_eq!((manager.remove(&block).unwrap(), manager.get(&block).unwrap()), (1, None));
            new_bytes.inspect(|&bytes| {
                drop(manager.put(&block, bytes, StorageLevel::DISK_ONLY).unwrap());
            });
            gate.open();
        });
        assert_eq!(manager.get(&block).unwrap(), new_bytes.map(Bytes::from));
        assert_eq!(files_under(root.path()).len(), new_bytes.iter().count());
    }
}

#[test]
fn when_a_spill_fails_the_remaining_victims_stay_readable_and_counted() {
    let (manager, _root) =
        store(room_for(3), |config| config.disk_quota = Some(BLOCK as u64 * 3 / 2));
    (0..3)
        .for_each(|n| drop(manager.put(&BlockId::task_result(n), noise(n, BLOCK), BOTH).unwrap()));
    let error = manager.put(&id("large"), noise(9, 3 * BLOCK), MEMORY).unwrap_err();
    assert!(matches!(error, Error::Store(StoreError::QuotaExceeded { .. })));

    let stats = manager.stats();
    assert_eq!(
        (stats.memory.blocks, stats.disk.blocks, stats.memory_used / BLOCK as u64),
        (2, 1, 2)
    );
    assert!(
        [1, 2, 0]
            .iter()
            .all(|&n| manager.get(&BlockId::task_result(n)).unwrap() == Some(noise(n, BLOCK)))
    );
    assert!(!manager.contains(&id("large")));
}

#[test]
fn reading_a_block_larger_than_memory_caches_and_evicts_nothing() {
    let (manager, _root) = store(MIB, |_| {});
    manager.put(&id("small"), "x", MEMORY).unwrap();
    manager.put(&id("large"), noise(1, 64 * MIB), BOTH).unwrap();
    assert!(manager.get(&id("large")).unwrap().unwrap() == noise(1, 64 * MIB));
    assert_eq!((manager.stats().memory.bytes, manager.stats().evictions), (1, 0));
}

#[test]
fn a_stalled_spill_holds_up_neither_other_blocks_nor_the_network() {
    let manager = node(|config| config.store.memory = Some(room_for(2) as u64 + 4096));
    let other = node(|_| {});
    let (value, gate) = Gated::new(noise(1, BLOCK));
    manager.put_value(&id("old"), value, StorageLevel::MEMORY_AND_DISK).unwrap();
    manager.put(&id("young"), noise(2, BLOCK), MEMORY).unwrap();
    let stalled = other.client().put_async(manager.id(), &id("new"), noise(3, BLOCK), MEMORY);
    gate.wait_until_reached();

    manager.put(&id("tiny"), "x", MEMORY).unwrap();
    assert_eq!(manager.get(&id("young")).unwrap(), Some(noise(2, BLOCK)));
    assert_eq!(other.client().get(manager.id(), &id("tiny")).unwrap().unwrap(), "x");
    gate.open();
    stalled.wait().unwrap();
}

#[test]
fn many_threads_agree_with_a_simple_model() {
    let (manager, root) = store(5 * 3 * KIB, |_| {});
    // Each thread owns five names, so its model is exact although all evict each other's blocks.
    let work = |thread: u32| {
        let (mut random, mut model) = (fastrand::Rng::with_seed(thread.into()), vec![None; 5]);
        for _ in 0..3000 {
            let number = random.usize(..5);
            let block = BlockId::rdd(number as u32 % 3, thread * 5 + number as u32);
            let held = &mut model[number];
            match random.u8(..4) {
                0 => {
                    assert_eq!(manager.remove(&block).unwrap(), usize::from(held.take().is_some()));
                }
                1 => {
                    let bytes = noise(random.u64(..), random.usize(8..5 * KIB));
                    let prior = manager.put(&block, bytes.clone(), BOTH).unwrap().prior;
                    assert_eq!(
                        prior,
                        if held.is_some() { Prior::OtherBytes } else { Prior::Absent }
                    );
                    held.get_or_insert(bytes);
                }
                _ => assert_eq!(manager.get(&block).unwrap(), *held),
            }
            // All threads also fight over one name, whose bytes follow from their length.
            let size = random.usize(..KIB);
            match random.u8(..4) {
                0 => drop(manager.remove(id("shared")).unwrap()),
                1 => drop(
                    manager
                        .put(&id("shared"), noise(size as u64, size), StorageLevel::DISK_ONLY)
                        .unwrap(),
                ),
                _ => assert!(
                    manager
                        .get(&id("shared"))
                        .unwrap()
                        .is_none_or(|bytes| bytes == noise(bytes.len() as u64, bytes.len()))
                ),
            }
        }
    };
    thread::scope(|scope| (0..4).for_each(|thread| drop(scope.spawn(move || work(thread)))));

    let (stats, blocks) = (manager.stats(), manager.list());
    assert_eq!(
        stats.memory.bytes,
        blocks.iter().filter_map(|(_, status)| status.memory).sum::<u64>()
    );
    assert_eq!(stats.disk.blocks as usize, files_under(root.path()).len());
    assert!(stats.spills > 100 && stats.memory_used <= stats.memory_budget);
    for (block, _) in blocks {
        assert_eq!(manager.remove(block).unwrap(), 1);
    }
    assert_eq!((manager.stats().memory_used, files_under(root.path())), (0, Vec::new()));
}

#[test]
fn a_value_that_cannot_be_encoded_does_not_block_eviction() {
    let (manager, _root) = store(room_for(1), |_| {});
    manager.put_value(&id("stuck"), Arc::new(Other), StorageLevel::MEMORY_AND_DISK).unwrap();
    (0..3).for_each(|n| {
        drop(manager.put(&BlockId::task_result(n), noise(n, BLOCK), MEMORY).unwrap());
    });
    assert!(manager.contains(&id("stuck")));
}

#[test]
fn reading_bytes_as_a_value_does_not_change_the_bytes() {
    struct Trimmed(String);
    impl BlockValue for Trimmed {
        fn encode(&self) -> io::Result<Bytes> {
            Ok(self.0.clone().into())
        }
        fn decode(bytes: Bytes) -> io::Result<Self> {
            Ok(Self(String::from_utf8_lossy(&bytes).trim().to_owned()))
        }
        fn size_estimate(&self) -> usize {
            self.0.len()
        }
    }
    let (manager, _root) = store(MIB, |_| {});
    manager.put_stream(&id("a"), &b" a "[..], StorageLevel::MEMORY_AND_DISK).unwrap();
    assert_eq!(manager.get_value::<Trimmed>(&id("a")).unwrap().unwrap().0, "a");
    assert_eq!(manager.get(&id("a")).unwrap().unwrap(), " a ");
}

#[test]
fn putting_the_same_bytes_with_disk_saves_a_memory_only_block_from_eviction() {
    let (manager, _root) = store(MIB, |_| {});
    let bytes = noise(0, 400 * KIB);
    for name in ["same", "other"] {
        manager.put(&id(name), bytes.clone(), StorageLevel::MEMORY_ONLY_SER).unwrap();
    }
    manager.put(&id("same"), bytes.clone(), StorageLevel::DISK_ONLY).unwrap();
    manager.put(&id("other"), "other bytes", StorageLevel::DISK_ONLY).unwrap();
    manager.put(&id("large"), noise(1, 900 * KIB), StorageLevel::MEMORY_ONLY_SER).unwrap();
    assert!(manager.get(&id("same")).unwrap() == Some(bytes) && !manager.contains(&id("other")));
}
