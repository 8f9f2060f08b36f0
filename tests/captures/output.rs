//! What `decode` prints and writes.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::craft::{Talk, get, got, put};
use crate::tool::{blockwire, decode, fixture, recording, run, text};

fn three_requests() -> Vec<u8> {
    let mut talk = Talk::new();
    talk.request(2, &[put("rdd_1_0", b"abc")]).request(3, &[get("rdd_2_0")]);
    talk.ack(3, &[got("rdd_2_0", b"hello")]).now += Duration::from_millis(250);
    talk.ack(2, &[]).request(4, &[get("shuffle_1_2_3")]).pcap()
}

#[test]
fn the_timeline_pairs_requests_and_ends_with_a_summary() {
    let expected = "   \
   0.001000  127.0.0.1:7001 > 127.0.0.1:7002  #2 put rdd_1_0 3 B MEMORY_AND_DISK_SER
   0.002000  127.0.0.1:7001 > 127.0.0.1:7002  #3 get rdd_2_0
   0.003000  127.0.0.1:7001 < 127.0.0.1:7002  #3 got rdd_2_0 5 B  [1.000 ms]
   0.254000  127.0.0.1:7001 < 127.0.0.1:7002  #2 ok  [253.000 ms]
   0.255000  127.0.0.1:7001 > 127.0.0.1:7002  #4 get shuffle_1_2_3

Messages: 5 (requests: 3, acks: 2, login: 0)
Time: 0.255000 s from 1970-01-01T00:00:00.000000Z

Peer                 Sent       Bytes   Received       Bytes
127.0.0.1:7001          3       105 B          2        35 B
127.0.0.1:7002          2        35 B          3       105 B

Latency: p50 1.000 ms, p90 253.000 ms, p99 253.000 ms, p99.9 253.000 ms, max 253.000 ms

Slowest requests:
   0.001000  127.0.0.1:7001 > 127.0.0.1:7002  #2 put rdd_1_0 3 B MEMORY_AND_DISK_SER  [253.000 ms]
   0.002000  127.0.0.1:7001 > 127.0.0.1:7002  #3 get rdd_2_0  [1.000 ms]

Errors: 0

Never answered: 1
   0.255000  127.0.0.1:7001 > 127.0.0.1:7002  #4 get shuffle_1_2_3
";
    assert_eq!(decode(&three_requests(), &[]).exits(0).out, expected);
}

#[test]
fn errors_are_listed_with_their_requests() {
    run(&["decode", "--summary", &fixture("captures/spark-1.5-errors.pcap.gz")], b"")
        .prints("Errors: 5")
        .prints("#5 get rdd_9_9: error: org.apache.spark.storage.BlockNotFoundException");
}

#[test]
fn filters_keep_a_request_with_its_ack() {
    let ids = |options: &[&str]| decode(&three_requests(), &[options, &["--json"]].concat()).ids();
    assert_eq!(ids(&["--block", "rdd_1_0"]), [2, -2]);
    assert_eq!(ids(&["--block", "rdd_2*", "--block", "shuffle*"]), [3, -3, 4]);
    assert_eq!(ids(&["--block", "rdd_1"]), [0; 0]);

    let three_nodes = recording("1.0-replication");
    for (peer, count) in [("127.0.0.1:42329", 4), ("46159", 4), ("127.0.0.1", 6), ("127.0.0.2", 0)]
    {
        assert_eq!(decode(&three_nodes, &["--json", "--peer", peer]).ids().len(), count, "{peer}");
    }
}

