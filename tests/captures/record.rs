//! What `serve --record` writes.

use std::fs;

use crate::craft::{Talk, get, got, put};
use crate::support::{id, noise};
use crate::tool::{Daemon, decode, recording, replay, run, text};

fn record(capture: &[u8], options: &[&str]) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut node = Daemon::serve(&[&["--record", text(file.path())], options].concat());
    replay(capture, &node.address, options).exits(0);
    assert!(node.end_with(rustix::process::Signal::TERM).success());
    fs::read(file).unwrap()
}

fn blocks_in(capture: &[u8]) -> Vec<String> {
    let decoded = decode(capture, &["--json"]).exits(0);
    assert_eq!(decoded.err, "");
    let mut blocks = Vec::from_iter(decoded.messages().iter().map(|m| m["blocks"].to_string()));
    blocks.retain(|blocks| blocks != "[]");
    blocks.sort();
    blocks
}

#[test]
fn a_recording_holds_the_traffic_and_replays() {
    let large = Vec::from_iter((0..3_000_000_u32).map(|i| (i % 251) as u8));
    let mut talk = Talk::new();
    talk.request(2, &[put("rdd_1_0", &large)]).ack(2, &[]);
    talk.request(3, &[get("rdd_1_0")]).ack(3, &[got("rdd_1_0", &large)]);
    for capture in [talk.pcap(), recording("1.0-interleaved")] {
        let recorded = record(&capture, &[]);
        assert_eq!(blocks_in(&recorded), blocks_in(&capture));
        decode(&recorded, &[]).prints("Never answered: 0");
        replay(&recorded, &Daemon::serve(&[]).address, &[]).exits(0);
    }
}

#[test]
fn a_recording_holds_the_logins_and_what_is_inside_tls() {
    let secret = tempfile::NamedTempFile::new().unwrap();
    fs::write(&secret, "another secret").unwrap();
    for (encryption, logins) in
        [("never", "login: 4"), ("auto", "login: 1"), ("always", "login: 0")]
    {
        let options = ["--secret-file", text(secret.path()), "--encryption", encryption];
        let decoded = decode(&record(&recording("1.5-sasl"), &options), &[])
            .prints(logins)
            .prints("got rdd_1_0 100 B");
        assert!(decoded.err.is_empty() && !decoded.out.contains("never finished"));
    }
}

#[test]
fn ranges_and_aligned_batches_are_shown_and_replayed_and_no_range_passes_for_a_block() {
    let (file, folder) = (tempfile::NamedTempFile::new().unwrap(), tempfile::tempdir().unwrap());
    let mut node = Daemon::serve(&["--record", text(file.path())]);
    let connections = blockwire::ConnectionManager::start(Default::default()).unwrap();
    let (client, ids) = (blockwire::BlockClient::new(connections.sender()), [id("a"), id("bb")]);
    for id in &ids {
        client.put(node.id(), id, noise(1, 20_001), blockwire::StorageLevel::DISK_ONLY).unwrap();
    }
    client.get_many(node.id(), &ids).unwrap();
    client.get_range(node.id(), &ids[0], 5..15).unwrap();
    assert!(node.end_with(rustix::process::Signal::TERM).success());

    let recorded = fs::read(file).unwrap();
    let decoded = decode(&recorded, &["--extract", text(folder.path())]).says(": 2\n");
    decoded.prints("got a 20001 B, got bb 20001 B  [").prints("get-range a (bytes 5..15)");
    replay(&recorded, &Daemon::serve(&[]).address, &[]).exits(0).prints("Replies compared: 4");
}

#[test]
fn a_file_that_cannot_be_written_stops_the_node_from_starting() {
    let folder = tempfile::tempdir().unwrap();
    let args = ["serve", "--listen", "127.0.0.1:0", "--record", text(folder.path())];
    assert_eq!(run(&args, b"").exits(1).says("cannot record to").out, "");
}
