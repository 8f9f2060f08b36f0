//! Dressing a connection's bytes as the TCP packets that could have carried them.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use etherparse::{PacketBuilder, PacketBuilderStep, TcpHeader};
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};

use super::{Event, Kind};

/// It fits in an IP packet, and in the receiver's window.
const MAX_PAYLOAD: usize = 60 << 10;

type Tcp = PacketBuilderStep<TcpHeader>;

pub struct PacketWriter<W: Write> {
    file: PcapNgWriter<W>,
    packet: Vec<u8>,
}

impl<W: Write> PacketWriter<W> {
    pub fn new(out: W) -> Result<Self> {
        let mut interface = InterfaceDescriptionBlock::new(DataLink::RAW, 0);
        interface.options.push(InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO));
        let mut writer = Self { file: PcapNgWriter::new(out)?, packet: Vec::new() };
        writer.file.write_pcapng_block(interface)?;
        writer.flush()?;
        Ok(writer)
    }

    pub(super) fn write(&mut self, event: &Event, bytes: &[u8]) -> Result<()> {
        let Event { time, link, sequences: [mut sequence, other], .. } = *event;
        let forth = |sequence| tcp(link.from, link.to, sequence);
        let back = |sequence| tcp(link.to, link.from, sequence);
        match event.kind {
            Kind::Opened => {
                self.put(time, forth(sequence.wrapping_sub(1)).syn(), &[])?;
                self.put(time, back(other.wrapping_sub(1)).syn().ack(sequence), &[])?;
                self.put(time, forth(sequence).ack(other), &[])
            }
            Kind::Bytes => bytes.chunks(MAX_PAYLOAD).try_for_each(|payload| {
                self.put(time, forth(sequence).psh().ack(other), payload)?;
                sequence = sequence.wrapping_add(payload.len() as u32);
                // Without acks, a reader waits for a gap to be filled, and sees the window overrun.
                self.put(time, back(other).ack(sequence), &[])
            }),
            Kind::Closed => {
                let end = sequence.wrapping_add(1);
                self.put(time, forth(sequence).fin().ack(other), &[])?;
                self.put(time, back(other).fin().ack(end), &[])?;
                self.put(time, forth(end).ack(other.wrapping_add(1)), &[])
            }
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.file.get_mut().flush()
    }

    fn put(&mut self, timestamp: Duration, headers: Tcp, payload: &[u8]) -> Result<()> {
        self.packet.clear();
        headers.write(&mut self.packet, payload)?;
        self.file.write_pcapng_block(EnhancedPacketBlock {
            timestamp,
            original_len: self.packet.len() as u32,
            data: self.packet[..].into(),
            ..Default::default()
        })?;
        Ok(())
    }
}

fn tcp(from: SocketAddr, to: SocketAddr, sequence: u32) -> Tcp {
    const TTL: u8 = 64;
    let ip = match (from.ip().to_canonical(), to.ip().to_canonical()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), TTL),
        (from, to) => PacketBuilder::ipv6(as_v6(from).octets(), as_v6(to).octets(), TTL),
    };
    ip.tcp(from.port(), to.port(), sequence, u16::MAX)
}

fn as_v6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}
