//! A socket's two directions. Spark's protocol uses one of them, and a link uses both.

use std::rc::Rc;
use std::time::Instant;

use super::arrival::{Arrived, Intake};
use super::fault::Fault;
use super::liveness::{Due, Liveness};
use super::receiving::ReceivingConnection;
use super::sending::{Expiry, SendingConnection};
use crate::budget::Permit;
use crate::buffer::SendQueue;
use crate::net::context::Context;
use crate::net::route::Route;
use crate::reactor::{Key, Link, Session};
use crate::wire::Dialect;
use crate::wire::link::Frame;

pub(in crate::net) struct Connection {
    context: Rc<Context>,
    is_dialled: bool,
    /// An accepted connection gets this half when we take its offer of a link.
    sending: Option<SendingConnection>,
    /// A dialled connection gets this half when its peer writes back.
    receiving: Option<ReceivingConnection>,
    /// Present on a link, and on a connection to a peer that has lately been silent on one.
    liveness: Option<Liveness>,
    _overhead: Permit,
}

impl Connection {
    pub fn dialled(
        context: Rc<Context>,
        link: Link,
        dialect: Dialect,
        overhead: Permit,
        now: Instant,
    ) -> Self {
        let sending = Some(SendingConnection::dialled(Rc::clone(&context), link, dialect, now));
        Self {
            context,
            is_dialled: true,
            sending,
            receiving: None,
            liveness: None,
            _overhead: overhead,
        }
    }

    pub fn accepted(context: Rc<Context>, link: Link, overhead: Permit, now: Instant) -> Self {
        let receiving = Some(ReceivingConnection::accepted(Rc::clone(&context), link, now));
        Self {
            context,
            is_dialled: false,
            sending: None,
            receiving,
            liveness: None,
            _overhead: overhead,
        }
    }

    pub fn is_dialled(&self) -> bool {
        self.is_dialled
    }

    pub fn sending(&self) -> Option<&SendingConnection> {
        self.sending.as_ref()
    }

    pub fn sending_mut(&mut self) -> Option<&mut SendingConnection> {
        self.sending.as_mut()
    }

    pub fn receiving(&self) -> Option<&ReceivingConnection> {
        self.receiving.as_ref()
    }

    pub fn receiving_mut(&mut self) -> Option<&mut ReceivingConnection> {
        self.receiving.as_mut()
    }

    pub fn heard_at(&self) -> Option<Instant> {
        self.liveness.as_ref()?.heard_at()
    }

    /// The peer that this connection, which has `key`, is with.
    pub fn route(&self, key: Key) -> Option<Route> {
        match &self.sending {
            Some(sending) if self.is_dialled => Some(sending.peer().into()),
            Some(_) => Some(Route::Link(key)),
            None => Some(self.receiving.as_ref()?.identity()?.peer.into()),
        }
    }

    /// With `is_expected`, a peer that stays silent is given up as soon as on a link.
    pub fn offer_link(&mut self, is_expected: bool, now: Instant) {
        if let Some(sending) = &mut self.sending {
            sending.offer_link();
            let timeout = self.context.config.silence_timeout;
            self.liveness = is_expected.then(|| Liveness::of_dialler(timeout, now));
        }
    }

    pub fn withdraw_offer(&mut self) {
        self.sending.iter_mut().for_each(SendingConnection::withdraw_offer);
        self.liveness = None;
    }

    pub fn handle_secured(&mut self, now: Instant) {
        if let (true, Some(sending)) = (self.is_dialled, &mut self.sending) {
            sending.handle_secured(now);
            self.liveness = Some(Liveness::of_dialler(self.context.config.silence_timeout, now));
            let back =
                || ReceivingConnection::on_dialled(Rc::clone(&self.context), sending.link(), now);
            self.receiving.get_or_insert_with(back);
        }
        self.receiving.iter_mut().for_each(ReceivingConnection::handle_secured);
    }

