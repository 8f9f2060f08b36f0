//! Serving block messages.

mod answer;
mod reply;
mod spool;

use std::sync::Arc;

use bytes::{Buf, Bytes};
use std::ops::Range;

use self::answer::{Answer, refusal};
use self::reply::{BatchReply, MOST_HELD, WHOLE};
use self::spool::PutSpool;
use super::activity::Operation;
use super::node::{Node, Put, Start};
use super::protocol::{NodeCall, UNKNOWN_CALL, is_most_of, record_body, unpinned};
use super::{BlockPage, Error, PutReport};
use crate::block::{BlockId, StorageLevel};
use crate::budget::{Account, Permit};
use crate::net::{
    Body, Handler, Limits, MessageSender, Promise, Refusal, Request, Responder, Spool,
};
use crate::store::{Content, Found, Origin, StoreError};
use crate::wire::Replica;
use crate::wire::{GetOutputs, GetRange, Record, RecordHead, RecordKind, control, decode_records};

/// A larger put could evict so many blocks that the loop would notice.
const LARGEST_PUT_ON_LOOP: usize = 8 << 20;
/// A block from this size on is copied out of its message only once memory has room for it.
const COPIED_WITH_ROOM_FROM: usize = 16 << 10;
/// A block up to this size is served even while its asker has large ones to read.
const LARGEST_PASSING_BLOCK: u64 = 64 << 10;
/// Parsing JSON takes several times its size.
const LARGEST_CONTROL_MESSAGE: usize = 64 << 10;
/// A page ends once it has this many.
const BLOCKS_PER_PAGE: usize = 4096;

/// The connection manager's callback. What needs neither the disk nor another node is answered on
/// the loop, and the rest on a handler thread.
pub(super) struct BlockManagerWorker {
    node: Arc<Node>,
    sender: MessageSender,
}

/// What a message holds, from a first pass over its records.
#[derive(Default)]
struct Survey {
    records: usize,
    puts: usize,
    is_control: bool,
    replicates: bool,
    /// What deferring all of its Gets would take, and so 0 if it has none.
    cost_of_gets: usize,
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
            RecordKind::Get => self.get_now(&id, &WHOLE, request),
            GetRange::KIND if !request.is_crowded => {
                let GetRange { id, range } = range_asked_in(request)?;
                self.get_now(&id, &range, request)
            }
            RecordKind::Put(level)
                if self.node.member.is_none() && data_len <= LARGEST_PUT_ON_LOOP =>
            {
                let level =
                    StorageLevel::try_from(level).ok().filter(|level| level.replication() == 1)?;
                let data = unpinned(
                    request.body.slice(request.body.len() - data_len..),
                    request.body.len(),
                );
                let put = || self.node.store.put_now(&id, data, level).then(|| Ok(Body::default()));
                self.node.activity.time_if_done(Operation::ServePut, put)
            }
            _ => None,
        }
    }

    fn handle(&self, mut request: Request, responder: Responder) {
        let replica = Replica::leading(&request.body);
        request.body.advance(replica.map_or(0, |_| Replica::LEN));
        let outcome = match self.survey(&request.body) {
            Ok(Survey { is_control: true, .. }) => return self.control(request.body, responder),
            survey => survey.and_then(|survey| self.run(&request, &survey, replica)),
        };
        match outcome {
            Ok((answer, gots)) => answer.send_once_complete(gots, responder),
            Err(refusal) => responder.answer(Err(refusal)),
        }
    }

    fn spool(&self, start: &[u8], size: usize) -> Result<Option<Box<dyn Spool>>, Refusal> {
        let replica = Replica::leading(start);
        let skipped = replica.map_or(0, |_| Replica::LEN);
        let Some(RecordHead { kind: RecordKind::Put(level), id, data_len }) =
            self.sole_record(&start[skipped..], size - skipped)
        else {
            return Ok(None);
        };
        let level = StorageLevel::try_from(level)?;
        let budget = self.sender.budget();
        let fits_whole =
            size <= budget.largest_held_put.min(self.limits().transit_bytes_per_connection / 4);
        // The pool's buffers and the loop are the fast way into memory, while there is room for it.
        if level.uses_memory() && fits_whole && size <= budget.requests.room() {
            return Ok(None);
        }
        let put = Put { id, level, replica, timer: self.node.activity.time(Operation::ServePut) };
        let spool = PutSpool::new(Arc::clone(&self.node), put, size - data_len, data_len);
        Ok(Some(Box::new(spool.map_err(refusal)?)))
    }
}

