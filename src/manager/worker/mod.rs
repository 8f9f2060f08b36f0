//! Serving block messages.

mod allowance;
mod answer;
mod reply;
mod spool;

use std::sync::Arc;

use bytes::Bytes;

use self::allowance::{Allowance, Share};
use self::answer::{Answer, StartedPut};
use self::reply::Reply;
use self::spool::PutSpool;
use super::NodeStatus;
use super::node::{Node, Origin};
use super::protocol::{NodeCall, record_body, unpinned};
use crate::block::{BlockId, StorageLevel};
use crate::net::{Body, Handler, Limits, MessageSender, Refusal, Request, Responder, Spool};
use crate::store::{Content, Found, StoreError};
use crate::wire::{Dialect, Record, RecordHead, RecordKind, control, decode_records};

/// A larger put could evict so many blocks that the loop would notice.
const LARGEST_PUT_ON_LOOP: usize = 8 << 20;
/// A block up to this size is served even while its asker has large ones to read.
const LARGEST_PASSING_BLOCK: u64 = 64 << 10;
/// Parsing JSON takes several times its size.
const LARGEST_CONTROL_MESSAGE: usize = 64 << 10;

/// The connection manager's callback. What needs neither the disk nor another node is answered on
/// the loop, and the rest on a worker.
pub(super) struct BlockManagerWorker {
    node: Arc<Node>,
    sender: MessageSender,
    /// Blocks read into memory for replies that have not gone out. Past it, blocks are streamed and
    /// not cached, so that a run of gets cannot pile them up.
    pinned: Allowance,
    /// Puts that wait for replicas. They must leave room for the replicas that peers send us, or
    /// two nodes would wait for each other.
    replicating: Allowance,
}

impl Handler for BlockManagerWorker {
    fn answer_on_loop(&self, request: &Request) -> Option<Result<Body, Refusal>> {
        if request.body.is_empty() {
            return Some(Ok(Body::default()));
        }
        let RecordHead { kind, id, data_len } =
            self.sole_record(&request.body, request.body.len())?;
        match kind {
            RecordKind::Get if request.is_crowded && self.is_large(&id) => None,
            RecordKind::Get => match self.node.store.find_now(&id).ok()? {
                Some(Found::Memory(Content::Bytes(bytes))) => {
                    Some(Ok(record_body(RecordKind::Got, &id, bytes.into())))
                }
                other => {
                    let mut reply = Reply::new(request.dialect);
                    Some(reply.add(&id, other).and_then(|()| reply.into_body()))
                }
            },
            RecordKind::Put(level)
                if self.node.cluster.is_none() && data_len <= LARGEST_PUT_ON_LOOP =>
            {
                let level =
                    StorageLevel::try_from(level).ok().filter(|level| level.replication() == 1)?;
                let data = unpinned(
                    request.body.slice(request.body.len() - data_len..),
                    request.body.len(),
                );
                self.node.store.put_now(&id, data, level).then(|| Ok(Body::default()))
            }
            _ => None,
        }
    }

    fn handle(&self, request: Request, responder: Responder) {
        let records = match self.parse(request.body.clone()) {
            Ok(records) => records,
            Err(refusal) => return responder.answer(Err(refusal)),
        };
        if records.first().is_some_and(|first| first.kind == control::KIND) {
            return self.control(request.body, responder);
        }
        let size = request.body.len();
        let admitted = self.admit(&records, size);
        match admitted.and_then(|share| Ok((self.run(records, size, request.dialect)?, share))) {
            Ok(((gots, puts), share)) => {
                Answer::new(gots, puts, responder, share).send_once_complete();
            }
            Err(refusal) => responder.answer(Err(refusal)),
        }
    }

    fn spool(&self, start: &[u8], size: usize) -> Result<Option<Box<dyn Spool>>, Refusal> {
        let Some(RecordHead { kind: RecordKind::Put(level), id, data_len }) =
            self.sole_record(start, size)
        else {
            return Ok(None);
        };
        let level = StorageLevel::try_from(level)?;
        if level.uses_memory() && !level.uses_disk() {
            let size = data_len as u64;
            let budget = self.node.store.stats().memory_budget;
            return if size > budget {
                Err(StoreError::TooLarge { id, size, budget }.into())
            } else {
                Ok(None)
            };
        }
        if level.uses_memory() && size <= self.limits().transit_per_connection() / 4 {
            return Ok(None);
        }
        Ok(Some(Box::new(PutSpool::new(Arc::clone(&self.node), id, level, size - data_len)?)))
    }
}

