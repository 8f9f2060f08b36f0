//! A small node that keeps every MUST rule, except as its one fault says.

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::{io, mem, thread};

use anyhow::{Context, Result, bail, ensure};
use blockwire::wire::sasl::{self, ExpectedProof, SecurityMessage, Step};
use blockwire::wire::{
    Absence, ChunkHeader, Envelope, Inbox, Message, MessageIds, Record, RecordKind, control,
    decode_records, encode_records,
};
use blockwire::{Bytes, Dialect, Secret, StorageLevel};

use crate::faults::Fault;
use crate::link_model::{LinkSession, is_link};

const HOSTILE_TEXT: &str = "</failure><b a=\"&\">\x1b[2J\u{ffff}\0";

pub struct Model {
    fault: Option<Fault>,
    pub dialect: Dialect,
    pub secret: Option<Secret>,
    pub address: SocketAddr,
    blocks: Mutex<HashMap<String, Bytes>>,
    has_crashed: AtomicBool,
}

impl Model {
    /// Serves until the test process ends.
    pub fn start(fault: Option<Fault>, dialect: Dialect, secret: Option<&str>) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let secret = secret.map(|secret| Secret::new(secret).unwrap());
        let (blocks, has_crashed) = Default::default();
        let model = Arc::new(Self { fault, dialect, secret, address, blocks, has_crashed });
        thread::spawn(move || {
            let is_alive = |_: &_| !model.has_crashed.load(Ordering::SeqCst);
            for socket in listener.incoming().flatten().take_while(is_alive) {
                let model = model.clone();
                thread::spawn(move || {
                    if is_link(&model, &socket) {
                        LinkSession::serve(&model, socket).ok();
                    } else {
                        Session::new(&model, socket).serve();
                    }
                });
            }
        });
        address
    }

    pub fn has(&self, fault: Fault) -> bool {
        self.fault == Some(fault)
    }

    pub fn run(&self, body: Bytes) -> Result<Bytes> {
        let records: Vec<_> = decode_records(body).collect();
        let is_whole = records.iter().all(Result::is_ok);
        ensure!(is_whole || self.has(Fault::RunsWhileParsing), "malformed");
        let mut gots = Vec::new();
        for record in records {
            gots.extend(self.run_record(record?)?);
        }
        if self.has(Fault::ReversesGots) {
            gots.reverse();
        }
        Ok(encode_records(&gots))
    }

    fn run_record(&self, Record { kind, id, data }: Record) -> Result<Option<Record>> {
        ensure!(id.name().is_ascii() || !self.has(Fault::AsciiNamesOnly), "bad name");
        let key =
            if self.has(Fault::FoldsCase) { id.name().to_lowercase() } else { id.name().into() };
        let mut blocks = self.blocks.lock().unwrap();
        match kind {
            RecordKind::Put(level) => {
                if !self.has(Fault::TakesAnyLevel) {
                    StorageLevel::try_from(level)?;
                }
                if self.has(Fault::LastWriteWins) {
                    blocks.remove(&key);
                }
                if !(data.is_empty() && self.has(Fault::EmptyIsAbsent)) {
                    blocks.entry(key).or_insert(data.clone());
                }
                Ok(self.has(Fault::EchoesPuts).then(|| Record::got(id, data)))
            }
            RecordKind::Get => {
                let data = match self.fault {
                    Some(Fault::GetRemoves) => blocks.remove(&key),
                    Some(Fault::AbsentIsEmpty) => {
                        Some(blocks.get(&key).cloned().unwrap_or_default())
                    }
                    Some(Fault::SevenBitData) => {
                        blocks.get(&key).map(|data| data.iter().map(|byte| byte & 0x7f).collect())
                    }
                    _ => blocks.get(&key).cloned(),
                };
                let name = &id.to_string();
                let data = data.with_context(|| Absence { name, cause: None }.to_string())?;
                Ok(Some(Record::got(id, data)))
            }
            control::KIND => Ok(decode_records(control::encode(&self.has(Fault::ClaimsAnyId)))
                .next()
                .transpose()?),
            _ if self.has(Fault::FailsUnknownRecords) => bail!("unknown type"),
            _ => Ok(None),
        }
    }
}

/// One accepted connection, and the sending connection that answers it.
struct Session<'a> {
    model: &'a Model,
    inbound: TcpStream,
    sending: Option<TcpStream>,
    peer_port: u16,
    ids: MessageIds,
    seen_ids: HashSet<i32>,
    nonce: String,
    peer_is_logged_in: bool,
    is_logged_in: bool,
    expected_proof: Option<ExpectedProof>,
    /// Acks that wait for this node's own login.
    held: Vec<(Envelope, Bytes)>,
}

impl<'a> Session<'a> {
    fn new(model: &'a Model, inbound: TcpStream) -> Self {
        let is_open = model.secret.is_none();
        Self {
            model,
            inbound,
            sending: None,
            peer_port: 0,
            ids: MessageIds::after(1),
            seen_ids: HashSet::new(),
            nonce: if model.has(Fault::FixedNonce) { "n".into() } else { sasl::fresh_nonce() },
            peer_is_logged_in: is_open || model.has(Fault::ServesStrangers),
            is_logged_in: is_open || model.has(Fault::NeverLogsIn),
            expected_proof: None,
            held: Vec::new(),
        }
    }

    fn serve(mut self) {
        if self.read_messages().is_err() {
            self.model
                .has_crashed
                .fetch_or(self.model.has(Fault::CrashesOnGarbage), Ordering::SeqCst);
            if self.model.has(Fault::NeverHangsUp) {
                io::copy(&mut self.inbound, &mut io::sink()).ok();
            }
        }
        for socket in self.sending.iter().chain([&self.inbound]) {
            socket.shutdown(Shutdown::Both).ok();
        }
    }

