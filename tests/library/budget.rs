//! Who gets the memory when puts, readers and paused peers all want it.

use std::io::{BufRead, Write};

use blockwire::wire::{BUSY, Envelope, Record, decode_records, encode_records};
use blockwire::{BlockId, BlockManager, Error, StorageLevel, StoreError};

use crate::nodes::{KIB, MIB, node, store};
use crate::support::mock::Mock;
use crate::support::{assert_mentions, eventually, id, noise};

const MEMORY: StorageLevel = StorageLevel::MEMORY_ONLY_SER;
const BOTH: StorageLevel = StorageLevel::MEMORY_AND_DISK_SER;

/// A peer that has asked for these blocks, and reads nothing yet.
fn reader_of(server: &BlockManager, ids: &[BlockId]) -> Mock {
    let mut reader = Mock::new();
    let gets: Vec<_> = ids.iter().cloned().map(Record::get).collect();
    reader.request(server.id(), &encode_records(&gets));
    reader.accept();
    reader
}

/// A peer that has sent the first `sent` bytes of a put, and the chunk that would finish it.
fn paused_put(
    server: &BlockManager,
    size: usize,
    sent: usize,
    level: StorageLevel,
) -> (Mock, Vec<u8>) {
    let (mut peer, body) =
        (Mock::new(), encode_records([&Record::put(id("paused"), noise(1, size), level)]));
    peer.write(server.id(), &peer.chunk(Envelope::request(2), body.len(), &body[..sent]));
    eventually(|| server.stats().memory_used as usize > sent - 2 * MIB);
    let rest = peer.chunk(Envelope::request(2), body.len(), &body[sent..]);
    (peer, rest)
}

#[test]
fn a_block_that_a_peer_is_reading_counts_even_once_removed_so_a_put_that_may_use_disk_spills() {
    let server = node(|_| {});
    server.put(&id("read"), noise(1, 40 * MIB), MEMORY).unwrap();
    let mut reader = reader_of(&server, &[id("read")]);
    let put = |name| server.put(&id(name), noise(2, 40 * MIB), BOTH).unwrap().status.memory;
    assert_eq!((put("a"), server.remove_local(id("read")), put("b")), (None, 1, None));
    assert!(server.stats().memory_used as usize > 40 * MIB);
    assert!(reader.receive().body.ends_with(&noise(1, 40 * MIB)));
    eventually(|| server.stats().memory_used == 0);
}

#[test]
fn eviction_passes_over_a_block_that_a_peer_is_reading() {
    let server = node(|_| {});
    server.put(&id("read"), noise(1, 30 * MIB), MEMORY).unwrap();
    let _reader = reader_of(&server, &[id("read")]);
    server.put(&id("younger"), noise(2, 30 * MIB), MEMORY).unwrap();
    let displaced = server.put(&id("new"), noise(3, 30 * MIB), MEMORY).unwrap().displaced;
    assert_eq!(displaced, [(id("younger"), Default::default())]);
}

#[test]
fn a_reader_that_stands_still_gives_way_to_a_memory_only_put() {
    let server = node(|_| {});
    server.put(&id("read"), noise(1, 40 * MIB), MEMORY).unwrap();
    let mut reader = reader_of(&server, &[id("read")]);
    server.put(&id("new"), noise(2, 40 * MIB), MEMORY).unwrap();
    assert_eq!(reader.try_receive(), None);
}

#[test]
fn a_sender_that_stands_still_gives_way_to_a_memory_only_put_and_is_told_to_try_again() {
    let (server, other) = (node(|_| {}), node(|_| {}));
    let (mut paused, _) = paused_put(&server, 60 * MIB, 50 * MIB, MEMORY);
    other.client().put(server.id(), &id("new"), noise(2, 30 * MIB), MEMORY).unwrap();
    assert!(paused.receive().body.starts_with(BUSY.as_bytes()));
}

#[test]
fn a_put_that_loses_its_room_halfway_goes_on_in_a_file() {
    let server = node(|_| {});
    let (mut peer, rest) = paused_put(&server, 50 * MIB, 10 * MIB, BOTH);
    server.put(&id("read"), noise(2, 40 * MIB), MEMORY).unwrap();
    let _reader = reader_of(&server, &[id("read")]);
    peer.connection(server.id()).write_all(&rest).unwrap();
    assert!(!peer.receive().header.envelope.error);
    assert_eq!(server.status(&id("paused")).unwrap().memory, None);
    assert!(server.get(&id("paused")).unwrap() == Some(noise(1, 50 * MIB)));
}

#[test]
fn a_large_put_that_is_cut_short_evicts_only_for_what_came_and_gives_that_back() {
    let server = node(|_| {});
    server.put(&id("old"), noise(2, 30 * MIB), MEMORY).unwrap();
    let (peer, _) = paused_put(&server, 60 * MIB, 10 * MIB, MEMORY);
    eventually(|| server.stats().memory_used as usize > 38 * MIB);
    drop(peer);
    eventually(|| (server.stats().memory_used as usize) < 31 * MIB);
    assert!(server.contains(&id("old")));
}

#[test]
fn a_large_memory_only_put_of_a_name_that_is_taken_is_compared_and_evicts_nothing() {
    let (server, other) = (node(|_| {}), node(|_| {}));
    let put =
        |bytes| other.client().put(server.id(), &id("a"), bytes, MEMORY).unwrap().other_bytes_held;
    let sizes = [(1, 60 * MIB), (1, 60 * MIB), (2, 60 * MIB), (1, 59 * MIB), (1, 61 * MIB)];
    assert_eq!(sizes.map(|(seed, size)| put(noise(seed, size))), [false, false, true, true, true]);
    assert_eq!(server.stats().evictions, 0);
}

