//! Section 3: one ack to a request, and how a request fails.

use blockwire::Dialect;
use blockwire::wire::{Envelope, encode_records};

use crate::conform::answer::{error_text, require_gots};
use crate::conform::block::Block;
use crate::conform::case::{Case, Needs, Outcome, case, require, require_same};
use crate::conform::node::Node;
use crate::conform::peer::Peer;

pub const CASES: &[Case] = &[
    case("acks/exactly-one", "3.1", |node| {
        let mut peer = node.peer()?;
        peer.require_served()?;
        peer.require_silence("one ack to a request")
    }),
    case("acks/one-for-many-chunks", "3.1", |node| {
        let mut peer = node.peer()?;
        let request = peer.next_request();
        let body = encode_records(&[Block::new(100).put()]);
        peer.write(&peer.framer.chunks(request, &body, 16).concat())?;
        peer.ack(request.id)?;
        peer.require_silence("one ack to a request")
    }),
    case("acks/empty-with-nothing-to-say", "3.1", |node| {
        let ack = node.peer()?.ask(&[Block::new(10).put()])?;
        require_gots(&ack, [])?;
        require_same("an ack with a size of", 0, ack.body.len())
    }),
    case("acks/each-of-200-in-flight", "3.1", |node| {
        let mut peer = node.peer()?;
        let blocks = Block::several(200, 50);
        peer.ask(&blocks.iter().map(Block::put).collect::<Vec<_>>())?;
        let ids = blocks.iter().map(|b| peer.send(&[b.get()])).collect::<Outcome<Vec<_>>>()?;
        ids.into_iter().zip(&blocks).try_for_each(|(id, b)| require_gots(&peer.ack(id)?, [b]))?;
        peer.require_silence("one ack to a request")
    }),
    case("acks/never-answered", "3.2", |node| {
        after_stray_ack(node, Envelope::ack, &[])?.require_silence("no answer to an ack")
    }),
    case("acks/error-ack-never-answered", "3.2", |node| {
        after_stray_ack(node, Envelope::error_ack, b"no")?.require_silence("no answer to an ack")
    })
    .needs(Needs::Dialect(Dialect::V1_1)),
    case("acks/stray-one-is-not-run", "3.3", |node| {
        let block = Block::new(10);
        after_stray_ack(node, Envelope::ack, &encode_records(&[block.put()]))?.linger()?;
        node.require_absent(&block)
    }),
    case("acks/error-for-a-failed-put", "3.4", |node| {
        error_and_carry_on(node, &encode_records(&[Block::new(10).failing_put()]))
    })
    .needs(Needs::Dialect(Dialect::V1_1)),
    case("acks/error-for-garbage", "3.4", |node| error_and_carry_on(node, b"\0\0\0\x09garbage"))
        .needs(Needs::Dialect(Dialect::V1_1)),
    case("acks/error-has-a-text", "3.5", |node| {
        let ack = node.peer()?.ask(&[Block::new(10).failing_put()])?;
        require(!error_text(&ack)?.trim().is_empty(), "a text that names the cause", "no text")
    })
    .needs(Needs::Dialect(Dialect::V1_1)),
    case("acks/failure-closes-after-due-acks", "3.6", |node| {
        let mut peer = node.peer()?;
        let block = Block::new(1 << 20);
        peer.store(&block)?;
        let due = peer.send(&vec![block.get(); 16])?;
        peer.await_start_of_ack(due)?;
        let failing = peer.send(&[Block::new(10).failing_put()])?;
        require_gots(&peer.ack(due)?, [&block; 16])?;
        peer.require_failure(failing)
    })
    .needs(Needs::Dialect(Dialect::V1_0)),
];

/// A peer that has sent an ack for which the node never asked, and was served after it.
fn after_stray_ack<'a>(
    node: &'a Node,
    envelope: fn(i32, i32) -> Envelope,
    body: &[u8],
) -> Outcome<Peer<'a>> {
    let mut peer = node.peer()?;
    let stray = envelope(peer.ids.issue(), -123_456_789);
    peer.write(&peer.framer.whole(stray, body))?;
    peer.require_served()?;
    Ok(peer)
}

fn error_and_carry_on(node: &Node, body: &[u8]) -> Outcome {
    let mut peer = node.peer()?;
    let id = peer.send_body(body)?;
    peer.require_failure(id)?;
    peer.require_served()?;
    peer.require_one_connection()
}