    pub fn handle_received(
        &mut self,
        direct: usize,
        input: &[u8],
        intake: Intake<'_>,
    ) -> Result<(), Fault> {
        let now = intake.now;
        let receiving = match (&mut self.receiving, &self.sending) {
            (Some(receiving), _) => receiving,
            (none, Some(sending)) if sending.has_offered() => none.insert(
                ReceivingConnection::on_dialled(Rc::clone(&self.context), sending.link(), now),
            ),
            _ => return Err(Fault::another_protocol()),
        };
        let outcome = receiving.handle_received(direct, input, intake);
        match (receiving.identity(), &mut self.sending) {
            (Some(from), none @ None) if receiving.is_link() => {
                let context = Rc::clone(&self.context);
                *none =
                    Some(SendingConnection::on_accepted(context, receiving.link(), from.peer, now));
                self.liveness = Some(Liveness::of_acceptor(now));
            }
            (Some(_), Some(sending)) if !sending.is_link() && receiving.is_link() => {
                sending.handle_offer_taken(now);
                self.liveness =
                    Some(Liveness::of_dialler(self.context.config.silence_timeout, now));
            }
            _ => {}
        }
        // A stranger gets no sign of life.
        if let Some(liveness) = &mut self.liveness
            && (self.is_dialled || receiving.is_logged_in())
        {
            liveness.note_heard(now);
        }
        if let Some(sending) = &mut self.sending {
            receiving.drain_frames().for_each(|frame| sending.handle_frame(frame, now));
        }
        outcome
    }

    /// Returns the long requests that have moved.
    pub fn handle_sent(
        &mut self,
        bytes: usize,
        is_blocked: bool,
        now: Instant,
    ) -> impl Iterator<Item = i32> {
        if let Some(liveness) = &mut self.liveness {
            liveness.note_sent(now);
        }
        self.sending.iter_mut().flat_map(move |sending| sending.handle_sent(bytes, is_blocked, now))
    }

    /// Grants the windows that sinks have made room for, and stops the messages that nobody wants.
    /// `owes_us` says that we wait for something from this peer.
    pub fn update_link(&mut self, owes_us: bool, now: Instant) {
        if let (Some(sending), Some(receiving)) = (&mut self.sending, &mut self.receiving) {
            receiving.poll_frames(|frame| sending.send_frame(frame));
        }
        if let Some(liveness) = &mut self.liveness {
            liveness.set_waiting(owes_us, now);
        }
    }

    pub fn handle_deadline(
        &mut self,
        owes_us: bool,
        now: Instant,
        arrived: &mut Vec<Arrived>,
    ) -> Result<(), Expiry> {
        let is_paused = self.is_paused();
        if let Some(receiving) = &mut self.receiving {
            receiving.handle_deadline(owes_us, now, arrived).map_err(Expiry::Fault)?;
        }
        let Some(sending) = &mut self.sending else { return Ok(()) };
        if let Some(receiving) = &mut self.receiving {
            receiving.poll_working(now, |frame| sending.send_frame(frame));
        }
        match self.liveness.as_mut().and_then(|liveness| liveness.handle_deadline(is_paused, now)) {
            Some(Due::Silent(limit)) => return Err(Expiry::Fault(Fault::Silent(limit))),
            // Whatever waits to be written will do as well.
            Some(Due::Ping) if !sending.wants_to_write() => sending.send_frame(Frame::Ping),
            _ => {}
        }
        sending.handle_deadline(now)
    }

    /// Frees the requests and acks of the calls that are no longer open.
    pub fn retain_calls(&mut self, is_open: impl Fn(i32) -> bool) {
        self.sending.iter_mut().for_each(|sending| sending.retain_requests(&is_open));
        self.receiving.iter_mut().for_each(|receiving| receiving.retain_acks(&is_open));
    }

    /// Frees the buffers that a burst left behind.
    pub fn trim(&mut self) {
        self.sending.iter_mut().for_each(SendingConnection::trim);
    }

    fn is_paused(&self) -> bool {
        self.receiving.as_ref().is_some_and(ReceivingConnection::is_paused)
    }
}

impl Session for Connection {
    /// One that only sends is read too, which is how its end is noticed.
    fn wants_to_read(&self) -> bool {
        !self.is_paused()
    }

    fn wants_to_write(&self) -> bool {
        self.sending.as_ref().is_some_and(SendingConnection::wants_to_write)
    }

    fn poll_read_room(&mut self) -> (&mut [u8], usize) {
        // A peer's first words may be all that it gets before its login.
        self.receiving.as_mut().map_or((&mut [], 1024), ReceivingConnection::poll_read_room)
    }

    fn poll_transmit(&mut self) -> Option<&mut SendQueue> {
        self.sending.as_mut()?.poll_transmit()
    }

    fn poll_deadline(&self) -> Option<Instant> {
        let sending = self.sending.as_ref().and_then(SendingConnection::poll_deadline);
        let receiving = self.receiving.as_ref().and_then(ReceivingConnection::poll_deadline);
        let liveness =
            self.liveness.as_ref().and_then(|liveness| liveness.poll_deadline(self.is_paused()));
        [sending, receiving, liveness].into_iter().flatten().min()
    }
}
