//! What edge-triggered events have said of a transport, which no later event will repeat.

use std::io::{self, ErrorKind, IoSliceMut};

use super::transport::{Readiness, Transport};
use crate::buffer::SendQueue;

pub(super) struct Socket {
    transport: Box<dyn Transport>,
    is_established: bool,
    may_read: bool,
    may_write: bool,
    /// After a hint that the stream has ended, a short read no longer means that nothing is left.
    may_have_ended: bool,
}

impl Socket {
    pub fn new(transport: Box<dyn Transport>, is_established: bool) -> Self {
        let (may_read, may_write) = (is_established, is_established);
        Self { transport, is_established, may_read, may_write, may_have_ended: false }
    }

    pub fn may_read(&self) -> bool {
        self.may_read
    }

    pub fn may_write(&self) -> bool {
        self.may_write
    }

    /// Returns whether dialling has succeeded just now.
    pub fn handle_readiness(&mut self, readiness: Readiness) -> io::Result<bool> {
        let has_connected = !self.is_established && self.transport.is_established()?;
        self.is_established |= has_connected;
        self.may_read |= self.is_established && (readiness.readable || readiness.closed);
        self.may_write = self.is_established;
        self.may_have_ended |= readiness.closed;
        Ok(has_connected)
    }

    /// The kernel raises an event only once much of a full send buffer has drained, which a slow
    /// peer can take seconds to do. Trying a write tells that peer from one that has stopped.
    /// And after this process has been stopped, `poll` returns before it has any event.
    pub fn assume_ready(&mut self) {
        (self.may_read, self.may_write) = (self.is_established, self.is_established);
    }

    /// Reads once. 0 means that nothing has come.
    pub fn read(&mut self, direct: &mut [u8], scratch: &mut [u8]) -> io::Result<usize> {
        let room = direct.len() + scratch.len();
        match self.transport.read_vectored(&mut [direct, scratch].map(IoSliceMut::new)) {
            Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the peer closed it")),
            Ok(count) => {
                // With epoll and kqueue, bytes that come after a short read raise a new event.
                self.may_read = count == room || self.may_have_ended;
                Ok(count)
            }
            Err(error) => may_try_again(error).map(|again| self.may_read = again).map(|()| 0),
        }
    }

    /// Writes once. 0 means that nothing went.
    pub fn write(&mut self, queue: &mut SendQueue) -> io::Result<usize> {
        queue.write_to(&mut *self.transport).or_else(|error| {
            self.may_write = may_try_again(error)?;
            Ok(0)
        })
    }
}

fn may_try_again(error: io::Error) -> io::Result<bool> {
    match error.kind() {
        ErrorKind::WouldBlock => Ok(false),
        ErrorKind::Interrupted => Ok(true),
        _ => Err(error),
    }
}
