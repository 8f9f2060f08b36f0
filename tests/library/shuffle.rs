//! Map outputs, in both of Spark's layouts.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};

use blockwire::master::BlockManagerMaster;
use blockwire::wire::Record;
use blockwire::{
    BlockId, BlockManager, BlockSelector, Bytes, Error, FetchConfig, MapStatus, Prior,
    StorageLevel, StoreError,
};

use crate::cluster::Cluster;
use crate::disk::DAMAGES;
use crate::nodes::{KIB, MIB, node, store};
use crate::outages::{FromScratch, Wrapped};
use crate::support::mock::Mock;
use crate::support::relay::{BACK, FORTH, Relay};
use crate::support::{PATIENCE, eventually, files_under, noise};

#[test]
fn only_committed_bytes_are_visible_and_the_first_commit_wins() {
    for is_consolidated in [false, true] {
        let (manager, root) = store(0, |config| config.consolidate_shuffle_files = is_consolidated);
        let write = |map, bytes: &Bytes| {
            let mut writer = manager.shuffle_writer(5, map, 2);
            bytes.chunks(1000).for_each(|record| writer.write(1, record).unwrap());
            writer
        };
        let read = |map, reducer| manager.get(&BlockId::shuffle(5, map, reducer)).unwrap();
        let bytes_on_disk = || {
            files_under(root.path())
                .iter()
                .map(|path| fs::metadata(path).unwrap().len())
                .sum::<u64>()
        };
        let [first, aborted, third, again] =
            [1, 2, 3, 4].map(|seed| noise(seed, MIB + seed as usize));

        assert_eq!(write(0, &first).commit().unwrap(), [0, first.len() as u64]);
        let half_written = write(1, &aborted);
        assert!(read(0, 1) == Some(first.clone()) && read(1, 1).is_none());
        half_written.abort();
        assert!(bytes_on_disk() - (first.len() as u64) < 100);
        write(2, &third).commit().unwrap();
        assert!(matches!(write(0, &again).commit(), Err(StoreError::OtherAttempt { .. })));
        write(0, &first).commit().unwrap();
        assert!(
            [read(0, 1), read(1, 1), read(2, 1), read(2, 0)]
                == [Some(first), None, Some(third), Some(Bytes::new())]
        );

        assert_eq!(manager.remove(BlockSelector::Shuffle(5)).unwrap(), 4);
        assert_eq!(files_under(root.path()), [] as [std::path::PathBuf; 0]);
    }
}

#[test]
fn consolidated_files_follow_peak_concurrency_and_hold_a_segment_per_map() {
    let (manager, root) = store(0, |config| config.consolidate_shuffle_files = true);
    for pair in 0..3 {
        for mut writer in [0, 1].map(|n| manager.shuffle_writer(0, 2 * pair + n, 100)) {
            (0..100).for_each(|reducer| writer.write(reducer, b"0123456789").unwrap());
            writer.commit().unwrap();
        }
    }
    assert_eq!(files_under(root.path()).len(), 2 * 100);
    let segment = manager.file_segment(&BlockId::shuffle(0, 5, 3)).unwrap();
    assert_eq!((segment.offset, segment.length), (20, 10));
    assert!(segment.path.file_name().unwrap().to_str().unwrap().starts_with("merged_shuffle_0_3_"));
}

#[test]
fn a_writer_whose_write_failed_cannot_commit() {
    let (manager, _root) = store(0, |config| config.disk_quota = Some(1 << 20));
    let mut writer = manager.shuffle_writer(0, 0, 1);
    assert!(matches!(writer.write(1, b"x"), Err(StoreError::NoSuchReducer { .. })));
    assert!(writer.write(0, &noise(1, 2 * MIB)).is_err());
    assert!(matches!(
        manager.shuffle_writer(0, 1, u32::MAX).commit(),
        Err(StoreError::TooManyReducers { .. })
    ));
    assert!(matches!(writer.commit(), Err(StoreError::QuotaExceeded { .. })));
    assert_eq!(manager.list(), []);
}

