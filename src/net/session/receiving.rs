//! A connection that a peer dialled. It carries that peer's requests and acks.

use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use log::warn;

use super::arrival::{Arrival, Arrived, Holding, Intake, Source, take_whole};
use super::fault::Fault;
use super::login::ServerLogin;
use super::progress::{Progress, STALL_UNDER_SHORTAGE};
use crate::budget::{Account, Permit};
use crate::net::context::Context;
use crate::net::identity::Identity;
use crate::reactor::{Link, later};
use crate::wire::sasl::{SaslError, Secret, Step};
use crate::wire::{Piece, Reassembler};

/// From this size on, a chunk is read straight into its body.
const LARGE_CHUNK: usize = 16 << 10;
/// Among large chunks, this much is read past each: the next header, and little that needs copying.
const LOOKAHEAD: usize = 512;
/// A peer that sends data first has no secret, and learns of its mistake when we close.
const TIME_AFTER_EARLY_DATA: Duration = Duration::from_secs(1);

pub(in crate::net) struct ReceivingConnection {
    context: Rc<Context>,
    link: Link,
    /// Known from the first header on.
    identity: Option<Identity>,
    login: ServerLogin,
    messages: Reassembler<Arrival>,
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
    /// Set once acks for this peer were lost. Closing this connection is how it finds out.
    close_at: Option<Instant>,
    _overhead: Permit,
}

impl ReceivingConnection {
    pub fn new(context: Rc<Context>, link: Link, overhead: Permit, now: Instant) -> Self {
        let Context { config, budget, held, .. } = &*context;
        let share = config.limits.transit_bytes_per_connection.min(budget.requests.limit());
        Self {
            link,
            identity: None,
            login: ServerLogin::new(config.secret.is_some()),
            messages: Reassembler::new(config.limits.partial_messages_per_connection),
            arriving: budget.requests.subaccount(share),
            spooled: held.subaccount(context.backlog_per_peer()),
            lagging_ack: None,
            expects_large: false,
            is_paused: false,
            last_progress: now,
            log_in_by: later(now, config.login_timeout),
            check_spools_at: None,
            close_at: None,
            _overhead: overhead,
            context,
        }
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
        let (is_logged_in, scratch_len) = (self.is_logged_in(), input.len());
        let Self { context, link, identity, login, messages, arriving, spooled, .. } = self;
        let source = |from| Source { context, from, is_logged_in, arriving, spooled };
        let mut note = |id, arrival: &Arrival, now: Instant| {
            if arrival.is_ack_sink_behind() {
                self.lagging_ack = Some(id);
            } else if arrival.is_spooled_request() {
                self.check_spools_at.get_or_insert(now + STALL_UNDER_SHORTAGE);
            }
        };

        if let (1.., Some(from), Some((id, _))) = (direct, *identity, messages.current_chunk()) {
            if let Some(arrival) = messages.get_mut(id) {
                arrival.fill_spare(direct, &source(from), &mut intake);
                note(id, arrival, intake.now);
            }
            messages.skip(direct);
            context.counters().messages_received += u64::from(messages.get(id).is_none());
        }
        let mut take = |piece: Piece<'_>, arrival: &mut Option<Arrival>| {
            let header = piece.header;
            let from = *identity.get_or_insert_with(|| {
                intake.arrived.push(Arrived::FirstHeader(header.dialect));
                let Context { config, .. } = &**context;
                Identity::new(
                    link.from,
                    header.sender,
                    &config.trusted_networks,
                    config.secret.is_some(),
                )
            });
            if piece.offset == 0 {
                check_start(piece, from, login)?;
                if piece.is_last() && piece.data.len() <= LARGE_CHUNK {
                    take_whole(header, piece.data, &source(from), &mut intake);
                } else {
                    *arrival = Some(Arrival::begin(header, &source(from), &mut intake));
                }
            }
            if let Some(arrival) = arrival {
                arrival.push(piece.data, &source(from), &mut intake);
                note(header.envelope.id, arrival, intake.now);
            }
            context.counters().messages_received += u64::from(piece.is_last());
            Ok(piece.data.len())
        };
        while let Some(taken) = messages.receive(&mut input, &mut take).map_err(Fault::peer)? {
            let left = messages.current_chunk().map_or(0, |(_, left)| left);
            self.expects_large = taken? + left >= LARGE_CHUNK;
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

    pub fn handle_data_before_login(&mut self, now: Instant) {
        if let Some(Identity { peer, .. }) = self.identity
            && now + TIME_AFTER_EARLY_DATA < self.log_in_by
        {
            warn!("dropping messages from {peer}, which has not logged in: it needs the secret");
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
        [self.close_at, self.stall_deadline(), log_in_by, check_spools_at]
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
                if Progress::must_give_way(arrival.progress_mut(), now, budget) {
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
