//! Cutting messages into chunks exactly as a case wants them, which an `Outbox` would not.

use std::net::SocketAddr;

use blockwire::Dialect;
use blockwire::wire::{ChunkHeader, Envelope, link};

#[derive(Clone, Copy)]
pub struct Framer {
    pub dialect: Dialect,
    pub sender: SocketAddr,
    /// Whether chunks carry the checksums of a link.
    pub seals: bool,
}

/// The four-byte fields of a header that get values which the codec would never write.
#[derive(Clone, Copy)]
pub enum Field {
    Type,
    TotalSize,
    ChunkSize,
    Security,
    AddressLength,
    Port,
    Padding,
}

/// The streams that rule 2.9 forbids.
#[derive(Clone, Copy, Debug)]
pub enum Malformed {
    WrongType,
    NegativeTotal,
    NegativeChunk,
    ChunkOverTotal,
    ChunkOverRest,
    EmptyChunk,
    TotalChanges,
    ZeroId,
    AddressLength,
    PortZero,
    PortTooLarge,
}

impl Framer {
    pub fn chunk(self, envelope: Envelope, total_size: usize, data: &[u8]) -> Vec<u8> {
        let Self { dialect, sender, seals } = self;
        let mut chunk = Vec::new();
        ChunkHeader { dialect, envelope, total_size, chunk_size: data.len(), sender }
            .encode(&mut chunk);
        if seals {
            link::seal(&mut chunk, crc32fast::hash(data));
        }
        chunk.extend_from_slice(data);
        chunk
    }

    pub fn whole(self, envelope: Envelope, body: &[u8]) -> Vec<u8> {
        self.chunk(envelope, body.len(), body)
    }

    pub fn chunks(self, envelope: Envelope, body: &[u8], size: usize) -> Vec<Vec<u8>> {
        body.chunks(size).map(|data| self.chunk(envelope, body.len(), data)).collect()
    }

    pub fn overwrite(self, mut chunk: Vec<u8>, field: Field, value: i32) -> Vec<u8> {
        let after_error_flag = 24 + usize::from(self.dialect.has_error_acks());
        let header_len = self.whole(Envelope::request(1), &[]).len();
        let offset = match field {
            Field::Type => 4,
            Field::TotalSize => 12,
            Field::ChunkSize => 16,
            Field::Security => after_error_flag,
            Field::AddressLength => after_error_flag + 4,
            Field::Port => header_len - 8,
            Field::Padding => header_len - 4,
        };
        chunk[offset..offset + 4].copy_from_slice(&value.to_be_bytes());
        chunk
    }

    pub fn malformed(self, fault: Malformed) -> Vec<u8> {
        let chunk = |total, size| self.chunk(Envelope::request(77), total, &vec![0; size]);
        let with = |field, value| self.overwrite(chunk(16, 8), field, value);
        match fault {
            Malformed::WrongType => with(Field::Type, 1_111_111_112),
            Malformed::NegativeTotal => with(Field::TotalSize, -1),
            Malformed::NegativeChunk => with(Field::ChunkSize, -1),
            Malformed::ChunkOverTotal => chunk(4, 8),
            Malformed::ChunkOverRest => [chunk(12, 8), chunk(12, 8)].concat(),
            Malformed::EmptyChunk => chunk(16, 0),
            Malformed::TotalChanges => [chunk(32, 8), chunk(24, 8)].concat(),
            Malformed::ZeroId => self.whole(Envelope::request(0), &[]),
            Malformed::AddressLength => with(Field::AddressLength, 5),
            Malformed::PortZero => with(Field::Port, 0),
            Malformed::PortTooLarge => with(Field::Port, 65_536),
        }
    }
}

/// One chunk of each message in turn, until all are used up.
pub fn take_turns(messages: &[Vec<Vec<u8>>]) -> Vec<u8> {
    let rounds = messages.iter().map(Vec::len).max().unwrap_or(0);
    let in_round = |round| messages.iter().filter_map(move |chunks| chunks.get(round));
    (0..rounds).flat_map(in_round).flatten().copied().collect()
}
