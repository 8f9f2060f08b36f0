//! Reading a body as it passes, keeping a checksum in place of each block.

use std::{io, mem};

use blockwire::wire::sasl::SecurityMessage;
use blockwire::wire::{Envelope, Filler, RecordError, RecordHead, Replica};
use smallvec::SmallVec;

use super::{Content, Entry};

/// The most that is kept of an error's text, a login message or a record's head.
const MAX_TEXT: usize = 256 << 10;
const MAX_EXCERPT: usize = 1024;
const MAX_RECORDS: usize = 1 << 19;

pub enum BodyReader {
    Records(Records),
    Error(Vec<u8>),
    Login(Vec<u8>),
    Opaque(String),
}

#[derive(Default)]
pub struct Records {
    entries: SmallVec<[Entry; 1]>,
    /// The start of a head whose end has not arrived.
    torn_head: Vec<u8>,
    /// How much of the last entry's data is to come.
    data_left: usize,
    /// The end of the last entry, within the body.
    end: usize,
}

impl BodyReader {
    pub fn new(envelope: Envelope) -> Self {
        match envelope {
            Envelope { security: true, .. } => Self::Login(Vec::new()),
            Envelope { error: true, .. } if envelope.is_ack() => Self::Error(Vec::new()),
            _ => Self::records(),
        }
    }

    /// A reader for a body that should be a block message.
    pub fn records() -> Self {
        Self::Records(Records::default())
    }

    pub fn feed(&mut self, data: &[u8]) {
        match self {
            Self::Records(records) => {
                if let Err(reason) = records.feed(data) {
                    *self = Self::Opaque(reason);
                }
            }
            Self::Error(text) | Self::Login(text) => append_up_to(MAX_TEXT, text, data),
            Self::Opaque(_) => {}
        }
    }

    pub fn finish(self) -> Content {
        match self {
            Self::Records(mut records)
                if records.data_left == 0 && records.torn_head.is_empty() =>
            {
                records
                    .entries
                    .retain(|entry| ![Filler::KIND, Replica::KIND].contains(&entry.head.kind));
                Content::Records(records.entries)
            }
            Self::Records(_) => Content::Opaque(RecordError::Truncated.to_string()),
            Self::Error(text) => Content::Error(String::from_utf8_lossy(&text).into_owned()),
            Self::Login(body) => SecurityMessage::decode(&body)
                .map_or_else(|error| Content::Opaque(error.to_string()), Content::Login),
            Self::Opaque(reason) => Content::Opaque(reason),
        }
    }
}

impl io::Write for BodyReader {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.feed(data);
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Records {
    fn feed(&mut self, mut input: &[u8]) -> Result<(), String> {
        while !input.is_empty() {
            if let Some(entry) = self.entries.last_mut().filter(|_| self.data_left > 0) {
                let (data, rest) = input.split_at(self.data_left.min(input.len()));
                entry.add_to_checksum(data);
                if entry.is_extension() {
                    append_up_to(MAX_EXCERPT, &mut entry.excerpt, data);
                }
                self.data_left -= data.len();
                input = rest;
            } else if let Some(head) = self.take_head(&mut input).map_err(|e| e.to_string())? {
                if self.entries.len() == MAX_RECORDS {
                    return Err(format!("it has more than {MAX_RECORDS} records"));
                }
                let offset = self.end + head.encoded_len();
                self.data_left = head.data_len;
                self.end = offset + head.data_len;
                self.entries.push(Entry { head, offset, crc32: 0, excerpt: Vec::new() });
            }
        }
        Ok(())
    }

    fn take_head(&mut self, input: &mut &[u8]) -> Result<Option<RecordHead>, RecordError> {
        let mut torn = mem::take(&mut self.torn_head);
        let before = torn.len();
        // A torn head is joined with a little more at a time, so as not to copy a block with it.
        let more = &input[..input.len().min(if before == 0 { MAX_TEXT } else { before + 128 })];
        if before > 0 {
            torn.extend_from_slice(more);
        }
        let mut rest = if before == 0 { more } else { &torn[..] };
        match RecordHead::decode(&mut rest) {
            Ok(head) => {
                *input = &input[more.len() - rest.len()..];
                Ok(Some(head))
            }
            Err(RecordError::Truncated) if before + more.len() < MAX_TEXT => {
                if before == 0 {
                    torn.reserve(128);
                    torn.extend_from_slice(more);
                }
                self.torn_head = torn;
                *input = &input[more.len()..];
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

fn append_up_to(limit: usize, kept: &mut Vec<u8>, data: &[u8]) {
    kept.extend_from_slice(&data[..data.len().min(limit - kept.len())]);
}
