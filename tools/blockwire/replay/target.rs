//! The node under test, and the requests that are in flight to it.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use anyhow::{Result, bail};
use blockwire::{
    BlockId, Body, ConnectionManager, ConnectionManagerId, Dialect, NetError, Promise,
};
use foldhash::HashMap;

use super::request::Request;
use crate::capture::{BodyReader, Content};
use crate::interrupt::Interrupt;

const MAX_REQUESTS_IN_FLIGHT: usize = 4096;
/// Of requests and the replies expected for them. One that is larger goes alone.
const MAX_BYTES_IN_FLIGHT: usize = 64 << 20;

/// What became of a request.
pub enum Reply {
    /// An ack or an error ack. The closing by which dialect 1.0 fails a request is one with no text.
    Ack(Content),
    None(NetError),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

pub struct Target {
    manager: ConnectionManager,
    node: ConnectionManagerId,
    dialect: Dialect,
    interrupt: Interrupt,
    issued: u64,
    in_flight: BTreeMap<Ticket, Flight>,
    bytes_in_flight: usize,
    /// The blocks that are named in flight: by how many records, and whether one was a put.
    in_use: HashMap<BlockId, (usize, bool)>,
    replies: HashMap<Ticket, Reply>,
}

/// A reply is read as it arrives, so that no block is held whole.
type Status = Promise<BodyReader, NetError>;

struct Flight {
    request: Request,
    status: Status,
    bytes: usize,
}

impl Target {
    /// Makes sure with an empty message that the node answers, so that a wrong address, dialect or
    /// secret is one error and not a difference in every request.
    pub fn greet(
        manager: ConnectionManager,
        node: ConnectionManagerId,
        dialect: Dialect,
        interrupt: Interrupt,
    ) -> Result<Self> {
        manager.set_dialect(node, dialect);
        let (in_flight, in_use, replies) = Default::default();
        let target = Self {
            manager,
            node,
            dialect,
            interrupt,
            issued: 0,
            in_flight,
            bytes_in_flight: 0,
            in_use,
            replies,
        };
        match target.wait(target.ask(Body::default()))? {
            Reply::Ack(Content::Error(text)) if text.is_empty() && !dialect.has_error_acks() => {
                bail!("{node} closed the connection: does it need a secret, or another --dialect?")
            }
            Reply::Ack(_) => Ok(target),
            Reply::None(error) => Err(error.into()),
        }
    }

    /// Waits for room, and for requests that it would race with: a node may run messages in any
    /// order, and the order in which they arrived is the one that the recorded node most likely took.
    pub fn send(&mut self, request: Request, reply_size: usize) -> Result<Ticket> {
        let body = request.body();
        let bytes = body.len() as usize + reply_size;
        while let Some(&oldest) = self.in_flight.keys().next()
            && (self.in_flight.len() >= MAX_REQUESTS_IN_FLIGHT
                || self.bytes_in_flight + bytes > MAX_BYTES_IN_FLIGHT
                || self.races(&request))
        {
            self.land(oldest)?;
        }
        for (id, is_put) in &request.blocks {
            let (users, has_put) = self.in_use.entry(id.clone()).or_default();
            *users += 1;
            *has_put |= *is_put;
        }
        self.issued += 1;
        self.bytes_in_flight += bytes;
        let status = self.ask(body);
        self.in_flight.insert(Ticket(self.issued), Flight { request, status, bytes });
        Ok(Ticket(self.issued))
    }

    /// Waits for the reply, which is given out once.
    pub fn reply(&mut self, ticket: Ticket) -> Result<Reply> {
        self.land(ticket)?;
        Ok(self.replies.remove(&ticket).expect("a ticket is redeemed once"))
    }

    fn races(&self, request: &Request) -> bool {
        let mut blocks = request.blocks.iter();
        blocks
            .any(|(id, is_put)| self.in_use.get(id).is_some_and(|(_, has_put)| *has_put || *is_put))
    }

    /// A request that may have failed through another's fault is sent once more, alone.
    fn land(&mut self, ticket: Ticket) -> Result<()> {
        let mut again = Vec::from_iter(self.collect(ticket)?);
        while let Some(&next) = self.in_flight.keys().next().filter(|_| !again.is_empty()) {
            again.extend(self.collect(next)?);
        }
        again.sort_by_key(|(ticket, _)| *ticket);
        for (ticket, request) in again {
            let reply = self.wait(self.ask(request.body()))?;
            self.replies.insert(ticket, reply);
        }
        Ok(())
    }

    /// Takes a request out of flight, and gives it back if it deserves another try.
    fn collect(&mut self, ticket: Ticket) -> Result<Option<(Ticket, Request)>> {
        let Some(Flight { request, status, bytes }) = self.in_flight.remove(&ticket) else {
            return Ok(None);
        };
        self.bytes_in_flight -= bytes;
        for (id, _) in &request.blocks {
            if let Entry::Occupied(mut entry) = self.in_use.entry(id.clone()) {
                entry.get_mut().0 -= 1;
                if entry.get().0 == 0 {
                    entry.remove();
                }
            }
        }
        match self.outcome(status)? {
            Err(NetError::Busy { .. }) => return Ok(Some((ticket, request))),
            Err(error) if self.is_failure_by_closing(&error) => return Ok(Some((ticket, request))),
            outcome => self.replies.insert(ticket, self.interpret(outcome)?),
        };
        Ok(None)
    }

    fn ask(&self, body: Body) -> Status {
        self.manager.sender().send_message_into(self.node, body, BodyReader::records())
    }

    fn wait(&self, status: Status) -> Result<Reply> {
        self.interpret(self.outcome(status)?)
    }

    fn outcome(&self, mut status: Status) -> Result<Result<BodyReader, NetError>> {
        loop {
            self.interrupt.check()?;
            match status.wait_timeout(Interrupt::POLL) {
                Ok(outcome) => return Ok(outcome),
                Err(still_open) => status = still_open,
            }
        }
    }

    /// Fails if the node is gone, which ends the replay.
    fn interpret(&self, outcome: Result<BodyReader, NetError>) -> Result<Reply> {
        Ok(match outcome {
            Ok(reader) => Reply::Ack(reader.finish()),
            Err(NetError::Remote { text, .. } | NetError::Busy { text, .. }) => {
                Reply::Ack(Content::Error(text))
            }
            Err(error) if self.is_failure_by_closing(&error) => {
                Reply::Ack(Content::Error(String::new()))
            }
            Err(error @ (NetError::Timeout { .. } | NetError::ConnectionLost { .. })) => {
                Reply::None(error)
            }
            Err(error) => return Err(error.into()),
        })
    }

    fn is_failure_by_closing(&self, error: &NetError) -> bool {
        matches!(error, NetError::ConnectionLost { .. }) && !self.dialect.has_error_acks()
    }
}
