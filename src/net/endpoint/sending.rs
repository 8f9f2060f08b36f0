//! A connection that we dialled. It carries our requests and our acks to one peer.

use std::io;
use std::time::Instant;

use super::early::EarlyRequests;
use super::login::ClientLogin;
use super::{Map, Stream};
use crate::net::ConnectionManagerId;
use crate::net::body::Feed;
use crate::wire::{Envelope, Outbox};

/// How much one connection may write before the others get a turn.
const BYTES_PER_TURN: usize = 512 << 10;
/// A peer has nothing to say on this socket, so more than a little is another protocol.
const STRAY_BYTES_ALLOWED: usize = 64 << 10;

pub(super) struct SendingConnection<T> {
    pub stream: T,
    pub peer: ConnectionManagerId,
    pub outbox: Outbox,
    /// Streamed messages by id. The feed is away while an I/O thread reads from it.
    pub feeds: Map<i32, (Envelope, Option<Feed>)>,
    pub login: ClientLogin,
    /// Present until the peer has logged in on a connection of its own.
    pub early: Option<EarlyRequests>,
    pub is_established: bool,
    /// When it was dialled, began its login, or last wrote.
    pub last_progress: Instant,
    /// Whether the socket has said `WouldBlock` since its last event.
    pub is_blocked: bool,
    pub is_scheduled: bool,
    pub has_carried_acks: bool,
    /// What its queued acks add to `Usage::reply_bytes`.
    pub reply_bytes: usize,
    /// What its streamed messages add to `Usage::read_ahead_bytes`.
    pub read_ahead_bytes: usize,
    stray_bytes: usize,
}

impl<T: Stream> SendingConnection<T> {
    pub fn new(
        stream: T,
        peer: ConnectionManagerId,
        outbox: Outbox,
        login: ClientLogin,
        now: Instant,
    ) -> Self {
        Self {
            stream,
            peer,
            outbox,
            feeds: Map::default(),
            login,
            early: None,
            is_established: false,
            last_progress: now,
            is_blocked: true,
            is_scheduled: false,
            has_carried_acks: false,
            reply_bytes: 0,
            read_ahead_bytes: 0,
            stray_bytes: 0,
        }
    }

    /// Writes for one turn. Returns the bytes written, and whether more could go at once.
    pub fn write(&mut self) -> io::Result<(usize, bool)> {
        let mut written = 0;
        while written < BYTES_PER_TURN && !self.is_blocked {
            match self.outbox.write_to(&mut self.stream) {
                Ok(0) => return Ok((written, false)),
                Ok(count) => written += count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.is_blocked = true,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok((written, !self.is_blocked))
    }

    /// Reads the socket dry, and fails if that shows it to be closed.
    pub fn check_open(&mut self, scratch: &mut [u8]) -> io::Result<()> {
        while self.stray_bytes <= STRAY_BYTES_ALLOWED {
            match self.stream.read(scratch) {
                Ok(0) if self.stray_bytes == 0 => return Err(closed_by_peer()),
                Ok(0) => break,
                Ok(count) => self.stray_bytes += count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "it wrote back on our socket, so it speaks another protocol",
        ))
    }
}

pub(super) fn closed_by_peer() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed it")
}
