//! The codec against traffic recorded from Spark.

use std::collections::HashMap;
use std::fs::{self, File};
use std::net::SocketAddr;

use blockwire::wire::sasl::{self, SaslError, Secret, SecurityMessage, Step};
use blockwire::wire::{ChunkHeader, Inbox, Message, RecordKind, decode_records, encode_records};
use etherparse::{SlicedPacket, TransportSlice};
use pcap_file::{DataLink, pcap::PcapReader};
use serde_json::{Value, json};

use crate::support::fixture;

/// The bytes of each TCP connection with the port that it dialled, in order of appearance.
fn streams(name: &str) -> Vec<(u16, Vec<u8>)> {
    let file = File::open(fixture(&format!("captures/{name}.pcap.gz"))).unwrap();
    let mut reader = PcapReader::new(flate2::read::GzDecoder::new(file)).unwrap();
    let link_header = if reader.header().datalink == DataLink::ETHERNET { 14 } else { 20 };
    let (mut streams, mut starts) = (Vec::new(), HashMap::new());
    while let Some(packet) = reader.next_packet() {
        let packet = packet.unwrap();
        let Some(TransportSlice::Tcp(tcp)) =
            SlicedPacket::from_ip(&packet.data()[link_header..]).unwrap().transport
        else {
            continue;
        };
        let ports = (tcp.source_port(), tcp.destination_port());
        if tcp.syn() && !tcp.ack() && !starts.contains_key(&ports) {
            starts.insert(ports, (streams.len(), tcp.sequence_number().wrapping_add(1)));
            streams.push((ports.1, Vec::new()));
        } else if !tcp.payload().is_empty() {
            let (index, first) = starts[&ports];
            let bytes = &mut streams[index].1;
            let offset = tcp.sequence_number().wrapping_sub(first) as usize;
            bytes.resize(bytes.len().max(offset + tcp.payload().len()), 0);
            bytes[offset..][..tcp.payload().len()].copy_from_slice(tcp.payload());
        }
    }
    streams
}

fn messages(name: &str) -> Vec<(u16, Message)> {
    let mut messages = Vec::new();
    for (port, bytes) in streams(name) {
        let (mut inbox, mut input) = (Inbox::new(), &bytes[..]);
        messages.extend(
            std::iter::from_fn(|| inbox.receive(&mut input).unwrap())
                .map(|message| (port, message)),
        );
        assert!(inbox.is_idle());
    }
    messages
}

