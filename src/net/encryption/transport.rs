//! TLS as a transport.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};

use super::Start;
use crate::budget::{Account, Permit};
use crate::buffer::Pages;
use crate::reactor::{Key, Link, Transport};
use crate::wire::tls::{TlsConfig, TlsError, TlsStream, is_first_byte};

/// What an idle stream takes.
const STREAM_OVERHEAD: usize = 8 << 10;
/// What is encrypted at a time while memory is scarce. A peer that does not read makes us keep it.
const SMALL_WRITE: usize = 16 << 10;

pub(super) struct TlsTransport {
    socket: Box<dyn Transport>,
    state: State,
    memory: Permit,
}

enum State {
    /// Until the dialler's first write, or the acceptor's first read. The acceptor writes in the clear meanwhile.
    Unstarted(TlsConfig, Start),
    Plain,
    Encrypted(Box<TlsStream>),
}

impl TlsTransport {
    pub fn new(
        socket: Box<dyn Transport>,
        config: &TlsConfig,
        start: Start,
        account: &Account,
    ) -> Self {
        Self { socket, state: State::Unstarted(config.clone(), start), memory: account.take(0) }
    }

    fn start_if_dialler(&mut self) -> io::Result<()> {
        if let State::Unstarted(config, Start::Dialler) = &self.state {
            self.state = State::Encrypted(Box::new(TlsStream::dialler(config)?));
        }
        Ok(())
    }

    fn recount(&mut self) {
        if let State::Encrypted(stream) = &mut self.state {
            if self.memory.account().is_half_full() {
                stream.shrink();
            }
            self.memory.resize(STREAM_OVERHEAD + stream.buffered());
        }
    }
}

impl Transport for TlsTransport {
    fn link(&self) -> Link {
        self.socket.link()
    }

    fn watch(&mut self, key: Key) -> io::Result<()> {
        self.socket.watch(key)
    }

    fn is_established(&self) -> io::Result<bool> {
        self.socket.is_established()
    }

    fn send_pages(&mut self, pages: &Pages) -> io::Result<usize> {
        match self.state {
            State::Plain => self.socket.send_pages(pages),
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    fn expect_more(&mut self, is_more_due: bool) {
        self.socket.expect_more(is_more_due);
    }

    fn is_secured(&self) -> bool {
        matches!(&self.state, State::Encrypted(stream) if stream.is_open())
    }

    fn poll_heard(&mut self) -> bool {
        if let State::Encrypted(stream) = &mut self.state { stream.poll_heard() } else { false }
    }

    fn has_output(&self) -> bool {
        match &self.state {
            State::Unstarted(_, start) => *start == Start::Dialler,
            State::Plain => false,
            State::Encrypted(stream) => stream.has_output(),
        }
    }
}

impl Read for TlsTransport {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.start_if_dialler()?;
        if let State::Unstarted(config, start) = &self.state {
            let count = self.socket.read_vectored(buffers)?;
            let first = || buffers.iter().flat_map(|buffer| buffer.iter().copied()).take(count);
            if first().next().is_some_and(is_first_byte) {
                self.state = State::Encrypted(Box::new(TlsStream::acceptor(
                    config,
                    &Vec::from_iter(first()),
                )?));
            } else if count > 0 && *start == Start::Acceptor {
                return Err(TlsError::Other("its greeting is damaged".into()).into());
            } else {
                self.state = State::Plain;
                return Ok(count);
            }
        }
        let State::Encrypted(stream) = &mut self.state else {
            return self.socket.read_vectored(buffers);
        };
        let outcome = stream.read(&mut *self.socket, buffers);
        self.recount();
        outcome
    }
}

impl Write for TlsTransport {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.start_if_dialler()?;
        let State::Encrypted(stream) = &mut self.state else {
            return self.socket.write_vectored(slices);
        };
        let most = if self.memory.account().is_half_full() { SMALL_WRITE } else { usize::MAX };
        let outcome = stream.write(&mut *self.socket, slices, most);
        self.recount();
        outcome
    }

    fn flush(&mut self) -> io::Result<()> {
        self.start_if_dialler()?;
        match &mut self.state {
            State::Encrypted(stream) if stream.has_output() => {
                let outcome = stream.flush(&mut *self.socket);
                self.recount();
                outcome
            }
            _ => Ok(()),
        }
    }
}
