//! What a node answers to block messages.

use blockwire::wire::{Envelope, Message, PutResult, Record, decode_records, encode_records};
use blockwire::{Bytes, Dialect, RawLevel, StorageLevel};
use tempfile::TempDir;

use crate::disk::DAMAGES;
use crate::nodes::{Gated, KIB, MIB, node};
use crate::support::mock::{Mock, expect_closed};
use crate::support::{assert_mentions, eventually, files_under, id, noise};

const MEMORY: StorageLevel = StorageLevel::MEMORY_ONLY_SER;

fn records(ack: Message) -> Vec<Record> {
    assert!(!ack.header.envelope.error, "{ack:?}");
    decode_records(ack.body).map(Result::unwrap).collect()
}

fn error_text(ack: Message) -> String {
    assert!(ack.header.envelope.error, "{ack:?}");
    String::from_utf8(ack.body.to_vec()).unwrap()
}

#[test]
fn a_batch_runs_in_order_and_an_empty_block_is_not_a_missing_one() {
    let (server, mut peer) = (node(|_| {}), Mock::new());
    let batch = [
        Record::put(id("a"), "", StorageLevel::DISK_ONLY),
        Record::put(id("b"), "x", MEMORY),
        Record::get(id("b")),
        Record::get(id("a")),
    ];
    assert_eq!(
        records(peer.call_with(server.id(), &batch)),
        [Record::got(id("b"), "x"), Record::got(id("a"), "")]
    );
    let text = error_text(
        peer.call_with(server.id(), &[Record::get(id("a")), Record::get(id("rdd_9_9"))]),
    );
    assert_mentions(text, "BlockNotFoundException: Block rdd_9_9 not found");
}

#[test]
fn a_put_that_is_not_stored_gets_an_error_that_names_the_cause() {
    let (server, mut peer) = (node(|config| config.store.memory = Some(1 << 20)), Mock::new());
    let cut_short = encode_records(&[Record::put(id("first"), "x", MEMORY), Record::get(id("a"))]);
    for (body, cause) in [
        (encode_records([&Record::put(id("a"), noise(0, 2 * MIB), MEMORY)]), "does not fit"),
        (
            encode_records([&Record::put(id("a"), "x", RawLevel { flags: 0, replication: 1 })]),
            "invalid storage level",
        ),
        (cut_short.slice(..cut_short.len() - 1), "cut short"),
    ] {
        assert_mentions(error_text(peer.call(server.id(), &body)), cause);
    }
    assert_eq!(server.list(), []);
}

#[test]
fn the_ack_of_a_put_is_empty_unless_there_is_something_to_report() {
    let (server, mut peer) = (node(|_| {}), Mock::new());
    let mut put = |name, bytes, level| {
        records(peer.call_with(server.id(), &[Record::put(id(name), Bytes::from(bytes), level)]))
    };
    assert_eq!((put("a", "one", MEMORY), put("a", "one", MEMORY)), (vec![], vec![]));
    assert_eq!(
        put("a", "two", MEMORY),
        [PutResult { id: id("a"), other_bytes_held: true, copies: 1 }.to_record()]
    );
    assert_eq!(
        put("b", "one", StorageLevel::DISK_ONLY_2),
        [PutResult { id: id("b"), other_bytes_held: false, copies: 1 }.to_record()]
    );
}

#[test]
fn dialect_1_0_leaves_a_missing_block_out() {
    let (server, mut peer) = (node(|_| {}), Mock::speaking(Dialect::V1_0));
    server.put(&id("rdd_1_0"), "x", MEMORY).unwrap();
    let ack =
        peer.call_with(server.id(), &[Record::get(id("rdd_9_9")), Record::get(id("rdd_1_0"))]);
    assert_eq!(records(ack), [Record::got(id("rdd_1_0"), "x")]);
}

