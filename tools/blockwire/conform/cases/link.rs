//! Section 8: the link between blockwire nodes.

use blockwire::wire::link::{self, Frame, INITIAL_WINDOW, Mark};
use blockwire::wire::{GetRange, RecordHead, RecordKind, control, encode_records};
use blockwire::{Dialect, StorageLevel};
use serde_json::json;

use crate::conform::answer::{records, require_gots};
use crate::conform::block::Block;
use crate::conform::case::{Case, Needs, Outcome, Stop, case, failed, require, require_same};
use crate::conform::framer::Field;
use crate::conform::link::{LinkPeer, frames};
use crate::conform::node::Node;

const fn link_case(id: &'static str, rule: &'static str, run: fn(&Node) -> Outcome) -> Case {
    case(id, rule, run).needs(Needs::Dialect(Dialect::V1_1))
}

pub const CASES: &[Case] = &[
    link_case("link/answers-on-the-same-connection", "8.1", |node| {
        let LinkPeer { mut peer } = LinkPeer::open(node)?;
        peer.require_served()?;
        require_same("connections from the node:", 0, peer.sockets.inbound.len())?;
        let is_marked =
            |(_, bytes)| matches!(link::mark_of(bytes), Ok(Mark::Sealed(_) | Mark::Frame(_)));
        require(
            peer.sockets.outbound.headers().all(is_marked),
            "a mark in every header",
            "one without",
        )
    }),
    link_case("link/other-flags-are-no-offer", "8.2", |node| {
        let mut peer = node.stranger()?;
        let request = peer.next_request();
        let chunk =
            peer.framer.overwrite(peer.framer.whole(request, &[]), Field::Security, 0x4a30_0000);
        peer.write(&chunk)?;
        peer.log_in_both_ways()?;
        peer.require_served()
    }),
    link_case("link/damaged-body", "8.3", |node| require_refused(node, |chunk| chunk.len() - 1)),
    link_case("link/damaged-header", "8.3", |node| require_refused(node, |_| 11)),
    link_case("link/unknown-frame-is-ignored", "8.4", |node| {
        let mut this = LinkPeer::open(node)?;
        this.peer.require_served()?;
        this.peer.write(&link::reserved_frame(this.peer.framer.sender))?;
        this.peer.require_served()
    }),
    link_case("link/answers-a-ping", "8.5", |node| {
        let mut this = LinkPeer::open(node)?;
        this.peer.require_served()?;
        let before = frames(&this.peer).count();
        this.send_frame(Frame::Ping)?;
        this.peer.wait_for("a sign of life", |peer| frames(peer).nth(before).map(drop))
    }),
    link_case("link/keeps-to-the-window", "8.6", |node| {
        let mut this = LinkPeer::open(node)?;
        let (block, get, id) = this.begin_long_get()?;
        this.peer.require_served()?;
        this.peer.linger()?;
        let headers = this.peer.sockets.outbound.headers().map(|(header, _)| header);
        let sent: usize =
            headers.filter(|header| header.envelope.id == id).map(|header| header.chunk_size).sum();
        require(sent <= INITIAL_WINDOW, "2 MiB of the ack at most", format_args!("{sent} bytes"))?;
        this.send_frame(Frame::Window { id, limit: 4 << 20 })?;
        require_gots(&this.peer.ack(get)?, [&block])
    }),
    link_case("link/grants-windows", "8.7", |node| {
        let mut this = LinkPeer::open(node)?;
        let put = this.send_long(&[Block::new(3 << 20).put()])?;
        require_gots(&this.peer.ack(put)?, [])
    }),
    link_case("link/stops-an-ack", "8.8", |node| {
        let mut this = LinkPeer::open(node)?;
        let (_, _, id) = this.begin_long_get()?;
        this.send_frame(Frame::Stop { id })?;
        this.await_frame("a Reset of the ack", |frame| {
            (frame == Frame::Reset { id }).then_some(())
        })?;
        this.peer.require_served()
    }),
    link_case("link/long-message", "8.9", |node| {
        let (mut this, block) = (LinkPeer::open(node)?, Block::new(0));
        this.peer.require_served()?;
        let head = RecordHead {
            kind: RecordKind::Put(StorageLevel::DISK_ONLY.into()),
            id: block.id.clone(),
            data_len: 5 << 30,
        };
        let (request, size, mut start) =
            (this.peer.next_request(), head.encoded_len() + head.data_len, Vec::new());
        head.encode(&mut start);
        start.resize(8192, 0);
        let (id, total) = (request.id, link::size_in_header(size));
        this.send_frame(Frame::Length { id, more: size - total })?;
        this.peer.write(&this.peer.framer.chunk(request, total, &start))?;
        let is_wanted = this.await_frame("a window or a Stop", |frame| match frame {
            Frame::Window { id: about, .. } | Frame::Stop { id: about } if about == id => {
                Some(frame != Frame::Stop { id })
            }
            _ => None,
        })?;
        this.send_frame(Frame::Reset { id })?;
        require(is_wanted, "a window for a put of 5 GiB to disk", "a Stop")?;
        this.peer.require_served()?;
        node.require_absent(&block)
    }),
    link_case("link/tells-of-a-slow-request", "8.18", |node| {
        let mut this = LinkPeer::open(node)?;
        let request = this.peer.next_request();
        this.peer.write(&this.peer.framer.chunk(request, 1000, &[0; 100]))?;
        this.await_frame("Working for the request", |frame| {
            (frame == Frame::Working { id: request.id }).then_some(())
        })
    }),
    link_case("link/range", "8.10", |node| {
        let (LinkPeer { mut peer }, block) = (LinkPeer::open(node)?, Block::new(1000));
        peer.store(&block)?;
        for (range, held) in [(10..20, 10..20), (990..1 << 40, 990..1000), (2000..3000, 0..0)] {
            let ack = peer.ask(&[GetRange { id: block.id.clone(), range }.to_record()])?;
            require_gots(&ack, [&Block { data: block.data.slice(held), ..block.clone() }])?;
        }
        Ok(())
    }),
    link_case("link/aligns-a-batch", "8.11", |node| {
        let (LinkPeer { mut peer }, blocks) = (LinkPeer::open(node)?, Block::several(3, 20_001));
        blocks.iter().try_for_each(|block| peer.store(block))?;
        let ack = peer.ask(&Vec::from_iter(blocks.iter().map(Block::get)))?;
        require_gots(&ack, &blocks)?;
        let gots = records(&ack)?.into_iter().filter(|record| record.kind == RecordKind::Got);
        let offsets = gots.map(|got| (got.data.as_ptr().addr() - ack.body.as_ptr().addr()) % 64);
        require_same("offsets from a multiple of 64:", vec![0; 3], offsets.collect())
    }),
    link_case("link/knows-its-id", "8.12", |node| {
        let mut peer = node.peer()?;
        let id = peer.send_body(&control::encode(&json!({ "op": "identify", "id": "another" })))?;
        let is_own =
            control::decode(peer.ack(id)?.body).map_err(|error| failed("true or false", error))?;
        require_same("the answer", false, is_own)
    }),
    link_case("secure/one-login-for-a-link", "8.13", |node| {
        node.required_secret()?;
        let LinkPeer { mut peer } = LinkPeer::open(node)?;
        peer.require_served()?;
        let LinkPeer { peer: mut stranger } = LinkPeer::stranger(node)?;
        stranger.send(&[Block::new(1).put()])?;
        peer.require_served()?;
        stranger.require_silence("no answer before the login")
    }),
    link_case("secure/offer-of-tls", "8.14", |node| {
        let mut this = asked_for_tls(node)?;
        require(
            this.encrypt(node.secret.as_ref())?,
            "TLS after the Encrypt frame",
            "the connection closed",
        )?;
        this.peer.require_served()
    }),
    link_case("secure/tls-proves-the-secret", "8.15", |node| {
        asked_for_tls(node)?;
        let mut stranger = LinkPeer::stranger(node)?;
        require(!stranger.encrypt(None)?, "the connection closed on a wrong proof", "a proof")?;
        let mut member = LinkPeer::stranger(node)?;
        require(
            member.encrypt(node.secret.as_ref())?,
            "the node's proof",
            "the connection closed",
        )?;
        member.peer.require_served()
    }),
];

/// Sends a Put in which the byte that `place` picks has a bit flipped.
fn require_refused(node: &Node, place: fn(&[u8]) -> usize) -> Outcome {
    let (LinkPeer { mut peer }, block) = (LinkPeer::open(node)?, Block::new(100));
    let request = peer.next_request();
    let mut chunk = peer.framer.whole(request, &encode_records([&block.put()]));
    let at = place(&chunk);
    chunk[at] ^= 0x10;
    peer.write(&chunk)?;
    peer.require_close()?;
    node.require_absent(&block)
}

/// A node may do without TLS, and then answers the offer with a challenge.
fn asked_for_tls(node: &Node) -> Outcome<LinkPeer<'_>> {
    node.required_secret()?;
    let mut this = LinkPeer::stranger(node)?;
    this.say_hello(true)?;
    let is_asked = this.peer.wait_for("an Encrypt frame or a challenge", |peer| {
        let is_asked = frames(peer).any(|frame| frame == Frame::Encrypt);
        (is_asked || !peer.sockets.mail.is_empty()).then_some(is_asked)
    })?;
    if is_asked { Ok(this) } else { Err(Stop::Skipped("needs a node that takes TLS")) }
}
