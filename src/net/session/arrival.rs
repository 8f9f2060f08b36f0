//! One message that is arriving: whether it is kept, and where its bytes go.

use std::io::Write;
use std::time::Instant;

use bytes::Bytes;

use super::progress::Progress;
use crate::budget::{Account, Permit};
use crate::buffer::{Buffer, copy_aligned};
use crate::net::body::{PIECE_SIZE, piece_size};
use crate::net::calls::Calls;
use crate::net::command::AckTarget;
use crate::net::context::{Context, MESSAGE_OVERHEAD, Nudge};
use crate::net::identity::Identity;
use crate::net::route::Route;
use crate::net::spooler::Spooler;
use crate::net::{ConnectionManagerId, NetError, Refusal, Spool};
use crate::reactor::Key;
use crate::wire::link::{Frame, INITIAL_WINDOW, WINDOW_UNIT};
use crate::wire::{ChunkHeader, Dialect, Envelope, MAX_MESSAGE_SIZE};

/// What following an unfinished message costs, even while its bytes are being discarded.
pub(in crate::net) const PARTIAL_MESSAGE_OVERHEAD: usize = 640;
/// How much of a large request its handler sees before it chooses whether to spool it.
const PREVIEW_SIZE: usize = 4096;
const LARGEST_LOGIN_STEP: usize = 1024;
/// Less than this at a time is a trickle, not progress.
const STRIDE: usize = 32 << 10;
/// How much may be on its way to one sink. It is above what the kernel lets a connection have in flight.
const WINDOW: usize = 8 << 20;
/// The windows of one connection shrink towards their least so as to stay within this.
const ALL_WINDOWS: usize = 32 << 20;

/// What reading has brought, for the endpoint to act on in order.
pub(in crate::net) enum Arrived {
    FirstHeader(Dialect),
    Login(i32, Bytes),
    /// Any other message of a peer that has not logged in.
    BeforeLogin(Envelope),
    Request(i32, Bytes),
    /// A request's id, its spooler and its last piece.
    SpooledRequest(i32, Spooler<dyn Spool>, Bytes),
    RefusedRequest(i32, Refusal),
    Ack(Envelope, Bytes),
    /// The id of our request, the spooler of its ack, and the last piece.
    SpooledAck(i32, Spooler<dyn Write + Send>, Bytes),
    RefusedAck(i32, NetError),
}

type OpenSpool<'a> = &'a dyn Fn(&[u8], usize) -> Result<Option<Spooler<dyn Spool>>, Refusal>;

/// What the endpoint lends to a connection for one read.
pub(in crate::net) struct Intake<'a> {
    pub now: Instant,
    pub key: Key,
    pub calls: &'a mut Calls,
    pub open_spool: OpenSpool<'a>,
    pub arrived: &'a mut Vec<Arrived>,
}

/// The connection that a message comes on.
pub(super) struct Source<'a> {
    pub context: &'a Context,
    pub from: Identity,
    pub is_logged_in: bool,
    pub route: Route,
    pub is_link: bool,
    /// Its unfinished messages, and its pieces that are queued for spools.
    pub arriving: &'a Account,
    pub spooled: &'a Account,
}

/// An unfinished message that holds memory.
pub(in crate::net) struct Holding {
    pub id: i32,
    pub charge: usize,
    /// What it needs in order to finish.
    pub size: usize,
    pub began: Instant,
    pub last_progress: Instant,
}

pub(super) struct Arrival {
    header: ChunkHeader,
    /// Bytes of the body that are still to come.
    missing: usize,
    /// `None` while the rest is discarded.
    target: Option<(Buffer, Purpose)>,
    began: Instant,
    progress: Progress,
    missing_at_progress: usize,
    /// On a link: how far its sender has been told that it may send, and whether it has been told to stop.
    granted: usize,
    is_stopped: bool,
    missing_when_told: usize,
    charge: Permit,
    _followed: Permit,
}

/// What a buffer is for once it is full.
enum Purpose {
    Login,
    Request,
    /// The start of a large request, which its handler may take as a stream.
    Preview,
    RequestPiece(Spooler<dyn Spool>),
    /// One that the caller has asked for has an offset to align, and is not charged.
    Ack {
        aligned_at: Option<usize>,
    },
    AckPiece(Spooler<dyn Write + Send>),
}

