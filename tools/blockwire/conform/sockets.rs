//! The sockets of one test peer. Nothing here waits past the time that it is given.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{self, SocketAddr};
use std::time::{Duration, Instant};
use std::{iter, mem};

use blockwire::wire::tls::TlsStream;
use blockwire::wire::{ChunkHeader, Inbox, Message};
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};

use super::case::{Outcome, failed, require};

/// No case asks for more, so these only stop a runaway node.
const MAX_BYTES: usize = 256 << 20;
const MAX_CONNECTIONS: usize = 64;

/// The most that one turn reads from a socket, so that a case can act in the middle of an answer.
const TURN: usize = 256 << 10;

/// Every socket is tried after any event, so they can share a token.
const ANY: Token = Token(0);

pub struct Sockets {
    poll: Poll,
    listener: TcpListener,
    /// Where this peer listens.
    pub address: SocketAddr,
    pub outbound: Connection,
    /// The connections that the node dialled, oldest first.
    pub inbound: Vec<Connection>,
    /// Whole messages that no one has taken yet, in order of arrival.
    pub mail: Vec<Message>,
    /// Whether the node has been offered a link, and so may write on `outbound`.
    pub is_link: bool,
    /// The last turn left bytes in a socket, for which no new event will come.
    has_backlog: bool,
}

pub struct Connection {
    pub socket: TcpStream,
    /// All that the node has written on it.
    pub transcript: Vec<u8>,
    pub closed: bool,
    pub tls: Option<TlsStream>,
    inbox: Inbox,
}

impl Sockets {
    /// Dials `node`, and listens on a new port of the local IP that routes to it.
    pub fn open(node: SocketAddr, timeout: Duration) -> io::Result<Self> {
        let poll = Poll::new()?;
        let outbound = Connection::dial(node, timeout, &poll)?;
        let mut address = outbound.socket.local_addr()?;
        address.set_port(0);
        let mut listener = TcpListener::bind(address)?;
        poll.registry().register(&mut listener, ANY, Interest::READABLE)?;
        let address = listener.local_addr()?;
        let (inbound, mail) = (Vec::new(), Vec::new());
        Ok(Self {
            poll,
            listener,
            address,
            outbound,
            inbound,
            mail,
            is_link: false,
            has_backlog: false,
        })
    }

    /// Replaces the outbound connection, and keeps the listening port.
    pub fn redial(&mut self, node: SocketAddr, timeout: Duration) -> io::Result<()> {
        self.outbound = Connection::dial(node, timeout, &self.poll)?;
        Ok(())
    }

    pub fn is_closed(&self) -> bool {
        self.outbound.closed && self.inbound.iter().all(|connection| connection.closed)
    }

    /// Every header that the node has sent, with its bytes.
    pub fn headers(&self) -> impl Iterator<Item = (ChunkHeader, &[u8])> {
        self.inbound.iter().flat_map(Connection::headers)
    }

    /// Writes `bytes`, unless the node closes first: some cases expect it to.
    pub fn write(&mut self, mut bytes: &[u8], deadline: Instant) -> Outcome {
        while !bytes.is_empty() && !self.outbound.closed {
            require(Instant::now() < deadline, "the node to read what is sent", "a timeout")?;
            match self.outbound.write(bytes) {
                Ok(written) => bytes = &bytes[written..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.receive(deadline)?,
                Err(_) => self.outbound.closed = true,
            }
        }
        Ok(())
    }

    /// Waits until a socket is ready or `until` has come, then takes in what has arrived.
    pub fn receive(&mut self, until: Instant) -> Outcome {
        let time_left = until.saturating_duration_since(Instant::now());
        let timeout = if mem::take(&mut self.has_backlog) { Duration::ZERO } else { time_left };
        match self.poll.poll(&mut Events::with_capacity(MAX_CONNECTIONS), Some(timeout)) {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error.into()),
            _ => {}
        }
        while let Ok((socket, _)) = self.listener.accept() {
            self.inbound.push(Connection::new(socket, &self.poll)?);
            let count = self.inbound.len();
            require(count < MAX_CONNECTIONS, "one connection from the node", count)?;
        }

        let stray = if self.is_link { 0 } else { self.outbound.read() };
        let expected = "no bytes on the connection that the node accepted (rule 1.2)";
        require(stray == 0, expected, format_args!("{stray} bytes"))?;

        let total: usize =
            self.inbound.iter().chain([&self.outbound]).map(|c| c.transcript.len()).sum();
        require(total < MAX_BYTES, "no more than was asked for", format_args!("{total} bytes"))?;
        for connection in self.inbound.iter_mut().chain(self.is_link.then_some(&mut self.outbound))
        {
            let start = connection.transcript.len();
            self.has_backlog |= connection.read() == TURN;
            let mut fresh = &connection.transcript[start..];
            let malformed = |error| failed("well-formed chunks (rule 2.1)", error);
            while let Some(message) = connection.inbox.receive(&mut fresh).map_err(malformed)? {
                self.mail.push(message);
            }
        }
        Ok(())
    }
}

impl Connection {
    fn dial(node: SocketAddr, timeout: Duration, poll: &Poll) -> io::Result<Self> {
        let socket = net::TcpStream::connect_timeout(&node, timeout)?;
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        Self::new(TcpStream::from_std(socket), poll)
    }

    fn new(mut socket: TcpStream, poll: &Poll) -> io::Result<Self> {
        poll.registry().register(&mut socket, ANY, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self { socket, transcript: Vec::new(), closed: false, tls: None, inbox: Inbox::new() })
    }

    /// Every header that the node has sent on it, with its bytes.
    pub fn headers(&self) -> impl Iterator<Item = (ChunkHeader, &[u8])> {
        let mut rest = &self.transcript[..];
        iter::from_fn(move || {
            let header = ChunkHeader::decode(rest, None).ok()??;
            let bytes = rest.split_off(..header.encoded_len())?;
            rest = rest.get(header.chunk_size..).unwrap_or_default();
            Some((header, bytes))
        })
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => tls.write(&mut self.socket, &[IoSlice::new(bytes)], usize::MAX),
            None => self.socket.write(bytes),
        }
    }

    /// Adds a turn's worth of waiting bytes to the transcript, and returns their count.
    fn read(&mut self) -> usize {
        let before = self.transcript.len();
        let mut fresh = Vec::new();
        let result = Read::take(Decrypted(self), TURN as u64).read_to_end(&mut fresh);
        self.transcript.append(&mut fresh);
        self.closed |= match result {
            Ok(count) => count < TURN,
            Err(error) => error.kind() != ErrorKind::WouldBlock,
        };
        self.transcript.len() - before
    }
}

struct Decrypted<'a>(&'a mut Connection);

impl Read for Decrypted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.0.tls {
            Some(tls) => tls.read(&mut self.0.socket, &mut [IoSliceMut::new(buffer)]),
            None => self.0.socket.read(buffer),
        }
    }
}