fn names() -> Vec<String> {
    let files = fs::read_dir(fixture("captures"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let names: Vec<_> =
        files.filter_map(|file| Some(file.strip_suffix(".jsonl")?.to_owned())).collect();
    assert_eq!(names.len(), 17);
    names
}

fn describe(port: u16, Message { header, body }: &Message) -> Value {
    let envelope = header.envelope;
    let records = decode_records(body.clone()).collect::<Result<Vec<_>, _>>().unwrap_or_default();
    let blocks = records.iter().map(|record| {
        let (id, size, crc32) = (record.id.name(), record.data.len(), format!("{:08x}", crc32fast::hash(&record.data)));
        match record.kind {
            RecordKind::Put(level) => {
                json!({"type": "put", "id": id, "level": level.flags, "replication": level.replication, "size": size, "crc32": crc32})
            }
            RecordKind::Got => json!({"type": "got", "id": id, "size": size, "crc32": crc32}),
            _ => json!({"type": "get", "id": id}),
        }
    });
    let mut line = json!({
        "sender": header.sender, "receiver": SocketAddr::new(header.sender.ip(), port), "header_size": header.encoded_len(),
        "id": envelope.id, "ack_id": envelope.ack_id, "error": envelope.error, "security": envelope.security,
        "size": body.len(), "blocks": blocks.collect::<Vec<_>>(),
    });
    if envelope.security {
        let SecurityMessage { connection_id, token } = SecurityMessage::decode(body).unwrap();
        line["connection_id"] = connection_id.into();
        line["token"] = String::from_utf8(token).unwrap().into();
    } else if envelope.error {
        line["text"] = str::from_utf8(body).unwrap().lines().next().into();
    }
    line
}

#[test]
fn every_recording_decodes_to_its_messages() {
    for name in names() {
        let text = fs::read_to_string(fixture(&format!("captures/{name}.jsonl"))).unwrap();
        let expected: Vec<Value> =
            text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let decoded: Vec<_> =
            messages(&name).iter().map(|(port, message)| describe(*port, message)).collect();
        assert_eq!(decoded, expected, "{name}");
    }
}

#[test]
fn the_encoder_reproduces_sparks_headers() {
    for (_, bytes) in names().iter().flat_map(|name| streams(name)) {
        let mut rest = &bytes[..];
        while let Some(header) = ChunkHeader::decode(rest, None).unwrap() {
            let mut encoded = Vec::new();
            header.encode(&mut encoded);
            assert_eq!(encoded, rest[..encoded.len()]);
            rest = &rest[encoded.len() + header.chunk_size..];
        }
        assert!(rest.is_empty());
    }
}

#[test]
fn the_encoder_reproduces_sparks_bodies() {
    let mut unparsed = 0;
    for (_, Message { header, body }) in names().iter().flat_map(|name| messages(name)) {
        if header.envelope.security {
            assert_eq!(SecurityMessage::decode(&body).unwrap().encode(), body);
        } else if let Ok(records) = decode_records(body.clone()).collect::<Result<Vec<_>, _>>() {
            assert_eq!(encode_records(&records), body);
        } else {
            unparsed += usize::from(!header.envelope.error);
        }
    }
    assert_eq!(unparsed, 2, "each errors recording has one body that is no block message");
}

/// The challenge, response and proof of each login, as far as it got.
fn logins(name: &str) -> Vec<[Vec<u8>; 3]> {
    let mut logins = HashMap::<String, [Vec<u8>; 3]>::new();
    for (_, message) in
        messages(name).into_iter().filter(|(_, message)| message.header.envelope.security)
    {
        let message = SecurityMessage::decode(&message.body).unwrap();
        let position = [Step::Challenge, Step::Response, Step::Proof]
            .iter()
            .position(|&step| Ok(step) == message.step());
        if let Some(at) = position {
            logins.entry(message.connection_id.clone()).or_default()[at].clone_from(&message.token);
        }
    }
    logins.into_values().collect()
}

fn cnonce(response: &[u8]) -> &str {
    str::from_utf8(response).unwrap().split("cnonce=\"").nth(1).unwrap().split('"').next().unwrap()
}

#[test]
fn sparks_digests_are_reproduced_in_both_roles() {
    for version in ["1.0", "1.5"] {
        for (name, secret) in
            [("sasl", "s3cret".to_owned()), ("sasl-long-secret", "0123456789".repeat(10))]
        {
            let secret = Secret::new(secret).unwrap();
            let logins = logins(&format!("spark-{version}-{name}"));
            assert_eq!(logins.len(), 2);
            for [challenge, response, proof] in logins {
                let (ours, expected) =
                    sasl::respond(&secret, &challenge, cnonce(&response)).unwrap();
                assert_eq!(ours, response, "{version} {name}");
                assert_eq!(expected.check(&proof), Ok(()));
                assert_eq!(
                    sasl::verify(&secret, &sasl::challenge_nonce(&challenge).unwrap(), &response),
                    Ok(proof)
                );
            }
        }
    }
}

#[test]
fn sparks_response_with_a_wrong_secret_is_reproduced_and_rejected() {
    for version in ["1.0", "1.5"] {
        let [challenge, response, _] =
            logins(&format!("spark-{version}-sasl-wrong-secret")).remove(0);
        assert_eq!(
            sasl::respond(&Secret::new("wrong").unwrap(), &challenge, cnonce(&response)).unwrap().0,
            response
        );
        let nonce = sasl::challenge_nonce(&challenge).unwrap();
        assert_eq!(
            sasl::verify(&Secret::new("s3cret").unwrap(), &nonce, &response),
            Err(SaslError::WrongSecret)
        );
    }
}
