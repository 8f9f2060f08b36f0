//! Finding a chunk boundary again, after a loss or in a stream that was joined late.
//!
//! A block may hold bytes that look like a header. So a candidate is followed from chunk to chunk,
//! and dropped if it leads to anything but another header from the same sender. It is believed
//! when its chain has a header that starts a packet, and ends where a packet ends.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::LazyLock;

use blockwire::Dialect;
use blockwire::wire::ChunkHeader;
use bytes::{Buf, BytesMut};
use memchr::memmem::Finder;

use super::Nanos;

/// A candidate that has stood for this many bytes is decided on as it is.
const MAX_LOOKAHEAD: usize = 1 << 20;

static MAGIC: LazyLock<Finder> = LazyLock::new(|| Finder::new(&ChunkHeader::MAGIC));

/// What all the headers of one connection share.
pub type Identity = (Dialect, SocketAddr);

/// Positions count from the start of the hunt.
pub struct Hunt {
    /// The identity, if the connection was seen from its start.
    expected: Option<Identity>,
    /// The bytes from `skipped` on. They begin with the candidate, if there is one.
    bytes: BytesMut,
    skipped: usize,
    /// The end and the time of each packet among them.
    packets: VecDeque<(usize, Nanos)>,
    /// Where the first of those packets starts.
    first_packet: usize,
    chain: Option<Chain>,
}

#[derive(Clone, Copy)]
struct Chain {
    identity: Identity,
    /// Its last header, and where the next one is due.
    last: usize,
    next: usize,
    starts_a_packet: bool,
}

impl Hunt {
    pub fn new(expected: Option<Identity>) -> Self {
        let (bytes, packets) = Default::default();
        Self { expected, bytes, skipped: 0, packets, first_packet: 0, chain: None }
    }

    pub fn has_candidate(&self) -> bool {
        self.chain.is_some()
    }

    pub fn held_bytes(&self) -> usize {
        if self.has_candidate() { self.bytes.len() + 16 * self.packets.len() } else { 0 }
    }

    /// Takes a packet's bytes. Returns the sender's identity once a boundary is found.
    pub fn push(&mut self, data: &[u8], time: Nanos) -> Option<Identity> {
        self.bytes.extend_from_slice(data);
        self.packets.push_back((self.end(), time));
        let Some(chain) = self.follow() else {
            // Most hunts are on other protocols' connections, which must not pin a packet each.
            self.bytes = BytesMut::from(&self.bytes[..]);
            return None;
        };
        if chain.starts_a_packet && chain.next == self.end() {
            Some(chain.identity)
        } else if self.bytes.len() > MAX_LOOKAHEAD {
            self.decide()
        } else {
            None
        }
    }

    /// Settles for the best candidate so far, if there is one.
    pub fn decide(&mut self) -> Option<Identity> {
        let first = self.chain?;
        if first.last == self.skipped && first.next > self.end() {
            // Nothing bears it out yet, and if it is false, its chunk hides true headers.
            let mut rival = Self {
                bytes: self.bytes.clone(),
                packets: self.packets.clone(),
                chain: None,
                ..*self
            };
            loop {
                rival.skip_to(rival.skipped + 1);
                let Some(chain) = rival.follow() else { break };
                if chain.starts_a_packet && chain.next <= rival.end() || chain.last > rival.skipped
                {
                    *self = rival;
                    return Some(chain.identity);
                }
            }
        }
        Some(first.identity)
    }

    /// How many bytes lie before the boundary, or how many there were if none was found.
    pub fn skipped(&self) -> usize {
        if self.has_candidate() { self.skipped } else { self.end() }
    }

    /// The bytes from the boundary on, packet by packet.
    pub fn packets(&self) -> impl Iterator<Item = (&[u8], Nanos)> {
        let mut start = 0;
        self.packets.iter().map(move |&(end, time)| {
            let data = &self.bytes[start..end - self.skipped];
            start += data.len();
            (data, time)
        })
    }

    fn end(&self) -> usize {
        self.skipped + self.bytes.len()
    }

    /// Extends the chain as far as the bytes go, moving to the next candidate whenever it breaks.
    fn follow(&mut self) -> Option<Chain> {
        loop {
            if self.chain.is_none() {
                let torn_magic = self.bytes.len().saturating_sub(ChunkHeader::MAGIC.len() - 1);
                let found = MAGIC.find(&self.bytes);
                self.skip_to(self.skipped + found.unwrap_or(torn_magic));
                found?;
            }
            let at = self.chain.map_or(self.skipped, |chain| chain.next);
            let expected = self.chain.map(|chain| chain.identity).or(self.expected);
            let bytes = self.bytes.get(at - self.skipped..).unwrap_or_default();
            match ChunkHeader::decode(bytes, None) {
                Ok(None) => return self.chain,
                Ok(Some(header))
                    if expected.is_none_or(|e| e == (header.dialect, header.sender)) =>
                {
                    self.chain = Some(Chain {
                        identity: (header.dialect, header.sender),
                        last: at,
                        next: at + header.encoded_len() + header.chunk_size,
                        starts_a_packet: self.chain.is_some_and(|chain| chain.starts_a_packet)
                            || at == self.first_packet
                            || self.packets.binary_search_by_key(&at, |packet| packet.0).is_ok(),
                    });
                }
                // The chain's other headers lead to the same place, so none is tried again.
                _ => self.skip_to(self.chain.map_or(at, |chain| chain.last) + 1),
            }
        }
    }

    fn skip_to(&mut self, position: usize) {
        self.chain = None;
        self.bytes.advance(position - self.skipped);
        self.skipped = position;
        while let Some((end, _)) = self.packets.pop_front_if(|packet| packet.0 <= position) {
            self.first_packet = end;
        }
    }
}
