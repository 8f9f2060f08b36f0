//! Reading the node's messages, and putting them into words.

use blockwire::wire::{Message, Record, RecordKind, decode_records};

use super::block::Block;
use super::case::{Outcome, failed, require};

/// The records of an ack that must not be an error.
pub fn records(ack: &Message) -> Outcome<Vec<Record>> {
    require(!ack.header.envelope.error, "an ack without the error flag", describe(ack))?;
    decode_records(ack.body.clone())
        .collect::<Result<_, _>>()
        .map_err(|error| failed("an ack that holds whole records", error))
}

/// Checks that the Gots of `ack` are exactly `blocks`, in order.
pub fn require_gots<'a>(ack: &Message, blocks: impl IntoIterator<Item = &'a Block>) -> Outcome {
    let expected: Vec<_> = blocks.into_iter().map(Block::got).collect();
    let mut actual = records(ack)?;
    actual.retain(|record| !matches!(record.kind, RecordKind::Other(_)));
    let differs = |&at: &usize| expected.get(at) != actual.get(at);
    match (0..expected.len().max(actual.len())).find(differs) {
        None => Ok(()),
        Some(at) => Err(failed(
            format_args!("at place {} of the ack, {}", at + 1, describe_record(expected.get(at))),
            describe_record(actual.get(at)),
        )),
    }
}

/// The text of an ack that must be an error.
pub fn error_text(ack: &Message) -> Outcome<&str> {
    require(ack.header.envelope.error, "an ack with the error flag", describe(ack))?;
    str::from_utf8(&ack.body).map_err(|error| failed("an error text in UTF-8", error))
}

pub fn describe(message: &Message) -> String {
    let (envelope, size) = (message.header.envelope, message.body.len());
    if envelope.error {
        let text = String::from_utf8_lossy(&message.body);
        format!("an error ack of message {}, saying {}", envelope.ack_id, quote(&text))
    } else if envelope.is_ack() {
        format!("an ack of message {}, with {size} bytes", envelope.ack_id)
    } else if envelope.security {
        format!("a login message of {size} bytes")
    } else {
        format!("a request of {size} bytes")
    }
}

/// The start of a text from the node.
pub fn quote(text: &str) -> String {
    format!("{:?}", text.chars().take(160).collect::<String>())
}

fn describe_record(record: Option<&Record>) -> String {
    record.map_or("no record".into(), |Record { kind, id, data }| {
        let (name, checksum) = (quote(id.name()), crc32fast::hash(data));
        format!("{kind:?} {name} with {} bytes of CRC-32 {checksum:08x}", data.len())
    })
}
