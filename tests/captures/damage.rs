//! A damaged capture yields every message that is whole, and no other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use blockwire::Dialect;
use blockwire::wire::{Envelope, encode_records};
use fastrand::Rng;
use pcap_file::DataLink;
use pcap_file::pcap::PcapHeader;

use crate::craft::{CLIENT, Link, Packet, SERVER, Talk, get, pcap, pcap_with, put};
use crate::tool::decode;

/// A connection's bytes, the message that each belongs to, and each message's block checksum.
fn interleaved(link: &Link, rng: &mut Rng) -> (Vec<u8>, Vec<i32>, BTreeMap<i32, String>) {
    let (mut stream, mut owners, mut checksums) = (Vec::new(), Vec::new(), BTreeMap::new());
    let mut open = Vec::new();
    for id in 1..=40 {
        let data: Vec<u8> = (0..rng.usize(..400)).map(|_| rng.u8(..)).collect();
        checksums.insert(id, format!("{:08x}", crc32fast::hash(&data)));
        open.push((id, encode_records(&[put("rdd_1_0", &data)]), 0));
    }
    while !open.is_empty() {
        let turn = rng.usize(..open.len().min(4));
        let (id, body, sent) = &mut open[turn];
        let end = body.len().min(*sent + rng.usize(1..300));
        stream.extend(link.chunk(Envelope::request(*id), body.len(), &body[*sent..end]));
        owners.resize(stream.len(), *id);
        *sent = end;
        open.retain(|(_, body, sent)| *sent < body.len());
    }
    (stream, owners, checksums)
}

#[test]
fn loss_duplicates_overlaps_reordering_and_wrap_around() {
    let (mut capture, mut expected, mut lost) = (Vec::new(), BTreeSet::new(), 0);
    for seed in 1..=300 {
        let mut rng = Rng::with_seed(seed);
        let mut link = Link::new(&format!("127.0.0.1:{seed}"), SERVER);
        link.dialect = if rng.bool() { Dialect::V1_0 } else { Dialect::V1_1 };
        link.sequence = u32::MAX - rng.u32(..20_000);
        let (stream, owners, mut whole) = interleaved(&link, &mut rng);
        let (largest, loss) = (rng.usize(20..1500), [0.0, 0.03, 0.2][rng.usize(..3)]);

        let mut packets = Vec::from_iter(rng.bool().then(|| link.syn()));
        let mut captured = vec![false; stream.len()];
        let (origin, mut at) = (link.sequence, 0);
        while at < stream.len() {
            let resent = if rng.u8(..5) == 0 { rng.usize(..=at.min(2000)) } else { 0 };
            let range = at - resent..stream.len().min(at + rng.usize(1..largest));
            // With no SYN, the first packet says where the stream starts, so none reaches behind it.
            let is_anchored = resent == 0 || packets.first().is_some_and(|first| first.syn);
            if rng.f64() >= loss && is_anchored {
                link.sequence = origin.wrapping_add(range.start as u32);
                packets.extend(vec![link.packet(&stream[range.clone()]); rng.usize(1..3)]);
                captured[range.clone()].fill(true);
            }
            at = if is_anchored { range.end } else { at };
        }
        packets[1..].chunks_mut(4).for_each(|window| rng.shuffle(window));
        capture.extend(packets);

        for (owner, _) in owners.iter().zip(captured).filter(|(_, captured)| !captured) {
            lost += whole.remove(owner).iter().count();
        }
        expected.extend(whole.into_iter().map(|(id, crc)| format!("{} {id} {crc}", link.sender)));
    }
    assert!(lost > 1000 && expected.len() > 1000);

    let messages = decode(&pcap(&capture), &["--json"]).says("packets are missing").messages();
    let found = BTreeSet::from_iter(messages.iter().map(|message| {
        let (sender, crc) = (&message["sender"], &message["blocks"][0]["crc32"]);
        format!("{} {} {}", sender.as_str().unwrap(), message["id"], crc.as_str().unwrap())
    }));
    assert_eq!(Vec::from_iter(found.difference(&expected)), [""; 0], "invented");
    assert_eq!(Vec::from_iter(expected.difference(&found)), [""; 0], "missed");
    assert_eq!(messages.len(), expected.len(), "repeated");
}

