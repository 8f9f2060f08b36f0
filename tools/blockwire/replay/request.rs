//! What is sent to the target.

use std::io;

use blockwire::wire::{RecordHead, RecordKind};
use blockwire::{BlockId, Body, RawLevel, StorageLevel};

use super::payload::Payload;
use crate::capture::{Kept, Message};

/// It suits a block of any size, and the recording does not say how the block was held.
const SEED_LEVEL: StorageLevel = StorageLevel::MEMORY_AND_DISK_SER;

pub struct Request {
    /// Bytes that go before the payload.
    head: Vec<u8>,
    payload: Payload,
    /// The blocks that it names, and whether it puts them.
    pub blocks: Vec<(BlockId, bool)>,
}

impl Request {
    /// The recorded request, but for the replication of its puts.
    pub fn recorded(message: &Message, mut body: Kept) -> io::Result<Self> {
        let mut blocks = Vec::new();
        for entry in message.content.entries() {
            let head = &entry.head;
            blocks.push((head.id.clone(), matches!(head.kind, RecordKind::Put(_))));
            if let RecordKind::Put(level @ RawLevel { replication: 2.., .. }) = head.kind {
                let patch = encoded(RecordHead {
                    kind: RecordKind::Put(unreplicated(level)),
                    ..head.clone()
                });
                body.overwrite(entry.offset - patch.len(), &patch)?;
            }
        }
        Ok(Self {
            head: Vec::new(),
            payload: Payload::of(body, message.header.total_size)?,
            blocks,
        })
    }

    /// A put of the block that a recorded reply holds.
    pub fn seed(got: &RecordHead, payload: Payload) -> Self {
        let head = encoded(RecordHead { kind: RecordKind::Put(SEED_LEVEL.into()), ..got.clone() });
        Self { head, payload, blocks: vec![(got.id.clone(), true)] }
    }

    pub fn body(&self) -> Body {
        let mut body = Body::from(self.head.clone());
        body.append(self.payload.body());
        body
    }
}

/// A level that sends the block on to nobody, since the target's peers may be the recorded ones.
/// An invalid level stays invalid.
fn unreplicated(level: RawLevel) -> RawLevel {
    RawLevel { replication: StorageLevel::try_from(level).is_ok().into(), ..level }
}

fn encoded(head: RecordHead) -> Vec<u8> {
    let mut bytes = Vec::new();
    head.encode(&mut bytes);
    bytes
}
