//! Section 4: Get, Got and Put.

use blockwire::Dialect;
use blockwire::wire::{Absence, Record, RecordKind, encode_records};

use crate::conform::answer::{error_text, quote, require_gots};
use crate::conform::block::Block;
use crate::conform::case::{Case, Needs, Outcome, case, require};
use crate::conform::node::Node;

pub const CASES: &[Case] = &[
    case("blocks/stored-before-the-ack", "4.1", |node| {
        let (mut writer, mut reader) = (node.peer()?, node.peer()?);
        reader.ask(&[])?;
        Block::several(10, 100_000).iter().try_for_each(|block| {
            writer.store(block)?;
            reader.require_held(block)
        })
    }),
    case("blocks/put-adds-no-got", "4.1", |node| node.peer()?.store(&Block::new(100))),
    case("blocks/every-byte-value", "4.2", |node| {
        node.peer()?.round_trip(&Block { data: (0..=u8::MAX).collect(), ..Block::new(0) })
    }),
    case("blocks/get-leaves-the-block", "4.2", |node| {
        let (mut peer, block) = (node.peer()?, Block::new(100));
        peer.store(&block)?;
        (0..3).try_for_each(|_| peer.require_held(&block))
    }),
    case("blocks/outlives-its-writer", "4.2", |node| {
        let block = Block::new(100);
        node.peer()?.store(&block)?;
        node.peer()?.require_held(&block)
    }),
    case("blocks/gots-in-order-of-gets", "4.3", |node| {
        let mut peer = node.peer()?;
        let mut blocks: Vec<_> = (0..30).map(|n| Block::new(n * 997)).collect();
        require_gots(&peer.ask(&blocks.iter().map(Block::put).collect::<Vec<_>>())?, [])?;
        blocks.reverse();
        peer.require_all_held(&blocks)
    }),
    case("blocks/puts-and-gets-mixed", "4.3", |node| {
        let (a, b) = (Block::new(10), Block::new(20));
        require_gots(&node.peer()?.ask(&[a.put(), a.get(), b.put(), b.get()])?, [&a, &b])
    }),
    case("blocks/same-get-twice", "4.3", |node| {
        let block = Block::new(10);
        require_gots(&node.peer()?.ask(&[block.put(), block.get(), block.get()])?, [&block; 2])
    }),
    case("blocks/put-before-a-failure-stays", "4.3", |node| {
        let block = Block::new(10);
        attempt(node, &encode_records(&[block.put(), Block::new(10).failing_put()]))?;
        node.peer()?.require_held(&block)
    }),
    case("blocks/empty", "4.4", |node| node.peer()?.round_trip(&Block::new(0))),
    case("blocks/sizes-around-64-kib", "4.4", |node| {
        let mut peer = node.peer()?;
        (65_535..=65_537).try_for_each(|size| peer.round_trip(&Block::new(size)))
    }),
    case("blocks/8-mib", "4.4", |node| node.peer()?.round_trip(&Block::new(8 << 20))),
    case("blocks/100-mib", "4.4", |node| node.peer()?.round_trip(&Block::new(100 << 20)))
        .needs(Needs::Heavy),
    case("blocks/first-write-wins", "4.5", |node| {
        let (mut peer, block) = (node.peer()?, Block::new(10));
        peer.store(&block)?;
        peer.store(&block.rival())?;
        peer.require_held(&block)
    }),
    case("blocks/first-write-wins-in-a-batch", "4.5", |node| {
        let block = Block::new(10);
        require_gots(&node.peer()?.ask(&[block.put(), block.rival().put(), block.get()])?, [&block])
    }),
    case("blocks/unknown-type-is-ignored", "4.6", |node| ignores(node, RecordKind::Other(99))),
    case("blocks/got-in-a-request-is-ignored", "4.6", |node| ignores(node, RecordKind::Got)),
    case("blocks/record-cut-short", "4.7", |node| {
        stores_nothing(node, |put| put.truncate(put.len() - 1))
    }),
    case("blocks/size-field-cut-short", "4.7", |node| stores_nothing(node, |put| put.truncate(2))),
    case("blocks/wrong-data-length", "4.7", |node| {
        // The block is empty, so the record ends with its length.
        stores_nothing(node, |put| {
            put.pop();
            put.push(1);
        })
    }),
    case("blocks/name-longer-than-its-record", "4.7", |node| {
        stores_nothing(node, |put| put[8..12].copy_from_slice(&1000_i32.to_be_bytes()))
    }),
    case("blocks/missing-gets-no-got", "4.8", |node| node.require_absent(&Block::new(0))),
    case("blocks/missing-shuffle-gets-no-got", "4.8", |node| {
        node.require_absent(&Block::named("shuffle_#_0_0", 0))
    }),
    case("blocks/missing-beside-held", "4.8", |node| {
        let (mut peer, held) = (node.peer()?, Block::new(10));
        peer.store(&held)?;
        let id = peer.send(&[Block::new(0).get(), held.get()])?;
        peer.success(id)?.map_or(Ok(()), |ack| require_gots(&ack, [&held]))
    }),
    case("blocks/missing-is-named", "4.9", |node| {
        let (held, missing) = (Block::new(10), Block::new(0));
        let ack = node.peer()?.ask(&[held.put(), held.get(), missing.get()])?;
        let (text, name) = (error_text(&ack)?, missing.id.name());
        let is_named = text.lines().filter_map(Absence::parse).any(|line| line.name == name);
        require(is_named, format!("BlockNotFoundException: Block {name} not found"), quote(text))
    })
    .needs(Needs::Dialect(Dialect::V1_1)),
    case("blocks/missing-is-left-out", "4.10", |node| {
        let held = Block::new(10);
        require_gots(&node.peer()?.ask(&[held.put(), Block::new(0).get(), held.get()])?, [&held])
    })
    .needs(Needs::Dialect(Dialect::V1_0)),
    case("blocks/missing-shuffle-closes", "4.10", |node| {
        fails(node, &[Block::named("shuffle_#_0_0", 0).get()])
    })
    .needs(Needs::Dialect(Dialect::V1_0)),
    case("blocks/invalid-put-fails", "4.11", |node| fails(node, &[Block::new(10).put_at(4, 40)])),
    case("blocks/acked-put-is-held", "4.11", |node| {
        let (mut peer, block) = (node.peer()?, Block::new(200 << 20));
        let id = peer.send(&[block.put_at(4, 1)])?;
        peer.success(id)?.map_or(Ok(()), |_| peer.require_held(&block))
    })
    .needs(Needs::Heavy),
    case("blocks/answer-over-2-gib-fails", "4.12", |node| {
        let block = Block::new(1 << 20);
        node.peer()?.store(&block)?;
        fails(node, &vec![block.get(); 2048])
    })
    .needs(Needs::Heavy),
];

