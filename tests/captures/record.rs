//! What `serve --record` writes.

use std::fs;

use crate::craft::{Talk, get, got, put};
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
fn a_recording_holds_the_logins() {
    let secret = tempfile::NamedTempFile::new().unwrap();
    fs::write(&secret, "another secret").unwrap();
    let recorded = record(&recording("1.5-sasl"), &["--secret-file", text(secret.path())]);
    decode(&recorded, &[]).prints("login: 4").prints("got rdd_1_0 100 B");
}

#[test]
fn a_file_that_cannot_be_written_stops_the_node_from_starting() {
    let folder = tempfile::tempdir().unwrap();
    let args = ["serve", "--listen", "127.0.0.1:0", "--record", text(folder.path())];
    assert_eq!(run(&args, b"").exits(1).says("cannot record to").out, "");
}
