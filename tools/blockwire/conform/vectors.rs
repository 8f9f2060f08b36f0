//! Test vectors, for an implementation that has a codec and no node yet.
//!
//! Each expectation comes from the values that the bytes were built from, never from decoding them.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use base64::prelude::{BASE64_STANDARD, Engine};
use blockwire::wire::sasl::{self, SecurityMessage};
use blockwire::wire::{Envelope, Record, RecordKind, encode_records};
use blockwire::{BlockId, Bytes, Dialect, RawLevel, Secret};
use serde_json::{Value, json};

use super::framer::{Field, Framer, Malformed, take_turns};
use super::login::offer_encryption;
use super::survey::DIALECTS;

const PORT: u16 = 36511;

pub fn all() -> Vec<Value> {
    let framers = DIALECTS.map(|dialect| Framer {
        dialect,
        sender: (Ipv4Addr::LOCALHOST, PORT).into(),
        seals: false,
    });
    let streams = framers
        .into_iter()
        .flat_map(|framer| [messages(framer), framing(framer), malformed(framer)]);
    streams.flatten().chain(logins()).collect()
}

/// A message, and how a vector describes its body.
struct Sample {
    envelope: Envelope,
    body: Bytes,
    content: (&'static str, Value),
}

impl Sample {
    fn records(envelope: Envelope, records: &[Record]) -> Self {
        let content = ("records", records.iter().map(describe_record).collect());
        Self { envelope, body: encode_records(records), content }
    }