#[test]
fn extracted_blocks_stay_in_their_folder_and_apart() {
    let (long, huge) = ("x".repeat(300), vec![9; 49 << 20]);
    let mut talk = Talk::new();
    talk.request(2, &[put("../up", b"1"), put("/abs", b"2"), put("..", b"3"), put(&long, b"4")]);
    talk.request(3, &[put("rdd_1_0", b"first"), put("rdd_1_0", b"second"), get("rdd_1_0")]);
    talk.ack(3, &[got("rdd_1_0", b"first"), got("huge", &huge), got("größe", b"")]);
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("blocks");
    decode(&talk.pcap(), &["--extract", text(&folder)]).exits(0).says(": 8");

    let files = BTreeMap::from_iter(
        fs::read_dir(&folder)
            .unwrap()
            .map(Result::unwrap)
            .map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap())),
    );
    let expected: [(_, &[u8]); 8] = [
        ("%2E.%2Fup", b"1"),
        ("%2Fabs", b"2"),
        ("%2E.", b"3"),
        (&long[..200], b"4"),
        ("rdd_1_0", b"first"),
        ("rdd_1_0~2", b"second"),
        ("huge", &huge),
        ("größe", b""),
    ];
    assert!(
        files == expected.map(|(name, data)| (name.into(), data.into())).into(),
        "{:?}",
        files.keys()
    );
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
    decode(&three_requests(), &["--extract", text(&folder)]).exits(2).says("not empty");
}

#[test]
fn names_send_no_escape_codes() {
    let name = "a\x1b[2J\u{9b}\u{202e}\n";
    let capture = Talk::new().request(2, &[get(name)]).pcap();
    let json = decode(&capture, &["--json"]);
    assert_eq!(json.messages()[0]["blocks"][0]["id"], name);
    let timeline = decode(&capture, &[]).prints(r"get a\u{1b}[2J\u{9b}\u{202e}\n");
    assert!(json.out.is_ascii() && timeline.out.is_ascii());
    assert!(!(json.out + &timeline.out).contains('\x1b'));
}

#[test]
fn the_trace_has_a_slice_for_each_request() {
    let file = tempfile::NamedTempFile::new().unwrap();
    decode(&three_requests(), &["--trace", text(file.path())]).exits(0);
    let trace: Value = serde_json::from_reader(file).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    assert_eq!(events[0]["args"]["name"], "127.0.0.1:7002");
    let slices = Vec::from_iter(events[1..].chunks(2).map(|pair| {
        assert!(pair[0]["ph"] == "b" && pair[1]["ph"] == "e" && pair[0]["pid"] == events[0]["pid"]);
        assert_eq!(pair[0]["id2"]["local"].as_str().unwrap(), pair[1]["id2"]["local"]);
        format!("{} {} {}", pair[0]["name"].as_str().unwrap(), pair[0]["ts"], pair[1]["ts"])
    }));
    let expected = [
        "get from 127.0.0.1:7001 2000.0 3000.0",
        "put from 127.0.0.1:7001 1000.0 254000.0",
        "get from 127.0.0.1:7001 (never answered) 255000.0 255000.0",
    ];
    assert_eq!(slices, expected);
}

#[test]
fn a_live_capture_shows_as_it_comes_and_ctrl_c_brings_the_summary() {
    let mut child = blockwire(&["decode", "-"]).spawn().unwrap();
    let mut still_open = child.stdin.take().unwrap();
    still_open.write_all(&Talk::new().request(2, &[get("rdd_1_0")]).pcap()).unwrap();
    let (mut out, mut text) = (BufReader::new(child.stdout.take().unwrap()), String::new());
    out.read_line(&mut text).unwrap();
    assert!(text.ends_with("#2 get rdd_1_0\n"), "{text}");

    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    out.read_to_string(&mut text).unwrap();
    assert!(text.contains("Never answered: 1"), "{text}");
    assert_eq!(child.wait().unwrap().code(), Some(130));
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let mut talk = Talk::new();
    (1..2000).for_each(|id| _ = talk.request(id, &[get("rdd_1_0")]));
    for format in [&["decode", "-"][..], &["decode", "-", "--json"]] {
        let mut child = blockwire(format).spawn().unwrap();
        drop(child.stdout.take());
        child.stdin.take().unwrap().write_all(&talk.pcap()).ok();
        let output = child.wait_with_output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
    }
}

#[test]
fn the_summary_times_logins_and_names_those_that_never_finished() {
    let summary = |name| decode(&recording(name), &["--summary"]).exits(0);
    let finished =
        summary("1.5-sasl").prints("Slowest logins:").prints("login hello localhost_40277_1  [");
    assert!(!finished.out.contains("never finished"));
    summary("1.5-sasl-wrong-secret").prints("Logins never finished: 1");
}
