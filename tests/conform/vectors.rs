//! The test vectors, read as an implementer would read them.

use base64::prelude::{BASE64_STANDARD, Engine};
use blockwire::wire::{Inbox, Message, Record, RecordKind, decode_records};
use md5::{Digest, Md5};
use serde_json::{Value, json};

use crate::Run;

const SPECIFICATION: &str = include_str!("../../protocol.md");

fn vectors(kind: &str) -> Vec<Value> {
    let run = Run::offline(&["--vectors"]).exits(0);
    let all = run.out.lines().map(|line| serde_json::from_str(line).unwrap());
    let wanted: Vec<Value> = all.filter(|vector: &Value| vector["kind"] == kind).collect();
    assert!(!wanted.is_empty());
    wanted
}

fn bytes(value: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(value.as_str().unwrap()).unwrap()
}

#[test]
fn streams_decode_to_their_messages() {
    for vector in vectors("stream") {
        let (stream, mut inbox) = (bytes(&vector["bytes"]), Inbox::new());
        let mut rest = &stream[..];
        for expected in vector["messages"].as_array().unwrap() {
            let message = inbox.receive(&mut rest).unwrap().unwrap();
            assert_eq!(vector["dialect"], message.header.dialect.to_string());
            assert_message(message, expected);
        }
        let is_malformed = vector["malformed"].as_bool().unwrap();
        assert_eq!(inbox.receive(&mut rest).ok(), (!is_malformed).then_some(None), "{vector}");
        assert!(SPECIFICATION.contains(&format!("**{} ", vector["rule"].as_str().unwrap())));
    }
}

fn assert_message(Message { header, body }: Message, expected: &Value) {
    let (envelope, sender) = (header.envelope, header.sender);
    assert_eq!(
        json!([
            envelope.id,
            envelope.ack_id,
            envelope.error,
            envelope.security,
            sender.ip(),
            sender.port()
        ]),
        json!(["id", "ack_id", "error", "security", "ip", "port"].map(|key| &expected[key])),
    );
    assert_eq!(body, bytes(&expected["body"]));
    let Some(expected) = expected["records"].as_array() else { return };
    let records: Vec<_> = decode_records(body).map(Result::unwrap).collect();
    assert_eq!(records.len(), expected.len());
    for (Record { kind, id, data }, expected) in records.into_iter().zip(expected) {
        let (number, level) = match kind {
            RecordKind::Get => (1, None),
            RecordKind::Got => (2, None),
            RecordKind::Put(level) => (3, Some(level)),
            RecordKind::Other(number) => (number, None),
        };
        assert_eq!(
            json!([number, id, level.map(|l| l.flags), level.map(|l| l.replication)]),
            json!(["type", "name", "flags", "replication"].map(|key| &expected[key])),
        );
        assert!(!matches!(number, 2 | 3) || data == bytes(&expected["data"]), "{expected}");
    }
}

#[test]
fn the_get_vector_is_the_worked_example() {
    let (_, example) = SPECIFICATION.split_once("A worked example").unwrap();
    let rows = example.split("```").nth(1).unwrap().lines();
    let hex = rows.flat_map(|row| row.split("  ").next().unwrap().split_whitespace());
    let documented: Vec<_> = hex.map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
    let is_get = |vector: &Value| vector["name"] == "get" && vector["dialect"] == "1.1";
    assert_eq!(bytes(&vectors("stream").into_iter().find(is_get).unwrap()["bytes"]), documented);
}

/// Works from section 6 alone, without the library, so it tests that page as well.
#[test]
fn logins_follow_the_documented_formulas() {
    let hex_md5 =
        |data: &[u8]| -> String { Md5::digest(data).iter().map(|b| format!("{b:02x}")).collect() };
    for vector in vectors("login") {
        let [secret, nonce, cnonce, challenge, response, proof] =
            ["secret", "nonce", "cnonce", "challenge", "response", "proof"]
                .map(|key| vector[key].as_str().unwrap());
        let mut password = BASE64_STANDARD.encode(secret);
        if challenge.contains("auth-conf") {
            password.insert(76, '\n');
        }
        let inner = Md5::digest(format!("c3BhcmtTYXNsVXNlcg==:default:{password}"));
        let session = hex_md5(&[&inner[..], format!(":{nonce}:{cnonce}").as_bytes()].concat());
        let digest = |a2: &[u8]| {
            hex_md5(format!("{session}:{nonce}:00000001:{cnonce}:auth:{}", hex_md5(a2)).as_bytes())
        };
        assert!(response.contains(&format!("response={}", digest(b"AUTHENTICATE:null/default"))));
        assert_eq!(proof, format!("rspauth={}", digest(b":null/default")));
    }
}
