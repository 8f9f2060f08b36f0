//! Link layers, tunnels, IP and TCP headers.

use std::net::{IpAddr, SocketAddr};

use etherparse::{EtherType, IpNumber, LaxNetSlice, LaxSlicedPacket, LenSource, TransportSlice};
use pcap_file::DataLink;

use super::Segment;
use super::container::Frame;

/// Why a frame yields no TCP segment.
pub enum Unusable {
    /// It is other traffic.
    NotTcp,
    UnknownLink(DataLink),
    Fragment,
    /// The snap length cut into its headers.
    Snapped,
}

/// The TCP segment in `frame`, and its payload. Checksums are not checked: with offloading, those
/// of outgoing packets are not yet filled in when they are captured.
pub fn segment_in<'a>(frame: &Frame<'a>) -> Result<(Segment, &'a [u8]), Unusable> {
    let unreadable = || if frame.snapped > 0 { Unusable::Snapped } else { Unusable::NotTcp };
    let mut packet = slice(frame.link, frame.data)?.ok_or_else(unreadable)?;
    while let Some(inner) = tunnelled_in(&packet) {
        packet = inner;
    }
    let (from, to, ip): (IpAddr, IpAddr, _) = match &packet.net {
        Some(LaxNetSlice::Ipv4(ip)) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into(), ip.payload())
        }
        Some(LaxNetSlice::Ipv6(ip)) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into(), ip.payload())
        }
        None if packet.stop_err.is_some() => return Err(unreadable()),
        _ => return Err(Unusable::NotTcp),
    };
    let tcp = match &packet.transport {
        Some(TransportSlice::Tcp(tcp)) => tcp,
        _ if ip.ip_number != IpNumber::TCP => return Err(Unusable::NotTcp),
        _ if ip.fragmented => return Err(Unusable::Fragment),
        _ => return Err(unreadable()),
    };
    let segment = Segment {
        time: frame.time,
        from: SocketAddr::new(from, tcp.source_port()),
        to: SocketAddr::new(to, tcp.destination_port()),
        sequence: tcp.sequence_number(),
        ack: tcp.ack().then(|| tcp.acknowledgment_number()),
        syn: tcp.syn(),
        fin: tcp.fin(),
        reset: tcp.rst(),
        // If the IP length was met, only padding was cut. An offloaded packet gives no length.
        snapped: if ip.len_source == LenSource::Slice { frame.snapped } else { 0 },
    };
    Ok((segment, tcp.payload()))
}

fn slice(link: DataLink, data: &[u8]) -> Result<Option<LaxSlicedPacket<'_>>, Unusable> {
    let cooked = |type_at: usize, header_len: usize| {
        let (header, payload) = data.split_at_checked(header_len)?;
        let ether_type = EtherType(u16::from_be_bytes([header[type_at], header[type_at + 1]]));
        Some(LaxSlicedPacket::from_ether_type(ether_type, payload))
    };
    let ip_after = |header_len: usize| LaxSlicedPacket::from_ip(data.get(header_len..)?).ok();
    Ok(match link {
        DataLink::ETHERNET => LaxSlicedPacket::from_ethernet(data).ok(),
        DataLink::LINUX_SLL => cooked(14, 16),
        DataLink::LINUX_SLL2 => cooked(0, 20),
        // The address family's value and byte order vary by system, and IP names its own version.
        DataLink::NULL | DataLink::LOOP => ip_after(4),
        DataLink::RAW | DataLink::IPV4 | DataLink::IPV6 => ip_after(0),
        DataLink::NFLOG => logged_by_netfilter(data),
        // Some systems write their own number for raw IP.
        _ if matches!(link.into(), 12_u32 | 14) => ip_after(0),
        // macOS writes its own number for pktap. The header has its length, and the link type within.
        _ if matches!(link.into(), 149_u32 | 258) => {
            let word = |at: usize| Some(u32::from_le_bytes(*data.get(at..)?.first_chunk()?));
            let inner = word(8).filter(|inner| !matches!(inner, 149 | 258));
            match inner.zip(word(0).and_then(|len| data.get(len as usize..))) {
                Some((inner, rest)) => slice(inner.into(), rest)?,
                None => None,
            }
        }
        other => return Err(Unusable::UnknownLink(other)),
    })
}

/// After 4 bytes come attributes, each with its length and its type in the byte order of the host.
fn logged_by_netfilter(data: &[u8]) -> Option<LaxSlicedPacket<'_>> {
    const PAYLOAD: u8 = 9;
    let mut rest = data.get(4..)?;
    loop {
        let ([low, high, kind, 0] | [high, low, _, kind]) = *rest.first_chunk()?;
        let len = usize::from(u16::from_be_bytes([high, low]));
        if kind == PAYLOAD {
            return LaxSlicedPacket::from_ip(rest.get(4..len.min(rest.len()))?).ok();
        }
        rest = rest.get(len.max(4).next_multiple_of(4)..)?;
    }
}

/// The packet that `outer` carries, if it is of a tunnel.
fn tunnelled_in<'a>(outer: &LaxSlicedPacket<'a>) -> Option<LaxSlicedPacket<'a>> {
    const ETHERNET: u16 = 0x6558;
    let ip = outer.ip_payload().filter(|ip| !ip.fragmented)?;
    let word = |data: &[u8], at: usize| Some(u16::from_be_bytes(*data.get(at..)?.first_chunk()?));
    let (kind, inner) = match (&outer.transport, ip.ip_number) {
        (Some(TransportSlice::Udp(udp)), _) => match (udp.destination_port(), udp.payload()) {
            // VXLAN, on IANA's port and on Linux's.
            (4789 | 8472, data) => (ETHERNET, data.get(8..)?),
            // Geneve.
            (6081, data) => (word(data, 2)?, data.get(8 + 4 * usize::from(data[0] & 0x3f)..)?),
            _ => return None,
        },
        (_, IpNumber::IPV4 | IpNumber::IPV6) => return LaxSlicedPacket::from_ip(ip.payload).ok(),
        (_, IpNumber::GRE) => {
            // A checksum, a key and a sequence number each add 4 bytes.
            let (flags, kind) = (word(ip.payload, 0)?, word(ip.payload, 2)?);
            let data = ip.payload.get(4 + 4 * (flags & 0xb000).count_ones() as usize..)?;
            match kind {
                // ERSPAN. Type I has no sequence number and no header, and type III may have a second.
                0x88be => (ETHERNET, data.get(if flags & 0x1000 == 0 { 0 } else { 8 }..)?),
                0x22eb => (ETHERNET, data.get(12 + 8 * usize::from(data.get(11)? & 1)..)?),
                _ => (kind, data),
            }
        }
        _ => return None,
    };
    match kind {
        ETHERNET => LaxSlicedPacket::from_ethernet(inner).ok(),
        _ => Some(LaxSlicedPacket::from_ether_type(EtherType(kind), inner)),
    }
}
