//! What edge-triggered events have said of a transport, which no later event will repeat.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Write};
use std::sync::Arc;

use super::tap::{Tap, TapView};
use super::transport::{Link, Readiness, Transport};
use crate::buffer::SendQueue;

pub(super) struct Socket {
    transport: Box<dyn Transport>,
    /// The bytes that it reads, and those that it writes, beneath any encryption.
    taps: [TapView; 2],
    is_established: bool,
    is_secured: bool,
    may_read: bool,
    may_write: bool,
    /// After a hint that the stream has ended, a short read no longer means that nothing is left.
    may_have_ended: bool,
}

impl Socket {
    /// One that has been accepted is established, and one that has been dialled is not yet.
    pub fn new(
        transport: Box<dyn Transport>,
        is_accepted: bool,
        tap: Option<&Arc<dyn Tap>>,
    ) -> Self {
        let link = transport.link();
        let back = Link { from: link.to, to: link.from };
        let ways = if is_accepted { [link, back] } else { [back, link] };
        Self {
            transport,
            taps: ways.map(|way| TapView::new(tap.cloned(), way)),
            is_established: is_accepted,
            is_secured: false,
            may_read: is_accepted,
            may_write: is_accepted,
            may_have_ended: false,
        }
    }

    pub fn may_read(&self) -> bool {
        self.may_read
    }

    pub fn has_output(&self) -> bool {
        self.transport.has_output()
    }

    /// Returns whether the peer has proved itself just now.
    pub fn poll_secured(&mut self) -> bool {
        let is_news = !self.is_secured && self.transport.is_secured();
        self.is_secured |= is_news;
        self.may_write |= is_news;
        is_news
    }

    pub fn poll_heard(&mut self) -> bool {
        self.transport.poll_heard()
    }

    pub fn wrapped(mut self, wrap: impl FnOnce(Box<dyn Transport>) -> Box<dyn Transport>) -> Self {
        self.transport = wrap(self.transport);
        self
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.transport
            .flush()
            .or_else(|error| may_try_again(error).map(|again| self.may_write = again))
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
        match self.transport.read_vectored(&mut [&mut *direct, &mut *scratch].map(IoSliceMut::new))
        {
            Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the peer closed it")),
            Ok(count) => {
                self.taps[0].show([&*direct, &*scratch].into_iter(), count);
                // With epoll and kqueue, bytes that come after a short read raise a new event.
                self.may_read = count == room || self.may_have_ended;
                Ok(count)
            }
            Err(error) => may_try_again(error).map(|again| self.may_read = again).map(|()| 0),
        }
    }

    /// Writes once. 0 means that nothing went.
    pub fn write(&mut self, queue: &mut SendQueue) -> io::Result<usize> {
        self.transport.fill_packets(queue.goes_on_after_file());
        let sent = queue
            .send_pages(|pages| self.transport.send_pages(pages))
            .or_else(|| queue.send_file(|range| self.transport.send_file(range)));
        self.transport.expect_more(queue.is_before_file());
        sent.unwrap_or_else(|| queue.write_to(&mut Tapped(self))).or_else(|error| {
            self.may_write = may_try_again(error)?;
            Ok(0)
        })
    }
}

struct Tapped<'a>(&'a mut Socket);

impl Write for Tapped<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let count = self.0.transport.write_vectored(slices)?;
        self.0.taps[1].show(slices.iter().map(|slice| &slice[..]), count);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn may_try_again(error: io::Error) -> io::Result<bool> {
    match error.kind() {
        ErrorKind::WouldBlock => Ok(false),
        ErrorKind::Interrupted => Ok(true),
        _ => Err(error),
    }
}