#[test]
fn a_task_that_aborts_after_its_shuffle_was_removed_leaves_no_file() {
    let (manager, root) = store(0, |config| config.consolidate_shuffle_files = true);
    let mut finished = manager.shuffle_writer(0, 0, 1);
    finished.write(0, b"output").unwrap();
    finished.commit().unwrap();
    let straggler = manager.shuffle_writer(0, 1, 1);
    manager.remove(BlockSelector::Shuffle(0)).unwrap();
    straggler.abort();
    assert_eq!(files_under(root.path()).len(), 0);
}

/// Commits `blocks` as that map of shuffle 0, on `factor` nodes.
fn commit(node: &BlockManager, map: u32, factor: u8, blocks: &[Bytes]) -> Result<MapStatus, Error> {
    let writer = node.shuffle_writer(0, map, blocks.len() as u32).with_replication(factor)?;
    writer.write_async((0..).zip(blocks.to_vec()).collect()).wait()?.commit_async().wait()
}

fn fetch_all(
    node: &BlockManager,
    outputs: &[MapStatus],
    reducers: std::ops::Range<u32>,
    config: FetchConfig,
) -> Result<BTreeMap<(u32, u32), Vec<u8>>, Error> {
    let mut blocks = BTreeMap::new();
    for block in node.fetch_outputs(outputs, reducers, config) {
        let (mut block, mut bytes) = (block?, Vec::new());
        block.read_to_end(&mut bytes).map_err(|cause| cause.downcast::<Error>().unwrap())?;
        assert!(blocks.insert((block.map, block.reducer), bytes).is_none());
    }
    Ok(blocks)
}

fn winner_of(outcome: Result<MapStatus, Error>) -> MapStatus {
    match outcome {
        Err(Error::Store(StoreError::OtherAttempt { winner, .. })) => winner,
        other => panic!("{other:?}"),
    }
}

#[test]
fn records_in_any_order_make_one_file_with_each_reducers_bytes_in_their_order() {
    let mut random = fastrand::Rng::with_seed(1);
    // In memory, spilled after an ordered start, with many reducers, and with records of many spans.
    for (reducers, records, longest, ordered) in
        [(7, 300, 100, 20), (50, 9000, 8 * KIB, 500), (100_000, 20_000, 30, 0), (3, 12, 5 * MIB, 4)]
    {
        let ((manager, root), source) = (store(0, |_| {}), noise(1, 2 * longest));
        let (writer, mut expected) =
            (manager.shuffle_writer(0, 0, reducers), vec![Vec::new(); reducers as usize]);
        let mut order = Vec::from_iter((0..records).map(|_| random.u32(..reducers)));
        order[..ordered].sort_unstable();
        for reducer in order {
            let record = &source[random.usize(..longest)..][..random.usize(..longest)];
            writer.reducer(reducer).write_all(record).unwrap();
            expected[reducer as usize].extend(record);
        }
        assert!(
            writer
                .commit()
                .unwrap()
                .into_iter()
                .eq(expected.iter().map(|block| block.len() as u64))
        );
        assert!(
            (0..reducers).all(|reducer| manager
                .get(&BlockId::shuffle(0, 0, reducer))
                .unwrap()
                .unwrap()
                == expected[reducer as usize])
        );
        assert_eq!((files_under(root.path()).len(), manager.stats().disk.blocks), (1, 1));
    }
}

#[test]
fn a_spill_that_is_damaged_fails_the_commit() {
    let (manager, root) = store(0, |_| {});
    let mut writer = manager.shuffle_writer(0, 0, 2);
    (0..20).for_each(|n| writer.write(1 - n % 2, &noise(1, MIB)).unwrap());
    DAMAGES[2](
        files_under(root.path())
            .iter()
            .max_by_key(|path| fs::metadata(path).unwrap().len())
            .unwrap(),
    );
    crate::support::assert_mentions(writer.commit().unwrap_err(), "damaged");
    assert!(files_under(root.path()).is_empty());
}

