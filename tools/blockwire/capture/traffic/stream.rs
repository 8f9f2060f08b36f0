//! Turning one direction's bytes and gaps into the messages that are whole.

use std::mem;
use std::net::SocketAddr;

use blockwire::wire::{ChunkHeader, FrameError, Reassembler, tls};

use super::hunt::{Hunt, Identity};
use super::loss::Loss;
use super::reassembler::Event;
use super::service::{Calls, ServiceStream};
use super::{BodyReader, Kept, Losses, Message, Nanos, Stash};

/// A message that lost a chunk never finishes, so past this many, all are given up.
const MAX_UNFINISHED: usize = 1 << 15;

/// Where all streams put what they find.
pub struct Harvest {
    pub stash: Stash,
    pub messages: Vec<Message>,
    pub losses: Losses,
    pub calls: Calls,
}

pub struct Stream {
    from: SocketAddr,
    to: SocketAddr,
    /// The port at which its sender says that it listens, and the same of the opposite direction.
    claimed_port: Option<u16>,
    pub opposite_port: Option<u16>,
    verdict: Verdict,
    /// Known only from a header that no loss came before.
    identity: Option<Identity>,
    /// It outlives a gap: a message with no chunk in the gap still adds up, and the others never do.
    unfinished: Reassembler<Box<Unfinished>>,
    /// Present while the place of the next header is unknown.
    hunt: Option<Hunt>,
    /// When the header that is being read began.
    header_time: Option<Nanos>,
    /// Whether it has shown the shuffle service's protocol, and its reader while the place of the next frame is known.
    is_of_service: bool,
    service: Option<Box<ServiceStream>>,
    loss: Loss,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Unknown,
    Ours,
    Foreign,
}

struct Unfinished {
    started: Nanos,
    reader: BodyReader,
    body: Option<Box<Kept>>,
}

impl Stream {
    pub fn new(from: SocketAddr, to: SocketAddr, joined_late: bool) -> Self {
        let mut loss = Loss::default();
        loss.joined_late = joined_late;
        Self {
            from,
            to,
            claimed_port: None,
            opposite_port: None,
            verdict: Verdict::Unknown,
            identity: None,
            unfinished: Reassembler::new(MAX_UNFINISHED),
            hunt: joined_late.then(|| Hunt::new(None)),
            header_time: None,
            is_of_service: false,
            service: None,
            loss,
        }
    }

    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    pub fn claimed_port(&self) -> Option<u16> {
        self.claimed_port
    }

    /// The bytes that wait for a candidate header to be borne out.
    pub fn held_bytes(&self) -> usize {
        self.hunt.as_ref().map_or(0, Hunt::held_bytes)
    }

    pub fn handle(&mut self, event: Event, harvest: &mut Harvest) {
        match event {
            _ if self.verdict == Verdict::Foreign || self.loss.encryption.is_some() => {}
            Event::Bytes(data, time) => self.read(data, time, harvest),
            Event::Missing(count) => {
                self.loss.missing += count;
                self.loss.gaps += 1;
                self.pass_gap(count, harvest);
            }
            Event::Snapped(count) => {
                self.loss.snapped += count;
                self.pass_gap(count, harvest);
            }
        }
    }

    /// Stops waiting for more evidence about a candidate header.
    pub fn decide(&mut self, harvest: &mut Harvest) {
        if let Some(identity) = self.hunt.as_mut().and_then(Hunt::decide) {
            self.resume(identity, harvest);
        }
    }

    pub fn finish(mut self, harvest: &mut Harvest) {
        self.decide(harvest);
        self.loss.ends_mid_message = self.hunt.is_none()
            && (self.unfinished.current_chunk().is_some() || self.header_time.is_some());
        self.loss.ends_mid_message |= self
            .service
            .as_ref()
            .is_some_and(|service| service.is_mid_frame() && !service.is_encrypted);
        self.end_hunt();
        self.give_up_unfinished();
        if self.verdict == Verdict::Ours {
            harvest.losses.add(self.from, self.to, self.loss);
        }
    }

    fn read(&mut self, mut data: &[u8], time: Nanos, harvest: &mut Harvest) {
        let may_be_service =
            self.service.is_none() && (self.is_of_service || self.verdict == Verdict::Unknown);
        if may_be_service && harvest.calls.is_start(data, self.to) {
            self.end_hunt();
            self.service = Some(Box::new(ServiceStream::new(self.from, self.to)));
        }
        if self.is_of_service || self.service.is_some() {
            return self.read_service(data, time, harvest);
        }
        // A short snap length may leave no header whole, and this still tells whose traffic it is.
        if self.verdict == Verdict::Unknown && data.starts_with(&ChunkHeader::MAGIC) {
            self.verdict = Verdict::Ours;
        }
        if self.turns_to_tls(data) {
            self.verdict = Verdict::Ours;
            self.loss.encryption = Some(": `blockwire serve --record` shows what is inside");
            return;
        }
        if self.hunt.is_none()
            && let Err(error) = self.deframe(&mut data, time, harvest)
        {
            self.reject(error);
        }
        if let Some(identity) = self.hunt.as_mut().and_then(|hunt| hunt.push(data, time)) {
            self.resume(identity, harvest);
        }
    }

