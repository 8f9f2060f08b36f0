//! A whole message as the capture shows it.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use blockwire::BlockId;
use blockwire::wire::sasl::{SecurityMessage, Step};
use blockwire::wire::{ChunkHeader, GetRange, Record, RecordHead, RecordKind};
use smallvec::SmallVec;

use super::{Kept, Nanos};

pub struct Message {
    /// Its place among the capture's messages, which is the same on every reading.
    pub number: u64,
    pub header: ChunkHeader,
    /// Where its packets came from, which need not be the IP in the header.
    pub source: IpAddr,
    pub receiver: SocketAddr,
    /// When its first byte passed.
    pub started: Nanos,
    /// When its last byte passed.
    pub finished: Nanos,
    pub content: Content,
    /// Whether its connection began with an offer of TLS, after which no step of a login need follow.
    pub offers_tls: bool,
    /// Whether it is of the shuffle service's protocol. `header` is then made up, and its ids count the calls.
    pub is_of_service: bool,
    /// Its exact bytes, if the [`Stash`](super::Stash) wanted them.
    pub body: Option<Box<Kept>>,
}

/// What a body says, without the blocks' data.
pub enum Content {
    Records(SmallVec<[Entry; 1]>),
    /// The text of an error ack.
    Error(String),
    Login(SecurityMessage),
    /// A call to the shuffle service other than a fetch, or its answer, in words.
    Call(String),
    /// An engine's own message or a malformed one, and why it does not parse.
    Opaque(String),
}

/// One record of a block message.
pub struct Entry {
    pub head: RecordHead,
    /// Where the record's data starts in the body.
    pub offset: usize,
    pub crc32: u32,
    /// The start of the data, if the record is of a type that Spark does not have.
    pub excerpt: Vec<u8>,
}

impl Message {
    pub fn is_ack(&self) -> bool {
        self.header.envelope.is_ack()
    }

    pub fn is_request(&self) -> bool {
        !self.is_ack() && !self.header.envelope.security
    }

    pub fn is_control(&self) -> bool {
        self.content.entries().iter().any(Entry::is_control)
    }

    /// The block of which it asks for only a range.
    pub fn block_asked_in_part(&self) -> Option<&BlockId> {
        self.content
            .entries()
            .first()
            .filter(|entry| entry.range().is_some())
            .map(|entry| &entry.head.id)
    }

    /// A request that parses as records, and is no control message.
    pub fn is_block_request(&self) -> bool {
        self.is_request() && matches!(self.content, Content::Records(_)) && !self.is_control()
    }

    /// Roughly the bytes that holding it takes.
    pub fn footprint(&self) -> usize {
        let of_entry = |e: &Entry| size_of::<Entry>() + e.head.id.name().len() + e.excerpt.len();
        let content = match &self.content {
            Content::Records(entries) => entries.iter().map(of_entry).sum(),
            Content::Error(text) | Content::Call(text) | Content::Opaque(text) => text.len(),
            Content::Login(login) => login.connection_id.len() + login.token.len(),
        };
        size_of::<Self>() + content + self.body.as_ref().map_or(0, |_| self.header.total_size)
    }

    /// The sender's listening port at the IP that its packets came from.
    pub fn origin(&self) -> SocketAddr {
        SocketAddr::new(self.source, self.header.sender.port())
    }
}

impl Content {
    pub fn entries(&self) -> &[Entry] {
        match self {
            Self::Records(entries) => entries,
            _ => &[],
        }
    }

    pub fn answers_a_login(&self) -> bool {
        matches!(self, Self::Login(login) if matches!(login.step(), Ok(Step::Challenge | Step::Proof)))
    }

    pub fn gets(&self) -> impl Iterator<Item = &Entry> {
        self.entries().iter().filter(|entry| entry.head.kind == RecordKind::Get)
    }

    pub fn gots(&self) -> impl Iterator<Item = &Entry> {
        self.entries().iter().filter(|entry| entry.head.kind == RecordKind::Got)
    }

    pub fn puts(&self) -> impl Iterator<Item = &Entry> {
        self.entries().iter().filter(|entry| matches!(entry.head.kind, RecordKind::Put(_)))
    }
}

impl Entry {
    pub fn add_to_checksum(&mut self, data: &[u8]) {
        let mut crc = crc32fast::Hasher::new_with_initial(self.crc32);
        crc.update(data);
        self.crc32 = crc.finalize();
    }

    pub fn is_control(&self) -> bool {
        self.head.kind == blockwire::wire::control::KIND
    }

    pub fn is_extension(&self) -> bool {
        matches!(self.head.kind, RecordKind::Other(_))
    }

    /// An extension's record, with the start of its data.
    pub fn as_record(&self) -> Record {
        Record { kind: self.head.kind, id: self.head.id.clone(), data: self.excerpt.clone().into() }
    }

    /// The bytes that it asks for, if it is a range get.
    pub fn range(&self) -> Option<Range<u64>> {
        (self.head.kind == GetRange::KIND)
            .then(|| GetRange::from_record(&self.as_record()))?
            .map(|get| get.range)
    }

    pub fn carries_block(&self) -> bool {
        matches!(self.head.kind, RecordKind::Got | RecordKind::Put(_))
    }

    /// Where the record's data lies in the body.
    pub fn data(&self) -> Range<usize> {
        self.offset..self.offset + self.head.data_len
    }
}