    fn describe(&self, sender: SocketAddr) -> Value {
        let Envelope { id, ack_id, error, security } = self.envelope;
        let (key, content) = &self.content;
        json!({
            "id": id, "ack_id": ack_id, "error": error, "security": security,
            "ip": sender.ip(), "port": sender.port(), "body": base64(&self.body), *key: content,
        })
    }
}

fn messages(framer: Framer) -> Vec<Value> {
    let request = |records: &[Record]| Sample::records(Envelope::request(5), records);
    let ack = |records: &[Record]| Sample::records(Envelope::ack(4, 5), records);
    let put =
        |flags, replication| Record::put(name("rdd_1_0"), "abc", RawLevel { flags, replication });
    let names =
        ["shuffle_0_1_2", "broadcast_5_piece0", "taskresult_9000000000", "input-0-1400000000000"];
    let unknown = Record { kind: RecordKind::Other(99), ..Record::got(name("test_x"), "rest") };
    let login = SecurityMessage { connection_id: format!("localhost_{PORT}_1"), token: Vec::new() };
    let hello = Sample {
        envelope: Envelope::security(2),
        body: login.encode(),
        content: ("login", json!({ "connection_id": login.connection_id, "token": "" })),
    };
    let mut samples = vec![
        ("get", "4.2", request(&[get("rdd_1_0")])),
        ("got", "4.2", ack(&[Record::got(name("rdd_1_0"), "abc")])),
        ("put", "4.1", request(&[put(4, 1)])),
        ("put-replicated", "5.6", request(&[put(12, 3)])),
        ("empty-request", "2.5", request(&[])),
        ("empty-ack", "3.1", ack(&[])),
        ("empty-block", "4.4", ack(&[Record::got(name("rdd_1_0"), "")])),
        ("batch", "4.3", request(&[put(8, 1), get("rdd_1_0"), get("rdd_1_1")])),
        ("unknown-record", "4.6", request(&[unknown, get("rdd_1_0")])),
        ("name-forms", "5.1", request(&names.map(get))),
        ("non-ascii-name", "5.1", request(&[get("test_größe-数据-𝄞")])),
        ("negative-ids", "2.7", Sample::records(Envelope::ack(i32::MIN, -1), &[])),
        ("login-hello", "6.1", hello),
    ];
    if framer.dialect == Dialect::V1_1 {
        let text = "BlockNotFoundException: Block rdd_1_0 not found";
        let envelope = Envelope::error_ack(4, 5);
        samples.push((
            "error-ack",
            "3.4",
            Sample { envelope, body: text.into(), content: ("text", text.into()) },
        ));
    }
    let whole = |(name, rule, sample): (_, _, Sample)| {
        stream(framer, name, rule, &framer.whole(sample.envelope, &sample.body), &[&sample])
    };
    samples.into_iter().map(whole).collect()
}

fn framing(framer: Framer) -> Vec<Value> {
    let short = Sample::records(Envelope::request(3), &[get("rdd_1_0")]);
    let long = Sample::records(Envelope::request(2), &[get("rdd_2_0"), get("rdd_2_1")]);
    let cut = |sample: &Sample, size| framer.chunks(sample.envelope, &sample.body, size);
    let with = |chunk: &Vec<u8>, field, value| framer.overwrite(chunk.clone(), field, value);
    let whole = cut(&short, usize::MAX).concat();
    let halves = cut(&short, 13);
    let later_flag = [halves[0].clone(), with(&halves[1], Field::Security, 1)].concat();
    let ipv6 = Framer { sender: (Ipv6Addr::LOCALHOST, PORT).into(), ..framer };
    vec![
        stream(framer, "one-byte-chunks", "2.2", &cut(&short, 1).concat(), &[&short]),
        stream(
            framer,
            "overtaking",
            "2.3",
            &take_turns(&[cut(&long, 13), halves.clone()]),
            &[&short, &long],
        ),
        stream(framer, "unfinished", "2.3", &halves[0], &[]),
        stream(framer, "padding", "2.6", &with(&whole, Field::Padding, -1), &[&short]),
        stream(framer, "security-flag-2", "2.6", &with(&whole, Field::Security, 2), &[&short]),
        stream(framer, "later-flag", "2.6", &later_flag, &[&short]),
        stream(framer, "id-used-again", "2.7", &whole.repeat(2), &[&short, &short]),
        stream(ipv6, "ipv6-sender", "7.2", &ipv6.whole(short.envelope, &short.body), &[&short]),
    ]
}

fn malformed(framer: Framer) -> Vec<Value> {
    let faults = [
        ("wrong-type", Malformed::WrongType),
        ("negative-total", Malformed::NegativeTotal),
        ("negative-chunk", Malformed::NegativeChunk),
        ("chunk-over-total", Malformed::ChunkOverTotal),
        ("chunk-over-rest", Malformed::ChunkOverRest),
        ("empty-chunk", Malformed::EmptyChunk),
        ("changed-total", Malformed::TotalChanges),
        ("id-zero", Malformed::ZeroId),
        ("address-length", Malformed::AddressLength),
        ("port-zero", Malformed::PortZero),
        ("port-65536", Malformed::PortTooLarge),
    ];
    let vector = |(name, fault)| {
        let mut vector = stream(framer, name, "2.9", &framer.malformed(fault), &[]);
        vector["malformed"] = true.into();
        vector
    };
    faults.map(vector).into()
}

fn logins() -> [Value; 4] {
    let nonce = "c2VydmVyIG5vbmNl";
    let cnonce = "Y2xpZW50IG5vbmNl";
    let long = "0123456789".repeat(10);
    [
        ("short-secret", "6.1", "s3cret", sasl::challenge(nonce)),
        ("non-ascii-secret", "6.1", "größe-数据", sasl::challenge(nonce)),
        ("one-line-password", "6.8", &long, sasl::challenge(nonce)),
        ("wrapped-password", "6.8", &long, offer_encryption(nonce)),
    ]
    .map(|(name, rule, text, challenge)| {
        let secret = Secret::new(text).expect("the secrets are not empty");
        let (response, _) = sasl::respond(&secret, &challenge, cnonce).expect("our own challenge");
        let proof = sasl::verify(&secret, nonce, &response).expect("our own response");
        let [challenge, response, proof] =
            [&challenge, &response, &proof].map(|token| String::from_utf8_lossy(token));
        json!({
            "kind": "login", "name": name, "rule": rule, "secret": text, "nonce": nonce,
            "cnonce": cnonce, "challenge": challenge, "response": response, "proof": proof,
        })
    })
}

fn stream(framer: Framer, name: &str, rule: &str, bytes: &[u8], messages: &[&Sample]) -> Value {
    let messages: Value = messages.iter().map(|sample| sample.describe(framer.sender)).collect();
    json!({
        "kind": "stream", "name": name, "rule": rule, "dialect": framer.dialect.to_string(),
        "bytes": base64(bytes), "messages": messages, "malformed": false,
    })
}

fn describe_record(Record { kind, id, data }: &Record) -> Value {
    let data = base64(data);
    match kind {
        RecordKind::Get => json!({ "type": 1, "name": id }),
        RecordKind::Got => json!({ "type": 2, "name": id, "data": data }),
        RecordKind::Put(RawLevel { flags, replication }) => {
            json!({ "type": 3, "name": id, "flags": flags, "replication": replication, "data": data })
        }
        RecordKind::Other(number) => json!({ "type": number, "name": id }),
    }
}

fn get(text: &str) -> Record {
    Record::get(name(text))
}

fn name(text: &str) -> BlockId {
    BlockId::new(text).expect("the names are not empty")
}

fn base64(bytes: &[u8]) -> String {
    BASE64_STANDARD.encode(bytes)
}
