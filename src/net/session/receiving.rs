//! The direction of a connection that we read: one peer's requests and acks.

use std::fmt::Display;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use log::warn;

use super::arrival::{Arrival, Arrived, Holding, Intake, Source, take_whole};
use super::fault::Fault;
use super::liveness::PING_EVERY;
use super::login::ServerLogin;
use super::progress::STALL_UNDER_SHORTAGE;
use crate::budget::Account;
use crate::net::context::Context;
use crate::net::identity::Identity;
use crate::net::route::Route;
use crate::reactor::{Link, later};
use crate::wire::link::Frame;
use crate::wire::sasl::{SaslError, Secret, Step};
use crate::wire::tls::{self, TlsError};
use crate::wire::{Checks, ChunkHeader, FrameError, Piece, Position, Reassembler};

/// From this size on, a chunk is read straight into its body.
const LARGE_CHUNK: usize = 16 << 10;
/// Among large chunks, this much is read past each: the next header, and little that needs copying.
const LOOKAHEAD: usize = 512;
/// A peer that sends data first has no secret, and learns of its mistake when we close.
const TIME_AFTER_EARLY_DATA: Duration = Duration::from_secs(1);

pub(in crate::net) struct ReceivingConnection {
    context: Rc<Context>,
    link: Link,
    is_dialled: bool,
    /// Known from the first header on.
    identity: Option<Identity>,
    login: ServerLogin,
    is_secured: bool,
    messages: Reassembler<Arrival>,
    /// The frames of the last read, for the other direction to act on.
    frames: Vec<Frame>,
    /// Its unfinished messages, and its pieces that are queued for spools.
    arriving: Account,
    spooled: Account,
    /// The latest ack whose sink was found to be behind.
    lagging_ack: Option<i32>,
    expects_large: bool,
    is_paused: bool,
    last_progress: Instant,
    log_in_by: Instant,
    /// When to look for spooled requests that stand still. Their spools may hold much memory.
    check_spools_at: Option<Instant>,
    /// When to tell the peer which of its requests are moving.
    tell_at: Option<Instant>,
    /// Set once acks for this peer were lost. Closing this connection is how it finds out.
    close_at: Option<Instant>,
}

impl ReceivingConnection {
    pub fn accepted(context: Rc<Context>, link: Link, now: Instant) -> Self {
        let Context { config, budget, held, .. } = &*context;
        let share = config.limits.transit_bytes_per_connection.min(budget.requests.limit());
        Self {
            link,
            is_dialled: false,
            frames: Vec::new(),
            identity: None,
            login: ServerLogin::new(
                config.secret.is_some() || context.encryptor.is_required_with(link.from.ip()),
            ),
            is_secured: false,
            messages: Reassembler::new(config.limits.partial_messages_per_connection)
                .with_checks(if config.knows_links { Checks::All } else { Checks::None }),
            arriving: budget.requests.subaccount(share),
            spooled: held.subaccount(context.backlog_per_peer()),
            lagging_ack: None,
            expects_large: false,
            is_paused: false,
            last_progress: now,
            log_in_by: later(now, config.login_timeout),
            check_spools_at: None,
            tell_at: None,
            close_at: None,

            context,
        }
    }

    /// The way back on a connection that we have dialled, with an offer.
    pub fn on_dialled(context: Rc<Context>, link: Link, now: Instant) -> Self {
        let login = ServerLogin::new(context.config.secret.is_some());
        Self { is_dialled: true, login, ..Self::accepted(context, link, now) }
    }

    pub fn is_link(&self) -> bool {
        self.messages.is_link() && self.context.config.knows_links
    }

    /// Our login on this link has proved the peer too.
    pub fn handle_proof(&mut self) {
        self.login = ServerLogin::Done;
    }

    pub fn handle_secured(&mut self) {
        (self.login, self.is_secured) = (ServerLogin::Done, true);
    }

    /// Whether its peer is to go on with TLS, or not at all.
    pub fn needs_tls(&self) -> bool {
        let is_due = || {
            self.can_go_on_with_tls()
                || self.context.encryptor.is_required_with(self.link.from.ip())
        };
        !self.is_dialled && !self.is_secured && is_due()
    }

    pub fn can_go_on_with_tls(&self) -> bool {
        self.messages.offers_encryption() && self.is_link() && self.context.encryptor.is_possible()
    }

