//! Pipes that behave like non-blocking TCP sockets with edge-triggered events.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use crate::reactor::{Dialler, Key, Link, Readiness, Transport};

type SharedPipe = Rc<RefCell<Pipe>>;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Connecting,
    Open,
    Failed(io::ErrorKind),
}

#[derive(Default)]
struct End {
    key: Option<Key>,
    /// An event that its node has not collected yet.
    event: Option<Readiness>,
    is_closed: bool,
    sees_eof: bool,
    /// What the other end has written. The first `delivered` bytes can be read.
    incoming: VecDeque<u8>,
    delivered: usize,
    is_blocked: bool,
}

pub struct Pipe {
    pub link: Link,
    state: State,
    /// Nothing moves while this is set.
    pub is_cut_off: bool,
    dialler: End,
    listener: End,
    is_accepted: bool,
    capacity: usize,
}

impl End {
    fn raise(&mut self, readable: bool, closed: bool) {
        let event = self.event.get_or_insert_default();
        event.readable |= readable;
        event.closed |= closed;
    }
}

impl Pipe {
    pub fn fail(&mut self, kind: io::ErrorKind) {
        if !matches!(self.state, State::Failed(_)) {
            self.state = State::Failed(kind);
            self.dialler.raise(true, true);
            self.listener.raise(true, true);
        }
    }

    /// Connects, moves up to `most` bytes each way, or brings the news of a close. Returns whether anything moved.
    pub fn deliver(&mut self, most: usize) -> bool {
        if matches!(self.state, State::Failed(_)) || self.is_cut_off {
            return false;
        } else if self.state == State::Connecting {
            self.state = State::Open;
            self.dialler.raise(false, false);
            return true;
        }
        let mut has_moved = false;
        for is_dialler in [false, true] {
            let (end, other) = self.ends(is_dialler);
            let count = most.min(end.incoming.len() - end.delivered);
            if end.is_closed && !end.incoming.is_empty() {
                self.fail(io::ErrorKind::ConnectionReset);
                return true;
            } else if count > 0 {
                end.delivered += count;
                end.raise(true, false);
            } else if other.is_closed && end.delivered == end.incoming.len() && !end.sees_eof {
                end.sees_eof = true;
                end.raise(true, true);
            } else {
                continue;
            }
            has_moved = true;
        }
        has_moved
    }

    pub fn flip_a_bit(&mut self, random: &mut fastrand::Rng) {
        let (end, _) = self.ends(random.bool());
        // Headers are few among the bytes, and are most often at the front.
        let position = random.usize(..=end.incoming.len()) >> (random.u8(..3) * 8);
        if let Some(byte) = end.incoming.get_mut(position) {
            *byte ^= 1 << random.u8(..8);
        }
    }

    /// That end, and the other.
    fn ends(&mut self, is_dialler: bool) -> (&mut End, &mut End) {
        if is_dialler {
            (&mut self.dialler, &mut self.listener)
        } else {
            (&mut self.listener, &mut self.dialler)
        }
    }

    fn is_unaccepted(&self) -> bool {
        self.state == State::Open && !self.is_accepted
    }

    fn check(&self) -> io::Result<()> {
        if let State::Failed(kind) = self.state { Err(kind.into()) } else { Ok(()) }
    }
}

#[derive(Clone)]
pub struct Network {
    /// The pipes, and the last port that was dialled from.
    state: Rc<RefCell<(Vec<SharedPipe>, u16)>>,
    pipe_capacity: usize,
}

pub struct SimStream {
    pub pipe: SharedPipe,
    is_dialler: bool,
}

impl Network {
    pub fn new(pipe_capacity: usize) -> Self {
        Self { state: Rc::default(), pipe_capacity }
    }

    pub fn dial(&self, from: IpAddr, to: SocketAddr) -> SimStream {
        let (pipes, last_port) = &mut *self.state.borrow_mut();
        *last_port += 1;
        let pipe = Rc::new(RefCell::new(Pipe {
            link: Link { from: (from, 10_000 + *last_port).into(), to },
            state: State::Connecting,
            is_cut_off: false,
            dialler: End::default(),
            listener: End::default(),
            is_accepted: false,
            capacity: self.pipe_capacity,
        }));
        pipes.push(Rc::clone(&pipe));
        SimStream { pipe, is_dialler: true }
    }

    pub fn dialler(&self) -> Dialler {
        let network = self.clone();
        Box::new(move |from, to| Ok(Box::new(network.dial(from, to))))
    }

    /// The pipes that have an end, or wait to be accepted.
    pub fn pipes(&self) -> Vec<SharedPipe> {
        let (pipes, _) = &mut *self.state.borrow_mut();
        pipes.retain(|pipe| Rc::strong_count(pipe) > 1 || pipe.borrow().is_unaccepted());
        pipes.clone()
    }

    pub fn deliver_all(&self) -> bool {
        self.pipes().iter().filter(|pipe| pipe.borrow_mut().deliver(usize::MAX)).count() > 0
    }

    /// Takes the events and the new connections of the host at `ip`.
    pub fn news_for(&self, ip: IpAddr) -> (Vec<(Key, Readiness)>, Vec<SimStream>) {
        let (mut events, mut accepted) = (Vec::new(), Vec::new());
        for shared in self.pipes() {
            let pipe = &mut *shared.borrow_mut();
            if pipe.is_unaccepted() && pipe.link.to.ip() == ip {
                pipe.is_accepted = true;
                accepted.push(SimStream { pipe: Rc::clone(&shared), is_dialler: false });
            }
            for (end, at) in
                [(&mut pipe.dialler, pipe.link.from), (&mut pipe.listener, pipe.link.to)]
            {
                if let Some(key) = end.key
                    && at.ip() == ip
                {
                    events.extend(end.event.take().map(|event| (key, event)));
                }
            }
        }
        (events, accepted)
    }
}

impl SimStream {
    pub fn is_open(&self) -> bool {
        self.pipe.borrow().state != State::Connecting
    }

    fn with_end<T>(&self, action: impl FnOnce(&mut End) -> T) -> T {
        action(self.pipe.borrow_mut().ends(self.is_dialler).0)
    }
}

impl Transport for SimStream {
    fn watch(&mut self, key: Key) -> io::Result<()> {
        self.with_end(|end| end.key = Some(key));
        Ok(())
    }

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
        let pipe = &mut *self.pipe.borrow_mut();
        pipe.check()?;
        let (end, other) = pipe.ends(self.is_dialler);
        if end.delivered == 0 {
            return if end.sees_eof { Ok(0) } else { Err(io::ErrorKind::WouldBlock.into()) };
        }
        let before = end.delivered;
        for buffer in buffers {
            let count = buffer.len().min(end.delivered);
            end.incoming.read_exact(&mut buffer[..count])?;
            end.delivered -= count;
        }
        if std::mem::take(&mut other.is_blocked) {
            other.raise(false, false);
        }
        Ok(before - end.delivered)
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
        let capacity = pipe.capacity;
        let (end, End { incoming: bytes, .. }) = pipe.ends(self.is_dialler);
        let before = bytes.len();
        for slice in slices {
            bytes.extend(&slice[..slice.len().min(capacity - bytes.len())]);
        }
        end.is_blocked = before == capacity;
        if end.is_blocked {
            Err(io::ErrorKind::WouldBlock.into())
        } else {
            Ok(bytes.len() - before)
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
