//! The pcap and pcapng file formats.

use std::borrow::Cow;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use pcap_file::DataLink;
use pcap_file::pcap::{PcapParseError, PcapParser, PcapTsResolution};
use pcap_file::pcapng::blocks::{
    ENHANCED_PACKET_BLOCK, PACKET_BLOCK, SECTION_HEADER_BLOCK, SIMPLE_PACKET_BLOCK,
};
use pcap_file::pcapng::{Block, PcapNgParseError, PcapNgParser};

use super::Nanos;

/// A packet as it was captured.
pub struct Frame<'a> {
    pub time: Nanos,
    pub link: DataLink,
    pub data: &'a [u8],
    /// How many more bytes it had on the wire.
    pub snapped: usize,
}

#[derive(Default)]
pub enum Container {
    #[default]
    Unopened,
    Pcap(PcapParser),
    /// With the time of the last packet, which stands in where a block has none.
    PcapNg(PcapNgParser, Nanos),
}

impl Container {
    pub fn is_open(&self) -> bool {
        !matches!(self, Self::Unopened)
    }

    /// Takes the next packet off the front of `input`. `None` means that it is not all there yet.
    pub fn next_frame<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Frame<'a>>> {
        match self {
            Self::Unopened => match Self::open(input)? {
                Some(opened) => {
                    *self = opened;
                    self.next_frame(input)
                }
                None => Ok(None),
            },
            Self::Pcap(parser) => next_in_pcap(parser, input),
            Self::PcapNg(parser, time) => next_in_pcapng(parser, time, input),
        }
    }

    fn open(input: &mut &[u8]) -> Result<Option<Self>> {
        if input.starts_with(&SECTION_HEADER_BLOCK.to_be_bytes()) {
            let parser = pcapng_step(PcapNgParser::new(input), input)?;
            Ok(parser.map(|parser| Self::PcapNg(parser, 0)))
        } else {
            Ok(pcap_step(PcapParser::new(input), input)?.map(Self::Pcap))
        }
    }
}

fn next_in_pcap<'a>(parser: &PcapParser, input: &mut &'a [u8]) -> Result<Option<Frame<'a>>> {
    // The raw form, because offloading makes packets longer than the file's snap length.
    let Some(packet) = pcap_step(parser.next_raw_packet(input), input)? else { return Ok(None) };
    let header = parser.header();
    let tick = if header.ts_resolution == PcapTsResolution::MicroSecond { 1000 } else { 1 };
    let time = u64::from(packet.ts_sec) * 1_000_000_000 + u64::from(packet.ts_frac) * tick;
    // The upper bits of the field describe the frame check sequence.
    let link = DataLink::from(u32::from(header.datalink) & 0xffff);
    frame(time, link, packet.data, packet.orig_len).map(Some)
}

fn next_in_pcapng<'a>(
    parser: &mut PcapNgParser,
    time: &mut Nanos,
    input: &mut &'a [u8],
) -> Result<Option<Frame<'a>>> {
    while let Some(block) = pcapng_step(parser.next_raw_block(input), input)? {
        if ![ENHANCED_PACKET_BLOCK, SIMPLE_PACKET_BLOCK, PACKET_BLOCK].contains(&block.type_) {
            continue;
        }
        let (interface, stamp, data, len) = match block.try_into_block(parser.state())? {
            Block::EnhancedPacket(p) => (p.interface_id, p.timestamp, p.data, p.original_len),
            Block::Packet(p) => (p.interface_id.into(), p.timestamp, p.data, p.original_len),
            Block::SimplePacket(p) => (0, Duration::from_nanos(*time), p.data, p.original_len),
            _ => continue,
        };
        *time = stamp.as_nanos().try_into().context("a packet's time is out of range")?;
        let interface = parser.interfaces().get(interface as usize);
        let link = interface.context("a packet names an unknown interface")?.linktype;
        return frame(*time, link, data, len).map(Some);
    }
    Ok(None)
}

fn frame(time: Nanos, link: DataLink, data: Cow<[u8]>, original_len: u32) -> Result<Frame> {
    let Cow::Borrowed(data) = data else { bail!("the parser copied a packet") };
    Ok(Frame { time, link, data, snapped: (original_len as usize).saturating_sub(data.len()) })
}

fn pcap_step<'a, T>(
    parsed: Result<(&'a [u8], T), PcapParseError>,
    input: &mut &'a [u8],
) -> Result<Option<T>> {
    match parsed {
        Err(PcapParseError::IncompleteBuffer(..)) => Ok(None),
        other => Ok(Some(advance(other?, input))),
    }
}

fn pcapng_step<'a, T>(
    parsed: Result<(&'a [u8], T), PcapNgParseError>,
    input: &mut &'a [u8],
) -> Result<Option<T>> {
    match parsed {
        Err(PcapNgParseError::IncompleteBuffer(..)) => Ok(None),
        other => Ok(Some(advance(other?, input))),
    }
}

fn advance<'a, T>((rest, item): (&'a [u8], T), input: &mut &'a [u8]) -> T {
    *input = rest;
    item
}
