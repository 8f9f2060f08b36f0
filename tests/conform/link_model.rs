//! The model's side of a link.

use std::collections::HashMap;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::TcpStream;

use anyhow::{Result, bail, ensure};
use blockwire::wire::link::{self, Frame, INITIAL_WINDOW, Mark};
use blockwire::wire::sasl::{self, SecurityMessage};
use blockwire::wire::tls::{self, TlsConfig, TlsStream};
use blockwire::wire::{
    ChunkHeader, Envelope, Filler, GetRange, MessageIds, Record, RecordKind, decode_records,
    encode_records,
};
use blockwire::{Bytes, Dialect};

use crate::faults::Fault;
use crate::model::Model;

pub struct LinkSession<'a> {
    model: &'a Model,
    socket: TcpStream,
    tls: Option<TlsStream>,
    is_logged_in: bool,
    ids: MessageIds,
    requests: HashMap<i32, Vec<u8>>,
    acks: Vec<Ack>,
}

struct Ack {
    envelope: Envelope,
    body: Bytes,
    sent: usize,
    limit: usize,
}

/// Whether the connection begins with an offer or with TLS.
pub fn is_link(model: &Model, socket: &TcpStream) -> bool {
    let mut header = [0; 45];
    let is_marked = matches!(socket.peek(&mut header), Ok(45))
        && header[31] == 0
        && !matches!(link::mark_of(&header), Ok(Mark::None));
    model.dialect == Dialect::V1_1
        && (is_marked
            || tls::is_first_byte(header[0])
            || (model.has(Fault::TakesAnyFlagForAnOffer) && header[25] != 0))
}

impl<'a> LinkSession<'a> {
    pub fn serve(model: &'a Model, socket: TcpStream) -> Result<()> {
        let (is_logged_in, ids) = (
            model.secret.is_none() || model.has(Fault::ServesStrangersOnALink),
            MessageIds::after(1),
        );
        let mut this = Self {
            model,
            socket,
            tls: None,
            is_logged_in,
            ids,
            requests: HashMap::new(),
            acks: Vec::new(),
        };
        let mut first = [0];
        if this.socket.peek(&mut first)? == 1 && tls::is_first_byte(first[0]) {
            this.encrypt()?;
        }
        loop {
            this.take_chunk()?;
            this.send_acks()?;
        }
    }

    fn encrypt(&mut self) -> Result<()> {
        let secret =
            self.model.secret.clone().filter(|_| !self.model.has(Fault::TlsWithoutTheSecret));
        self.tls
            .insert(TlsStream::acceptor(&TlsConfig::new(secret, None)?, &[])?)
            .open(&mut self.socket)?;
        self.is_logged_in = true;
        Ok(())
    }

    fn take_chunk(&mut self) -> Result<()> {
        let (model, mut bytes) = (self.model, [0; 45]);
        self.read_exact(&mut bytes)?;
        let Some(header) = ChunkHeader::decode(&bytes, None)? else { bail!("only IPv4") };
        let mut data = vec![0; header.chunk_size];
        self.read_exact(&mut data)?;
        let (id, is_login) = (header.envelope.id, header.envelope.security || bytes[26] & 0xf == 1);
        match link::mark_of(&bytes) {
            Ok(Mark::Frame(frame)) => return self.take_frame(frame),
            Ok(Mark::LoginOffer { encrypts: true }) => {
                self.send_frame(Frame::Encrypt)?;
                return if model.has(Fault::StaysPlainAfterEncrypt) {
                    Ok(())
                } else {
                    self.encrypt()
                };
            }
            Ok(Mark::Sealed(due)) => {
                ensure!(due == crc32fast::hash(&data) || model.has(Fault::TrustsBodies));
            }
            mark => ensure!(mark.is_ok() || model.has(Fault::TrustsHeaders)),
        }
        if is_login {
            return self.take_login_step(SecurityMessage::decode(&data)?);
        }
        let body = self.requests.entry(id).or_default();
        let is_first = body.is_empty();
        body.extend(data);
        if body.len() == header.total_size && self.is_logged_in {
            let body = self.requests.remove(&id).unwrap_or_default();
            let answer = self.run(body.into());
            let envelope =
                Envelope { error: answer.is_err(), ..Envelope::ack(self.ids.issue(), id) };
            let limit = if model.has(Fault::IgnoresWindows) { usize::MAX } else { INITIAL_WINDOW };
            self.acks.push(Ack { envelope, body: answer.unwrap_or_default(), sent: 0, limit });
        } else if is_first && self.is_logged_in && !model.has(Fault::GrantsNoWindow) {
            self.send_frame(Frame::Window { id, limit: header.total_size })?;
            if !model.has(Fault::NeverSaysWorking) {
                self.send_frame(Frame::Working { id })?;
            }
        }
        Ok(())
    }