impl Purpose {
    /// `None` if the message is to be discarded.
    fn of(header: ChunkHeader, source: &Source<'_>, intake: &mut Intake<'_>) -> Option<Self> {
        let (envelope, size) = (header.envelope, header.total_size);
        let purpose = if envelope.security {
            Self::Login
        } else if !source.is_logged_in {
            intake.arrived.push(Arrived::BeforeLogin(envelope));
            return None;
        } else if envelope.is_ack() {
            match intake.calls.begin_ack(source.from, envelope)? {
                AckTarget::Caller { aligned_at } => Self::Ack { aligned_at: Some(aligned_at) },
                AckTarget::Budget => Self::Ack { aligned_at: None },
                AckTarget::Sink(spooler) => Self::AckPiece(spooler),
            }
        } else if size > PIECE_SIZE {
            Self::Preview
        } else {
            Self::Request
        };
        purpose.within_limit(header, source, intake)
    }

    /// Refuses the message if it is too large for this purpose.
    fn within_limit(
        self,
        header: ChunkHeader,
        source: &Source<'_>,
        intake: &mut Intake<'_>,
    ) -> Option<Self> {
        let (size, mut limit) =
            (header.total_size, source.context.config.limits.largest_message(source.is_link));
        if self.is_charged() && !matches!(self, Self::Preview) {
            limit = limit.min(source.arriving.limit().saturating_sub(MESSAGE_OVERHEAD));
        }
        let can_be_held = || std::hint::black_box(Vec::<u8>::new()).try_reserve_exact(size).is_ok();
        if matches!(self, Self::Ack { .. })
            && (MAX_MESSAGE_SIZE..=limit).contains(&size)
            && !can_be_held()
        {
            limit = MAX_MESSAGE_SIZE;
        }
        if size <= limit {
            return Some(self);
        }
        let error = NetError::TooLarge { size: size as u64, limit };
        intake.arrived.extend(match self {
            Self::Ack { .. } | Self::AckPiece(_) => {
                Some(Arrived::RefusedAck(header.envelope.ack_id, error))
            }
            _ => source
                .is_logged_in
                .then(|| Arrived::RefusedRequest(header.envelope.id, error.into())),
        });
        None
    }

    fn is_charged(&self) -> bool {
        !matches!(self, Self::Ack { aligned_at: Some(_) } | Self::AckPiece(_))
    }

    /// What has arrived, once `last` has.
    fn finish(self, envelope: Envelope, last: Bytes) -> Arrived {
        match self {
            Self::Login => Arrived::Login(envelope.id, last),
            Self::Request | Self::Preview => Arrived::Request(envelope.id, last),
            Self::RequestPiece(spooler) => Arrived::SpooledRequest(envelope.id, spooler, last),
            Self::Ack { .. } => Arrived::Ack(envelope, last),
            Self::AckPiece(spooler) => Arrived::SpooledAck(envelope.ack_id, spooler, last),
        }
    }
}

/// Takes a small message that has come in one piece, with none of an [`Arrival`]'s bookkeeping.
pub(super) fn take_whole(
    header: ChunkHeader,
    body: &[u8],
    source: &Source<'_>,
    intake: &mut Intake<'_>,
) {
    if let Some(purpose) = Purpose::of(header, source, intake) {
        // A buffer of its own, so that keeping a small message pins nothing larger.
        let body = match purpose {
            Purpose::Ack { aligned_at: Some(offset) } => copy_aligned(body, offset),
            _ => Bytes::copy_from_slice(body),
        };
        intake.arrived.push(purpose.finish(header.envelope, body));
    }
}

impl Arrival {
    pub fn begin(header: ChunkHeader, source: &Source<'_>, intake: &mut Intake<'_>) -> Self {
        let budget = &source.context.budget;
        let mut arrival = Self {
            header,
            missing: header.total_size,
            target: None,
            began: intake.now,
            progress: Progress::new(intake.now, budget),
            missing_at_progress: header.total_size,
            granted: 0,
            is_stopped: false,
            missing_when_told: header.total_size,
            charge: source.arriving.take(0),
            _followed: budget.partial_messages.take(PARTIAL_MESSAGE_OVERHEAD),
        };
        if let Some(purpose) = Purpose::of(header, source, intake) {
            arrival.aim(purpose, source);
        }
        arrival
    }

    pub fn push(
        &mut self,
        mut data: &[u8],
        chunk_left: usize,
        source: &Source<'_>,
        intake: &mut Intake<'_>,
    ) {
        if let Some((buffer, purpose)) = &mut self.target
            && buffer.size() == 0
        {
            *buffer = buffer_for(purpose, data.len() + chunk_left, source.context);
        }
        while !data.is_empty()
            && let Some((buffer, _)) = &mut self.target
        {
            let before = data.len();
            buffer.fill_from(&mut data);
            self.advance(before - data.len(), source, intake);
        }
        self.missing -= data.len();
    }

