//! Section 7: what blockwire adds to Spark's protocol.

use std::net::IpAddr;

use blockwire::wire::{PutResult, RecordKind, control};
use serde_json::{Value, json};

use crate::conform::answer::{quote, records};
use crate::conform::block::Block;
use crate::conform::case::{Case, case, failed, require, require_same};

pub const CASES: &[Case] = &[
    case("extensions/other-bytes-are-reported", "7.1", |node| {
        let (mut peer, block) = (node.peer()?, Block::new(10));
        peer.store(&block)?;
        let answer = records(&peer.ask(&[block.rival().put()])?)?;
        let result = PutResult { id: block.id, other_bytes_held: true, copies: 1 };
        let actual = answer.iter().map(PutResult::from_record).collect();
        require_same("the results", vec![Some(result)], actual)
    }),
    case("extensions/same-bytes-are-not", "7.1", |node| {
        let (mut peer, block) = (node.peer()?, Block::new(10));
        peer.store(&block)?;
        require_same("an ack with a size of", 0, peer.ask(&[block.put()])?.body.len())
    }),
    case("extensions/no-result-beside-a-got", "7.1", |node| {
        let block = Block::new(10);
        let ack = node.peer()?.ask(&[block.put(), block.rival().put(), block.get()])?;
        let kinds = records(&ack)?.iter().map(|record| record.kind).collect();
        require_same("the records", vec![RecordKind::Got], kinds)
    }),
    case("extensions/ipv6-sender", "7.2", |node| {
        let mut peer = node.stranger()?;
        if let IpAddr::V4(ip) = peer.sockets.address.ip() {
            peer.framer.sender.set_ip(ip.to_ipv6_mapped().into());
        }
        peer.log_in_both_ways()?;
        peer.require_served()
    }),
    case("extensions/status", "7.3", |node| {
        let mut peer = node.peer()?;
        let id = peer.send_body(&control::encode(&json!({ "op": "status" })))?;
        let status: Value =
            control::decode(peer.ack(id)?.body).map_err(|error| failed("a status", error))?;
        let is_whole = ["store", "traffic"].iter().all(|key| status.get(key).is_some());
        require(is_whole, "the keys store and traffic", quote(&status.to_string()))
    }),
];
