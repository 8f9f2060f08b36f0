//! A test peer that offers the link.

use blockwire::Secret;
use blockwire::wire::link::{self, Frame, Mark};
use blockwire::wire::sasl::{self, SecurityMessage};
use blockwire::wire::tls::{TlsConfig, TlsStream};
use blockwire::wire::{Envelope, Record, encode_records};

use super::answer::require_gots;
use super::block::Block;
use super::case::{Outcome, failed};
use super::framer::Framer;
use super::node::Node;
use super::peer::Peer;

pub struct LinkPeer<'a> {
    pub peer: Peer<'a>,
}

impl<'a> LinkPeer<'a> {
    /// One that has sent nothing yet.
    pub fn stranger(node: &'a Node) -> Outcome<Self> {
        let mut peer = node.stranger()?;
        (peer.sockets.is_link, peer.framer.seals) = (true, true);
        Ok(Self { peer })
    }

    /// One that has logged in without TLS, if the node has a secret.
    pub fn open(node: &'a Node) -> Outcome<Self> {
        let mut this = Self::stranger(node)?;
        if node.secret.is_some() {
            this.say_hello(false)?;
            let (response, expected) = node.respond(&this.token()?, &sasl::fresh_nonce())?;
            let envelope = Envelope::security(this.peer.ids.issue());
            this.peer.write(&this.peer.framer.whole(envelope, &login_step(response)))?;
            expected.check(&this.token()?).map_err(|error| failed("the proof", error))?;
        }
        Ok(this)
    }

    pub fn say_hello(&mut self, encrypts: bool) -> Outcome {
        let (plain, body) = (Framer { seals: false, ..self.peer.framer }, login_step(Vec::new()));
        let mut chunk = plain.whole(Envelope::security(self.peer.ids.issue()), &body);
        let header_len = chunk.len() - body.len();
        link::offer_with_login(&mut chunk[..header_len], encrypts);
        self.peer.write(&chunk)
    }

    fn token(&mut self) -> Outcome<Vec<u8>> {
        let step = self
            .peer
            .wait_for("a step of the login on the link", |peer| peer.sockets.mail.pop())?;
        Ok(SecurityMessage::decode(&step.body)
            .map_err(|error| failed("a login message", error))?
            .token)
    }

    /// Returns whether the node has proved `secret`. If not, it has closed the connection.
    pub fn encrypt(&mut self, secret: Option<&Secret>) -> Outcome<bool> {
        let config = TlsConfig::new(secret.cloned(), None).expect("it reads no file");
        let outbound = &mut self.peer.sockets.outbound;
        // The greeting goes out with the first read.
        outbound.tls = Some(TlsStream::dialler(&config)?);
        outbound.transcript.clear();
        self.peer.sockets.receive(std::time::Instant::now())?;
        self.peer.wait_for("the node's proof, or the connection closed", |peer| {
            let outbound = &peer.sockets.outbound;
            let is_open = outbound.tls.as_ref().is_some_and(TlsStream::is_open);
            (is_open || outbound.closed).then_some(is_open)
        })
    }

    pub fn send_frame(&mut self, frame: Frame) -> Outcome {
        self.peer.write(&frame.encode(self.peer.framer.sender))
    }

    /// The first frame so far of which `pick` makes something.
    pub fn await_frame<T>(
        &mut self,
        expected: &str,
        pick: impl Fn(Frame) -> Option<T>,
    ) -> Outcome<T> {
        self.peer.wait_for(expected, |peer| frames(peer).find_map(&pick))
    }

    /// Sends a request of any size, and waits for its windows.
    pub fn send_long(&mut self, records: &[Record]) -> Outcome<i32> {
        let (request, body) = (self.peer.next_request(), encode_records(records));
        let mut sent = 0;
        for data in body.chunks(256 << 10) {
            sent += data.len();
            if sent > link::INITIAL_WINDOW {
                let allows = |frame| matches!(frame, Frame::Window { id, limit } if id == request.id && limit >= sent);
                self.await_frame("a window for the rest of the request", |frame| {
                    allows(frame).then_some(())
                })?;
            }
            self.peer.write(&self.peer.framer.chunk(request, body.len(), data))?;
        }
        Ok(request.id)
    }

    /// Stores a block of 3 MiB and asks for it. Returns the block, the request's id and the ack's own.
    pub fn begin_long_get(&mut self) -> Outcome<(Block, i32, i32)> {
        let block = Block::new(3 << 20);
        let put = self.send_long(&[block.put()])?;
        require_gots(&self.peer.ack(put)?, [])?;
        let get = self.peer.send(&[block.get()])?;
        let own_id = self.peer.wait_for("the start of the ack", |peer| {
            let mut headers = peer.sockets.outbound.headers().map(|(header, _)| header);
            headers
                .find(|header| header.envelope.ack_id == get && header.chunk_size > 0)
                .map(|header| header.envelope.id)
        })?;
        Ok((block, get, own_id))
    }
}

pub fn frames<'a>(peer: &'a Peer<'_>) -> impl Iterator<Item = Frame> + 'a {
    peer.sockets.outbound.headers().filter_map(|(_, bytes)| match link::mark_of(bytes) {
        Ok(Mark::Frame(frame)) => frame,
        _ => None,
    })
}

fn login_step(token: Vec<u8>) -> blockwire::Bytes {
    SecurityMessage { connection_id: "conform_1_1".into(), token }.encode()
}
