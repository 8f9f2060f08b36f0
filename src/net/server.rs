//! Taking the peers' requests to the handler, and its answers back.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use log::{debug, warn};

use super::admission::{Admission, Room, Start, Ticket, Waiting};
use super::command::{Command, Shared};
use super::context::Context;
use super::handler::{Asker, guarded};
use super::pairing::Peers;
use super::route::Route;
use super::session::Fault;
use super::spooler::Spooler;
use super::{Body, ConnectionManagerId, Handler, NetError, Refusal, Request, Responder, Spool};
use crate::printable;
use crate::reactor::Mailbox;
use crate::threads::{EngineValue, catch_panic};
use crate::wire::Envelope;
use crate::wire::link::Frame;

pub(super) struct Server {
    pub admission: Admission,
    context: Rc<Context>,
    shared: Arc<Shared>,
    handler: Option<EngineValue<Arc<dyn Handler>>>,
}

impl Server {
    pub fn new(context: Rc<Context>, shared: Arc<Shared>) -> Self {
        let most_handlers = shared.threads.handlers.most_threads() / 8;
        Self {
            admission: Admission::new(Rc::clone(&context), most_handlers),
            context,
            shared,
            handler: None,
        }
    }

    pub fn set_handler(&mut self, handler: EngineValue<Arc<dyn Handler>>) {
        self.handler = Some(handler);
    }

    pub fn handle_request(
        &mut self,
        peers: &mut Peers,
        peer: Route,
        sender: ConnectionManagerId,
        id: i32,
        body: Bytes,
    ) {
        let (dialect, acks) = peers.way_back_to(peer);
        let Some(room) = self.admission.room_for(peer, acks) else { return };
        let is_on_link = peer.node().is_none();
        let mut request =
            Request { sender, dialect, body, is_crowded: room != Room::Any, is_on_link };
        if room != Room::None
            && let Some(answer) = self.answer_on_loop(&request)
        {
            return self.answer(peers, peer, id, answer);
        }
        request.is_crowded = false;
        if let Err(refusal) = self.admission.enqueue(peer, id, request, room) {
            self.answer(peers, peer, id, Err(refusal));
        }
    }

    /// Starts the requests of `peer` that there is room for.
    pub fn start_waiting(&mut self, peers: &mut Peers, peer: Route) {
        for id in self.admission.poll_working(peer, peers.now()) {
            if let Some(connection) = peers.sending_key(peer).and_then(|key| peers.sending_mut(key))
            {
                connection.send_frame(Frame::Working { id });
            }
        }
        while let Some(start) =
            self.admission.poll_start(peer, peers.way_back_to(peer).1, peers.now())
        {
            match start {
                Start::OnHandler(waiting) => self.run_handler(waiting),
                Start::OnLoop(waiting) => match self.answer_on_loop(&waiting.request) {
                    Some(answer) => self.redeem(peers, waiting.ticket, answer),
                    None => self.admission.pass_to_handler(waiting),
                },
            }
        }
    }

    /// Offers the start of a large request to the handler.
    pub fn open_spool(
        &self,
        start: &[u8],
        size: usize,
    ) -> Result<Option<Spooler<dyn Spool>>, Refusal> {
        let Some(handler) = &self.handler else { return Ok(None) };
        let spool = guarded(|| handler.get().spool(start, size))?;
        Ok(spool.map(|spool| Spooler::new(self.shared.threads.handlers.clone(), spool)))
    }

    pub fn finish_spool(&mut self, peer: Route, id: i32, spooler: Spooler<dyn Spool>, last: Bytes) {
        let ticket = self.admission.issue_ticket(peer, id, 0);
        let responder = self.responder(ticket);
        responder.set_working(true);
        spooler.finish(last, move |spool| match spool {
            Ok(spool) => {
                responder.set_working(false);
                spool.finish(responder);
            }
            Err(cause) => responder.answer(Err(cause.into())),
        });
    }

    pub fn redeem(&mut self, peers: &mut Peers, ticket: Ticket, answer: Result<Body, Refusal>) {
        let Ticket { peer, request_id, .. } = ticket;
        if self.admission.redeem(ticket) {
            self.answer(peers, peer, request_id, answer);
        }
    }

    pub fn answer(
        &mut self,
        peers: &mut Peers,
        peer: Route,
        id: i32,
        answer: Result<Body, Refusal>,
    ) {
        let now = peers.now();
        let connection = match peers.connection_back(peer) {
            Ok(connection) => connection,
            Err(cause) => {
                peer.node().inspect(|node| warn!("cannot dial {node} back: {cause}"));
                return peers.lose_acks(peer);
            }
        };
        let limit = self.context.config.limits.largest_message(connection.is_link());
        let Refusal(mut text) = match answer {
            Ok(body) if body.len() <= limit as u64 => {
                return connection.send_ack(Envelope::ack(self.context.next_id(), id), body, now);
            }
            Ok(body) => NetError::TooLarge { size: body.len(), limit }.into(),
            Err(refusal) => refusal,
        };
        self.context.counters().requests_failed += 1;
        self.context.counters().requests_busy += u64::from(text.starts_with(crate::wire::BUSY));
        let node = connection.peer();
        text.truncate(text.floor_char_boundary(limit));
        let cause = printable(text.lines().next().unwrap_or_default()).to_string();
        if !connection.dialect().has_error_acks() {
            warn!("closing the connections with {node}, as dialect 1.0 has no error ack: {cause}");
            return self.admission.close_once_answered(peer, now);
        }
        debug!("request {id} from {node} failed: {cause}");
        connection.send_ack(Envelope::error_ack(self.context.next_id(), id), text.into(), now);
        // Refusals do not wait for room, so this is their only bound.
        if connection.has_too_many_acks() {
            peers.lose_way_back_to(
                peer,
                Fault::peer("it keeps asking, and does not read the answers"),
            );
        }
    }

    fn answer_on_loop(&self, request: &Request) -> Option<Result<Body, Refusal>> {
        match &self.handler {
            Some(handler) => {
                guarded(|| handler.get().answer_on_loop(request).transpose()).transpose()
            }
            // An empty ack would tell the sender of a put that its block is stored.
            None if !request.body.is_empty() => {
                Some(Err(Refusal::busy("this node does not take requests")))
            }
            None => Some(Ok(Body::default())),
        }
    }

    fn run_handler(&self, Waiting { request, ticket, running }: Waiting) {
        let handler = self.handler.as_ref().map(|handler| Arc::clone(handler.get()));
        let (responder, mailbox) = (self.responder(ticket), Arc::clone(&self.shared.mailbox));
        self.shared.threads.handlers.run(move || {
            // After a panic, dropping the responder has answered.
            let _ = catch_panic(|| handler.map(|handler| handler.handle(request, responder)));
            mailbox.send(Command::Handled(running));
        });
    }

    fn responder(&self, ticket: Ticket) -> Responder {
        Responder::new(Return { ticket, mailbox: Arc::clone(&self.shared.mailbox) })
    }
}

struct Return {
    ticket: Ticket,
    mailbox: Arc<Mailbox<Command>>,
}

impl Asker for Return {
    fn answer(self: Box<Self>, answer: Result<Body, Refusal>) {
        self.mailbox.send(Command::Answer(self.ticket, answer));
    }

    fn say_working(&self, is_working: bool) {
        if self.ticket.peer.node().is_none() {
            self.mailbox.send(Command::Working(
                self.ticket.peer,
                self.ticket.request_id,
                is_working,
            ));
        }
    }
}