impl BlockManagerWorker {
    pub fn new(node: Arc<Node>, sender: MessageSender) -> Self {
        let transit = sender.config().limits.transit();
        Self {
            node,
            sender,
            pinned: Allowance::new(transit / 4),
            replicating: Allowance::new(transit / 2),
        }
    }

    fn limits(&self) -> &Limits {
        &self.sender.config().limits
    }

    fn is_large(&self, id: &BlockId) -> bool {
        self.node
            .store
            .describe(id)
            .is_some_and(|(_, status)| status.size() > LARGEST_PASSING_BLOCK)
    }

    /// The head of the only record in a well-formed message of `size` bytes that begins with `start`.
    fn sole_record(&self, start: &[u8], size: usize) -> Option<RecordHead> {
        // Anything past the longest head allowed is not worth decoding on the loop.
        let start = &start
            [..start.len().min(self.limits().name_length.saturating_mul(2).saturating_add(24))];
        let mut rest = start;
        let head = RecordHead::decode(&mut rest).ok()?;
        (start.len() - rest.len() + head.data_len == size && self.check_name(&head.id).is_ok())
            .then_some(head)
    }

    fn check_name(&self, id: &BlockId) -> Result<(), Refusal> {
        let limit = self.limits().name_length;
        let is_too_long = id.name().len() > limit && id.name().encode_utf16().count() > limit;
        if is_too_long {
            Err(format!("a block name is over the limit of {limit} characters").into())
        } else {
            Ok(())
        }
    }

    fn parse(&self, body: Bytes) -> Result<Vec<Record>, Refusal> {
        let limit = self.limits().records_per_batch;
        let check = |(position, record): (usize, Result<Record, _>)| match record? {
            _ if position >= limit => {
                Err(format!("a message is over the limit of {limit} records").into())
            }
            record => self.check_name(&record.id).map(|()| record),
        };
        decode_records(body).enumerate().map(check).collect()
    }

    fn admit(&self, records: &[Record], size: usize) -> Result<Option<Share>, Refusal> {
        let replicates = records
            .iter()
            .any(|record| matches!(record.kind, RecordKind::Put(level) if level.replication > 1));
        let share = || {
            self.replicating
                .take(size as u64 + 256)
                .ok_or_else(|| Refusal::busy("too many puts are waiting for their replicas"))
        };
        replicates.then(share).transpose()
    }

    /// Returns the reply to the Gets, if there were any, and the Puts.
    fn run(
        &self,
        records: Vec<Record>,
        message_size: usize,
        dialect: Dialect,
    ) -> Result<(Option<Body>, Vec<StartedPut>), Refusal> {
        let gets = || {
            records.iter().filter(|record| record.kind == RecordKind::Get).map(|record| &record.id)
        };
        let mut reply = gets().next().map(|_| Reply::new(dialect));
        reply::check_size(gets(), &self.node.store, self.limits())?;
        let mut puts = Vec::new();
        for Record { kind, id, data } in records {
            match (kind, &mut reply) {
                (RecordKind::Get, Some(reply)) => {
                    reply.find_and_add(&id, &self.node.store, &self.pinned, self.sender.pool())?;
                }
                (RecordKind::Put(level), reply)
                    if !reply.as_ref().is_some_and(Reply::has_failed) =>
                {
                    let level = level.try_into()?;
                    let content = Content::Bytes(unpinned(data, message_size));
                    puts.push(StartedPut {
                        report: self.node.put(&id, content, level, None, Origin::Peer)?,
                        id,
                        level,
                    });
                }
                _ => {}
            }
        }
        Ok((reply.map(Reply::into_body).transpose()?, puts))
    }

    fn control(&self, body: Bytes, responder: Responder) {
        if body.len() > LARGEST_CONTROL_MESSAGE {
            return responder.answer(Err("a control message is over the limit of 64 KiB".into()));
        }
        match control::decode(body) {
            Ok(NodeCall::Status) => {
                responder.reply(control::encode(&NodeStatus {
                    store: self.node.store.stats(),
                    traffic: self.sender.stats(),
                }));
            }
            Ok(NodeCall::Remove { blocks }) => {
                let (count, reported) = self.node.remove(&blocks);
                reported.then(move |_| responder.reply(control::encode(&count)));
            }
            Err(_) => responder
                .answer(Err("this is a node, not a master, and does not know that request".into())),
        }
    }
}
