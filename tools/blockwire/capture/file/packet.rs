//! Link layers, IP and TCP headers.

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
    let packet = slice(frame.link, frame.data)?.ok_or_else(unreadable)?;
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
        other => return Err(Unusable::UnknownLink(other)),
    })
}
