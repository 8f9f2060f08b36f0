//! Reading captures. The first byte picks one of three games:
//! the rest is a file, or it spells hostile segments, or it damages a stream whose messages are known.
#![no_main]
#![allow(dead_code, unused_imports, reason = "the tool uses more of these modules")]

#[path = "../../blockwire/capture/file/container.rs"]
mod container;
#[path = "../../blockwire/capture/file/packet.rs"]
mod packet;
#[path = "../../blockwire/capture/traffic/mod.rs"]
mod traffic;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use blockwire::wire::{ChunkHeader, Envelope, Record, decode_records, encode_records};
use blockwire::{BlockId, Dialect};
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use libfuzzer_sys::fuzz_target;
use traffic::{Connections, Content, Nanos, Segment, Stash};

fuzz_target!(|input: &[u8]| {
    match input {
        [0, rest @ ..] => read_hostile(Unstructured::new(rest)).unwrap(),
        [1, rest @ ..] => read_damaged(Unstructured::new(rest)).unwrap(),
        file => read_file(file),
    }
});

fn read_file(mut file: &[u8]) {
    let mut container = container::Container::default();
    let mut segments = Vec::new();
    while let Ok(Some(frame)) = container.next_frame(&mut file) {
        segments.extend(packet::segment_in(&frame).ok());
    }
    messages_in(&segments);
}

fn read_hostile(mut dice: Unstructured) -> Result<()> {
    let (mut segments, mut next) = (Vec::new(), 0_u32);
    while !dice.is_empty() {
        let mut payload = Vec::new();
        while dice.arbitrary()? {
            let id = dice.int_in_range(0..=3)?;
            let ack_id = dice.int_in_range(0..=2)?;
            let envelope =
                Envelope { id, ack_id, error: dice.arbitrary()?, security: dice.arbitrary()? };
            let total_size = dice.int_in_range(0..=99)?;
            let chunk_size = dice.int_in_range(0..=99)?;
            let dialect = dialect(&mut dice)?;
            let sender = address(dice.int_in_range(1..=2)?);
            ChunkHeader { dialect, envelope, total_size, chunk_size, sender }.encode(&mut payload);
            payload.truncate(payload.len() - dice.int_in_range(0..=44)?);
            let len = dice.int_in_range(0..=99)?.min(dice.len());
            payload.extend(dice.bytes(len)?);
        }
        let jump = i32::from(dice.arbitrary::<i8>()?) << dice.int_in_range(0..=24)?;
        let mut segment = Segment {
            time: u64::from(dice.arbitrary::<u8>()?) << 30,
            ack: dice
                .arbitrary::<Option<i8>>()?
                .map(|ahead| next.wrapping_add_signed(ahead.into())),
            syn: dice.ratio(1, 16)?,
            fin: dice.ratio(1, 16)?,
            reset: dice.ratio(1, 16)?,
            snapped: dice.int_in_range(0..=99)?,
            ..segment(next.wrapping_add_signed(jump))
        };
        if dice.arbitrary()? {
            (segment.from, segment.to) = (segment.to, segment.from);
        }
        next = segment.sequence.wrapping_add((payload.len() + segment.snapped) as u32);
        segments.push((segment, payload));
    }
    messages_in(&segments);
    Ok(())
}

/// Whatever is lost, repeated or reordered, exactly the messages that are whole come out.
fn read_damaged(mut dice: Unstructured) -> Result<()> {
    let dialect = dialect(&mut dice)?;
    let origin = dice.arbitrary::<u32>()?;
    let mut bodies = BTreeMap::new();
    for id in 1..=dice.int_in_range(1..=12)? {
        let data = vec![id as u8; dice.int_in_range(0..=200)?];
        bodies.insert(id, encode_records(&[Record::got(BlockId::rdd(1, 0), data)]).to_vec());
    }
    let (mut stream, mut owners) = (Vec::new(), Vec::new());
    let mut unsent = Vec::from_iter(bodies.iter().map(|(&id, body)| (id, &body[..])));
    while !unsent.is_empty() {
        let turn = dice.choose_index(unsent.len())?;
        let (id, rest) = &mut unsent[turn];
        let chunk_size = rest.len() - dice.choose_index(rest.len())?;
        let envelope = Envelope::request(*id);
        let total_size = bodies[id].len();
        ChunkHeader { dialect, envelope, total_size, chunk_size, sender: address(1) }
            .encode(&mut stream);
        stream.extend(rest.split_off(..chunk_size).unwrap());
        owners.resize(stream.len(), *id);
        unsent.retain(|(_, rest)| !rest.is_empty());
    }

    let mut segments = vec![(Segment { syn: true, ..segment(origin.wrapping_sub(1)) }, &[][..])];
    let mut captured = vec![false; stream.len()];
    while !dice.is_empty() {
        let start = dice.choose_index(stream.len())?;
        let end = stream.len().min(start + dice.int_in_range(1..=255)?);
        captured[start..end].fill(true);
        segments.push((segment(origin.wrapping_add(start as u32)), &stream[start..end]));
    }
    for (owner, _) in owners.iter().zip(captured).filter(|(_, captured)| !captured) {
        bodies.remove(owner);
    }
    let mut found = messages_in(&segments);
    found.sort();
    assert_eq!(found, Vec::from_iter(bodies));
    Ok(())
}

/// Each message's id and body. Checks the streamed records against those of the whole body.
fn messages_in(segments: &[(Segment, impl AsRef<[u8]>)]) -> Vec<(i32, Vec<u8>)> {
    let mut connections = Connections::new(Stash::new(|header, _| header.total_size < 1 << 20));
    let mut messages = Vec::new();
    for (segment, payload) in segments {
        connections.push(segment, payload.as_ref());
        messages.extend(connections.drain());
    }
    connections.finish().lines().for_each(drop);
    messages.extend(connections.drain());

    let checked = messages.into_iter().filter_map(|message| {
        let (envelope, mut body) = (message.header.envelope, Vec::new());
        message.body?.copy_to(0..message.header.total_size, &mut body).unwrap();
        let records: std::result::Result<Vec<_>, _> = decode_records(body.clone().into()).collect();
        match &message.content {
            Content::Records(entries) => {
                let streamed =
                    entries.iter().map(|e| (e.head.id.clone(), e.crc32, &body[e.data()]));
                let records = records.unwrap();
                let whole =
                    records.iter().map(|r| (r.id.clone(), crc32fast::hash(&r.data), &r.data[..]));
                assert!(streamed.eq(whole));
            }
            Content::Opaque(_) => assert!(envelope.security || records.is_err()),
            Content::Error(_) | Content::Login(_) | Content::Call(_) => {}
        }
        Some((envelope.id, body))
    });
    checked.collect()
}

fn segment(sequence: u32) -> Segment {
    let (from, to) = (address(40_000), address(2));
    Segment {
        time: 0,
        from,
        to,
        sequence,
        ack: None,
        syn: false,
        fin: false,
        reset: false,
        snapped: 0,
    }
}

fn address(port: u16) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], port))
}

fn dialect(dice: &mut Unstructured) -> Result<Dialect> {
    dice.choose(&[Dialect::V1_0, Dialect::V1_1]).copied()
}
