//! Cutting queued messages into chunks, and letting them take turns.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};
use std::net::SocketAddr;

use bytes::Bytes;
use smallvec::SmallVec;

use super::staging::Staging;
use super::{ChunkHeader, Dialect, Envelope, MAX_MESSAGE_SIZE};

/// The buffers of one body. Most bodies are a record's head and its data.
pub(crate) type Parts = SmallVec<[Bytes; 2]>;

/// A small message waits for two or three such chunks of large ones.
const CHUNK_SIZE: usize = 256 << 10;
/// A streamed body is asked for more when it has less than this at hand.
const LOW_WATER: usize = 512 << 10;

/// The messages waiting for one connection.
///
/// They take turns chunk by chunk, so a small message passes a large one. Only a few messages of
/// about the same size are under way at once, since the receiver must hold all that are.
#[derive(Debug)]
pub struct Outbox {
    dialect: Dialect,
    sender: SocketAddr,
    staging: Staging,
    handshakes: VecDeque<Outgoing>,
    /// Messages that go as one chunk.
    short: VecDeque<Outgoing>,
    /// Longer and streamed messages that are under way.
    open: VecDeque<Outgoing>,
    /// The rest of those, by [`Outgoing::size_class`].
    waiting: BTreeMap<u32, VecDeque<Outgoing>>,
    held: bool,
    advanced: Vec<i32>,
    ack_count: usize,
    ack_bytes: usize,
    /// What has moved from `ack_bytes` into `staging`, which holds it until it is all written.
    staged_ack_bytes: usize,
}

#[derive(Debug)]
struct Outgoing {
    envelope: Envelope,
    size: usize,
    /// Bytes not yet cut into chunks.
    unsent: usize,
    /// Those of them that are at hand, last part first.
    ready: Parts,
    ready_len: usize,
    is_streamed: bool,
    asked_for_more: bool,
}

impl Outgoing {
    fn size_class(&self) -> u32 {
        self.size.max(CHUNK_SIZE).ilog2()
    }

    fn supply(&mut self, mut parts: Parts) {
        self.ready_len += parts.iter().map(Bytes::len).sum::<usize>();
        self.asked_for_more = false;
        parts.reverse();
        if !self.ready.is_empty() {
            parts.append(&mut self.ready);
        }
        self.ready = parts;
    }

    /// A chunk is stretched a little rather than leave a tail that would need a turn of its own.
    fn next_chunk_size(&self) -> usize {
        if self.ready_len <= CHUNK_SIZE + CHUNK_SIZE / 8 { self.ready_len } else { CHUNK_SIZE }
    }
}

impl Outbox {
    /// An empty outbox whose headers name `sender` as the place to answer.
    pub fn new(dialect: Dialect, sender: SocketAddr) -> Self {
        Self {
            dialect,
            sender,
            staging: Staging::default(),
            handshakes: VecDeque::new(),
            short: VecDeque::new(),
            open: VecDeque::new(),
            waiting: BTreeMap::new(),
            held: false,
            advanced: Vec::new(),
            ack_count: 0,
            ack_bytes: 0,
            staged_ack_bytes: 0,
        }
    }

    /// The dialect of the headers.
    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    /// Whether everything has been written.
    pub fn is_empty(&self) -> bool {
        self.staging.len() == 0
            && self.handshakes.is_empty()
            && self.short.is_empty()
            && self.open.is_empty()
    }

    /// Queues a message whose body is `parts` joined. Large parts are never copied.
    ///
    /// # Panics
    /// If the body is longer than [`MAX_MESSAGE_SIZE`].
    pub fn push(&mut self, envelope: Envelope, parts: impl IntoIterator<Item = Bytes>) {
        let parts: Parts = parts.into_iter().collect();
        self.push_start(envelope, parts.iter().map(Bytes::len).sum(), parts);
    }

    /// Writes once, and returns how many bytes went. 0 means that nothing is ready to go.
    pub fn write_to(&mut self, out: &mut impl Write) -> io::Result<usize> {
        if self.staging.len() == 0 {
            self.stage();
        }
        if self.staging.len() == 0 {
            return Ok(0);
        }
        let written = self.staging.write_to(out)?;
        if self.staging.len() == 0 {
            self.staged_ack_bytes = 0;
        }
        if written == 0 { Err(io::ErrorKind::WriteZero.into()) } else { Ok(written) }
    }

    /// Queues a body of `size` bytes that begins with `parts`. The rest is [supplied](Self::supply).
    pub(crate) fn push_start(&mut self, envelope: Envelope, size: usize, parts: Parts) {
        assert!(size <= MAX_MESSAGE_SIZE, "a message of {size} bytes does not fit in a header");
        let (ready, ready_len) = (Parts::new(), 0);
        let mut message = Outgoing {
            envelope,
            size,
            unsent: size,
            ready,
            ready_len,
            is_streamed: false,
            asked_for_more: false,
        };
        message.supply(parts);
        message.is_streamed = message.ready_len < size;
        if envelope.is_ack() {
            self.ack_count += 1;
            self.ack_bytes += size;
        }
        if envelope.security {
            self.handshakes.push_back(message);
        } else if message.next_chunk_size() == size {
            self.short.push_back(message);
        } else {
            let class = message.size_class();
            self.waiting.entry(class).or_default().push_back(message);
            self.open_next(class);
        }
    }

