//! A node takes the same requests from any stream however it is split, and `Inbox` agrees with it.
//! The node runs on pipes in memory, so no address in the input is ever dialled.

#![no_main]

use blockwire::net::simulation::requests_in;
use blockwire::wire::link::{self, Frame};
use blockwire::wire::{ChunkHeader, Dialect, Envelope, Inbox};
use bytes::Bytes;
use libfuzzer_sys::fuzz_target;

fn requests_by_inbox(mut stream: &[u8]) -> Option<Vec<Bytes>> {
    let (mut inbox, mut requests) = (Inbox::new(), Vec::new());
    while let Some(message) = inbox.receive(&mut stream).ok()? {
        assert_eq!(message.body.len(), message.header.total_size);
        let envelope = message.header.envelope;
        requests.extend((!envelope.is_ack() && !envelope.security).then_some(message.body));
    }
    Some(requests)
}

/// A fuzzer would never hit on a checksum, so each 8 bytes of `recipe` become a frame or a sealed chunk.
fn with_valid_marks(recipe: &[u8]) -> Vec<u8> {
    let (sender, mut stream) = (([192, 0, 2, 1], 7337).into(), Vec::new());
    for &[kind, id, ack_id, flags, total, total_scale, chunk, chunk_scale] in recipe.as_chunks().0 {
        let (id, ack_id) = (i32::from(id % 8), i32::from(ack_id.saturating_sub(250)));
        let total_size = usize::from(total) << (total_scale % 24);
        let frames = [
            Frame::Ping,
            Frame::Window { id, limit: total_size },
            Frame::Stop { id },
            Frame::Reset { id },
            Frame::Length { id, more: total_size << 12 },
            Frame::Encrypt,
            Frame::Unread,
            Frame::Working { id },
        ];
        if let Some(frame) = frames.get(usize::from(kind % 16)) {
            stream.extend(frame.encode(sender));
            continue;
        }
        let (data, mut header) =
            (vec![chunk; usize::from(chunk) << (chunk_scale % 10)], Vec::new());
        let envelope = Envelope { id, ack_id, error: flags == 1, security: flags == 2 };
        ChunkHeader {
            dialect: Dialect::V1_1,
            envelope,
            total_size,
            chunk_size: data.len(),
            sender,
        }
        .encode(&mut header);
        link::seal(&mut header, crc32fast::hash(&data));
        stream.extend([header, data].concat());
    }
    stream
}

fuzz_target!(|input: &[u8]| {
    let Some((&read_size, stream)) = input.split_first() else { return };
    let sealed = (read_size % 2 == 1).then(|| with_valid_marks(stream));
    let stream = sealed.as_deref().unwrap_or(stream);
    let whole = requests_in(stream, usize::MAX);
    assert_eq!(requests_in(stream, (usize::from(read_size) + 1).pow(2)), whole);
    // A node also closes a connection for faults that are not the framing's.
    if whole.is_some() {
        assert_eq!(requests_by_inbox(stream), whole);
    }
});