    fn read_service(&mut self, data: &[u8], time: Nanos, harvest: &mut Harvest) {
        let Some(service) = &mut self.service else {
            return self.loss.skipped += data.len() as u64;
        };
        service.is_confirmed |= self.is_of_service;
        let outcome = service.read(data, time, &mut harvest.calls, &mut harvest.messages);
        self.is_of_service = service.is_confirmed;
        self.loss.encryption = service.is_encrypted.then_some(" from its login on");
        self.verdict = match outcome {
            _ if self.is_of_service => Verdict::Ours,
            Ok(()) => Verdict::Unknown,
            Err(_) => Verdict::Foreign,
        };
        if let Err(error) = outcome {
            self.loss.malformed.get_or_insert(error.to_string());
            self.service = None;
        }
    }

    /// A link may begin with TLS, whose greeting names our protocol, or turn to it after an offer.
    fn turns_to_tls(&self, data: &[u8]) -> bool {
        let is_ours =
            || self.unfinished.is_link() || memchr::memmem::find(data, tls::ALPN).is_some();
        matches!(*data, [first, 3, ..] if tls::is_first_byte(first))
            && self.hunt.is_none()
            && self.unfinished.is_idle()
            && is_ours()
    }

    fn deframe(
        &mut self,
        data: &mut &[u8],
        time: Nanos,
        harvest: &mut Harvest,
    ) -> Result<(), FrameError> {
        while !data.is_empty() {
            let started = *self.header_time.get_or_insert(time);
            let taken = self.unfinished.receive(data, |piece, message| {
                if piece.offset == 0 {
                    let reader = BodyReader::new(piece.header.envelope);
                    let body = harvest.stash.open(&piece.header, self.to);
                    *message = Some(Box::new(Unfinished { started, reader, body }));
                }
                // A message that a gap has damaged is no longer kept.
                if let Some(message) = message {
                    message.feed(piece.data);
                }
                (piece.header, message.take_if(|_| piece.is_last()))
            })?;
            // A link's frame ends where its header does, and gives no piece.
            self.header_time.take_if(|_| taken.is_some() || self.unfinished.is_between_chunks());
            let Some((mut header, whole)) = taken else { continue };
            self.claimed_port = Some(header.sender.port());
            self.verdict = Verdict::Ours;
            if self.identity.is_none() && self.loss == Loss::default() {
                self.identity = Some((header.dialect, header.sender));
            }
            let Some(whole) = whole else { continue };
            let (content, mut receiver) = (whole.reader.finish(), self.to);
            // On a link, answers go back to the dialler's socket, from a port that may be forwarded.
            if self.unfinished.is_link() && (header.envelope.is_ack() || content.answers_a_login())
            {
                header.sender.set_port(self.from.port());
                receiver.set_port(self.opposite_port.unwrap_or(receiver.port()));
            }
            harvest.messages.push(Message {
                number: 0,
                header,
                source: self.from.ip(),
                receiver,
                started: whole.started.min(time),
                finished: time,
                content,
                offers_tls: self.unfinished.offers_encryption(),
                is_of_service: false,
                body: whole.body,
            });
        }
        Ok(())
    }

    fn pass_gap(&mut self, count: u64, harvest: &mut Harvest) {
        self.service.take_if(|service| !service.pass_gap(count, &mut harvest.calls));
        if self.is_of_service {
            return;
        }
        self.decide(harvest);
        let mut left_of_chunk = 0;
        if let Some((id, left)) = self.unfinished.current_chunk() {
            if self.unfinished.remove(id).is_some() || self.header_time.take().is_some() {
                self.loss.count_incomplete(id);
            }
            self.unfinished.skip(count.try_into().unwrap_or(usize::MAX));
            left_of_chunk = left as u64;
        }
        self.header_time = None;
        if count > left_of_chunk {
            self.start_hunt();
        }
    }

    fn reject(&mut self, error: FrameError) {
        match error {
            FrameError::NotThisProtocol(_)
                if self.verdict == Verdict::Unknown && self.loss == Loss::default() =>
            {
                self.verdict = Verdict::Foreign;
                return;
            }
            FrameError::TooManyPartial(_) => self.give_up_unfinished(),
            FrameError::SizeChanged { id, .. } | FrameError::Overrun { id, .. } => {
                self.unfinished.remove(id);
                self.loss.count_incomplete(id);
            }
            _ => {}
        }
        self.loss.malformed.get_or_insert(error.to_string());
        self.start_hunt();
    }

    fn start_hunt(&mut self) {
        self.end_hunt();
        self.unfinished.drop_torn_header();
        self.header_time = None;
        self.hunt = Some(Hunt::new(self.identity));
    }

    fn end_hunt(&mut self) -> Option<Hunt> {
        self.hunt.take().inspect(|hunt| self.loss.skipped += hunt.skipped() as u64)
    }

    fn resume(&mut self, (dialect, _): Identity, harvest: &mut Harvest) {
        let Some(hunt) = self.end_hunt() else { return };
        if self.unfinished.dialect().is_some_and(|before| before != dialect) {
            self.give_up_unfinished();
        }
        let mut packets = hunt.packets();
        while let Some((mut data, time)) = packets.next() {
            if let Err(error) = self.deframe(&mut data, time, harvest) {
                // Hunting through these bytes again could take quadratic time.
                let rest: usize = packets.map(|(data, _)| data.len()).sum();
                self.loss.skipped += (data.len() + rest) as u64;
                return self.reject(error);
            }
        }
    }

    fn give_up_unfinished(&mut self) {
        for (id, _) in mem::replace(&mut self.unfinished, Reassembler::new(MAX_UNFINISHED)).iter() {
            self.loss.count_incomplete(id);
        }
    }
}

impl Unfinished {
    fn feed(&mut self, data: &[u8]) {
        self.reader.feed(data);
        if let Some(body) = &mut self.body {
            body.append(data);
        }
    }
}
