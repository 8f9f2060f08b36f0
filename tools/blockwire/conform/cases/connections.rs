//! Section 1: who dials whom.

use std::net::{Ipv4Addr, Shutdown};

use crate::conform::answer::require_gots;
use crate::conform::block::Block;
use crate::conform::case::{Case, Outcome, case, require};
use crate::conform::peer::Peer;

pub const CASES: &[Case] = &[
    case("connections/dials-back", "1.1", |node| node.peer()?.ask(&[]).map(drop)),
    case("connections/answers-each-peer-at-its-port", "1.1", |node| {
        let blocks = Block::several(4, 100);
        let mut peers = blocks.iter().map(|_| node.peer()).collect::<Outcome<Vec<_>>>()?;
        // All of them use the same message id.
        let mut ids = Vec::new();
        for (peer, block) in peers.iter_mut().zip(&blocks) {
            ids.push(peer.send(&[block.put(), block.get()])?);
        }
        (0..blocks.len()).try_for_each(|at| require_gots(&peers[at].ack(ids[at])?, [&blocks[at]]))
    }),
    case("connections/accepted-stays-silent", "1.2", |node| {
        // Any wait fails when a byte arrives there.
        let mut peer = node.peer()?;
        peer.require_served()?;
        peer.linger()
    }),
    case("connections/reuses-its-connection", "1.3", |node| {
        let mut peer = node.peer()?;
        (0..5).try_for_each(|_| peer.require_served())?;
        peer.require_one_connection()
    }),
    case("connections/one-connection-for-a-burst", "1.3", |node| {
        let mut peer = node.peer()?;
        let ids = (0..32).map(|_| peer.send(&[])).collect::<Outcome<Vec<_>>>()?;
        ids.into_iter().try_for_each(|id| peer.ack(id).map(drop))?;
        peer.require_one_connection()
    }),
    case("connections/redials-after-its-own-closed", "1.4", |node| {
        let mut peer = node.peer()?;
        peer.require_served()?;
        peer.sockets.inbound.iter().try_for_each(|c| c.socket.shutdown(Shutdown::Write))?;
        peer.wait_for("the node to close a sending connection that has ended", |peer| {
            peer.sockets.inbound.iter().all(|connection| connection.closed).then_some(())
        })?;
        come_back(peer)
    }),
    case("connections/serves-a-peer-that-returns", "1.4", |node| {
        let mut peer = node.peer()?;
        peer.require_served()?;
        come_back(peer)
    }),
    case("connections/one-dialect-and-address", "1.5", |node| {
        let mut peer = node.peer()?;
        peer.round_trip(&Block::new(600_000))?;
        let mut marks: Vec<_> =
            peer.sockets.headers().map(|(h, _)| (h.dialect, h.sender)).collect();
        marks.dedup();
        require(marks.len() == 1, "one dialect and one sender", format_args!("{marks:?}"))
    }),
    case("connections/dials-the-source-ip", "1.6", |node| {
        let mut peer = node.stranger()?;
        // What Spark on Debian calls itself. A node that obeys it dials only its own host.
        peer.framer.sender.set_ip(Ipv4Addr::new(127, 0, 1, 1).into());
        peer.log_in_both_ways()?;
        peer.require_served()
    }),
];

/// Hangs up, and asks again from the same listening port.
fn come_back(mut peer: Peer) -> Outcome {
    // This fails only if the node has closed first.
    peer.sockets.outbound.socket.shutdown(Shutdown::Write).ok();
    peer.require_close()?;
    // Spark closes a socket first, and forgets the peer a moment later.
    peer.linger()?;
    peer.sockets.redial(peer.node.address, peer.node.timeout)?;
    peer.log_in_both_ways()?;
    peer.require_served()
}
