//! A peer that a test drives by hand, over blocking sockets.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use blockwire::wire::{ChunkHeader, Envelope, Inbox, Message, Record, encode_records};
use blockwire::{ConnectionManagerId, Dialect};
use socket2::{Domain, SockRef, Socket, Type};

use super::PATIENCE;

pub struct Mock {
    pub listener: TcpListener,
    pub dialect: Dialect,
    /// The address in its headers.
    pub claims: SocketAddr,
    pub inbound: Option<(BufReader<TcpStream>, Inbox)>,
    pub outbound: Option<TcpStream>,
    last_id: i32,
}

impl Mock {
    pub fn new() -> Self {
        Self::speaking(Dialect::V1_1)
    }

    pub fn speaking(dialect: Dialect) -> Self {
        Self { dialect, ..Self::on(TcpListener::bind("127.0.0.1:0").unwrap()) }
    }

    pub fn on(listener: TcpListener) -> Self {
        SockRef::from(&listener).set_read_timeout(Some(PATIENCE)).unwrap();
        let claims = listener.local_addr().unwrap();
        Self { listener, dialect: Dialect::V1_1, claims, inbound: None, outbound: None, last_id: 1 }
    }

    /// A mock at the same address, with connections of its own.
    pub fn for_another_caller(&self) -> Self {
        Self::on(self.listener.try_clone().unwrap())
    }

    pub fn id(&self) -> ConnectionManagerId {
        self.listener.local_addr().unwrap().into()
    }

    pub fn accept(&mut self) {
        let (stream, _) = self.listener.accept().unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        self.inbound = Some((BufReader::with_capacity(1 << 16, stream), Inbox::new()));
    }

    /// Whether a connection waits to be accepted right now.
    pub fn has_caller(&self) -> bool {
        self.listener.set_nonblocking(true).unwrap();
        let accepted = self.listener.accept();
        self.listener.set_nonblocking(false).unwrap();
        accepted.is_ok()
    }

    /// The next message, or `None` once the connection has ended.
    pub fn try_receive(&mut self) -> Option<Message> {
        if self.inbound.is_none() {
            self.accept();
        }
        let (stream, inbox) = self.inbound.as_mut().unwrap();
        loop {
            let mut input = match stream.fill_buf() {
                Err(error) if error.kind() == ErrorKind::ConnectionReset => &[],
                other => other.unwrap(),
            };
            let available = input.len();
            let message = inbox.receive(&mut input).unwrap();
            let used = available - input.len();
            stream.consume(used);
            if message.is_some() || available == 0 {
                self.inbound.take_if(|_| available == 0);
                return message;
            }
        }
    }

    pub fn receive(&mut self) -> Message {
        self.try_receive().expect("the connection has ended")
    }

    /// One chunk. It is part of a longer message if `total_size` is more than it holds.
    pub fn chunk(&self, envelope: Envelope, total_size: usize, bytes: &[u8]) -> Vec<u8> {
        let mut chunk = Vec::new();
        ChunkHeader {
            dialect: self.dialect,
            envelope,
            total_size,
            chunk_size: bytes.len(),
            sender: self.claims,
        }
        .encode(&mut chunk);
        chunk.extend(bytes);
        chunk
    }

    /// Its connection to `node`, which comes from the IP that it listens on.
    pub fn connection(&mut self, node: ConnectionManagerId) -> &mut TcpStream {
        let from = self.id().addr().ip();
        self.outbound.get_or_insert_with(|| connect_from(from, node))
    }

    pub fn write(&mut self, node: ConnectionManagerId, bytes: &[u8]) {
        self.connection(node).write_all(bytes).unwrap();
    }

    pub fn send(&mut self, node: ConnectionManagerId, envelope: Envelope, body: &[u8]) {
        self.write(node, &self.chunk(envelope, body.len(), body));
    }

    pub fn next_id(&mut self) -> i32 {
        self.last_id += 1;
        self.last_id
    }

    pub fn request(&mut self, node: ConnectionManagerId, body: &[u8]) -> i32 {
        let id = self.next_id();
        self.send(node, Envelope::request(id), body);
        id
    }

    /// Sends a request, and expects its ack to be the next message.
    pub fn call(&mut self, node: ConnectionManagerId, body: &[u8]) -> Message {
        let id = self.request(node, body);
        let ack = self.receive();
        assert_eq!(ack.header.envelope.ack_id, id);
        ack
    }

    pub fn call_with(&mut self, node: ConnectionManagerId, records: &[Record]) -> Message {
        self.call(node, &encode_records(records))
    }

    pub fn ack(&mut self, request: &Message, body: &[u8]) {
        let envelope = Envelope::ack(self.next_id(), request.header.envelope.id);
        self.send(request.header.sender.into(), envelope, body);
    }

    pub fn refuse(&mut self, request: &Message, text: &str) {
        let envelope = Envelope::error_ack(self.next_id(), request.header.envelope.id);
        self.send(request.header.sender.into(), envelope, text.as_bytes());
    }
}

pub fn connect_from(from: IpAddr, node: ConnectionManagerId) -> TcpStream {
    let socket = Socket::new(Domain::for_address(node.addr()), Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::new(from, 0).into()).unwrap();
    socket.connect(&node.addr().into()).unwrap();
    socket.set_tcp_nodelay(true).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.into()
}

/// Fails unless the other side closes `stream` without having written to it.
#[track_caller]
pub fn expect_closed(stream: &mut TcpStream) {
    match stream.read(&mut [0]) {
        Ok(count) => assert_eq!(count, 0),
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
    }
}

/// A port that refuses connections, and that no other test can take.
pub struct ClosedPort(Socket);

impl ClosedPort {
    pub fn new() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        Self(socket)
    }

    pub fn id(&self) -> ConnectionManagerId {
        self.0.local_addr().unwrap().as_socket().unwrap().into()
    }

    pub fn open(self, backlog: i32) -> Mock {
        self.0.listen(backlog).unwrap();
        Mock::on(self.0.into())
    }
}