/// Sends a request that must fail, and waits for its end. Spark 1.0 acks it like any other.
fn attempt(node: &Node, body: &[u8]) -> Outcome {
    let mut peer = node.peer()?;
    let id = peer.send_body(body)?;
    if node.dialect.has_error_acks() {
        peer.require_failure(id)
    } else {
        peer.success(id).map(drop)
    }
}

fn fails(node: &Node, records: &[Record]) -> Outcome {
    let mut peer = node.peer()?;
    let id = peer.send(records)?;
    peer.require_failure(id)
}

fn ignores(node: &Node, kind: RecordKind) -> Outcome {
    let (other, block) = (Block::new(10), Block::new(10));
    let ack = node.peer()?.ask(&[Record { kind, ..other.got() }, block.put(), block.get()])?;
    require_gots(&ack, [&block])?;
    node.require_absent(&other)
}

/// Sends a sound Put and then a damaged one, in one message.
fn stores_nothing(node: &Node, damage: fn(&mut Vec<u8>)) -> Outcome {
    let sound = Block::new(10);
    let mut damaged = encode_records(&[Block::new(0).put()]).to_vec();
    damage(&mut damaged);
    attempt(node, &[&encode_records(&[sound.put()]), &damaged[..]].concat())?;
    node.require_absent(&sound)
}