    fn take_frame(&mut self, frame: Option<Frame>) -> Result<()> {
        match frame {
            Some(Frame::Ping) if !self.model.has(Fault::IgnoresPings) => {
                self.send_frame(Frame::Ping)?;
            }
            Some(Frame::Window { id, limit }) => self
                .acks
                .iter_mut()
                .filter(|ack| ack.envelope.id == id)
                .for_each(|ack| ack.limit = limit),
            Some(Frame::Stop { id }) if !self.model.has(Fault::IgnoresStop) => {
                self.acks.retain(|ack| ack.envelope.id != id);
                self.send_frame(Frame::Reset { id })?;
            }
            Some(Frame::Length { .. }) => ensure!(!self.model.has(Fault::RefusesLongMessages)),
            None => ensure!(!self.model.has(Fault::RefusesUnknownFrames)),
            _ => {}
        }
        Ok(())
    }

    fn take_login_step(&mut self, step: SecurityMessage) -> Result<()> {
        let Some(secret) = &self.model.secret else { bail!("no secret") };
        let token = if step.token.is_empty() {
            sasl::challenge("nonce")
        } else {
            sasl::verify(secret, "nonce", &step.token)?
        };
        self.is_logged_in |= !step.token.is_empty();
        let body = SecurityMessage { token, ..step }.encode();
        self.send_chunk(Envelope::security(1), body.len(), &body)
    }

    fn run(&self, body: Bytes) -> Result<Bytes> {
        let first = decode_records(body.clone()).next().transpose()?;
        if let Some(GetRange { id, range }) = first.as_ref().and_then(GetRange::from_record) {
            let got = decode_records(self.model.run(encode_records([&Record::get(id.clone())]))?)
                .next()
                .transpose()?;
            let data = got.map(|got| got.data).unwrap_or_default();
            let end = (range.end as usize
                + usize::from(self.model.has(Fault::RangeIncludesItsEnd)))
            .min(data.len());
            return Ok(encode_records([&Record::got(
                id,
                data.slice(end.min(range.start as usize)..end),
            )]));
        }
        let mut ack = Vec::new();
        for got in decode_records(self.model.run(body)?).flatten() {
            let filler =
                |len| Record { kind: Filler::KIND, id: got.id.clone(), data: vec![0; len].into() };
            let end_with =
                |len| ack.len() + encode_records([&filler(len), &got]).len() - got.data.len();
            if got.kind == RecordKind::Got
                && got.data.len() >= 16 << 10
                && !self.model.has(Fault::NoFillers)
            {
                let len = end_with(0).wrapping_neg() % 64;
                ack.extend(encode_records([&filler(len)]));
            }
            ack.extend(encode_records([&got]));
        }
        Ok(ack.into())
    }

    fn send_acks(&mut self) -> Result<()> {
        for mut ack in std::mem::take(&mut self.acks) {
            let end = ack.limit.min(ack.body.len());
            while ack.sent < end || ack.body.is_empty() {
                let data = &ack.body[ack.sent..end.min(ack.sent + link::LARGEST_CHUNK)];
                self.send_chunk(ack.envelope, ack.body.len(), data)?;
                ack.sent += data.len();
                if data.is_empty() {
                    break;
                }
            }
            self.acks.extend((ack.sent < ack.body.len()).then_some(ack));
        }
        Ok(())
    }

    fn send_chunk(&mut self, envelope: Envelope, total_size: usize, data: &[u8]) -> Result<()> {
        let (mut chunk, sender) = (Vec::new(), self.model.address);
        ChunkHeader {
            dialect: Dialect::V1_1,
            envelope,
            total_size,
            chunk_size: data.len(),
            sender,
        }
        .encode(&mut chunk);
        if !self.model.has(Fault::SealsNothing) {
            link::seal(&mut chunk, crc32fast::hash(data));
        }
        self.send(&[&chunk, data].concat())
    }

    fn send_frame(&mut self, frame: Frame) -> Result<()> {
        self.send(&frame.encode(self.model.address))
    }

    fn send(&mut self, mut bytes: &[u8]) -> Result<()> {
        let Some(tls) = &mut self.tls else {
            return Ok(io::Write::write_all(&mut self.socket, bytes)?);
        };
        while !bytes.is_empty() {
            bytes = &bytes[tls.write(&mut self.socket, &[IoSlice::new(bytes)], usize::MAX)?..];
        }
        Ok(())
    }
}

impl Read for LinkSession<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => tls.read(&mut self.socket, &mut [IoSliceMut::new(buffer)]),
            None => self.socket.read(buffer),
        }
    }
}