    fn read_messages(&mut self) -> Result<()> {
        let (mut reader, mut inbox) = (BufReader::new(self.inbound.try_clone()?), Inbox::new());
        while let mut input @ [_, ..] = reader.fill_buf()? {
            let count = input.len();
            while let Some(message) = inbox.receive(&mut input)? {
                ensure!(inbox.is_idle() || !self.model.has(Fault::OneMessageAtATime));
                self.receive(message)?;
            }
            reader.consume(count);
        }
        Ok(())
    }

    fn receive(&mut self, Message { header, body }: Message) -> Result<()> {
        let (model, request) = (self.model, header.envelope);
        self.peer_port = header.sender.port();
        ensure!(header.dialect == model.dialect);
        ensure!(header.chunk_size <= 65_536 || !model.has(Fault::RefusesLargeChunks));
        ensure!(request.id > 0 || !model.has(Fault::RefusesNegativeIds));
        ensure!(self.seen_ids.insert(request.id) || !model.has(Fault::RefusesUsedIds));
        ensure!(!body.is_empty() || !model.has(Fault::RefusesEmptyMessages));
        if let Some(secret) = model.secret.as_ref().filter(|_| request.security) {
            self.take_login_step(secret, SecurityMessage::decode(&body)?)?;
            if !model.has(Fault::AcksLoginSteps) {
                return Ok(());
            }
        }
        if request.is_ack() && model.has(Fault::RunsAcks) {
            model.run(body.clone())?;
        }
        let is_ack = request.is_ack() && !model.has(Fault::AcksAcks);
        if is_ack || !self.peer_is_logged_in || model.has(Fault::NeverAnswers) {
            return Ok(());
        }
        ensure!(!model.has_crashed.load(Ordering::SeqCst));

        let (error, body) = match model.run(body) {
            Ok(gots) => (false, gots),
            Err(_) if model.has(Fault::HostileText) => (true, HOSTILE_TEXT.into()),
            Err(_) if model.has(Fault::NoErrorFlag) => (false, Bytes::new()),
            Err(_) if !model.dialect.has_error_acks() => bail!("dialect 1.0 fails by closing"),
            Err(error) => (true, error.to_string().into()),
        };
        let ack = Envelope { error, ..Envelope::ack(0, request.id) };
        if !self.is_logged_in && self.held.is_empty() {
            self.send_token(format!("model_{}_1", model.address.port()), Vec::new())?;
        }
        self.held.extend(vec![(ack, body); if model.has(Fault::AcksTwice) { 2 } else { 1 }]);
        self.release_acks()
    }

    fn take_login_step(&mut self, secret: &Secret, message: SecurityMessage) -> Result<()> {
        let token = match message.step()? {
            Step::Hello => sasl::challenge(&self.nonce),
            Step::Response => {
                let proof = sasl::verify(secret, &self.nonce, &message.token);
                ensure!(proof.is_ok() || self.model.has(Fault::TakesAnyResponse));
                self.peer_is_logged_in = true;
                proof.unwrap_or(b"rspauth=0".into())
            }
            Step::Challenge => {
                let (response, proof) = sasl::respond(secret, &message.token, "cnonce")?;
                self.expected_proof = Some(proof);
                response
            }
            Step::Proof => {
                let verdict = self.expected_proof.take().context("unasked")?.check(&message.token);
                ensure!(verdict.is_ok() || self.model.has(Fault::TakesAnyProof));
                self.is_logged_in = true;
                return self.release_acks();
            }
        };
        self.send_token(message.connection_id, token)
    }

    fn release_acks(&mut self) -> Result<()> {
        let due = if self.is_logged_in { mem::take(&mut self.held) } else { Vec::new() };
        due.into_iter().try_for_each(|(ack, body)| self.send(ack, &body))
    }

    fn send_token(&mut self, connection_id: String, token: Vec<u8>) -> Result<()> {
        self.send(Envelope::security(0), &SecurityMessage { connection_id, token }.encode())
    }

    fn send(&mut self, envelope: Envelope, body: &[u8]) -> Result<()> {
        let model = self.model;
        let id = if model.has(Fault::AcksHaveIdZero) { 0 } else { self.ids.issue() };
        let mut header = ChunkHeader {
            dialect: model.dialect,
            envelope: Envelope { id, ..envelope },
            total_size: body.len(),
            chunk_size: body.len(),
            sender: model.address,
        };
        if model.has(Fault::SenderPortDrifts) {
            header.sender.set_port(id as u16);
        }
        let mut bytes = Vec::new();
        header.encode(&mut bytes);
        if model.has(Fault::DirtyPadding) {
            *bytes.last_mut().unwrap() = 1;
        }
        bytes.extend_from_slice(body);
        let mut socket = match self.sending.take() {
            _ if model.has(Fault::AnswersOnTheSameSocket) => self.inbound.try_clone()?,
            Some(socket) if !model.has(Fault::DialsForEveryAck) => socket,
            _ => self.dial()?,
        };
        socket.write_all(&bytes)?;
        self.sending = Some(socket);
        Ok(())
    }

    /// The session ends when the peer closes this connection.
    fn dial(&self) -> Result<TcpStream> {
        let socket = TcpStream::connect((self.inbound.peer_addr()?.ip(), self.peer_port))?;
        socket.set_nodelay(true)?;
        if !self.model.has(Fault::IgnoresEndOfStream) {
            let (mut watched, inbound) = (socket.try_clone()?, self.inbound.try_clone()?);
            thread::spawn(move || {
                watched.read_exact(&mut [0]).ok();
                inbound.shutdown(Shutdown::Both).ok();
            });
        }
        Ok(socket)
    }
}
