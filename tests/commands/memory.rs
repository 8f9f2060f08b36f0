//! The resident memory of a `serve` process stays within 1.25 times its budget and 64 MiB.

#![cfg(target_os = "linux")]

use std::fs;
use std::os::unix::fs::MetadataExt;

use blockwire::wire::Record;
use blockwire::{BlockClient, BlockId, ConnectionManager, StorageLevel};

use crate::support::mock::Mock;
use crate::support::process::Daemon;
use crate::support::{assert_mentions, eventually, files_under, noise};

const MIB: usize = 1 << 20;
const MEMORY: StorageLevel = StorageLevel::MEMORY_ONLY_SER;
const BOTH: StorageLevel = StorageLevel::MEMORY_AND_DISK_SER;

struct Rig {
    node: Daemon,
    mebibytes: usize,
    client: BlockClient,
    _connections: ConnectionManager,
}

impl Rig {
    fn new(mebibytes: usize, options: &[&str]) -> Self {
        let node = Daemon::serve(&[&["--memory", &format!("{mebibytes}m")], options].concat());
        let connections = ConnectionManager::start(Default::default()).unwrap();
        let client = BlockClient::new(connections.sender());
        Self { node, mebibytes, client, _connections: connections }
    }

    fn put_at_once(&self, numbers: std::ops::Range<u64>, size: usize, level: StorageLevel) {
        let bytes = noise(0, size);
        let put = |n| self.client.put_async(self.node.id(), &name(n), bytes.clone(), level);
        for put in numbers.map(put).collect::<Vec<_>>() {
            put.wait().unwrap();
        }
    }

    /// Puts ten-byte blocks until `count` are stored, or returns why one was not.
    fn put_tiny(&self, count: u64, level: StorageLevel) -> Result<(), String> {
        let mut peer = Mock::new();
        (0..count / 1000).try_for_each(|batch| {
            let put = |n| Record::put(name(1000 + batch * 1000 + n), "ten bytes.", level);
            let ack = peer.call_with(self.node.id(), &(0..1000).map(put).collect::<Vec<_>>());
            let text = String::from_utf8_lossy(&ack.body);
            if ack.header.envelope.error { Err(text.into()) } else { Ok(()) }
        })
    }

    #[track_caller]
    fn assert_within_bound(&self) {
        let status = fs::read_to_string(format!("/proc/{}/status", self.node.child.id())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        let peak = peak.trim_end_matches("kB").trim().parse::<usize>().unwrap() >> 10;
        assert!(peak <= self.mebibytes * 5 / 4 + 64, "{peak} MiB were resident");
    }
}

fn name(number: u64) -> BlockId {
    BlockId::task_result(number)
}

#[test]
fn large_puts_at_once_and_memory_only_puts_of_nearly_the_whole_budget() {
    let rig = Rig::new(160, &[]);
    rig.put_at_once(0..5, 36 * MIB, MEMORY);
    rig.put_at_once(5..13, 36 * MIB, BOTH);
    rig.put_at_once(13..14, 159 * MIB, MEMORY);
    rig.put_at_once(14..16, 159 * MIB, MEMORY);
    rig.assert_within_bound();
}

#[test]
fn blocks_that_clients_are_slow_to_read() {
    let (rig, mut readers) = (Rig::new(64, &[]), Vec::new());
    for number in 0..16 {
        rig.put_at_once(number..number + 1, 15 * MIB, BOTH);
        let mut reader = Mock::new();
        reader
            .request(rig.node.id(), &blockwire::wire::encode_records([&Record::get(name(number))]));
        reader.accept();
        readers.push(reader);
    }
    rig.assert_within_bound();
    assert!(rig.client.get(rig.node.id(), &name(15)).unwrap() == Some(noise(0, 15 * MIB)));
}

#[test]
fn large_batches_of_gets_whose_answers_nobody_reads() {
    let rig = Rig::new(16, &[]);
    rig.put_at_once(0..1, 5000, MEMORY);
    let batch = blockwire::wire::encode_records(&vec![Record::get(name(0)); 100_000]);
    let mut askers: Vec<_> = (0..12).map(|_| Mock::new()).collect();
    for asker in &mut askers {
        asker.request(rig.node.id(), &batch);
        asker.accept();
    }
    rig.assert_within_bound();
}

#[test]
fn tiny_blocks_that_give_way_to_one_large_block() {
    let rig = Rig::new(256, &[]);
    rig.put_tiny(700_000, MEMORY).unwrap();
    rig.put_at_once(0..1, 254 * MIB, MEMORY);
    rig.assert_within_bound();
}

#[test]
fn tiny_blocks_that_spill_count_against_the_quota_as_whole_files() {
    let rig = Rig::new(1, &["--disk-quota", "4m"]);
    assert_mentions(rig.put_tiny(400_000, BOTH).unwrap_err(), "quota");
    let files = files_under(rig.node.scratch.path());
    let taken: u64 = files.iter().map(|path| fs::metadata(path).unwrap().blocks() * 512).sum();
    assert!(files.len() > 50 && taken <= 4 << 20, "{} files take {taken} bytes", files.len());
}

#[test]
fn tiny_blocks_that_spill_are_refused_once_their_index_has_had_its_share() {
    let rig = Rig::new(2, &[]);
    assert_mentions(rig.put_tiny(400_000, BOTH).unwrap_err(), "index of blocks in files");
    rig.assert_within_bound();
    for number in 1000..2000 {
        assert_eq!(rig.client.remove_async(rig.node.id(), name(number)).wait().unwrap(), 1);
    }
    eventually(|| rig.client.put(rig.node.id(), &name(0), "again", BOTH).is_ok());
}