    pub fn drain_frames(&mut self) -> impl Iterator<Item = Frame> {
        self.frames.drain(..)
    }

    pub fn poll_frames(&mut self, send: impl FnMut(Frame)) {
        let unfinished = self.unfinished();
        if unfinished > 0 && self.is_logged_in() {
            let poll = |arrival: &mut Arrival| arrival.poll_frame(unfinished, &self.context);
            self.messages.values_mut().filter_map(poll).for_each(send);
        }
    }

    pub fn poll_working(&mut self, now: Instant, send: impl FnMut(Frame)) {
        if self.tell_at.take_if(|at| *at <= now).is_some() {
            self.messages.values_mut().filter_map(Arrival::poll_working).for_each(send);
        }
    }

    /// The requests whose acks wait for our own sinks.
    pub fn waiting_acks(&self) -> impl Iterator<Item = i32> {
        let waiting = self.messages.iter().filter(|(_, arrival)| arrival.queued_bytes() > Some(0));
        waiting.filter_map(|(_, arrival)| arrival.ack_id())
    }

    pub fn link(&self) -> Link {
        self.link
    }

    pub fn identity(&self) -> Option<Identity> {
        self.identity
    }

    pub fn is_logged_in(&self) -> bool {
        !matches!(self.login, ServerLogin::Open { .. })
    }

    pub fn is_challenged(&self) -> bool {
        matches!(self.login, ServerLogin::Open { nonce: Some(_), .. })
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Whether reading should wait for a spool or the sink of an ack.
    pub fn is_sink_behind(&self) -> bool {
        let is_scarce = || self.context.held.used() > self.context.budget.per_peer;
        let ack = self.lagging_ack.and_then(|id| self.messages.get(id));
        self.spooled.is_full()
            || (self.spooled.used() > 0 && is_scarce())
            || ack.is_some_and(Arrival::is_ack_sink_behind)
    }

    pub fn has_stalled(&self, now: Instant) -> bool {
        self.stall_deadline().is_some_and(|deadline| deadline <= now)
    }

    pub fn arriving(&self) -> &Account {
        &self.arriving
    }

    pub fn unfinished(&self) -> usize {
        self.messages.iter().len()
    }

    pub fn holdings(&self) -> impl Iterator<Item = Holding> {
        self.messages.iter().filter_map(|(_, arrival)| arrival.holding())
    }

    /// What its unfinished messages should count in the budget.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn audit(&self) -> usize {
        self.messages.iter().map(|(_, arrival)| arrival.due_charge()).sum()
    }

    /// The time of a pause is ours, and does not count against the peer.
    pub fn set_paused(&mut self, is_paused: bool, now: Instant) {
        (self.is_paused, self.last_progress) = (is_paused, now);
        self.check_spools_at = self.check_spools_at.map(|_| now + STALL_UNDER_SHORTAGE);
    }

    pub fn close_at(&mut self, when: Instant) {
        self.close_at.get_or_insert(when);
    }

    pub fn poll_read_room(&mut self) -> (&mut [u8], usize) {
        if let ServerLogin::Open { bytes_left, .. } = self.login {
            return (&mut [], bytes_left);
        }
        match self.messages.current_chunk() {
            _ if !self.expects_large => (&mut [], usize::MAX),
            None => (&mut [], LOOKAHEAD),
            Some((id, left)) => {
                match self.messages.get_mut(id).map(|arrival| arrival.spare(left)) {
                    None | Some([]) => (&mut [], usize::MAX),
                    Some(room) if room.len() < left => (room, 0),
                    Some(room) => (room, LOOKAHEAD),
                }
            }
        }
    }

