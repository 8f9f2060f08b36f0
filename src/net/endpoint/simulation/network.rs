//! One-way pipes that behave like non-blocking TCP sockets with edge-triggered events.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use crate::net::Link;
use crate::net::endpoint::{Key, Readiness, Sockets, Stream};

pub type SharedPipe = Rc<RefCell<Pipe>>;

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Connecting,
    Open,
    Failed(io::ErrorKind),
}

#[derive(Default)]
pub struct End {
    pub key: Option<Key>,
    /// An event that its node has not collected yet.
    pub event: Option<Readiness>,
    pub is_closed: bool,
    sees_eof: bool,
}

pub struct Pipe {
    pub link: Link,
    pub state: State,
    /// Nothing moves while this is set.
    pub is_cut_off: bool,
    pub dialler: End,
    pub listener: End,
    /// Written bytes. The first `delivered` of them can be read.
    bytes: VecDeque<u8>,
    delivered: usize,
    capacity: usize,
    is_writer_blocked: bool,
}

impl End {
    fn raise(&mut self, readable: bool, closed: bool) {
        let before = self.event.unwrap_or(Readiness { readable, closed });
        self.event = Some(Readiness {
            readable: readable | before.readable,
            closed: closed | before.closed,
        });
    }
}

impl Pipe {
    pub fn establish(&mut self) {
        self.state = State::Open;
        self.dialler.raise(false, false);
    }

    pub fn fail(&mut self, kind: io::ErrorKind) {
        if !matches!(self.state, State::Failed(_)) {
            self.state = State::Failed(kind);
            self.dialler.raise(true, true);
            self.listener.raise(true, true);
        }
    }

    /// Moves up to `most` bytes, or else the news of a close. Returns whether anything moved.
    pub fn deliver(&mut self, most: usize) -> bool {
        let count = most.min(self.bytes.len() - self.delivered);
        if self.state != State::Open || self.is_cut_off {
            return false;
        } else if self.listener.is_closed && !self.bytes.is_empty() {
            self.fail(io::ErrorKind::ConnectionReset);
        } else if count > 0 {
            self.delivered += count;
            self.listener.raise(true, false);
        } else if self.dialler.is_closed && !std::mem::replace(&mut self.listener.sees_eof, true) {
            self.listener.raise(true, true);
        } else if self.listener.is_closed && !std::mem::replace(&mut self.dialler.sees_eof, true) {
            self.dialler.raise(true, true);
        } else {
            return false;
        }
        true
    }

    pub fn flip_last_bit(&mut self) {
        self.bytes.back_mut().into_iter().for_each(|byte| *byte ^= 1);
    }

    fn check(&self) -> io::Result<()> {
        if let State::Failed(kind) = self.state { Err(kind.into()) } else { Ok(()) }
    }
}

#[derive(Default)]
pub struct Network {
    pub pipes: Vec<SharedPipe>,
    pub pipe_capacity: usize,
    last_port: u16,
}

pub struct SimSockets(pub Rc<RefCell<Network>>);

pub struct SimStream {
    pub pipe: SharedPipe,
    pub is_dialler: bool,
}

impl Sockets for SimSockets {
    type Stream = SimStream;

    fn dial(&mut self, from: IpAddr, to: SocketAddr) -> io::Result<SimStream> {
        let mut network = self.0.borrow_mut();
        network.last_port += 1;
        let pipe = Rc::new(RefCell::new(Pipe {
            link: Link { from: (from, 10_000 + network.last_port).into(), to },
            state: State::Connecting,
            is_cut_off: false,
            dialler: End::default(),
            listener: End::default(),
            bytes: VecDeque::new(),
            delivered: 0,
            capacity: network.pipe_capacity,
            is_writer_blocked: false,
        }));
        network.pipes.push(Rc::clone(&pipe));
        Ok(SimStream { pipe, is_dialler: true })
    }

    fn watch(&mut self, stream: &mut SimStream, key: Key) -> io::Result<()> {
        stream.with_end(|end| end.key = Some(key));
        Ok(())
    }
}

impl SimStream {
    fn with_end<T>(&self, action: impl FnOnce(&mut End) -> T) -> T {
        let pipe = &mut *self.pipe.borrow_mut();
        action(if self.is_dialler { &mut pipe.dialler } else { &mut pipe.listener })
    }
}

impl Stream for SimStream {
    fn link(&self) -> Link {
        self.pipe.borrow().link
    }

    fn is_established(&self) -> io::Result<bool> {
        let pipe = self.pipe.borrow();
        pipe.check().map(|()| pipe.state == State::Open)
    }
}

impl Read for SimStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let sees_eof = self.with_end(|end| end.sees_eof);
        let pipe = &mut *self.pipe.borrow_mut();
        pipe.check()?;
        if self.is_dialler || pipe.delivered == 0 {
            return if sees_eof { Ok(0) } else { Err(io::ErrorKind::WouldBlock.into()) };
        }
        let before = pipe.delivered;
        for buffer in buffers {
            let count = buffer.len().min(pipe.delivered);
            pipe.bytes.read_exact(&mut buffer[..count])?;
            pipe.delivered -= count;
        }
        if std::mem::take(&mut pipe.is_writer_blocked) {
            pipe.dialler.raise(false, false);
        }
        Ok(before - pipe.delivered)
    }
}

impl Write for SimStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let pipe = &mut *self.pipe.borrow_mut();
        pipe.check()?;
        assert!(pipe.state == State::Open, "wrote before the connection was established");
        let before = pipe.bytes.len();
        for slice in slices {
            pipe.bytes.extend(&slice[..slice.len().min(pipe.capacity - pipe.bytes.len())]);
        }
        pipe.is_writer_blocked = before == pipe.capacity;
        if pipe.is_writer_blocked {
            Err(io::ErrorKind::WouldBlock.into())
        } else {
            Ok(pipe.bytes.len() - before)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for SimStream {
    fn drop(&mut self) {
        self.with_end(|end| (end.is_closed, end.key) = (true, None));
    }
}
