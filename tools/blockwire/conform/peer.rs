//! A node that a case steers by hand.

use std::fmt::Display;
use std::slice;
use std::time::{Duration, Instant};

use blockwire::wire::{ChunkHeader, Envelope, Message, MessageIds, Record, encode_records};

use super::answer::{describe, error_text, require_gots};
use super::block::Block;
use super::case::{Outcome, failed, require};
use super::framer::Framer;
use super::login::Login;
use super::node::Node;
use super::sockets::Sockets;

/// How long a node gets to do what it must not. Requests may run in any order, so the answer to a
/// later one does not prove silence by itself.
const QUIET: Duration = Duration::from_millis(50);
/// How long an answer may trail the closing of every connection, on one not yet accepted.
const LAST_WORD: Duration = Duration::from_millis(250);

pub struct Peer<'a> {
    pub node: &'a Node,
    pub sockets: Sockets,
    pub framer: Framer,
    pub ids: MessageIds,
    pub login: Login,
}

impl<'a> Peer<'a> {
    pub fn connect(node: &'a Node) -> Outcome<Self> {
        let sockets = Sockets::open(node.address, node.timeout)?;
        let framer = Framer { dialect: node.dialect, sender: sockets.address, seals: false };
        Ok(Self {
            node,
            framer,
            ids: MessageIds::after(1),
            login: Login::new(sockets.address),
            sockets,
        })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Outcome {
        self.sockets.write(bytes, self.node.deadline)
    }

    pub fn next_request(&mut self) -> Envelope {
        Envelope::request(self.ids.issue())
    }

    /// Sends a request as one chunk, and returns its id.
    pub fn send_body(&mut self, body: &[u8]) -> Outcome<i32> {
        let request = self.next_request();
        self.write(&self.framer.whole(request, body))?;
        Ok(request.id)
    }

    pub fn send(&mut self, records: &[Record]) -> Outcome<i32> {
        self.send_body(&encode_records(records))
    }

    pub fn ask(&mut self, records: &[Record]) -> Outcome<Message> {
        let id = self.send(records)?;
        self.ack(id)
    }

    pub fn ack(&mut self, id: i32) -> Outcome<Message> {
        self.wait_for(format_args!("an ack of message {id}"), |peer| peer.take_ack(id))
    }

    /// The ack, or `None` if the request failed in the way of its dialect.
    pub fn success(&mut self, id: i32) -> Outcome<Option<Message>> {
        if self.node.dialect.has_error_acks() {
            return Ok(Some(self.ack(id)?).filter(|ack| !ack.header.envelope.error));
        }
        let expected = format_args!("an ack of message {id}, or both connections closed");
        self.wait_for(expected, |peer| peer.take_ack_or_close(id))
    }

    pub fn require_failure(&mut self, id: i32) -> Outcome {
        if self.node.dialect.has_error_acks() {
            return error_text(&self.ack(id)?).map(drop);
        }
        let acked = |ack| Err(failed("no ack, and both connections closed", describe(&ack)));
        self.success(id)?.map_or(Ok(()), acked)
    }

    /// Waits for the first chunk of an ack, and leaves the rest to come.
    pub fn await_start_of_ack(&mut self, id: i32) -> Outcome {
        self.wait_for(format_args!("the start of an ack of message {id}"), |peer| {
            peer.sockets.headers().any(|(header, _)| header.envelope.ack_id == id).then_some(())
        })
    }

    pub fn take_ack_or_close(&mut self, id: i32) -> Option<Option<Message>> {
        self.take_ack(id).map(Some).or(self.sockets.is_closed().then_some(None))
    }

    pub fn take_ack(&mut self, id: i32) -> Option<Message> {
        let position = self.sockets.mail.iter().position(|m| m.header.envelope.ack_id == id)?;
        Some(self.sockets.mail.remove(position))
    }

    pub fn store(&mut self, block: &Block) -> Outcome {
        require_gots(&self.ask(&[block.put()])?, [])
    }

    pub fn require_held(&mut self, block: &Block) -> Outcome {
        self.require_all_held(slice::from_ref(block))
    }

    pub fn require_all_held(&mut self, blocks: &[Block]) -> Outcome {
        require_gots(&self.ask(&blocks.iter().map(Block::get).collect::<Vec<_>>())?, blocks)
    }

    pub fn round_trip(&mut self, block: &Block) -> Outcome {
        self.store(block)?;
        self.require_held(block)
    }

    pub fn require_served(&mut self) -> Outcome {
        self.round_trip(&Block::new(16))
    }

    pub fn require_one_connection(&self) -> Outcome {
        let count = self.sockets.inbound.len();
        require(count == 1, "one connection from the node", count)
    }

    /// Checks that the node has sent nothing beyond what the case took, and is sending nothing.
    pub fn require_silence(&mut self, expected: &str) -> Outcome {
        self.linger()?;
        self.sockets.mail.first().map_or(Ok(()), |message| Err(failed(expected, describe(message))))
    }

    pub fn require_close(&mut self) -> Outcome {
        self.wait_for("the node to close the connection", |p| {
            p.sockets.outbound.closed.then_some(())
        })
    }

    pub fn require_own_dialect(&self) -> Outcome {
        let ours = self.framer.dialect;
        self.sockets.headers().try_for_each(|(ChunkHeader { dialect, .. }, _)| {
            require(dialect == ours, format_args!("headers in dialect {ours}"), dialect)
        })
    }

    pub fn linger(&mut self) -> Outcome {
        self.watch(QUIET, |_| None::<()>).map(drop)
    }

    /// Runs until `found` returns something, and fails if it cannot any more.
    pub fn wait_for<T>(
        &mut self,
        expected: impl Display,
        mut found: impl FnMut(&mut Self) -> Option<T>,
    ) -> Outcome<T> {
        let time_left = self.node.deadline.saturating_duration_since(Instant::now());
        let found_or_closed =
            |peer: &mut Self| found(peer).map(Some).or(peer.sockets.is_closed().then_some(None));
        let (value, otherwise) = match self.watch(time_left, found_or_closed)? {
            Some(Some(value)) => return Ok(value),
            Some(None) => (self.watch(LAST_WORD, found)?, "the node closed the connection"),
            None if self.sockets.inbound.is_empty() && !self.sockets.is_link => {
                (None, "a timeout, with no connection from the node")
            }
            None => (None, "a timeout"),
        };
        value.ok_or_else(|| match self.sockets.mail.first() {
            Some(other) => failed(expected, format_args!("{}, then {otherwise}", describe(other))),
            None => failed(expected, otherwise),
        })
    }

    /// Runs until `found` returns something, for at most `period`.
    pub fn watch<T>(
        &mut self,
        period: Duration,
        mut found: impl FnMut(&mut Self) -> Option<T>,
    ) -> Outcome<Option<T>> {
        let until = Instant::now() + period;
        loop {
            if self.login.answers_node {
                self.answer_login()?;
            }
            let value = found(self);
            if value.is_some() || Instant::now() >= until {
                return Ok(value);
            }
            self.sockets.receive(until)?;
        }
    }
}
