//! The 2 GB captures that `docs/captures.md` measures. They are left in `target/tmp`.

use std::fs::File;
use std::io::BufWriter;

use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};

use crate::craft::{Packet, Talk, get, got, put};
use crate::tool::run;

const SIZE: usize = 2_000_000_000;
const DEPTH: i32 = 8;

/// Gets and puts in turn, each of a block of its own. TCP acks every second packet.
fn generate(name: &str, block_size: usize) {
    let path = format!("{}/{name}.pcap", env!("CARGO_TARGET_TMPDIR"));
    let header = PcapHeader { datalink: DataLink::RAW, ..Default::default() };
    let mut file =
        PcapWriter::with_header(BufWriter::new(File::create(&path).unwrap()), header).unwrap();
    let mut block = vec![0; block_size];
    fastrand::Rng::with_seed(1).fill(&mut block);
    let (mut talk, mut written, mut requests) = (Talk::new(), 0, 0);
    while written < SIZE {
        let batch = (requests + 1..=requests + DEPTH).map(|id| (id, format!("rdd_1_{id}")));
        for (id, name) in batch.clone() {
            talk.request(id, &[if id % 2 == 0 { get(&name) } else { put(&name, &block) }]);
        }
        for (id, name) in batch {
            talk.ack(id, (id % 2 == 0).then(|| got(&name, &block)).as_slice());
        }
        requests += DEPTH;
        for (index, packet) in talk.packets.drain(..).enumerate() {
            let packet = Packet { ack: (!packet.syn).then_some(1), ..packet };
            for packet in [Some(&packet), (index % 2 == 1).then(|| packet.tcp_ack()).as_ref()]
                .into_iter()
                .flatten()
            {
                let ip = packet.ip();
                written += file
                    .write_packet(&PcapPacket::new(packet.time, ip.len() as u32, ip).unwrap())
                    .unwrap();
            }
        }
    }
    drop(file);
    let counts = format!("requests: {requests}, acks: {requests},");
    assert_eq!(
        run(&["decode", "--summary", &path], b"").prints(&counts).prints("answered: 0").err,
        ""
    );
}

#[test]
#[ignore = "writes 2 GB"]
fn small_messages() {
    generate("small", 100);
}

#[test]
#[ignore = "writes 2 GB"]
fn large_blocks() {
    generate("large", 4 << 20);
}