#[test]
fn dialect_1_0_flushes_the_acks_that_are_due_and_then_closes_on_a_failure() {
    let server = node(|config| config.store.memory = Some(1 << 20));
    for failing in
        [Record::get(id("shuffle_1_1_1")), Record::put(id("rdd_1_0"), noise(0, 2 * MIB), MEMORY)]
    {
        let mut peer = Mock::speaking(Dialect::V1_0);
        let due = peer.request(
            server.id(),
            &encode_records([&Record::put(id("rdd_2_0"), "x", StorageLevel::DISK_ONLY)]),
        );
        let request = peer.chunk(
            Envelope::request(99),
            encode_records([&failing]).len(),
            &encode_records([&failing]),
        );
        // The node may close before the last of it is written.
        let _ = std::io::Write::write_all(peer.connection(server.id()), &request);
        assert_eq!(peer.receive().header.envelope.ack_id, due);
        assert_eq!(peer.try_receive(), None);
        expect_closed(peer.connection(server.id()));
    }
}

#[test]
fn a_value_is_encoded_when_it_is_fetched() {
    let (server, client) = (node(|_| {}), node(|_| {}));
    let (value, gate) = Gated::new("encoded".into());
    server.put_value(&id("v"), value, StorageLevel::MEMORY_ONLY).unwrap();
    gate.open();
    assert_eq!(client.client().get(server.id(), &id("v")).unwrap().unwrap(), "encoded");
}

#[test]
fn a_large_put_is_spooled_to_disk_and_a_cut_one_leaves_nothing() {
    let root = TempDir::new().unwrap();
    let server = node(|config| {
        (config.store.memory, config.store.local_dirs) = (Some(1 << 20), vec![root.path().into()]);
    });
    let (client, bytes) = (node(|_| {}), noise(1, 40 * MIB + 1));
    let put = |bytes| {
        client
            .client()
            .put(server.id(), &id("large"), bytes, StorageLevel::MEMORY_AND_DISK_SER)
            .unwrap()
            .other_bytes_held
    };
    assert_eq!(
        [put(bytes.clone()), put(bytes.clone()), put(noise(2, 40 * MIB + 1))],
        [false, false, true]
    );
    assert!(client.client().get(server.id(), &id("large")).unwrap().unwrap() == bytes);

    let mut peer = Mock::new();
    let body = encode_records([&Record::put(id("cut"), bytes, StorageLevel::DISK_ONLY)]);
    peer.write(server.id(), &peer.chunk(Envelope::request(2), body.len(), &body[..20 * MIB]));
    eventually(|| files_under(root.path()).len() == 2);
    drop(peer);
    eventually(|| files_under(root.path()).len() == 1);
}

#[test]
fn a_damaged_block_is_never_served_and_does_not_fail_its_batch() {
    let (server, client) = (node(|_| {}), node(|_| {}));
    server.put(&id("good"), "x", StorageLevel::DISK_ONLY).unwrap();
    for (damage, size) in DAMAGES.into_iter().flat_map(|damage| [(damage, KIB), (damage, 5 * MIB)])
    {
        server.put(&id("bad"), noise(1, size), StorageLevel::DISK_ONLY).unwrap();
        damage(&server.file_segment(&id("bad")).unwrap().path);
        let results = client.client().get_many(server.id(), &[id("bad"), id("good")]).unwrap();
        assert_mentions(results[0].as_ref().unwrap_err(), "it was lost: its file is");
        assert_eq!(results[1].clone().unwrap().unwrap(), "x");
        assert!(!server.contains(&id("bad")));
    }
}

#[test]
fn a_hundred_thousand_small_disk_blocks_are_read_in_one_message() {
    let (server, mut peer) = (node(|_| {}), Mock::new());
    server.put(&id("a"), "x", StorageLevel::DISK_ONLY).unwrap();
    let ack = peer.call_with(server.id(), &vec![Record::get(id("a")); 100_000]);
    assert!(records(ack) == vec![Record::got(id("a"), "x"); 100_000]);
}

#[test]
fn a_small_block_does_not_keep_the_message_that_it_came_in() {
    let (server, mut peer) = (node(|_| {}), Mock::new());
    peer.call_with(
        server.id(),
        &[Record::put(id("small"), "x", MEMORY), Record::put(id("large"), noise(1, MIB), MEMORY)],
    );
    server.remove(id("large")).unwrap();
    // The message's buffer comes back to the pool only when nothing refers to it.
    eventually(|| server.connection_manager().stats().pooled_bytes >= MIB);
    assert_eq!(server.get(&id("small")).unwrap().unwrap(), "x");
}
