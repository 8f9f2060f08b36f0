//! Making captures of traffic that no recording has.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use blockwire::wire::{ChunkHeader, Envelope, Record, encode_records};
use blockwire::{BlockId, Dialect, StorageLevel};
use etherparse::PacketBuilder;
use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};

pub const CLIENT: &str = "127.0.0.1:7001";
pub const SERVER: &str = "127.0.0.1:7002";

#[derive(Clone)]
pub struct Packet {
    pub time: Duration,
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub sequence: u32,
    pub ack: Option<u32>,
    pub syn: bool,
    pub payload: Vec<u8>,
}

/// One node's sending connection to another.
pub struct Link {
    /// What its headers give as the sender.
    pub sender: SocketAddr,
    pub dialect: Dialect,
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub sequence: u32,
}

/// A client and a server that talk, a millisecond to a packet unless `now` is moved on.
pub struct Talk {
    pub requests: Link,
    pub acks: Link,
    pub packets: Vec<Packet>,
    pub now: Duration,
}

pub fn get(name: &str) -> Record {
    Record::get(BlockId::new(name).unwrap())
}

pub fn got(name: &str, data: &[u8]) -> Record {
    Record::got(BlockId::new(name).unwrap(), data.to_vec())
}

pub fn put(name: &str, data: &[u8]) -> Record {
    Record::put(BlockId::new(name).unwrap(), data.to_vec(), StorageLevel::MEMORY_AND_DISK_SER)
}

impl Packet {
    /// The receiver's word that it has all up to the end of this packet.
    pub fn tcp_ack(&self) -> Self {
        let end = self.sequence.wrapping_add(self.payload.len() as u32 + u32::from(self.syn));
        let (from, to, payload) = (self.to, self.from, Vec::new());
        Self { time: self.time, from, to, sequence: 1, ack: Some(end), syn: false, payload }
    }

    pub fn ip(&self) -> Vec<u8> {
        let ip = match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                PacketBuilder::ipv4(from.octets(), to.octets(), 64)
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                PacketBuilder::ipv6(from.octets(), to.octets(), 64)
            }
            _ => panic!("the ends are of two families"),
        };
        let mut tcp = ip.tcp(self.from.port(), self.to.port(), self.sequence, u16::MAX);
        if self.syn {
            tcp = tcp.syn();
        }
        if let Some(ack) = self.ack {
            tcp = tcp.ack(ack);
        }
        let mut bytes = Vec::new();
        tcp.write(&mut bytes, &self.payload).unwrap();
        bytes
    }
}

pub fn pcap(packets: &[Packet]) -> Vec<u8> {
    pcap_with(PcapHeader { datalink: DataLink::RAW, ..Default::default() }, packets)
}

/// The packets are cut to the header's snap length.
pub fn pcap_with(header: PcapHeader, packets: &[Packet]) -> Vec<u8> {
    let mut writer = PcapWriter::with_header(Vec::new(), header).unwrap();
    for packet in packets {
        let ip = packet.ip();
        let kept = &ip[..ip.len().min(header.snaplen as usize)];
        writer.write_packet(&PcapPacket::new(packet.time, ip.len() as u32, kept).unwrap()).unwrap();
    }
    writer.into_inner()
}

impl Link {
    pub fn new(sender: &str, to: &str) -> Self {
        let (sender, to): (SocketAddr, _) = (sender.parse().unwrap(), to.parse().unwrap());
        let from = SocketAddr::new(sender.ip(), sender.port() ^ 0x8000);
        Self { sender, dialect: Dialect::V1_1, from, to, sequence: 1000 }
    }

    pub fn syn(&self) -> Packet {
        let (from, to, sequence) = (self.from, self.to, self.sequence.wrapping_sub(1));
        Packet {
            time: Duration::ZERO,
            from,
            to,
            sequence,
            ack: None,
            syn: true,
            payload: Vec::new(),
        }
    }

    pub fn packet(&mut self, payload: &[u8]) -> Packet {
        let packet =
            Packet { sequence: self.sequence, syn: false, payload: payload.into(), ..self.syn() };
        self.sequence = self.sequence.wrapping_add(payload.len() as u32);
        packet
    }

    pub fn chunk(&self, envelope: Envelope, total_size: usize, data: &[u8]) -> Vec<u8> {
        let (dialect, sender, mut bytes) = (self.dialect, self.sender, Vec::new());
        ChunkHeader { dialect, envelope, total_size, chunk_size: data.len(), sender }
            .encode(&mut bytes);
        [&bytes, data].concat()
    }

    pub fn message(&self, envelope: Envelope, records: &[Record]) -> Vec<u8> {
        let body = encode_records(records);
        self.chunk(envelope, body.len(), &body)
    }
}

impl Talk {
    pub fn new() -> Self {
        Self::over(Link::new(CLIENT, SERVER), Link::new(SERVER, CLIENT))
    }

    pub fn over(requests: Link, acks: Link) -> Self {
        let packets = vec![requests.syn(), acks.syn()];
        Self { requests, acks, packets, now: Duration::ZERO }
    }

    pub fn request(&mut self, id: i32, records: &[Record]) -> &mut Self {
        self.send(false, &self.requests.message(Envelope::request(id), records))
    }

    pub fn ack(&mut self, request: i32, records: &[Record]) -> &mut Self {
        self.send(true, &self.acks.message(Envelope::ack(-request, request), records))
    }

    pub fn send(&mut self, as_server: bool, bytes: &[u8]) -> &mut Self {
        let link = if as_server { &mut self.acks } else { &mut self.requests };
        for payload in bytes.chunks(60_000) {
            self.now += Duration::from_millis(1);
            self.packets.push(Packet { time: self.now, ..link.packet(payload) });
        }
        self
    }

    pub fn pcap(&self) -> Vec<u8> {
        pcap(&self.packets)
    }
}