#[test]
fn each_block_answers_to_its_name_everywhere_and_can_be_removed_alone() {
    let cluster = Cluster::new();
    let [a, b] = cluster.nodes();
    commit(&a, 0, 1, &[noise(1, 10), noise(2, MIB), noise(3, 0)]).unwrap();
    let ids = [0, 1, 2, 3].map(|reducer| BlockId::shuffle(0, 0, reducer));
    let sizes = || {
        Vec::from_iter(
            cluster
                .0
                .locations(&ids)
                .unwrap()
                .iter()
                .map(|holders| holders.first().map(|holder| holder.status.size())),
        )
    };
    assert_eq!((sizes(), a.list().len()), (vec![Some(10), Some(1 << 20), Some(0), None], 3));
    assert!(b.get(&ids[1]).unwrap() == Some(noise(2, MIB)));
    assert!(
        Mock::new().call_with(a.id(), &[Record::get(ids[0].clone())]).body.ends_with(&noise(1, 10))
    );
    assert_eq!(a.put(&ids[0], "other", StorageLevel::DISK_ONLY).unwrap().prior, Prior::OtherBytes);

    assert_eq!([b.remove(&ids[0]).unwrap(), a.remove_local(&ids[2])], [1, 1]);
    assert_eq!((sizes(), a.get(&ids[0]).unwrap()), (vec![None, Some(1 << 20), None, None], None));
    assert_eq!(b.remove(BlockSelector::Prefix("shuffle_0_0_1".into())).unwrap(), 1);
    assert_eq!(a.stats().disk.blocks, 0);
    assert!(!commit(&b, 0, 1, &[noise(4, 10)]).unwrap().is_replacement);
}

#[test]
fn the_first_commit_wins_across_nodes_and_a_rerun_says_if_it_replaces_other_bytes() {
    let cluster = Cluster::new();
    let [a, b, c] = cluster.nodes();
    let (first, other) = ([noise(1, KIB), noise(2, KIB)], [noise(3, KIB), noise(4, KIB)]);
    let status = commit(&a, 0, 1, &first).unwrap();
    assert_eq!(winner_of(commit(&b, 0, 1, &other)), status);
    assert_eq!((b.list(), commit(&b, 0, 1, &first).unwrap().digest), (vec![], status.digest));

    let lost = a.id();
    drop((a, b));
    let rerun = commit(&c, 0, 1, &other).unwrap();
    assert!(
        rerun.is_replacement
            && c.map_statuses_async(0, 2)
                .wait()
                .unwrap()
                .iter()
                .map(|status| status.map(|status| status.digest))
                .eq([Some(rerun.digest), None])
    );
    // Neither kind of fetch falls back to the other bytes.
    assert!(
        c.fetch([(lost, BlockId::shuffle(0, 0, 1), 0)], FetchConfig::default())
            .next()
            .unwrap()
            .1
            .is_err()
    );
    assert!(matches!(
        fetch_all(&c, &[status], 0..2, FetchConfig::default()),
        Err(Error::OutputsLost { .. })
    ));
    assert_eq!(c.get(&BlockId::shuffle(0, 0, 1)).unwrap(), Some(noise(4, KIB)));
}

#[test]
fn a_commit_while_the_master_is_away_has_no_names_until_it_is_accepted_and_may_still_lose() {
    let cluster = Cluster::new();
    let [(a, _), (away, switch)] = [(); 2].map(|()| Wrapped::join(&cluster));
    switch.cut_off(true);
    let statuses = [0, 1].map(|map| commit(&away, map, 1, &[noise(1, 10)]).unwrap());
    let has_name = |map| a.client().get(away.id(), &BlockId::shuffle(0, map, 0)).unwrap().is_some();
    assert!(!statuses[0].is_accepted && !has_name(0));
    assert_eq!(fetch_all(&a, &statuses, 0..1, FetchConfig::default()).unwrap().len(), 2);
    commit(&a, 1, 1, &[noise(2, 10)]).unwrap();

    switch.cut_off(false);
    eventually(|| has_name(0) && away.stats().disk.blocks == 1);
    assert_eq!(away.get(&BlockId::shuffle(0, 1, 0)).unwrap(), Some(noise(2, 10)));
}

#[test]
fn a_writer_from_before_its_shuffle_was_removed_cannot_commit_here_or_elsewhere() {
    let [a, b] = Cluster::new().nodes();
    let stragglers = [a.shuffle_writer(0, 0, 1), b.shuffle_writer(0, 1, 1)];
    // Its age reaches the master no faster than a report does.
    std::thread::sleep(std::time::Duration::from_millis(300));
    a.remove_async(BlockSelector::Shuffle(0)).wait().unwrap();
    assert!(
        stragglers
            .into_iter()
            .all(|writer| matches!(writer.commit(), Err(StoreError::ShuffleRemoved { .. })))
    );
    assert_eq!([&a, &b].map(|node| node.stats().disk.blocks), [0, 0]);
    commit(&b, 1, 1, &[noise(1, 10)]).unwrap();
}