#[test]
fn headers_inside_a_block_are_not_taken_for_messages() {
    let mut link = Link::new(CLIENT, SERVER);
    let decoy = link.message(Envelope::request(666), &[get("rdd_6_6")]);
    let endless = link.chunk(Envelope::request(667), 50_000, &[0; 50_000])[..45].to_vec();
    let stranger = Link::new("127.0.0.9:1", SERVER).message(Envelope::request(668), &[]);
    let padding = b"the rest of a block".to_vec();
    for tail in
        [[&decoy, &decoy, &padding], [&padding, &endless, &padding], [&decoy, &padding, &stranger]]
    {
        let mut packets = vec![link.packet(&tail.map(Vec::as_slice).concat())];
        for id in [2, 3] {
            packets.push(link.packet(&link.message(Envelope::request(id), &[get("rdd_1_0")])));
        }
        assert_eq!(decode(&pcap(&packets), &["--json"]).says("mid-stream").ids(), [2, 3]);
    }
}

#[test]
fn a_snap_length_spares_the_short_messages() {
    let mut talk = Talk::new();
    talk.request(2, &[put("rdd_1_0", &[7; 500])]).request(3, &[get("rdd_1_0")]);
    let header = PcapHeader { snaplen: 200, datalink: DataLink::RAW, ..Default::default() };
    let decoded = decode(&pcap_with(header, &talk.packets), &["--json"]);
    assert_eq!(decoded.says("tcpdump -s 0").says("skipped: 1 (#2)").ids(), [3]);
}

#[test]
fn a_malformed_header_is_reported_and_passed() {
    let mut talk = Talk::new();
    talk.request(2, &[]).request(0, &[]).request(4, &[]);
    assert_eq!(decode(&talk.pcap(), &["--json"]).says("a request has the id 0").ids(), [2, 4]);
}

#[test]
fn messages_behind_a_gap_keep_their_place_in_time() {
    let mut talk = Talk::new();
    for id in 2..5 {
        talk.request(id, &[]).ack(id, &[]);
    }
    talk.packets.remove(4);
    assert_eq!(decode(&talk.pcap(), &["--json"]).ids(), [2, -2, -3, 4, -4]);
}

#[test]
fn a_last_packet_that_only_its_tcp_ack_shows_is_reported() {
    let mut talk = Talk::new();
    let last = talk.request(2, &[]).request(3, &[]).packets.pop().unwrap();
    talk.packets.push(last.tcp_ack());
    decode(&talk.pcap(), &[]).says("missing from the capture (45 bytes");
}

#[test]
fn a_slow_retransmission_is_waited_for() {
    let mut talk = Talk::new();
    talk.request(2, &[]).request(3, &[]).now += Duration::from_secs(30);
    talk.request(4, &[]);
    let lost = talk.packets.remove(2);
    talk.packets.push(Packet { time: talk.now, ..lost });
    let decoded = decode(&talk.pcap(), &["--json"]);
    assert_eq!((decoded.ids(), decoded.err.as_str()), (vec![2, 3, 4], ""));
}

#[test]
fn an_ack_that_its_sender_abandoned_is_no_loss() {
    let mut talk = Talk::new();
    let start = talk.acks.chunk(Envelope::ack(7, 2), 1000, &[0; 4]);
    let error = talk.acks.chunk(Envelope::error_ack(8, 2), 4, b"disk");
    talk.request(2, &[get("rdd_1_0")]).send(true, &start).send(true, &error);
    assert_eq!(decode(&talk.pcap(), &[]).prints("#2 error: disk").err, "");
}
