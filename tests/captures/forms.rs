//! Containers, networks and connection histories that the recordings lack.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use blockwire::wire::Envelope;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriter};
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionBlock;
use pcap_file::{DataLink, Endianness};

use crate::craft::{CLIENT, Link, Packet, SERVER, Talk, get, got, pcap, pcap_with};
use crate::tool::{blockwire, decode, recording, text};

fn fetch(mut talk: Talk) -> Talk {
    talk.request(5, &[get("rdd_1_0")]).ack(5, &[got("rdd_1_0", b"abc")]);
    talk
}

#[track_caller]
fn assert_is_the_fetch(capture: &[u8]) {
    let decoded = decode(capture, &["--json"]).exits(0);
    assert_eq!((decoded.ids(), decoded.err.as_str()), (vec![5, -5], ""));
    let ack = &decoded.messages()[1];
    assert_eq!(ack["blocks"][0]["crc32"], "352441c2");
    assert_eq!(ack["latency_ns"], 1_000_000);
}

#[test]
fn pcap_in_either_byte_order_and_precision() {
    for endianness in [Endianness::Big, Endianness::Little] {
        for ts_resolution in [PcapTsResolution::MicroSecond, PcapTsResolution::NanoSecond] {
            let header = PcapHeader {
                endianness,
                ts_resolution,
                datalink: DataLink::RAW,
                ..Default::default()
            };
            assert_is_the_fetch(&pcap_with(header, &fetch(Talk::new()).packets));
        }
    }
}

#[test]
fn pcapng_with_two_interfaces_of_different_link_types() {
    let mut writer = PcapNgWriter::new(Vec::new()).unwrap();
    for link in [DataLink::RAW, DataLink::NULL] {
        writer.write_pcapng_block(InterfaceDescriptionBlock::new(link, 0)).unwrap();
    }
    for (interface_id, packet) in [0, 1].into_iter().cycle().zip(fetch(Talk::new()).packets) {
        let link_header: &[u8] = if interface_id == 1 { &[2, 0, 0, 0] } else { &[] };
        let data = [link_header, &packet.ip()].concat();
        let (timestamp, original_len, options) = (packet.time, data.len() as u32, Vec::new());
        let block = EnhancedPacketBlock {
            interface_id,
            timestamp,
            original_len,
            data: data.into(),
            options,
        };
        writer.write_pcapng_block(block).unwrap();
    }
    assert_is_the_fetch(&writer.into_inner());
}

#[test]
fn ipv6() {
    let (client, server) = ("[::1]:7001", "[::1]:7002");
    assert_is_the_fetch(
        &fetch(Talk::over(Link::new(client, server), Link::new(server, client))).pcap(),
    );
}

#[test]
fn a_node_whose_headers_name_another_of_its_addresses_is_one_peer() {
    let claimed = "127.0.1.1:7001";
    let requests = Link { sender: claimed.parse().unwrap(), ..Link::new(CLIENT, SERVER) };
    let capture = fetch(Talk::over(requests, Link::new(SERVER, claimed))).pcap();
    assert_is_the_fetch(&capture);
    let summary = decode(&capture, &["--summary"]).out;
    let rows: Vec<_> = summary.lines().filter(|line| line.starts_with("127.")).collect();
    assert_eq!(rows.len(), 2, "{summary}");
    assert!(rows[0].starts_with("127.0.0.1:7001 = 127.0.1.1:7001"), "{summary}");
}

#[test]
fn hosts_that_share_a_port_and_an_id_are_paired_apart() {
    let talk = |client, delay| {
        let mut talk = Talk::over(Link::new(client, SERVER), Link::new(SERVER, client));
        talk.request(5, &[]).now += Duration::from_millis(delay);
        talk.ack(5, &[]);
        talk.packets
    };
    let mut late = talk("127.0.0.3:7001", 20);
    for packet in &mut late {
        packet.time += Duration::from_micros(300);
    }
    let mut packets = [talk("127.0.0.2:7001", 10), late].concat();
    packets.sort_by_key(|packet| packet.time);
    let messages = decode(&pcap(&packets), &["--json"]).messages();
    assert_eq!([&messages[2]["latency_ns"], &messages[3]["latency_ns"]], [11_000_000, 21_000_000]);
}

#[test]
fn a_restarted_node_reuses_its_ports_and_ids() {
    let mut talk = Talk::new();
    talk.request(5, &[get("rdd_0_0")]).now += Duration::from_secs(9);
    talk.requests.sequence = 7;
    talk.packets.push(Packet { time: talk.now, ..talk.requests.syn() });
    decode(&fetch(talk).pcap(), &[])
        .prints("#5 got rdd_1_0 3 B  [1.000 ms]")
        .prints("Never answered: 1\n   0.001000  127.0.0.1:7001 > 127.0.0.1:7002  #5 get rdd_0_0");
}