    /// A streamed message that is running low. It is not named again until it has been supplied.
    pub(crate) fn poll_demand(&mut self) -> Option<i32> {
        let is_low = |m: &&mut Outgoing| !m.asked_for_more && m.ready_len < m.unsent.min(LOW_WATER);
        let message = self.open.iter_mut().find(is_low)?;
        message.asked_for_more = true;
        Some(message.envelope.id)
    }

    /// What streamed messages have at hand or have asked for, if each supply is up to `piece_size`.
    pub(crate) fn read_ahead_bytes(&self, piece_size: usize) -> usize {
        let held =
            |m: &Outgoing| (m.ready_len + usize::from(m.asked_for_more) * piece_size).min(m.unsent);
        self.open.iter().filter(|m| m.is_streamed).map(held).sum()
    }

    pub(crate) fn supply(&mut self, id: i32, parts: Parts) {
        if let Some(message) = self.open.iter_mut().find(|m| m.envelope.id == id) {
            message.supply(parts);
        }
    }

    /// Gives up a streamed message. Returns whether part of it has gone out.
    pub(crate) fn abandon(&mut self, id: i32) -> bool {
        let position = self.open.iter().position(|m| m.envelope.id == id);
        let Some(message) = position.and_then(|at| self.open.remove(at)) else { return false };
        self.count_as_gone(&message, message.unsent, true);
        self.open_next(message.size_class());
        message.unsent < message.size
    }

    /// Withdraws the requests that are `unwanted` and have not had a turn yet.
    pub(crate) fn withdraw_requests(&mut self, mut unwanted: impl FnMut(i32) -> bool) {
        for queue in self.waiting.values_mut().chain([&mut self.short]) {
            queue.retain(|m| m.envelope.is_ack() || !unwanted(m.envelope.id));
        }
    }

    /// While held, only login messages go out.
    pub(crate) fn hold(&mut self, held: bool) {
        self.held = held;
    }

    /// Whether bytes are waiting for the socket to take them.
    pub(crate) fn is_mid_write(&self) -> bool {
        self.staging.len() > 0
    }

    /// The long requests that have had a turn since the last call.
    pub(crate) fn drain_advanced(&mut self) -> impl Iterator<Item = i32> {
        self.advanced.drain(..)
    }

    /// The number of queued acks, and their unsent bytes.
    pub(crate) fn queued_acks(&self) -> (usize, usize) {
        (self.ack_count, self.ack_bytes + self.staged_ack_bytes)
    }

    /// Frees the buffers that a burst left behind.
    pub(crate) fn trim(&mut self) {
        if self.is_empty() {
            *self = Self { held: self.held, ..Self::new(self.dialect, self.sender) };
        }
    }

    fn open_next(&mut self, class: u32) {
        let width = ((4 << 20) >> class).max(2);
        if self.open.iter().filter(|m| m.size_class() == class).count() < width {
            self.open.extend(self.waiting.get_mut(&class).and_then(VecDeque::pop_front));
        }
    }

    /// One round: the login, a write's worth of short messages, and two chunks' worth of the others.
    fn stage(&mut self) {
        while let Some(mut message) = self.handshakes.pop_front() {
            self.stage_chunk(message.size, &mut message);
        }
        if self.held {
            return;
        }
        while !self.staging.is_full()
            && let Some(mut message) = self.short.pop_front()
        {
            self.stage_chunk(message.size, &mut message);
        }
        let enough = self.staging.len() + 2 * CHUNK_SIZE;
        while let Some(position) = self.open.iter().position(|m| m.ready_len > 0) {
            self.stage_turn_of(position);
            if self.staging.len() >= enough || self.staging.is_full() {
                break;
            }
        }
    }

    fn stage_turn_of(&mut self, position: usize) {
        let Some(mut message) = self.open.remove(position) else { return };
        self.stage_chunk(message.next_chunk_size(), &mut message);
        if !message.envelope.is_ack() {
            self.advanced.push(message.envelope.id);
        }
        match message.unsent {
            0 => self.open_next(message.size_class()),
            _ => self.open.push_back(message),
        }
    }

    fn stage_chunk(&mut self, chunk_size: usize, message: &mut Outgoing) {
        self.staging.push_header(&ChunkHeader {
            dialect: self.dialect,
            envelope: message.envelope,
            total_size: message.size,
            chunk_size,
            sender: self.sender,
        });
        let mut wanted = chunk_size;
        while wanted > 0
            && let Some(mut part) = message.ready.pop()
        {
            if part.len() > wanted {
                message.ready.push(part.split_off(wanted));
            }
            wanted -= part.len();
            self.staging.push_payload(part);
        }
        message.ready_len -= chunk_size;
        message.unsent -= chunk_size;
        self.count_as_gone(message, chunk_size, message.unsent == 0);
        if message.envelope.is_ack() {
            self.staged_ack_bytes += chunk_size;
        }
    }

    fn count_as_gone(&mut self, message: &Outgoing, bytes: usize, finished: bool) {
        if message.envelope.is_ack() {
            self.ack_bytes -= bytes;
            self.ack_count -= usize::from(finished);
        }
    }
}
