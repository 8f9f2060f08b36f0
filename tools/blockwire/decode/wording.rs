//! A message in a few words, safe for a terminal.

use std::fmt::{self, Write};

use blockwire::wire::sasl::{SecurityMessage, Step};
use blockwire::wire::{GetOutputs, GetRange, PutResult, RecordKind};
use blockwire::{StorageLevel, printable};

use crate::capture::{Content, Entry, Message, Nanos};

const MAX_RECORDS_SHOWN: usize = 8;

/// What `message` says, on one line.
pub fn describe(out: &mut String, message: &Message, show_tokens: bool) -> fmt::Result {
    match &message.content {
        Content::Records(entries) if entries.is_empty() => {
            out.write_str(if message.is_ack() { "ok" } else { "empty message" })
        }
        Content::Records(entries) => {
            for (index, entry) in entries.iter().take(MAX_RECORDS_SHOWN).enumerate() {
                out.push_str(if index == 0 { "" } else { ", " });
                describe_entry(out, entry)?;
            }
            match entries.len().saturating_sub(MAX_RECORDS_SHOWN) {
                0 => Ok(()),
                more => write!(out, ", and {more} more"),
            }
        }
        Content::Error(text) => write!(out, "error: {}", printable(first_line(text))),
        Content::Login(login) => {
            write!(out, "login {} {}", step_name(login), printable(&login.connection_id))?;
            if show_tokens {
                write!(out, " {}", printable(&String::from_utf8_lossy(&login.token)))
            } else {
                Ok(())
            }
        }
        Content::Call(text) => write!(out, "{}", printable(text)),
        Content::Opaque(reason) => write!(out, "{} B ({reason})", message.header.total_size),
    }
}

pub fn description(message: &Message) -> String {
    let mut text = String::new();
    describe(&mut text, message, false).expect("a String takes any text");
    text
}

pub fn first_line(text: &str) -> &str {
    text.lines().next().unwrap_or_default()
}

pub fn step_name(login: &SecurityMessage) -> &'static str {
    match login.step() {
        Ok(Step::Hello) => "hello",
        Ok(Step::Challenge) => "challenge",
        Ok(Step::Response) => "response",
        Ok(Step::Proof) => "proof",
        Err(_) => "malformed",
    }
}

pub fn kind_name(entry: &Entry) -> &'static str {
    match entry.head.kind {
        RecordKind::Get => "get",
        RecordKind::Got => "got",
        RecordKind::Put(_) => "put",
        PutResult::KIND => "result",
        GetRange::KIND => "get-range",
        GetOutputs::KIND => "get-outputs",
        RecordKind::Other(_) if entry.is_control() => "control",
        RecordKind::Other(_) => "unknown",
    }
}

pub fn put_result(entry: &Entry) -> Option<PutResult> {
    PutResult::from_record(&entry.as_record())
}

/// Appends `nanos` in units of `10^digits` microseconds, right-aligned in `width`. The timeline
/// does this for every message, and `write!` would take most of its time.
pub fn push_time(out: &mut String, nanos: Nanos, digits: usize, width: usize) {
    let mut buffer = itoa::Buffer::new();
    let micros = buffer.format(nanos / 1000);
    let (whole, fraction) = micros.split_at(micros.len().saturating_sub(digits));
    let whole = if whole.is_empty() { "0" } else { whole };
    out.extend(std::iter::repeat_n(' ', width.saturating_sub(whole.len() + 1 + digits)));
    out.extend([whole, ".", &"000000"[..digits - fraction.len()], fraction]);
}

pub fn seconds(nanos: Nanos) -> String {
    let mut text = String::new();
    push_time(&mut text, nanos, 6, 0);
    text
}

pub fn milliseconds(nanos: Nanos) -> String {
    let mut text = String::new();
    push_time(&mut text, nanos, 3, 0);
    text + " ms"
}

fn describe_entry(out: &mut String, entry: &Entry) -> fmt::Result {
    out.extend([kind_name(entry), " "]);
    if entry.is_control() {
        return write!(out, "{}", printable(&String::from_utf8_lossy(&entry.excerpt)));
    }
    write!(out, "{}", entry.head.id)?;
    if entry.carries_block() {
        out.extend([" ", itoa::Buffer::new().format(entry.head.data_len), " B"]);
    }
    match entry.head.kind {
        RecordKind::Get | RecordKind::Got => Ok(()),
        RecordKind::Put(raw) => match StorageLevel::try_from(raw) {
            Ok(level) => write!(out, " {level}"),
            Err(_) => write!(out, " (invalid level {} x{})", raw.flags, raw.replication),
        },
        RecordKind::Other(kind) => match put_result(entry) {
            Some(PutResult { other_bytes_held: true, copies, .. }) => {
                write!(out, " (other bytes held; copies: {copies})")
            }
            Some(PutResult { copies, .. }) => write!(out, " (copies: {copies})"),
            None => match entry.range() {
                Some(range) => write!(out, " (bytes {}..{})", range.start, range.end),
                None => write!(out, " (record type {kind})"),
            },
        },
    }
}