#[test]
fn an_ack_that_is_stored_before_its_request_is_still_paired() {
    let mut talk = fetch(Talk::new());
    talk.packets.swap(2, 3);
    decode(&talk.pcap(), &[]).prints("[1.000 ms]").prints("Never answered: 0");
}

fn download_of_our_bytes() -> Vec<Packet> {
    let mut web = Link::new("127.0.0.1:80", "127.0.0.1:5000");
    let file = web.message(Envelope::request(9), &[get("rdd_9_9")]);
    vec![web.syn(), web.packet(b"HTTP/1.1 200 OK\r\n\r\n"), web.packet(&file)]
}

#[test]
fn other_traffic_is_passed_over() {
    assert_is_the_fetch(&pcap(&[download_of_our_bytes(), fetch(Talk::new()).packets].concat()));
}

#[test]
fn a_file_without_our_traffic_is_told_so() {
    decode(&pcap(&download_of_our_bytes()), &[])
        .exits(1)
        .says("holds no blockwire or Spark NIO traffic");
    decode(b"This is a letter, and long enough for a header.", &[]).exits(1).says("not a capture");
    decode(b"", &[]).exits(1).says("empty");
    let radio = PcapHeader { datalink: DataLink::IEEE802_11, ..Default::default() };
    decode(&pcap_with(radio, &Talk::new().packets), &[]).exits(1).says("link type IEEE802_11");
}

#[test]
fn gzip_that_is_cut_short_yields_its_start() {
    let whole = recording("1.5-basic");
    let all = decode(&whole, &["--json"]).out;
    let start = decode(&whole[..whole.len() / 2], &["--json"]).exits(0).says("cut short").out;
    assert!(!start.is_empty() && start.len() < all.len() && all.starts_with(&start));
}

#[test]
fn tunnels_within_each_other() {
    let ip = || etherparse::PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64);
    let over_ip = |number: u8, head: &[u8], inner: Vec<u8>| {
        let mut bytes = Vec::new();
        ip().write(&mut bytes, number.into(), &[head, &inner].concat()).map(|()| bytes).unwrap()
    };
    let over_udp = |port, head: &[u8], inner: Vec<u8>| {
        let mut bytes = Vec::new();
        ip().udp(9, port).write(&mut bytes, &[head, &inner].concat()).map(|()| bytes).unwrap()
    };
    let ethernet = |inner: Vec<u8>| [&[0; 12][..], &[8, 0], &inner].concat();
    let mut writer = PcapWriter::with_header(
        Vec::new(),
        PcapHeader { datalink: DataLink::from(12), ..Default::default() },
    )
    .unwrap();
    for packet in fetch(Talk::new()).packets {
        let flannel =
            over_udp(8472, &[8, 0, 0, 0, 0, 0, 1, 0], ethernet(over_ip(4, &[], packet.ip())));
        let geneve = over_udp(6081, &[1, 0, 8, 0, 0, 0, 1, 0, 9, 9, 9, 0], flannel);
        let erspan_2 =
            over_ip(47, &[&[0x10, 0, 0x88, 0xbe][..], &[0; 12]].concat(), ethernet(geneve));
        let erspan_3 =
            over_ip(47, &[&[0x10, 0, 0x22, 0xeb][..], &[1; 24]].concat(), ethernet(erspan_2));
        writer
            .write_packet(&PcapPacket::new(packet.time, erspan_3.len() as u32, &erspan_3).unwrap())
            .unwrap();
    }
    assert_is_the_fetch(&writer.into_inner());
}

#[test]
fn a_closed_pipe_does_not_cut_an_extraction_short_and_its_files_are_private() {
    let (mut talk, folder) = (Talk::new(), tempfile::tempdir().unwrap());
    for id in 1..=2000 {
        let name = format!("rdd_1_{id}");
        talk.request(id, &[get(&name)]).ack(id, &[got(&name, b"abc")]);
    }
    let (capture, blocks) = (folder.path().join("capture"), folder.path().join("blocks"));
    std::fs::write(&capture, talk.pcap()).unwrap();
    let (_, closed) = std::io::pipe().unwrap();
    assert!(
        blockwire(&["decode", text(&capture), "--extract", text(&blocks)])
            .stdout(closed)
            .output()
            .unwrap()
            .status
            .success()
    );
    let modes = crate::support::files_under(&blocks)
        .into_iter()
        .map(|file| file.metadata().unwrap().mode() & 0o777);
    assert_eq!(Vec::from_iter(modes), [0o600; 2000]);
}