#[test]
fn a_range_of_reducers_comes_whole_and_aligned_whatever_the_skew_and_the_bound() {
    let (here, there, mut random) = (
        node(|_| {}),
        node(|config| config.store.consolidate_shuffle_files = true),
        fastrand::Rng::with_seed(1),
    );
    let (mut statuses, mut expected) = (Vec::new(), BTreeMap::new());
    for map in 0..12 {
        let blocks = Vec::from_iter(
            (0..40).map(|_| noise(random.u64(..), random.usize(..3 * MIB) >> random.u8(..24))),
        );
        statuses.push(commit([&here, &there][map as usize % 2], map, 1, &blocks).unwrap());
        expected.extend(
            (0..)
                .zip(blocks)
                .filter(|(reducer, bytes)| *reducer >= 3 && !bytes.is_empty())
                .map(|(reducer, bytes)| ((map, reducer), bytes.to_vec())),
        );
    }
    for bytes_in_flight in [1, 2 << 20, 48 << 20] {
        let mut config = FetchConfig::default();
        config.bytes_in_flight = bytes_in_flight;
        assert!(fetch_all(&here, &statuses, 3..u32::MAX, config).unwrap() == expected);
        for mut block in here.fetch_outputs(&statuses, 0..9, config).flatten() {
            let piece = std::io::BufRead::fill_buf(&mut block).unwrap();
            assert!(piece.len() < 128 || piece.as_ptr().addr() % 64 == 0);
        }
    }
}

#[test]
fn one_request_covers_many_maps_and_reducers_with_no_name_for_each_block() {
    let (mapper, reducer) = (node(|_| {}), node(|_| {}));
    let statuses = Vec::from_iter(
        (0..50).map(|map| commit(&mapper, map, 1, &vec![noise(1, 100); 100]).unwrap()),
    );
    assert_eq!(fetch_all(&reducer, &statuses, 20..70, FetchConfig::default()).unwrap().len(), 2500);
    let sent = reducer.connection_manager().stats();
    assert!(sent.messages_sent <= 2 && sent.bytes_sent < 2500, "{sent:?}");
}

#[tokio::test]
async fn a_block_over_the_bound_is_streamed_and_goes_on_from_a_replica() {
    let cluster = Cluster::new();
    let [a, _b] = cluster.nodes();
    let status = commit(&a, 0, 2, &[noise(1, 6 * MIB)]).unwrap();
    let ([reducer], mut config, mut bytes) = (cluster.nodes(), FetchConfig::default(), Vec::new());
    config.bytes_in_flight = 1 << 20;
    let mut block =
        reducer.fetch_outputs(&[status], 0..1, config).next_block().await.unwrap().unwrap();
    while let Some(piece) = block.next_piece().await.unwrap() {
        assert!(piece.len() <= 256 * KIB);
        bytes.extend(piece);
        a.shutdown();
    }
    assert!(bytes == noise(1, 6 * MIB));
}

#[test]
fn one_error_names_a_lost_node_and_its_maps_and_a_damaged_output_is_among_them() {
    let [a, b, reducer] = Cluster::new().nodes();
    let statuses = Vec::from_iter((0..6).map(|map| {
        commit([&a, &b][map as usize % 2], map, 1, &[noise(1, [KIB, MIB][map as usize / 3])])
            .unwrap()
    }));
    for map in [1, 5] {
        let segment = b.file_segment(&BlockId::shuffle(0, map, 0)).unwrap();
        std::os::unix::fs::FileExt::write_all_at(
            &fs::File::options().write(true).open(segment.path).unwrap(),
            b"damage",
            segment.offset,
        )
        .unwrap();
    }
    let lost = a.id();
    drop(a);
    let mut losses = BTreeMap::new();
    for result in reducer.fetch_outputs(&statuses, 0..1, FetchConfig::default()) {
        match result {
            Ok(block) => assert_eq!(block.map, 3),
            Err(Error::OutputsLost { node, maps, .. }) => {
                assert!(losses.insert(node, maps).is_none());
            }
            Err(other) => panic!("{other}"),
        }
    }
    assert_eq!(losses, [(lost, vec![0, 2, 4]), (b.id(), vec![1, 5])].into());
}

