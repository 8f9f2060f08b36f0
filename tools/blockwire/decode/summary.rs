//! The figures at the end of a timeline.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use blockwire::wire::sasl::{SecurityMessage, Step};
use hdrhistogram::Histogram;
use indicatif::HumanBytes;

use super::Exchange;
use super::wording::{description, milliseconds, seconds};
use crate::capture::{Census, Content, Message, Nanos};

const SLOWEST_SHOWN: usize = 5;
const EXAMPLES_SHOWN: usize = 10;
const PEERS_SHOWN: usize = 50;
const OPEN_LOGINS_KEPT: usize = 32_768;
/// Room for a host name, a port and a counter.
const LONGEST_LOGIN_ID: usize = 300;

pub struct Summary {
    census: Census,
    messages: u64,
    requests: u64,
    logins: u64,
    acks_without_request: u64,
    end: Nanos,
    latencies: Histogram<u64>,
    slowest: Slowest,
    /// A request is sent only after its connection's login, so a stalled node shows here instead.
    slowest_logins: Slowest,
    /// By connection id.
    open_logins: BTreeMap<String, Example>,
    errors: Examples,
    unanswered: Examples,
}

#[derive(Clone)]
struct Example {
    time: Nanos,
    text: String,
}

/// Slowest first.
#[derive(Default)]
struct Slowest(Vec<(Nanos, Example)>);

/// A count, and the first few.
#[derive(Default)]
struct Examples {
    count: usize,
    first: Vec<Example>,
}

impl Default for Summary {
    fn default() -> Self {
        Self {
            census: Census::default(),
            messages: 0,
            requests: 0,
            logins: 0,
            acks_without_request: 0,
            end: 0,
            latencies: Histogram::new_with_max(u64::MAX, 3).expect("the bounds are valid"),
            slowest: Slowest::default(),
            slowest_logins: Slowest::default(),
            open_logins: BTreeMap::new(),
            errors: Examples::default(),
            unanswered: Examples::default(),
        }
    }
}

impl Summary {
    pub fn count(&mut self, message: &Message, exchange: Option<Exchange>) {
        self.census.count(message);
        self.messages += 1;
        self.requests += u64::from(message.is_request());
        self.logins += u64::from(message.header.envelope.security);
        self.end = self.end.max(message.finished);
        if matches!(message.content, Content::Error(_)) {
            self.errors.add(|| match exchange {
                Some(Exchange { request, .. }) => {
                    let Example { time, text } = Example::of(request);
                    Example { time, text: format!("{text}: {}", description(message)) }
                }
                None => Example::of(message),
            });
        }
        if let Some(exchange) = exchange {
            let latency = exchange.latency();
            self.latencies.saturating_record(latency);
            self.slowest.add(latency, || Example::of(exchange.request));
        }
        if let Content::Login(login) = &message.content {
            self.count_login(message, login);
        }
    }

    fn count_login(&mut self, message: &Message, login: &SecurityMessage) {
        let id = &login.connection_id;
        match login.step() {
            Ok(Step::Hello)
                if !message.offers_tls
                    && self.open_logins.len() < OPEN_LOGINS_KEPT
                    && id.len() < LONGEST_LOGIN_ID =>
            {
                self.open_logins.insert(id.clone(), Example::of(message));
            }
            Ok(Step::Proof) if let Some(hello) = self.open_logins.remove(id) => {
                self.slowest_logins.add(message.finished.saturating_sub(hello.time), || hello);
            }
            _ => {}
        }
    }

    pub fn is_empty(&self) -> bool {
        self.messages == 0
    }

    pub fn count_unpaired(&mut self, message: &Message) {
        if message.is_ack() {
            self.acks_without_request += 1;
        } else {
            self.unanswered.add(|| Example::of(message));
        }
    }

