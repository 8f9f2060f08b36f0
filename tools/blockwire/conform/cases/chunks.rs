//! Section 2: headers, chunks and message ids.

use std::thread;
use std::time::Duration;

use blockwire::Dialect;
use blockwire::wire::{Envelope, MAX_MESSAGE_SIZE, MessageIds, encode_records};

use crate::conform::answer::require_gots;
use crate::conform::block::Block;
use crate::conform::case::{Case, Needs, Outcome, case, require, require_same};
use crate::conform::framer::{Field, Framer, Malformed, take_turns};
use crate::conform::node::Node;
use crate::conform::peer::Peer;

pub const CASES: &[Case] = &[
    case("chunks/header-layout", "2.1", |node| {
        let mut peer = node.peer()?;
        peer.require_served()?;
        peer.require_own_dialect()?;
        peer.sockets.headers().try_for_each(|(header, bytes)| {
            let mut canonical = Vec::new();
            header.encode(&mut canonical);
            let hex = |bytes| format!("{bytes:02x?}");
            require(canonical == bytes, hex(&canonical[..]), hex(bytes))
        })
    }),
    case("chunks/long-answer-adds-up", "2.1", |node| echo(node, 3_000_001, 65_536)),
    case("chunks/one-byte-each", "2.2", |node| echo(node, 200, 1)),
    case("chunks/four-bytes-each", "2.2", |node| echo(node, 1000, 4)),
    case("chunks/just-over-64-kib", "2.2", |node| echo(node, 200_000, 65_537)),
    case("chunks/3-mb-as-one", "2.2", |node| echo(node, 3_000_000, usize::MAX)),
    case("chunks/two-take-turns", "2.3", |node| interleave(node, 2, 150_000, 65_536)),
    case("chunks/forty-take-turns", "2.3", |node| interleave(node, 40, 300, 37)),
    case("chunks/later-message-overtakes", "2.3", |node| {
        let mut peer = node.peer()?;
        let slow = Echo::new(&mut peer, 1000, 600);
        peer.write(&slow.chunks[0])?;
        peer.require_served()?;
        peer.write(&slow.chunks[1..].concat())?;
        slow.check(&mut peer)
    }),
    case("chunks/same-id-from-two-peers", "2.3", |node| {
        let (mut first, mut second) = (node.peer()?, node.peer()?);
        second.ids = first.ids.clone();
        let slow = Echo::new(&mut first, 1000, 600);
        let quick = Echo::new(&mut second, 1000, 600);
        first.write(&slow.chunks[0])?;
        first.require_served()?;
        second.write(&quick.chunks.concat())?;
        quick.check(&mut second)?;
        first.write(&slow.chunks[1..].concat())?;
        slow.check(&mut first)
    }),
    case("chunks/tcp-splits-every-byte", "2.4", |node| {
        let mut peer = node.peer()?;
        let echo = Echo::new(&mut peer, 8, 100);
        for byte in echo.chunks.concat() {
            peer.write(&[byte])?;
            // Without a pause, the node would read the bytes joined again.
            thread::sleep(Duration::from_micros(500));
        }
        echo.check(&mut peer)
    }),
    case("chunks/tcp-joins-messages", "2.4", |node| interleave(node, 100, 10, usize::MAX)),
    case("chunks/empty-message", "2.5", |node| {
        require_same("an ack with a size of", 0, node.peer()?.ask(&[])?.body.len())
    }),
    case("chunks/empty-message-between-chunks", "2.5", |node| {
        let mut peer = node.peer()?;
        let echo = Echo::new(&mut peer, 1000, 600);
        let empty = peer.next_request();
        peer.write(&take_turns(&[echo.chunks.clone(), vec![peer.framer.whole(empty, &[])]]))?;
        peer.ack(empty.id)?;
        echo.check(&mut peer)
    }),
    case("chunks/padding-is-ignored", "2.6", |node| echo_with(node, Field::Padding, -1, 0)),
    case("chunks/security-flag-2-means-no", "2.6", |node| echo_with(node, Field::Security, 2, 0)),
    case("chunks/later-flags-are-ignored", "2.6", |node| echo_with(node, Field::Security, 1, 1)),
    case("chunks/negative-id", "2.7", |node| count_from(node, -1_000_000)),
    case("chunks/ids-wrap-around", "2.7", |node| count_from(node, i32::MAX - 2)),
    case("chunks/ids-skip-zero", "2.7", |node| count_from(node, -3)),
    case("chunks/id-used-again", "2.7", |node| {
        let mut peer = node.peer()?;
        (1..4).try_for_each(|round| {
            peer.ids = MessageIds::after(500);
            let echo = Echo::new(&mut peer, 100 * round, 64);
            peer.write(&echo.chunks.concat())?;
            echo.check(&mut peer)
        })
    }),
    case("chunks/own-ids-are-not-zero", "2.7", |node| {
        let mut peer = node.peer()?;
        peer.require_served()?;
        let has_zero = peer.sockets.headers().any(|(header, _)| header.envelope.id == 0);
        require(!has_zero, "message ids other than 0", "a message with the id 0")
    }),
    case("chunks/survives-wrong-type", "2.8", |node| {
        survives(node, |framer| framer.malformed(Malformed::WrongType))
    }),
    case("chunks/survives-negative-size", "2.8", |node| {
        survives(node, |framer| framer.malformed(Malformed::NegativeTotal))
    }),
    case("chunks/survives-overrun", "2.8", |node| {
        survives(node, |framer| framer.malformed(Malformed::ChunkOverRest))
    }),
    case("chunks/survives-half-a-header", "2.8", |node| {
        survives(node, |framer| framer.whole(Envelope::request(9), &[])[..20].to_vec())
    }),
    case("chunks/survives-half-a-chunk", "2.8", |node| {
        survives(node, |framer| framer.whole(Envelope::request(9), &[0; 200])[..100].to_vec())
    }),
    case("chunks/refuses-wrong-type", "2.9", |node| refuses(node, Malformed::WrongType)),
    case("chunks/refuses-negative-total", "2.9", |node| refuses(node, Malformed::NegativeTotal)),
    case("chunks/refuses-negative-chunk", "2.9", |node| refuses(node, Malformed::NegativeChunk)),
    case("chunks/refuses-chunk-over-total", "2.9", |node| refuses(node, Malformed::ChunkOverTotal)),
    case("chunks/refuses-chunk-over-rest", "2.9", |node| refuses(node, Malformed::ChunkOverRest)),
    case("chunks/refuses-empty-chunk", "2.9", |node| refuses(node, Malformed::EmptyChunk)),
    case("chunks/refuses-changed-total", "2.9", |node| refuses(node, Malformed::TotalChanges)),
    case("chunks/refuses-id-zero", "2.9", |node| refuses(node, Malformed::ZeroId)),
    case("chunks/refuses-address-length", "2.9", |node| refuses(node, Malformed::AddressLength)),
    case("chunks/refuses-port-zero", "2.9", |node| refuses(node, Malformed::PortZero)),
    case("chunks/refuses-port-65536", "2.9", |node| refuses(node, Malformed::PortTooLarge)),
    case("chunks/survives-claims-of-64-gib", "2.10", |node| {
        let claim =
            |framer: Framer, id| framer.chunk(Envelope::request(id), MAX_MESSAGE_SIZE, &[0]);
        survives(node, |framer| (100..132).flat_map(|id| claim(framer, id)).collect())
    })
    .needs(Needs::Heavy),
    case("chunks/answers-in-the-other-dialect", "2.11", |node| {
        let mut peer = node.stranger()?;
        let is_long = node.dialect.has_error_acks();
        peer.framer.dialect = if is_long { Dialect::V1_0 } else { Dialect::V1_1 };
        peer.log_in_both_ways()?;
        peer.require_served()?;
        peer.require_own_dialect()
    }),
    case("chunks/small-answer-passes-large", "2.12", |node| {
        let mut peer = node.peer()?;
        let block = Block::new(1 << 20);
        peer.store(&block)?;
        // More than the two kernels buffer, so the node still has some when the next request comes.
        let large = peer.send(&vec![block.get(); 48])?;
        peer.await_start_of_ack(large)?;
        let small = peer.send(&[])?;
        // Not reading keeps the large answer from ending before the node has seen that request.
        thread::sleep(Duration::from_millis(100));
        let first = peer.wait_for("an ack", |peer| peer.sockets.mail.first().cloned())?;
        let first = first.header.envelope.ack_id;
        require(first == small, "the empty answer first", "the answer of 48 MiB first")
    }),
];