impl BlockManagerWorker {
    pub fn new(node: Arc<Node>, sender: MessageSender) -> Self {
        Self { node, sender }
    }

    fn limits(&self) -> &Limits {
        &self.sender.config().limits
    }

    fn get_now(
        &self,
        id: &BlockId,
        range: &Range<u64>,
        request: &Request,
    ) -> Option<Result<Body, Refusal>> {
        self.node.activity.time_if_done(Operation::ServeGet, || {
            let found = self.node.store.find_now(id, Origin::Peer).ok()?;
            // For a small block, going to a disk thread and back would cost more than the read.
            if let Some(Found::File(reader)) = &found
                && reader.len() <= LARGEST_PASSING_BLOCK
                && !request.is_crowded
                && *range == WHOLE
                && let Some(bytes) = reader.read_if_cached()
            {
                return Some(Ok(record_body(RecordKind::Got, id, bytes.into())));
            }
            Some(reply::sole(id, range, Ok(found), request.dialect))
        })
    }

    fn is_large(&self, id: &BlockId) -> bool {
        self.node.store.describe(id).is_some_and(|held| held.status.size() > LARGEST_PASSING_BLOCK)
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

    /// Checks every record before any is run. None is kept, since a list of them would be many
    /// times the size of the message.
    fn survey(&self, body: &Bytes) -> Result<Survey, Refusal> {
        let (mut survey, limit) = (Survey::default(), self.limits().records_per_batch);
        for record in decode_records(body.clone()) {
            let Record { kind, id, .. } = record?;
            if survey.records == limit {
                return Err(format!("a message is over the limit of {limit} records").into());
            }
            self.check_name(&id)?;
            match kind {
                RecordKind::Get => survey.cost_of_gets += BatchReply::cost_of(&id),
                RecordKind::Put(level) => {
                    survey.puts += 1;
                    survey.replicates |= level.replication > 1;
                }
                _ => survey.is_control |= survey.records == 0 && kind == control::KIND,
            }
            survey.records += 1;
        }
        Ok(survey)
    }

    /// Returns the answer to the Puts, and the reply to the Gets if there were any.
    fn run(
        &self,
        request @ Request { body, dialect, .. }: &Request,
        survey: &Survey,
        replica: Option<Replica>,
    ) -> Result<(Answer, Option<Body>), Refusal> {
        let _timer = (survey.puts == 0).then(|| self.node.activity.time(Operation::ServeGet));
        let (store, budget) = (&self.node.store, self.sender.budget());
        let records = || decode_records(body.clone()).flatten();
        let mut gets =
            records().filter(|record| record.kind == RecordKind::Get).map(|record| record.id);
        if survey.records == 1
            && let Some(id) = gets.next()
        {
            return Ok((
                Answer::default(),
                Some(reply::sole(&id, &WHOLE, store.find(&id, Origin::Peer), *dialect)?),
            ));
        }
        if let (1, Some(GetRange { id, range })) = (survey.records, range_asked_in(request)) {
            let got = reply::sole(&id, &range, store.find_in_place(&id), *dialect)?;
            return Ok((Answer::default(), Some(got)));
        }
        if let Some(record) = records().next().filter(|record| {
            record.kind == GetOutputs::KIND && survey.records == 1 && request.is_on_link
        }) {
            let wanted = GetOutputs::from_record(&record)
                .ok_or("a request for map outputs is malformed, or names too many blocks")?;
            let most = if budget.answering.is_half_full() { MOST_HELD / 8 } else { MOST_HELD };
            let permit = budget.answering.try_take(most).ok_or_else(|| {
                budget.note_shortage();
                Refusal::busy("too many answers are waiting for their peers")
            })?;
            return Ok((
                Answer::default(),
                Some(reply::of_outputs(store, &wanted, &record.id, permit)?),
            ));
        }
        let deferring =
            admit(&budget.answering, survey.cost_of_gets, "answers are waiting for their peers");
        let deferring = deferring.inspect_err(|_| budget.note_shortage())?;
        let mut reply = deferring.map(|permit| BatchReply::new(store, request, permit));
        if reply.is_some() {
            reply::check_size(gets, store, self.limits())?;
        }
        let waiting = Answer::cost_of(if self.node.member.is_some() { survey.puts } else { 0 });
        let replicating = if survey.replicates { body.len() + waiting } else { 0 };
        let mut answer = Answer::holding([
            admit(&budget.replicating, replicating, "puts are waiting for their replicas")?,
            // A replica must get through while this node's own puts wait for theirs.
            admit(
                &budget.answering,
                waiting.saturating_sub(replicating),
                "puts are waiting for the master",
            )?,
        ]);
        for Record { kind, id, data } in records() {
            match (kind, &mut reply) {
                (RecordKind::Get, Some(reply)) => reply.add(&id)?,
                (RecordKind::Put(level), reply)
                    if !reply.as_ref().is_some_and(BatchReply::has_failed) =>
                {
                    let level = level.try_into()?;
                    let put = Put {
                        id: id.clone(),
                        level,
                        replica,
                        timer: self.node.activity.time(Operation::ServePut),
                    };
                    let report = self.put(put, data, body.len()).map_err(refusal)?;
                    answer.add(id, level, report);
                }
                _ => {}
            }
        }
        Ok((answer, reply.map(BatchReply::into_body).transpose()?))
    }

    fn put(
        &self,
        put: Put,
        data: Bytes,
        message_size: usize,
    ) -> Result<Promise<PutReport, Error>, StoreError> {
        let data = if !put.level.uses_memory() {
            data
        } else if is_most_of(data.len(), message_size) || data.len() < COPIED_WITH_ROOM_FROM {
            unpinned(data, message_size)
        } else {
            let mut writer = self.node.writer_for_peer(&put, data.len())?;
            writer.write(&data).inspect_err(|cause| self.node.activity.note_refusal(cause))?;
            return self.node.finish_streamed(put, writer);
        };
        self.node.put(put, Content::Bytes(data), None, Start::ForPeer)
    }

    fn list(&self, prefix: &str, first: usize) -> BlockPage {
        let mut page = BlockPage { blocks: Vec::new(), next: Some(first) };
        while let Some(number) = page.next.filter(|_| page.blocks.len() < BLOCKS_PER_PAGE) {
            let blocks = self.node.store.list_page(number);
            page.next = blocks.as_ref().map(|_| number + 1);
            page.blocks.extend(
                blocks.into_iter().flatten().filter(|(id, _)| id.name().starts_with(prefix)),
            );
        }
        page
    }

    fn control(&self, body: Bytes, responder: Responder) {
        if body.len() > LARGEST_CONTROL_MESSAGE {
            return responder.answer(Err("a control message is over the limit of 64 KiB".into()));
        }
        match control::decode(body) {
            Ok(NodeCall::Status) => {
                responder.reply(control::encode(&self.node.status(self.sender.stats())));
            }
            Ok(NodeCall::List { prefix, page }) => {
                responder.reply(control::encode(&self.list(&prefix, page)));
            }
            Ok(NodeCall::CatchUp) => {
                let Some(member) = &self.node.member else {
                    return responder.reply(control::encode(&false));
                };
                responder.set_working(true);
                member
                    .catch_up()
                    .then(|outcome| responder.reply(control::encode(&outcome.unwrap_or(false))));
            }
            Ok(NodeCall::Remove { blocks }) => {
                responder.set_working(true);
                let (count, reported) = self.node.remove(&blocks);
                reported.then(move |_| responder.reply(control::encode(&count)));
            }
            Ok(NodeCall::Identify { id }) => {
                responder.reply(control::encode(&(id == self.sender.node_id())));
            }
            Err(_) => responder.answer(Err(UNKNOWN_CALL.into())),
        }
    }
}

fn range_asked_in(request: &Request) -> Option<GetRange> {
    let record = decode_records(request.body.clone()).next()?.ok()?;
    GetRange::from_record(&record).filter(|_| request.is_on_link)
}

fn admit(account: &Account, cost: usize, waiters: &str) -> Result<Option<Permit>, Refusal> {
    let take =
        || account.try_take(cost).ok_or_else(|| Refusal::busy(format_args!("too many {waiters}")));
    (cost > 0).then(take).transpose()
}
