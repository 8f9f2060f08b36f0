//! Map outputs, in both of Spark's layouts.

use std::fs;

use blockwire::wire::{BUSY, Envelope, Record, encode_records};
use blockwire::{BlockId, BlockSelector, Bytes, StorageLevel, StoreError};

use crate::nodes::{MIB, node, store};
use crate::support::mock::Mock;
use crate::support::{eventually, files_under, id, noise};

#[test]
fn only_committed_bytes_are_visible_and_the_latest_commit_wins() {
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
        assert_eq!(bytes_on_disk(), first.len() as u64);
        write(2, &third).commit().unwrap();
        write(0, &again).commit().unwrap();
        assert!(
            [read(0, 1), read(1, 1), read(2, 1), read(2, 0)]
                == [Some(again), None, Some(third), Some(Bytes::new())]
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

#[test]
fn a_block_that_is_committed_again_while_it_is_served_is_not_called_missing() {
    let (server, mut reducer) = (node(|_| {}), Mock::new());
    let commit = |bytes: &[u8]| {
        let mut writer = server.shuffle_writer(0, 0, 1);
        writer.write(0, bytes).unwrap();
        writer.commit().unwrap();
    };
    commit(b"first run");
    // The reply stalls in this block, before the shuffle file is opened.
    server.put(&id("large"), noise(0, 60 * MIB), StorageLevel::DISK_ONLY).unwrap();
    let gets = [id("large"), BlockId::shuffle(0, 0, 0)].map(Record::get);
    reducer.send(server.id(), Envelope::request(2), &encode_records(&gets));
    eventually(|| server.stats().hits == 2);
    commit(b"second run");

    let ack = reducer.receive();
    assert!(ack.header.envelope.error && ack.body.starts_with(BUSY.as_bytes()));
}