/// A request that puts a new block and gets it back, so its ack shows whether it arrived intact.
struct Echo {
    id: i32,
    block: Block,
    chunks: Vec<Vec<u8>>,
}

impl Echo {
    fn new(peer: &mut Peer, block_size: usize, chunk_size: usize) -> Self {
        let request = peer.next_request();
        let block = Block::new(block_size);
        let body = encode_records(&[block.put(), block.get()]);
        Self { id: request.id, block, chunks: peer.framer.chunks(request, &body, chunk_size) }
    }

    fn check(&self, peer: &mut Peer) -> Outcome {
        require_gots(&peer.ack(self.id)?, [&self.block])
    }
}

fn echo(node: &Node, block_size: usize, chunk_size: usize) -> Outcome {
    interleave(node, 1, block_size, chunk_size)
}

fn interleave(node: &Node, count: usize, block_size: usize, chunk_size: usize) -> Outcome {
    let mut peer = node.peer()?;
    let echoes: Vec<_> = (0..count).map(|_| Echo::new(&mut peer, block_size, chunk_size)).collect();
    peer.write(&take_turns(&echoes.iter().map(|echo| echo.chunks.clone()).collect::<Vec<_>>()))?;
    echoes.iter().try_for_each(|echo| echo.check(&mut peer))
}

/// An echo with `value` in `field` of each header, from number `first_changed` on.
fn echo_with(node: &Node, field: Field, value: i32, first_changed: usize) -> Outcome {
    let mut peer = node.peer()?;
    let mut echo = Echo::new(&mut peer, 100, 64);
    for chunk in &mut echo.chunks[first_changed..] {
        *chunk = peer.framer.overwrite(chunk.clone(), field, value);
    }
    peer.write(&echo.chunks.concat())?;
    echo.check(&mut peer)
}

fn count_from(node: &Node, last_id: i32) -> Outcome {
    let mut peer = node.peer()?;
    peer.ids = MessageIds::after(last_id);
    (0..3).try_for_each(|_| peer.require_served())
}

/// Other peers are served while the sender of `stream` stays, and after it has gone.
fn survives(node: &Node, stream: impl Fn(Framer) -> Vec<u8>) -> Outcome {
    let (mut bystander, mut culprit) = (node.peer()?, node.peer()?);
    bystander.require_served()?;
    culprit.write(&stream(culprit.framer))?;
    culprit.linger()?;
    bystander.require_served()?;
    drop(culprit);
    node.peer()?.require_served()
}

fn refuses(node: &Node, fault: Malformed) -> Outcome {
    let (mut bystander, mut culprit) = (node.peer()?, node.peer()?);
    culprit.write(&culprit.framer.malformed(fault))?;
    culprit.require_close()?;
    bystander.require_served()
}