    pub fn handle_received(
        &mut self,
        direct: usize,
        mut input: &[u8],
        mut intake: Intake<'_>,
    ) -> Result<(), Fault> {
        self.context.counters().bytes_received += (direct + input.len()) as u64;
        self.last_progress = intake.now;
        let (is_logged_in, was_link, scratch_len) =
            (self.is_logged_in(), self.is_link(), input.len());
        let Self {
            context,
            link,
            is_dialled,
            identity,
            login,
            messages,
            arriving,
            spooled,
            frames,
            ..
        } = self;
        let (key, is_dialled, is_secured) = (intake.key, *is_dialled, self.is_secured);
        let source = |from: Identity, is_link| {
            let route = if is_link && !is_dialled { Route::Link(key) } else { from.peer.into() };
            Source { context, from, is_logged_in, route, is_link, arriving, spooled }
        };
        let identify = |header: ChunkHeader| {
            let Context { config, .. } = &**context;
            if is_dialled {
                return Identity::of_dialled(link.to.into(), header.sender);
            }
            Identity::new(
                link.from,
                header.sender,
                &config.trusted_networks,
                config.secret.is_some(),
            )
        };
        let blame = |error| match error {
            FrameError::NotThisProtocol(_) if is_dialled && !was_link => Fault::another_protocol(),
            FrameError::NotThisProtocol(bytes)
                if matches!(bytes[..], [first, 3, ..] if tls::is_first_byte(first))
                    && !was_link =>
            {
                Fault::peer(TlsError::Unwanted)
            }
            error => Fault::peer(error),
        };
        let mut note = |id, arrival: &Arrival, now: Instant| {
            if arrival.is_ack_sink_behind() {
                self.lagging_ack = Some(id);
            } else if arrival.is_spooled_request() {
                self.check_spools_at.get_or_insert(now + STALL_UNDER_SHORTAGE);
            }
        };

        if let (1.., Some(from), Some((id, _))) = (direct, *identity, messages.current_chunk()) {
            let take = |id, arrival: &mut Arrival| {
                arrival.fill_spare(direct, &source(from, was_link), &mut intake);
                note(id, arrival, intake.now);
            };
            messages
                .receive_in_place(|arrival| &arrival.spare(direct)[..direct], take)
                .map_err(blame)?;
            context.counters().messages_received += u64::from(messages.get(id).is_none());
        }
        let mut take = |piece: Piece<'_>, position: Position, arrival: &mut Option<Arrival>| {
            let (header, is_link) = (piece.header, position.is_link && context.config.knows_links);
            let from = *identity.get_or_insert_with(|| {
                intake.arrived.extend(
                    (!is_link && !is_dialled && !is_secured)
                        .then_some(Arrived::FirstHeader(header.dialect)),
                );
                identify(header)
            });
            if piece.offset == 0 {
                // An echo of our own request is no link.
                if is_dialled
                    && !(is_link && (header.envelope.is_ack() || header.envelope.security))
                {
                    return Err(Fault::another_protocol());
                }
                if is_secured && !is_link {
                    return Err(Fault::peer("it sent a chunk with no checksum inside TLS"));
                }
                check_start(piece, from, login)?;
                if piece.is_last() && piece.data.len() <= LARGE_CHUNK {
                    take_whole(header, piece.data, &source(from, is_link), &mut intake);
                } else {
                    *arrival = Some(Arrival::begin(header, &source(from, is_link), &mut intake));
                }
            }
            if let Some(arrival) = arrival {
                arrival.push(piece.data, position.chunk_left, &source(from, is_link), &mut intake);
                note(header.envelope.id, arrival, intake.now);
            }
            context.counters().messages_received += u64::from(piece.is_last());
            Ok(piece.data.len() + position.chunk_left >= LARGE_CHUNK)
        };
        let is_heeded = |frame: &Frame| match frame {
            Frame::Encrypt => is_dialled,
            // What is encrypted has to be read.
            Frame::Unread => is_logged_in && !is_dialled && !is_secured,
            _ => is_logged_in,
        };
        let mut take_frame = |frame| frames.extend(Some(frame).filter(is_heeded));
        while let Some(is_large) =
            messages.receive_on_link(&mut input, &mut take_frame, &mut take).map_err(blame)?
        {
            self.expects_large = is_large?;
        }
        if identity.is_none() && messages.is_link() && context.config.knows_links {
            *identity = messages.first_header().map(identify);
        }
        for frame in frames.iter().filter(|_| is_dialled) {
            if let Frame::Working { id } = *frame
                && intake.calls.peer_of(id) == Some(link.to.into())
            {
                intake.calls.note_progress(id, intake.now);
            }
        }
        if !is_dialled && is_logged_in && self.unfinished() > 0 && self.is_link() {
            self.tell_at.get_or_insert(intake.now + PING_EVERY);
        }
        if let ServerLogin::Open { bytes_left, .. } = &mut self.login {
            *bytes_left -= scratch_len;
            if *bytes_left == 0 {
                return Err(Fault::peer(
                    "it sent too much without logging in: it needs the secret",
                ));
            }
        }
        Ok(())
    }

    /// Takes a step of the peer's login, and returns the token to answer with, if there is one.
    pub fn handle_token(
        &mut self,
        secret: &Secret,
        step: Step,
        token: &[u8],
    ) -> Result<Option<Vec<u8>>, SaslError> {
        self.login.handle_token(secret, step, token, &self.context.nonce_prefix)
    }

    /// Has the connection closed soon, and logs why, once.
    pub fn turn_away(&mut self, why: impl Display, now: Instant) {
        if let Some(Identity { peer, .. }) = self.identity
            && now + TIME_AFTER_EARLY_DATA < self.log_in_by
        {
            warn!("dropping messages from {peer}, {why}");
            self.log_in_by = now + TIME_AFTER_EARLY_DATA;
        }
    }

    pub fn refuse_as_busy(&mut self, id: i32, cause: &str, arrived: &mut Vec<Arrived>) {
        if let Some((from, arrival)) = self.identity.zip(self.messages.get_mut(id)) {
            arrived.extend(arrival.refuse_as_busy(from.peer, cause));
        }
    }

    pub fn retain_acks(&mut self, is_open: impl Fn(i32) -> bool) {
        let is_unwanted = |arrival: &&mut Arrival| arrival.ack_id().is_some_and(|id| !is_open(id));
        self.messages.values_mut().filter(is_unwanted).for_each(Arrival::discard);
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        let log_in_by = (!self.is_logged_in()).then_some(self.log_in_by);
        let check_spools_at = if self.is_paused { None } else { self.check_spools_at };
        [self.close_at, self.tell_at, self.stall_deadline(), log_in_by, check_spools_at]
            .into_iter()
            .flatten()
            .min()
    }

    /// `owes_us` says that we wait for something from this peer.
    pub fn handle_deadline(
        &mut self,
        owes_us: bool,
        now: Instant,
        arrived: &mut Vec<Arrived>,
    ) -> Result<(), Fault> {
        let Context { config, budget, .. } = &*self.context;
        if self.close_at.is_some() {
            return Err(Fault::Ours("our answers could not be sent"));
        } else if self.has_stalled(now) {
            return Err(Fault::stalled(config.stall_timeout));
        }
        if !self.is_logged_in() && self.log_in_by <= now {
            // A peer logs in only once it has our ack ready, however long that takes.
            if !owes_us {
                return Err(Fault::Peer(io::Error::new(
                    io::ErrorKind::TimedOut,
                    "it did not log in in time",
                )));
            }
            self.log_in_by = later(now, config.login_timeout.max(Duration::from_millis(10)));
        }
        if let Some(from) = self.identity
            && self.check_spools_at.take_if(|at| *at <= now).is_some()
        {
            for arrival in self.messages.values_mut().filter(|arrival| arrival.is_spooled_request())
            {
                if arrival.progress_mut().must_give_way(now, budget)
                    && arrival.queued_bytes() == Some(0)
                {
                    arrived.extend(arrival.refuse_as_busy(
                        from.peer,
                        "the request stood still while memory was short",
                    ));
                } else {
                    self.check_spools_at = Some(now + STALL_UNDER_SHORTAGE / 4);
                }
            }
        }
        Ok(())
    }

    /// Present while the peer has begun something that it has yet to finish.
    fn stall_deadline(&self) -> Option<Instant> {
        let is_due = (self.identity.is_none() || !self.messages.is_idle()) && !self.is_paused;
        is_due.then(|| later(self.last_progress, self.context.config.stall_timeout))
    }
}

/// Checks the first piece of a message against what the connection has said before.
fn check_start(
    Piece { header, .. }: Piece<'_>,
    from: Identity,
    login: &mut ServerLogin,
) -> Result<(), Fault> {
    if from.claimed != header.sender {
        return Err(Fault::peer(format!(
            "its headers named {}, and now name {}",
            from.claimed, header.sender
        )));
    }
    if let ServerLogin::NotRequired { has_tried } = login
        && header.envelope.security
        && std::mem::replace(has_tried, true)
    {
        return Err(Fault::peer("it keeps logging in, but this node has no secret"));
    }
    Ok(())
}
