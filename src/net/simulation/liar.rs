//! A peer that breaks the protocol, forges acks, hoards and does not read.

use std::io::{self, Write};

use super::network::{Network, SimStream};
use super::node::address;
use super::workload::LIE;
use crate::wire::link::{self, Frame};
use crate::wire::{ChunkHeader, Dialect, Envelope};

/// The liar's node number.
pub const LIAR: usize = 9;

#[derive(Default)]
pub struct Liar {
    dialled: Option<SimStream>,
    accepted: Vec<SimStream>,
}

impl Liar {
    /// Sends one chunk to one of `nodes`. Its ids are near those of `last_ids`, so that some are in use.
    pub fn lie(&mut self, network: &Network, last_ids: &[i32], random: &mut fastrand::Rng) {
        let node = random.usize(..last_ids.len());
        let stream =
            self.dialled.get_or_insert_with(|| network.dial(address(LIAR).ip(), address(node)));
        let target =
            (0..last_ids.len()).find(|&node| address(node) == stream.pipe.borrow().link.to);
        let in_use = last_ids[target.unwrap_or(node)].wrapping_add(random.i32(1..40));
        let mut one_in = |count| random.u8(..count) == 0;
        let (ack_id, error, security) = (if one_in(2) { in_use } else { 0 }, one_in(5), one_in(20));
        // Each connection mostly keeps to one story, or it would be closed before it did harm.
        let is_impostor = stream.pipe.borrow().link.from.port().is_multiple_of(2) ^ one_in(40);
        let claimed = if is_impostor { 1 } else { LIAR };
        let chunk_size = random.usize(..100_000) >> random.u8(..16);
        let total_size =
            [chunk_size, chunk_size, 300_000, 2_000_000, i32::MAX as usize][random.usize(..5)];
        let envelope = Envelope { id: random.i32(1..30), ack_id, error, security };
        let header = ChunkHeader {
            dialect: Dialect::V1_1,
            envelope,
            total_size,
            chunk_size,
            sender: address(claimed),
        };
        let mut bytes = Vec::new();
        header.encode(&mut bytes);
        let header_len = bytes.len();
        bytes.resize(header_len + chunk_size, LIE);
        if stream.pipe.borrow().link.from.port().is_multiple_of(3) {
            let (header, body) = bytes.split_at_mut(header_len);
            link::seal(header, crc32fast::hash(body));
            let (id, limit) = (if random.bool() { in_use } else { envelope.id }, total_size);
            let frames =
                [Frame::Ping, Frame::Window { id, limit }, Frame::Stop { id }, Frame::Reset { id }];
            bytes.extend(frames[random.usize(..4)].encode(address(claimed)));
        }
        // After part of a chunk, the next header would pass for its body.
        let is_cut = stream.is_open() && stream.write(&bytes).ok() != Some(bytes.len());
        self.dialled.take_if(|_| is_cut || random.u8(..20) == 0);
    }

    /// Reads and ignores all that the nodes have sent it. Returns whether there was anything.
    pub fn read(&mut self, network: &Network) -> bool {
        self.accepted.extend(network.news_for(address(LIAR).ip()).1);
        let mut buffer = vec![0; 1 << 16];
        let reads = self
            .accepted
            .iter_mut()
            .chain(&mut self.dialled)
            .map(|stream| io::Read::read(stream, &mut buffer));
        reads.flatten().sum::<usize>() > 0
    }
}