    /// Room in which up to `wanted` bytes can be read straight from the socket.
    pub fn spare(&mut self, wanted: usize) -> &mut [u8] {
        if let Some((buffer, _)) = &mut self.target {
            buffer.spare(wanted);
        }
        self.charge.resize(self.due_charge());
        self.target.as_mut().map_or(&mut [], |(buffer, _)| buffer.spare(wanted))
    }

    /// `count` bytes have been read into that room.
    pub fn fill_spare(&mut self, count: usize, source: &Source<'_>, intake: &mut Intake<'_>) {
        if let Some((buffer, _)) = &mut self.target {
            buffer.advance(count);
        }
        self.advance(count, source, intake);
    }

    /// The request that this answers, if it is an ack.
    pub fn ack_id(&self) -> Option<i32> {
        self.header.envelope.is_ack().then_some(self.header.envelope.ack_id)
    }

    pub fn is_spooled_request(&self) -> bool {
        matches!(self.target, Some((_, Purpose::RequestPiece(_))))
    }

    /// The bytes that wait for its sink, if it has one.
    pub fn queued_bytes(&self) -> Option<usize> {
        match &self.target {
            Some((_, Purpose::RequestPiece(spooler))) => Some(spooler.queued_bytes()),
            Some((_, Purpose::AckPiece(spooler))) => Some(spooler.queued_bytes()),
            _ => None,
        }
    }

    /// Whether more than any window has gathered, so that only not reading can help.
    pub fn is_ack_sink_behind(&self) -> bool {
        self.ack_id().is_some() && self.queued_bytes() > Some(WINDOW)
    }

    /// What to tell its sender, given how many messages its connection has unfinished.
    pub fn poll_frame(&mut self, unfinished: usize, context: &Context) -> Option<Frame> {
        let (id, size) = (self.header.envelope.id, self.header.total_size);
        let most =
            if self.ack_id().is_some() { WINDOW } else { context.backlog_per_peer() / 4 * 3 };
        let window = (ALL_WINDOWS / unfinished).min(most).max(INITIAL_WINDOW);
        let limit = match (&self.target, self.queued_bytes()) {
            (None, _) => {
                return (!std::mem::replace(&mut self.is_stopped, true))
                    .then_some(Frame::Stop { id });
            }
            (Some((_, Purpose::Preview)), _) => return None,
            (_, Some(queued)) => {
                size.min((size - self.missing - queued + window) / WINDOW_UNIT * WINDOW_UNIT)
            }
            (_, None) => size,
        };
        let is_news = limit >= size.min(self.granted + window / 8) && self.granted < size;
        (is_news && size > INITIAL_WINDOW).then(|| {
            self.granted = limit;
            Frame::Window { id, limit }
        })
    }

    /// What tells the sender of a request that more of it has come. It cannot see past its own socket.
    pub fn poll_working(&mut self) -> Option<Frame> {
        let has_moved =
            std::mem::replace(&mut self.missing_when_told, self.missing) != self.missing;
        (has_moved && self.ack_id().is_none())
            .then_some(Frame::Working { id: self.header.envelope.id })
    }

    pub fn progress_mut(&mut self) -> &mut Progress {
        &mut self.progress
    }

    /// What it should count in the budget.
    pub fn due_charge(&self) -> usize {
        match &self.target {
            Some((buffer, purpose)) if purpose.is_charged() => {
                buffer.committed() + MESSAGE_OVERHEAD
            }
            _ => 0,
        }
    }

    /// A step of a login is never one, since it could not be refused and sent again.
    pub fn holding(&self) -> Option<Holding> {
        let (buffer, purpose) = self.target.as_ref().filter(|(_, purpose)| purpose.is_charged())?;
        let is_login = matches!(purpose, Purpose::Login) && buffer.size() <= LARGEST_LOGIN_STEP;
        (!is_login).then(|| Holding {
            id: self.header.envelope.id,
            charge: self.charge.bytes(),
            size: buffer.size(),
            began: self.began,
            last_progress: self.progress.at,
        })
    }

    /// Frees what has come, and discards the rest.
    pub fn discard(&mut self) {
        self.target = None;
        self.charge.resize(0);
    }

    /// Discards the message, and returns how to have it sent again.
    pub fn refuse_as_busy(&mut self, peer: ConnectionManagerId, cause: &str) -> Option<Arrived> {
        let envelope = self.header.envelope;
        self.discard();
        (!envelope.security).then(|| match self.ack_id() {
            Some(id) => Arrived::RefusedAck(
                id,
                NetError::Busy { peer, text: "its answer found no room here".into() },
            ),
            None => Arrived::RefusedRequest(envelope.id, Refusal::busy(cause)),
        })
    }

