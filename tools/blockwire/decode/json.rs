//! One line of JSON per message.

use std::borrow::Cow;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};

use blockwire::wire::RecordKind;
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use super::Exchange;
use super::wording::{first_line, kind_name, put_result, step_name};
use crate::capture::{Content, Entry, Message, Nanos};

#[derive(Serialize)]
struct Line<'a> {
    time_ns: Nanos,
    sender: SocketAddr,
    source: IpAddr,
    receiver: SocketAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    protocol: Option<&'static str>,
    header_size: usize,
    id: i32,
    ack_id: i32,
    error: bool,
    security: bool,
    size: usize,
    blocks: Vec<Record<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    extensions: Vec<Record<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    latency_ns: Option<Nanos>,
    #[serde(flatten)]
    body: Option<Body<'a>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Body<'a> {
    Error {
        text: &'a str,
        full_text: &'a str,
    },
    Login {
        connection_id: &'a str,
        step: &'static str,
        #[serde(skip_serializing_if = "Option::is_none")]
        token: Option<Cow<'a, str>>,
    },
    Call {
        call: &'a str,
    },
    Opaque {
        unparsed: &'a str,
    },
}

#[derive(Serialize)]
struct Record<'a> {
    r#type: &'static str,
    id: &'a str,
    #[serde(flatten)]
    details: Option<Details<'a>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Details<'a> {
    Got { size: usize, crc32: String },
    Put { level: i32, replication: i32, size: usize, crc32: String },
    Result { other_bytes_held: bool, copies: u8 },
    Other { record_type: i32, size: usize, text: Cow<'a, str> },
}

pub fn write(
    out: &mut impl Write,
    message: &Message,
    exchange: Option<Exchange>,
    show_tokens: bool,
) -> io::Result<()> {
    let (header, envelope) = (&message.header, message.header.envelope);
    let records = |extensions: bool| {
        let entries = message.content.entries().iter();
        entries.filter(|entry| entry.is_extension() == extensions).map(record).collect()
    };
    let line = Line {
        time_ns: message.finished,
        sender: header.sender,
        source: message.source,
        receiver: message.receiver,
        protocol: message.is_of_service.then_some("shuffle-service"),
        header_size: if message.is_of_service { 0 } else { header.encoded_len() },
        id: envelope.id,
        ack_id: envelope.ack_id,
        error: envelope.error,
        security: envelope.security,
        size: header.total_size,
        blocks: records(false),
        extensions: records(true),
        latency_ns: exchange.map(Exchange::latency),
        body: match &message.content {
            Content::Records(_) => None,
            Content::Error(text) => Some(Body::Error { text: first_line(text), full_text: text }),
            Content::Login(login) => Some(Body::Login {
                connection_id: &login.connection_id,
                step: step_name(login),
                token: show_tokens.then(|| String::from_utf8_lossy(&login.token)),
            }),
            Content::Call(call) => Some(Body::Call { call }),
            Content::Opaque(reason) => Some(Body::Opaque { unparsed: reason }),
        },
    };
    line.serialize(&mut Serializer::with_formatter(&mut *out, TerminalSafe))?;
    out.write_all(b"\n")
}

fn record(entry: &Entry) -> Record<'_> {
    let size = entry.head.data_len;
    let crc32 = || format!("{:08x}", entry.crc32);
    let details = match entry.head.kind {
        RecordKind::Get => None,
        RecordKind::Got => Some(Details::Got { size, crc32: crc32() }),
        RecordKind::Put(level) => Some(Details::Put {
            level: level.flags,
            replication: level.replication,
            size,
            crc32: crc32(),
        }),
        RecordKind::Other(record_type) => Some(match put_result(entry) {
            Some(result) => {
                Details::Result { other_bytes_held: result.other_bytes_held, copies: result.copies }
            }
            None => {
                Details::Other { record_type, size, text: String::from_utf8_lossy(&entry.excerpt) }
            }
        }),
    };
    Record { r#type: kind_name(entry), id: entry.head.id.name(), details }
}

/// JSON itself escapes only the controls below the space, and terminals also act on others.
struct TerminalSafe;

impl Formatter for TerminalSafe {
    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if text.bytes().all(|byte| byte < 0x7f) {
            return out.write_all(text.as_bytes());
        }
        text.split_inclusive(|_| true).try_for_each(|character| {
            if blockwire::printable(character).to_string() == character {
                out.write_all(character.as_bytes())
            } else {
                character.encode_utf16().try_for_each(|unit| write!(out, "\\u{unit:04x}"))
            }
        })
    }
}