#[test]
fn an_output_in_either_layout_is_handed_over_and_its_old_status_still_finds_it() {
    for is_consolidated in [false, true] {
        let cluster = Cluster::new();
        let (leaving, [staying]) = (
            cluster.node_with(|config| config.store.consolidate_shuffle_files = is_consolidated),
            cluster.nodes(),
        );
        let status =
            commit(&leaving, 0, 1, &[noise(1, 300 * KIB), noise(2, 0), noise(3, 212 * KIB - 9)])
                .unwrap();
        assert_eq!(leaving.decommission(PATIENCE).saved, 1);
        drop(leaving);
        assert!(
            fetch_all(&staying, &[status], 2..3, FetchConfig::default()).unwrap()[&(0, 2)]
                == noise(3, 212 * KIB - 9)
        );
        assert!(staying.get(&BlockId::shuffle(0, 0, 0)).unwrap() == Some(noise(1, 300 * KIB)));
    }
}

#[test]
fn a_master_written_from_scratch_is_told_of_each_block() {
    let master = std::sync::Arc::new(FromScratch::default());
    let [a, b] = [(); 2].map(|()| {
        node(|config| config.master = Some(blockwire::Master::InProcess(master.clone())))
    });
    commit(&a, 0, 1, &[noise(1, 10), noise(2, 20)]).unwrap();
    let ids = [0, 1].map(|reducer| BlockId::shuffle(0, 0, reducer));
    let fetched = b.fetch_by_id_async(&ids, FetchConfig::default()).wait().unwrap();
    assert_eq!(fetched.map(|(_, bytes)| bytes.unwrap().len()).sum::<usize>(), 30);
    assert_eq!(b.remove(BlockSelector::Shuffle(0)).unwrap(), 2);
    assert_eq!(master.locations(&ids).unwrap(), [[], []]);
}

#[test]
fn streamed_blocks_share_what_they_learn_of_a_holder_and_keep_the_deadline() {
    let (cluster, block) = (Cluster::new(), noise(1, MIB));
    let [holder, _other] = cluster.nodes();
    let mut statuses =
        [0, 1].map(|map| commit(&holder, map, 2, std::slice::from_ref(&block)).unwrap());
    let (relay, (reducer, master)) = (Relay::to(holder.id()), Wrapped::join(&cluster));
    for status in &mut statuses {
        status.node = Some(relay.id().addr());
    }
    let mut config = FetchConfig::default();
    config.bytes_in_flight = MIB as u64;
    let blocks =
        |config| Vec::from_iter(reducer.fetch_outputs(&statuses, 0..1, config).map(Result::unwrap));
    let read = |mut block: blockwire::ShuffleBlock| {
        let mut bytes = Vec::new();
        block
            .read_to_end(&mut bytes)
            .map(|_| bytes)
            .map_err(|error| error.downcast::<Error>().unwrap())
    };
    let (mut moving, mut unlocated) = (blocks(config), blocks(config));
    config.deadline = Some(std::time::Duration::from_secs(2));
    let mut late = blocks(config);
    relay.slow_down(BACK, 1);
    assert!(matches!(read(late.remove(0)), Err(Error::Deadline { .. })));
    relay.slow_down(BACK, 1 << 20);

    holder.remove_local(BlockSelector::Shuffle(0));
    master.cut_off(true);
    assert!(matches!(read(unlocated.remove(0)), Err(Error::Master(_) | Error::Unreachable { .. })));
    master.cut_off(false);

    let (second, first) = (moving.pop().unwrap(), moving.pop().unwrap());
    let name = Vec::from_iter(
        format!("shuffle_0_{}_0@", second.map).encode_utf16().flat_map(u16::to_be_bytes),
    );
    assert!(read(first).unwrap() == block);
    let before = relay.seen(FORTH).len();
    assert!(read(second).unwrap() == block);
    assert!(!relay.seen(FORTH)[before..].windows(name.len()).any(|bytes| bytes == name));
}
