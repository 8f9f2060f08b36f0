//! The messages that are arriving on one connection: which are kept, and where their bytes go.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::Map;
use super::peer::Identity;
use super::requests::Pending;
use super::writing::MESSAGE_OVERHEAD;
use crate::buffer::{Buffer, BufferPool};
use crate::net::body::PIECE_SIZE;
use crate::net::handler::guarded;
use crate::net::sink::Sink;
use crate::net::{Handler, Limits, NetError, Refusal};
use crate::wire::{ChunkHeader, Envelope, Piece};

/// How much of a large request its handler sees before it chooses whether to spool it.
const PREVIEW_SIZE: usize = 4096;

const LARGEST_LOGIN_STEP: usize = 1024;
/// Less than this at a time is a trickle, not progress.
const STRIDE: usize = 32 << 10;

/// An unfinished request that holds memory.
pub(super) struct Holding {
    pub id: i32,
    pub charge: usize,
    pub size: usize,
    pub began: Instant,
    pub last_stride: Instant,
}

/// What reading has brought, for the endpoint to act on in order.
pub(super) enum Arrived {
    FirstHeader(ChunkHeader),
    Message(Envelope, Bytes),
    RefusedRequest(i32, Refusal),
    /// An ack whose body is being discarded.
    RefusedAck(Envelope, NetError),
    SpoolOpened(Envelope, Sink),
    SpoolPiece {
        id: i32,
        data: Bytes,
        is_last: bool,
    },
}

/// What the endpoint lends to a connection for one read.
pub(super) struct Intake<'a> {
    pub now: Instant,
    pub limits: &'a Limits,
    pub pool: &'a Arc<BufferPool>,
    /// Whether the transit budget can afford reused buffers, which are resident before they are filled.
    pub is_roomy: bool,
    pub is_logged_in: bool,
    pub handler: Option<&'a dyn Handler>,
    pub pending: &'a mut Map<i32, Pending>,
    pub arrived: &'a mut Vec<Arrived>,
}

#[derive(Default)]
pub(super) struct Arrivals {
    by_id: BTreeMap<i32, Arrival>,
    /// The sum of every [`Arrival::charge`].
    charge: usize,
}

struct Arrival {
    header: ChunkHeader,
    /// Bytes of the body that are still to come.
    missing: usize,
    /// `None` while the rest is discarded.
    target: Option<(Use, Buffer)>,
    began: Instant,
    /// When it last came a [`STRIDE`] further, and what was missing then.
    last_stride: (Instant, usize),
}

/// What a buffer is for once it is full.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    WholeBody,
    Preview,
    SpoolPiece,
}

impl Arrival {
    /// Acks are free: we asked for them, and each has a request that the caller accounts for.
    fn charge(&self) -> usize {
        let target = self.target.as_ref().filter(|_| !self.header.envelope.is_ack());
        target.map_or(0, |(_, buffer)| buffer.committed() + MESSAGE_OVERHEAD)
    }

    fn begin(header: ChunkHeader, from: Identity, intake: &mut Intake<'_>) -> Self {
        let (missing, began) = (header.total_size, intake.now);
        let mut arrival =
            Self { header, missing, target: None, began, last_stride: (began, missing) };
        let envelope = header.envelope;
        let size = header.total_size;
        let limit = intake.limits.largest_message();
        let is_awaited = || {
            intake.pending.get(&envelope.ack_id).is_some_and(|asked| from.speaks_for(asked.peer))
        };
        if size > limit || (envelope.is_ack() && !(intake.is_logged_in && is_awaited())) {
            arrival.refuse(NetError::TooLarge { size: size as u64, limit }, intake);
        } else if size > PIECE_SIZE && !envelope.is_ack() {
            arrival.aim(Use::Preview, PREVIEW_SIZE, intake);
        } else if size > PIECE_SIZE
            && !envelope.error
            && !envelope.security
            && let Some(sink) =
                intake.pending.get_mut(&envelope.ack_id).and_then(|asked| asked.sink.take())
        {
            intake.arrived.push(Arrived::SpoolOpened(envelope, Sink::Ack(sink)));
            arrival.aim(Use::SpoolPiece, PIECE_SIZE, intake);
        } else {
            arrival.keep_whole(intake);
        }
        arrival
    }

    fn refuse(&mut self, error: NetError, intake: &mut Intake<'_>) {
        let envelope = self.header.envelope;
        intake.arrived.push(if envelope.is_ack() {
            Arrived::RefusedAck(envelope, error)
        } else {
            Arrived::RefusedRequest(envelope.id, error.into())
        });
    }

    fn keep_whole(&mut self, intake: &mut Intake<'_>) {
        let size = self.header.total_size;
        let limit = intake.limits.transit_per_connection().saturating_sub(MESSAGE_OVERHEAD);
        if size > limit && !self.header.envelope.is_ack() {
            self.refuse(NetError::TooLarge { size: size as u64, limit }, intake);
        } else {
            self.aim(Use::WholeBody, size, intake);
        }
    }

    fn aim(&mut self, purpose: Use, size: usize, intake: &mut Intake<'_>) {
        self.target = Some((
            purpose,
            intake.pool.take(size, intake.is_roomy || self.header.envelope.is_ack()),
        ));
    }

    fn push(&mut self, mut data: &[u8], intake: &mut Intake<'_>) {
        while !data.is_empty()
            && let Some((_, buffer)) = &mut self.target
        {
            let before = data.len();
            buffer.fill_from(&mut data);
            self.advance(before - data.len(), intake);
        }
        self.missing -= data.len();
    }

