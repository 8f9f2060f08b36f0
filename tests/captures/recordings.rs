//! The recordings of Spark decode to what Spark sent.

use std::fs;

use serde_json::Value;

use crate::tool::{Run, fixture, json_lines, run, text};

fn decode_file(path: &str) -> Run {
    run(&["decode", path, "--json", "--show-tokens"], b"").exits(0)
}

fn listed(name: &str) -> Vec<Value> {
    json_lines(&fs::read_to_string(fixture(&format!("captures/{name}.jsonl"))).unwrap())
}

fn files_in(folder: &str, keep: impl Fn(&str) -> bool) -> Vec<(String, String)> {
    let paths = fs::read_dir(fixture(folder)).unwrap().map(|entry| entry.unwrap().path());
    let files =
        paths.map(|path| (text(path.file_name().unwrap().as_ref()).into(), text(&path).into()));
    files.filter(|(name, _): &(String, _)| keep(name)).collect()
}

/// Compares every key that the list has, connection by connection and in order.
#[track_caller]
fn assert_holds(decoded: &Run, mut expected: Vec<Value>, name: &str) {
    let mut found = decoded.messages();
    for messages in [&mut found, &mut expected] {
        messages.sort_by_key(|message| format!("{} {}", message["sender"], message["receiver"]));
    }
    assert_eq!(found.len(), expected.len(), "{name}");
    for (found, expected) in found.iter().zip(&expected) {
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(&found[key], value, "{name}: {key} of {found}");
        }
    }
}

#[test]
fn each_recording_gives_its_list_and_no_warning() {
    let recordings = files_in("captures", |name| name.ends_with(".pcap.gz"));
    assert_eq!(recordings.len(), 17);
    for (name, path) in recordings {
        let decoded = decode_file(&path);
        assert_holds(&decoded, listed(name.trim_end_matches(".pcap.gz")), &name);
        assert_eq!(decoded.err, "", "{name}");
        let mut acks = decoded.messages().into_iter().filter(|message| message["ack_id"] != 0);
        assert!(acks.all(|ack| ack["latency_ns"].is_u64()), "{name}: an ack is not paired");
    }
}

#[test]
fn each_complete_form_gives_the_same_messages() {
    let forms = files_in("capture-forms", |name| name.starts_with("same-"));
    assert_eq!(forms.len(), 9);
    for (name, path) in forms {
        let decoded = decode_file(&path);
        assert_holds(&decoded, listed("spark-1.5-interleaved"), &name);
        assert_eq!(decoded.err, "", "{name}");
    }
}

#[test]
fn tunnels_and_the_link_types_of_other_tools_are_opened() {
    let forms = files_in("capture-forms", |name| name.starts_with("basic-"));
    assert_eq!(forms.len(), 5);
    for (name, path) in forms {
        assert_holds(&decode_file(&path), listed("spark-1.5-basic"), &name);
    }
}

#[test]
fn each_partial_form_gives_the_whole_messages_and_the_reason() {
    let requests = [3, 5, 7, 9, 11, 13, 15, 17];
    let cases: [(_, &[i64], &[i64], _); 4] = [
        ("packet-missing", &[3], &[], "packets are missing from the capture (65483 bytes"),
        ("starts-mid-stream", &[3, 5, 7, 9], &[], "starts mid-stream"),
        ("file-cut-short", &[], &[11, 13, 15, 17], "is cut short"),
        ("snaplen-96", &requests, &requests, "to 96 bytes: capture with `tcpdump -s 0`"),
    ];
    for (name, lost_requests, lost_acks, reason) in cases {
        let mut whole = listed("spark-1.5-interleaved");
        whole.retain(|message| match message["ack_id"].as_i64().unwrap() {
            0 => !lost_requests.contains(&message["id"].as_i64().unwrap()),
            request => !lost_acks.contains(&request),
        });
        let path = fixture(&format!("capture-forms/partial-{name}.pcap.gz"));
        assert_holds(&decode_file(&path).says(reason), whole, name);
    }
}

#[test]
fn tokens_are_hidden_unless_asked_for() {
    let path = fixture("captures/spark-1.5-sasl.pcap.gz");
    for format in [&[][..], &["--json"]] {
        let args = [&["decode", &path], format].concat();
        assert!(!run(&args, b"").prints("challenge").out.contains("nonce"));
        run(&[&args[..], &["--show-tokens"]].concat(), b"").prints("nonce=");
    }
}