#[test]
fn a_long_batch_is_answered_in_order_whatever_its_blocks_are() {
    let server = node(|_| {});
    let block = |n: u32| noise(n.into(), [10, 3000, 5000, 100][n as usize % 4]);
    let ids: Vec<_> = (0..6000).map(|n| BlockId::rdd(0, n)).collect();
    let mut gates = Vec::new();
    for (n, id) in (0..).zip(&ids) {
        if n % 1000 == 999 {
            let (value, gate) = crate::nodes::Gated::new(block(n));
            server.put_value(id, value, StorageLevel::MEMORY_ONLY).unwrap();
            gate.open();
            gates.push(gate);
        } else {
            server
                .put(id, block(n), if n % 7 == 0 { StorageLevel::DISK_ONLY } else { MEMORY })
                .unwrap();
        }
    }
    let gots = decode_records(reader_of(&server, &ids).receive().body).map(Result::unwrap);
    assert!(gots.eq((0..).zip(ids).map(|(n, id)| Record::got(id, block(n)))));
}

#[test]
fn a_block_that_goes_while_its_batch_is_on_its_way_is_named_in_an_error_ack() {
    let server = node(|_| {});
    server.put(&id("bulk"), noise(1, 3 * KIB), MEMORY).unwrap();
    server.put(&id("last"), "x", MEMORY).unwrap();
    let mut reader = reader_of(&server, &[vec![id("bulk"); 20_000], vec![id("last")]].concat());
    server.remove_local(id("last"));
    let ack = reader.receive();
    assert!(ack.header.envelope.error);
    assert_mentions(String::from_utf8_lossy(&ack.body), "Block last not found");
}

#[test]
#[cfg(target_os = "linux")]
fn files_on_tmpfs_may_take_only_the_memory_that_the_budget_leaves() {
    // With a budget that leaves nothing, they get a sixteenth of the machine.
    let directory = tempfile::TempDir::new_in("/dev/shm").unwrap();
    let (manager, _root) =
        store(usize::MAX, |config| config.off_heap_dir = Some(directory.path().into()));
    manager.put(&id("small"), "x", StorageLevel::OFF_HEAP).unwrap();
    // Zeroed pages that are never touched take no memory.
    let mut system = sysinfo::System::new().unwrap();
    system.refresh_memory();
    let huge = vec![0; system.total_memory() as usize / 15];
    let error = manager.put(&id("huge"), huge, StorageLevel::OFF_HEAP).unwrap_err();
    assert!(matches!(error, Error::Store(StoreError::TmpfsFull { .. })), "{error}");
}

#[test]
fn a_put_that_cannot_have_all_of_its_memory_evicts_nothing() {
    let server = node(|_| {});
    server.put(&id("cached"), noise(2, 10 * MIB), MEMORY).unwrap();
    let (_paused, _) = paused_put(&server, 54 * MIB - 2 * KIB, 53 * MIB, MEMORY);
    let ack =
        Mock::new().call_with(server.id(), &[Record::put(id("new"), noise(3, 20 * MIB), MEMORY)]);
    assert!(ack.body.starts_with(BUSY.as_bytes()) && server.contains(&id("cached")));
}

#[test]
fn a_put_that_has_only_begun_keeps_no_other_from_the_memory_that_it_will_need() {
    let server = node(|_| {});
    let (mut slow, rest) = paused_put(&server, 60 * MIB, 4 * MIB, MEMORY);
    let ack =
        Mock::new().call_with(server.id(), &[Record::put(id("new"), noise(3, 20 * MIB), MEMORY)]);
    slow.write(server.id(), &rest);
    assert!(!ack.header.envelope.error && !slow.receive().header.envelope.error);
}

#[test]
fn a_put_that_may_use_disk_moves_there_once_one_that_may_not_has_lacked_memory() {
    let server = node(|_| {});
    let (mut slow, rest) = paused_put(&server, 60 * MIB, 50 * MIB, BOTH);
    let ack =
        Mock::new().call_with(server.id(), &[Record::put(id("new"), noise(3, 20 * MIB), MEMORY)]);
    slow.write(server.id(), &rest);
    assert!(ack.header.envelope.error && !slow.receive().header.envelope.error);
    assert_eq!(server.status(&id("paused")).unwrap().memory, None);
}

#[test]
fn a_batch_keeps_only_its_next_few_blocks_from_being_evicted() {
    let server = node(|_| {});
    let ids: Vec<_> = (0..60).map(|n| BlockId::rdd(0, n)).collect();
    for id in &ids {
        server.put(id, noise(1, MIB), MEMORY).unwrap();
    }
    let _reader = reader_of(&server, &ids);
    assert!(server.put(&id("new"), noise(2, 30 * MIB), BOTH).unwrap().status.memory.is_some());
}

#[test]
fn a_paused_reader_of_a_removed_file_gives_way_to_a_put_that_needs_its_quota() {
    let (server, other) = (node(|config| config.store.disk_quota = Some(50 << 20)), node(|_| {}));
    server.put(&id("read"), noise(1, 40 * MIB), StorageLevel::DISK_ONLY).unwrap();
    let mut reader = reader_of(&server, &[id("read")]);
    reader.inbound.as_mut().unwrap().0.fill_buf().unwrap();
    server.remove_local(id("read"));
    other
        .client()
        .put(server.id(), &id("new"), noise(2, 20 * MIB), StorageLevel::DISK_ONLY)
        .unwrap();
}
