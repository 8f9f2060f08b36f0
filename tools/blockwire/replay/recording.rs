//! The requests that one node of a capture received, with their replies.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use blockwire::Dialect;
use indicatif::ProgressBar;

use crate::capture::{self, Census, Found, Kept, Message, Node, Pairing, Peer, Rereadable, Stash};
use crate::interrupt::Interrupt;
use crate::options::WrongCall;
use crate::progress::bytes_bar;

/// An ack that comes before its request keeps its body only up to this size.
const MAX_EARLY_ACK: usize = 64 << 10;

pub struct Recording {
    file: Rereadable,
    interrupt: Interrupt,
    pub node: Node,
}

/// In the order of the capture. Each `Request` is followed in time by `Answered` or `Unanswered`.
pub enum Step<'a> {
    Request(&'a Message, Option<Box<Kept>>),
    Answered { request: &'a Message, ack: &'a Message, body: Option<Box<Kept>> },
    Unanswered(&'a Message),
}

/// Whose bodies a reading keeps.
#[derive(Clone, Copy, PartialEq)]
pub enum Bodies {
    Requests,
    Acks,
}

impl Recording {
    /// Reads the capture once, to find the busiest node among those that `wanted` matches.
    pub fn open(file: Rereadable, wanted: Option<Peer>, interrupt: Interrupt) -> Result<Self> {
        let mut census = Census::default();
        let report = capture::scan(
            file.input()?,
            Stash::nothing(),
            &bytes_bar(file.size()),
            &interrupt,
            |found| {
                if let Found::Message(message) = found
                    && !message.is_of_service
                {
                    census.count(&message);
                }
                Ok(())
            },
        )?;
        interrupt.check()?;
        report.tell()?;

        let mut nodes = census.nodes();
        nodes.retain(|node| node.received.block_requests > 0);
        nodes.sort_by_key(|node| std::cmp::Reverse(node.received.block_requests));
        let choices: Vec<_> = nodes.iter().take(20).map(|node| node.address.to_string()).collect();
        choices
            .first()
            .context("the capture holds no whole block request of the protocol of Spark 1.x")?;
        let is_wanted =
            |node: &Node| wanted.is_none_or(|peer| node.addresses().any(|at| peer.matches(at)));
        let node = nodes.into_iter().find(is_wanted).ok_or_else(|| {
            WrongCall(format!(
                "--recorded: no such node received requests. These did: {}",
                choices.join(", ")
            ))
        })?;
        Ok(Self { file, interrupt, node })
    }

    pub fn dialect(&self) -> Dialect {
        self.node.received.dialect
    }

    pub fn read(
        &self,
        bodies: Bodies,
        mut visit: impl FnMut(Step, &ProgressBar) -> Result<()>,
    ) -> Result<()> {
        let addresses: Vec<SocketAddr> = self.node.addresses().collect();
        let port = self.node.address.port();
        let receivers = addresses.clone();
        let stash = Stash::new(move |header, receiver| {
            if header.envelope.is_ack() {
                bodies == Bodies::Acks && header.sender.port() == port
            } else {
                bodies == Bodies::Requests && receivers.contains(&receiver)
            }
        });
        let bar = bytes_bar(self.file.size());
        let mut visit = |step: Step| visit(step, &bar);
        let mut pairing = Pairing::default();
        let give_up = |pairing: &mut Pairing, visit: &mut dyn FnMut(Step) -> Result<()>| {
            let mut requests = pairing.drain_given_up().filter(Message::is_request);
            requests.try_for_each(|request| visit(Step::Unanswered(&request)))
        };
        capture::scan(self.file.input()?, stash, &bar, &self.interrupt, |found| {
            let Found::Message(mut message) = found else { return Ok(()) };
            if message.is_request() && addresses.contains(&message.receiver) {
                let body = message.body.take();
                visit(Step::Request(&message, body))?;
            } else if !message.is_ack() || message.header.sender.port() != port {
                return Ok(());
            }
            let Some(partner) = pairing.take_partner(&message) else {
                // Other hosts may use the same port, and their acks must not crowd out requests.
                if message.is_request() || addresses.contains(&message.origin()) {
                    message.body.take_if(|_| message.header.total_size > MAX_EARLY_ACK);
                    pairing.wait(message);
                }
                return give_up(&mut pairing, &mut visit);
            };
            let (request, mut ack) =
                if message.is_ack() { (partner, message) } else { (message, partner) };
            let body = ack.body.take();
            visit(Step::Answered { request: &request, ack: &ack, body })
        })?;
        self.interrupt.check()?;
        pairing.finish();
        give_up(&mut pairing, &mut visit)
    }
}