    pub fn write(&self, out: &mut impl Write, start: Nanos) -> io::Result<()> {
        let Self { messages, requests, logins, .. } = self;
        let acks = messages.saturating_sub(requests + logins);
        let date = humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_nanos(start));
        writeln!(
            out,
            "Messages: {messages} (requests: {requests}, acks: {acks}, login: {logins})"
        )?;
        writeln!(out, "Time: {} s from {date}", seconds(self.end.saturating_sub(start)))?;
        self.write_peers(out)?;
        if let Some(&(max, _)) = self.slowest.0.first() {
            write!(out, "\nLatency:")?;
            for percentile in [50.0, 90.0, 99.0, 99.9] {
                // The histogram rounds up, which must not pass the exact maximum.
                let latency = self.latencies.value_at_percentile(percentile).min(max);
                write!(out, " p{percentile} {},", milliseconds(latency))?;
            }
            writeln!(out, " max {}", milliseconds(max))?;
        }
        self.slowest.write(out, "Slowest requests", start)?;
        self.slowest_logins.write(out, "Slowest logins", start)?;
        if !self.open_logins.is_empty() {
            let mut unfinished = Examples::default();
            self.open_logins.values().for_each(|hello| unfinished.add(|| hello.clone()));
            unfinished.write(out, "Logins never finished", start)?;
        }
        self.errors.write(out, "Errors", start)?;
        self.unanswered.write(out, "Never answered", start)?;
        match self.acks_without_request {
            0 => Ok(()),
            count => writeln!(out, "\nAcks whose request is not in the capture: {count}"),
        }
    }

    fn write_peers(&self, out: &mut impl Write) -> io::Result<()> {
        let mut nodes = self.census.nodes();
        nodes.sort_by_key(|node| std::cmp::Reverse(node.sent.bytes + node.received.bytes));
        let mut rows = vec![["Peer", "Sent", "Bytes", "Received", "Bytes"].map(String::from)];
        rows.extend(nodes.iter().take(PEERS_SHOWN).map(|node| {
            let addresses: Vec<_> = node.addresses().map(|address| address.to_string()).collect();
            [
                addresses.join(" = "),
                node.sent.messages.to_string(),
                HumanBytes(node.sent.bytes).to_string(),
                node.received.messages.to_string(),
                HumanBytes(node.received.bytes).to_string(),
            ]
        }));
        let width = rows.iter().map(|[peer, ..]| peer.len()).max().unwrap_or_default();
        writeln!(out)?;
        for [peer, sent, sent_bytes, received, received_bytes] in rows {
            let padding = " ".repeat(width - peer.len());
            writeln!(
                out,
                "{peer}{padding} {sent:>10} {sent_bytes:>11} {received:>10} {received_bytes:>11}"
            )?;
        }
        write_remainder(out, nodes.len().saturating_sub(PEERS_SHOWN))
    }
}

impl Example {
    fn of(message: &Message) -> Self {
        let (header, to) = (&message.header, message.receiver);
        let text =
            format!("{} > {to}  #{} {}", header.sender, header.envelope.id, description(message));
        Self { time: message.finished, text }
    }

    fn line(&self, start: Nanos) -> String {
        format!("{:>11}  {}", seconds(self.time.saturating_sub(start)), self.text)
    }
}

impl Slowest {
    fn add(&mut self, took: Nanos, example: impl FnOnce() -> Example) {
        let rank = self.0.partition_point(|(slower, _)| *slower >= took);
        if rank < SLOWEST_SHOWN {
            self.0.truncate(SLOWEST_SHOWN - 1);
            self.0.insert(rank, (took, example()));
        }
    }

    fn write(&self, out: &mut impl Write, title: &str, start: Nanos) -> io::Result<()> {
        if !self.0.is_empty() {
            writeln!(out, "\n{title}:")?;
        }
        self.0.iter().try_for_each(|(took, example)| {
            writeln!(out, "{}  [{}]", example.line(start), milliseconds(*took))
        })
    }
}

impl Examples {
    fn add(&mut self, example: impl FnOnce() -> Example) {
        self.count += 1;
        self.first.extend((self.count <= EXAMPLES_SHOWN).then(example));
    }

    fn write(&self, out: &mut impl Write, title: &str, start: Nanos) -> io::Result<()> {
        writeln!(out, "\n{title}: {}", self.count)?;
        self.first.iter().try_for_each(|example| writeln!(out, "{}", example.line(start)))?;
        write_remainder(out, self.count - self.first.len())
    }
}

fn write_remainder(out: &mut impl Write, count: usize) -> io::Result<()> {
    if count == 0 { Ok(()) } else { writeln!(out, "   and {count} more") }
}