    /// `count` more bytes are in the buffer.
    fn advance(&mut self, count: usize, intake: &mut Intake<'_>) {
        self.missing -= count;
        if self.last_stride.1 - self.missing >= STRIDE {
            self.last_stride = (intake.now, self.missing);
        }
        let envelope = self.header.envelope;
        match self.target.take_if(|(_, buffer)| buffer.missing() == 0) {
            None => {}
            Some((Use::WholeBody, buffer)) => {
                intake.arrived.push(Arrived::Message(envelope, buffer.freeze()));
            }
            Some((Use::Preview, buffer)) => self.choose_use(buffer, intake),
            Some((Use::SpoolPiece, buffer)) => self.pass_to_spool(buffer, intake),
        }
    }

    fn choose_use(&mut self, preview: Buffer, intake: &mut Intake<'_>) {
        let (id, size) = (self.header.envelope.id, self.header.total_size);
        let handler = intake.handler.filter(|_| intake.is_logged_in);
        match handler.map_or(Ok(None), |handler| guarded(|| handler.spool(preview.as_ref(), size)))
        {
            Ok(Some(spool)) => {
                intake
                    .arrived
                    .push(Arrived::SpoolOpened(self.header.envelope, Sink::Request(spool)));
                self.pass_to_spool(preview, intake);
            }
            Ok(None) => {
                self.keep_whole(intake);
                if let Some((_, buffer)) = &mut self.target {
                    buffer.fill_from(&mut preview.as_ref());
                }
            }
            Err(refusal) => intake.arrived.push(Arrived::RefusedRequest(id, refusal)),
        }
    }

    fn pass_to_spool(&mut self, full: Buffer, intake: &mut Intake<'_>) {
        let (id, is_last) = (self.header.envelope.id, self.missing == 0);
        intake.arrived.push(Arrived::SpoolPiece { id, data: full.freeze(), is_last });
        if !is_last {
            self.aim(Use::SpoolPiece, self.missing.min(PIECE_SIZE), intake);
        }
    }
}

impl Arrivals {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    /// The bytes that these messages count against the transit budget.
    pub fn charge(&self) -> usize {
        self.charge
    }

    pub fn push(&mut self, piece: Piece<'_>, from: Identity, intake: &mut Intake<'_>) {
        let Piece { header, offset, data } = piece;
        if offset == 0
            && piece.is_last()
            && data.len() <= intake.limits.largest_message().min(PREVIEW_SIZE * 4)
        {
            // A buffer of its own, so that keeping a small message pins nothing larger.
            return intake
                .arrived
                .push(Arrived::Message(header.envelope, Bytes::copy_from_slice(data)));
        }
        if offset == 0 {
            let arrival = Arrival::begin(header, from, intake);
            self.charge += arrival.charge();
            self.by_id.insert(header.envelope.id, arrival);
        }
        self.update(header.envelope.id, |arrival| {
            arrival.push(data, intake);
            note_ack_progress(arrival, from, intake);
        });
    }

    /// Room in which up to `wanted` bytes of message `id` can be read straight from the socket.
    pub fn spare(&mut self, id: i32, wanted: usize) -> &mut [u8] {
        self.update(id, |arrival| {
            arrival.target.as_mut().map(|(_, buffer)| buffer.spare(wanted).len())
        });
        let target = self.by_id.get_mut(&id).and_then(|arrival| arrival.target.as_mut());
        target.map_or(&mut [], |(_, buffer)| buffer.spare(wanted))
    }

    /// `count` bytes have been read into that room.
    pub fn advance(&mut self, id: i32, count: usize, from: Identity, intake: &mut Intake<'_>) {
        self.update(id, |arrival| {
            if let Some((_, buffer)) = &mut arrival.target {
                buffer.advance(count);
            }
            arrival.advance(count, intake);
            note_ack_progress(arrival, from, intake);
        });
    }

    /// A step of a login is never among them, since it could not be refused and sent again.
    pub fn holdings(&self) -> impl Iterator<Item = Holding> {
        let is_login = |header: ChunkHeader| {
            header.envelope.security && header.total_size <= LARGEST_LOGIN_STEP
        };
        self.by_id
            .iter()
            .filter(move |(_, arrival)| arrival.charge() > 0 && !is_login(arrival.header))
            .map(|(&id, arrival)| Holding {
                id,
                charge: arrival.charge(),
                size: arrival.header.total_size,
                began: arrival.began,
                last_stride: arrival.last_stride.0,
            })
    }

    /// Frees what has come of a message, and discards the rest.
    pub fn discard(&mut self, id: i32) {
        self.update(id, |arrival| arrival.target = None);
    }

    pub fn discard_acks(&mut self, mut unwanted: impl FnMut(i32) -> bool) {
        let acks = self.by_id.values_mut().filter(|arrival| arrival.header.envelope.is_ack());
        acks.filter(|ack| unwanted(ack.header.envelope.ack_id)).for_each(|ack| ack.target = None);
    }

    /// Forgets an ack that its sender will never finish.
    pub fn abandon(&mut self, id: i32) {
        self.by_id.remove(&id);
    }

    /// Keeps the charge in step with `change`, and forgets the message once it has all come.
    fn update<T>(&mut self, id: i32, change: impl FnOnce(&mut Arrival) -> T) {
        let Some(arrival) = self.by_id.get_mut(&id) else { return };
        self.charge -= arrival.charge();
        change(arrival);
        self.charge += arrival.charge();
        if arrival.missing == 0 {
            self.by_id.remove(&id);
        }
    }
}

fn note_ack_progress(arrival: &Arrival, from: Identity, intake: &mut Intake<'_>) {
    let pending = intake.pending.get_mut(&arrival.header.envelope.ack_id);
    if let Some(pending) =
        pending.filter(|pending| arrival.target.is_some() && from.speaks_for(pending.peer))
    {
        pending.ack_has_begun = true;
        pending.note_progress(intake.now);
    }
}