    fn aim(&mut self, purpose: Purpose, source: &Source<'_>) {
        let size = match purpose {
            // Nothing is passed on unchecked, so each chunk is a piece, whose size is not known yet.
            Purpose::Preview | Purpose::RequestPiece(_) | Purpose::AckPiece(_)
                if source.is_link =>
            {
                0
            }
            Purpose::Preview => PREVIEW_SIZE,
            Purpose::RequestPiece(_) => {
                self.missing.min(piece_size(&source.context.budget.requests))
            }
            Purpose::AckPiece(_) => self.missing.min(PIECE_SIZE),
            _ => self.header.total_size,
        };
        self.target = Some((buffer_for(&purpose, size, source.context), purpose));
    }

    /// `count` more bytes are in the buffer.
    fn advance(&mut self, count: usize, source: &Source<'_>, intake: &mut Intake<'_>) {
        self.missing -= count;
        if self.missing_at_progress - self.missing >= STRIDE {
            self.progress = Progress::new(intake.now, &source.context.budget);
            self.missing_at_progress = self.missing;
        }
        if let Some(id) = self.ack_id()
            && self.target.is_some()
            && !self.header.envelope.security
        {
            intake.calls.note_progress(id, intake.now);
        }
        if let Some((full, purpose)) = self.target.take_if(|(buffer, _)| buffer.missing() == 0) {
            self.pass_on(full.freeze(), purpose, source, intake);
        }
        self.charge.resize(self.due_charge());
    }

    fn pass_on(
        &mut self,
        bytes: Bytes,
        purpose: Purpose,
        source: &Source<'_>,
        intake: &mut Intake<'_>,
    ) {
        let envelope = self.header.envelope;
        let refuse = |refusal| Arrived::RefusedRequest(envelope.id, refusal);
        let bytes = match purpose {
            Purpose::RequestPiece(_) => queued(bytes, Some(source.spooled), source),
            Purpose::AckPiece(_) => queued(bytes, None, source),
            _ => bytes,
        };
        let pushed = match &purpose {
            Purpose::Preview => {
                return match (intake.open_spool)(
                    &bytes[..bytes.len().min(PREVIEW_SIZE)],
                    self.header.total_size,
                ) {
                    Ok(Some(spooler)) => {
                        self.pass_on(bytes, Purpose::RequestPiece(spooler), source, intake);
                    }
                    Ok(None) => self.keep_whole(&bytes, source, intake),
                    Err(refusal) => intake.arrived.push(refuse(refusal)),
                };
            }
            Purpose::RequestPiece(spooler) if self.missing > 0 => {
                spooler.push(bytes).map_err(|cause| refuse(cause.into()))
            }
            Purpose::AckPiece(spooler) if self.missing > 0 => {
                spooler.push(bytes).map_err(|cause| {
                    Arrived::RefusedAck(envelope.ack_id, NetError::Sink(cause.into()))
                })
            }
            _ => return intake.arrived.push(purpose.finish(envelope, bytes)),
        };
        match pushed {
            Ok(()) => self.aim(purpose, source),
            Err(refused) => intake.arrived.push(refused),
        }
    }

    fn keep_whole(&mut self, mut preview: &[u8], source: &Source<'_>, intake: &mut Intake<'_>) {
        if let Some(purpose) = Purpose::Request.within_limit(self.header, source, intake) {
            self.aim(purpose, source);
        }
        if let Some((buffer, _)) = &mut self.target {
            buffer.fill_from(&mut preview);
        }
    }
}

fn buffer_for(purpose: &Purpose, size: usize, context: &Context) -> Buffer {
    if let Purpose::Ack { aligned_at: Some(offset) } = *purpose {
        return context.pool.take_aligned(size, offset);
    }
    // A reused buffer is resident before it is filled, which the budget cannot always afford.
    context.pool.take(size, !(purpose.is_charged() && context.budget.requests.is_half_full()))
}

/// A piece that counts in `account` until it has been written, and then has reading go on.
fn queued(bytes: Bytes, account: Option<&Account>, source: &Source<'_>) -> Bytes {
    struct Queued(Bytes, Nudge, Route);

    impl AsRef<[u8]> for Queued {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    impl Drop for Queued {
        fn drop(&mut self) {
            // The loop must find the permit gone when it looks.
            self.0 = Bytes::new();
            self.1(self.2);
        }
    }

    let bytes = match account {
        Some(account) => account.take(bytes.len() + MESSAGE_OVERHEAD).attach_to(bytes),
        None => bytes,
    };
    Bytes::from_owner(Queued(bytes, source.context.nudge.clone(), source.route))
}
