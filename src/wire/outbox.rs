//! Cutting queued messages into chunks, and letting them take turns.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};
use std::net::SocketAddr;

use bytes::Bytes;
use smallvec::SmallVec;

use super::{ChunkHeader, Dialect, Envelope, MAX_MESSAGE_SIZE};
use crate::buffer::SendQueue;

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
    staged: SendQueue,
    handshakes: VecDeque<Outgoing>,
    /// Messages that go as one chunk.
    short: VecDeque<Outgoing>,
    /// Longer and streamed messages that are under way.
    open: VecDeque<Outgoing>,
    /// The rest of those.
    waiting: BTreeMap<Class, VecDeque<Outgoing>>,
    held: bool,
    advanced: Vec<i32>,
    acks: QueuedAcks,
    /// The part of `acks` that ends once `staged` has all been written.
    staged_acks: QueuedAcks,
}

/// The acks that have not been written yet.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QueuedAcks {
    pub count: usize,
    pub bytes: usize,
    /// The sum of the weights that they were queued with.
    pub weight: usize,
}

/// Messages of one class wait for each other: those of about one size, and streamed or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    log_size: u8,
    is_streamed: bool,
}

#[derive(Debug)]
struct Outgoing {
    envelope: Envelope,
    size: usize,
    weight: usize,
    /// Bytes not yet cut into chunks.
    unsent: usize,
    /// Those of them that are at hand, last part first.
    ready: Parts,
    ready_len: usize,
    /// `None` if no message waits for this one.
    class: Option<Class>,
}

impl QueuedAcks {
    /// Counts `bytes` of `message`, and the message itself if they are its last.
    fn add(&mut self, message: &Outgoing, bytes: usize) {
        if message.envelope.is_ack() {
            self.bytes += bytes;
            if bytes == message.unsent {
                self.count += 1;
                self.weight += message.weight;
            }
        }
    }

    fn subtract(&mut self, gone: Self) {
        self.count -= gone.count;
        self.bytes -= gone.bytes;
        self.weight -= gone.weight;
    }
}

impl Outgoing {
    fn supply(&mut self, mut parts: Parts) {
        self.ready_len += parts.iter().map(Bytes::len).sum::<usize>();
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
            staged: SendQueue::default(),
            handshakes: VecDeque::new(),
            short: VecDeque::new(),
            open: VecDeque::new(),
            waiting: BTreeMap::new(),
            held: false,
            advanced: Vec::new(),
            acks: QueuedAcks::default(),
            staged_acks: QueuedAcks::default(),
        }
    }

    /// The dialect of the headers.
    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    /// Whether everything has been written.
    pub fn is_empty(&self) -> bool {
        self.staged.is_empty()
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
        self.push_start(envelope, parts.iter().map(Bytes::len).sum(), parts, 0);
    }

    /// Writes once, and returns how many bytes went. 0 means that nothing is ready to go.
    pub fn write_to(&mut self, out: &mut impl Write) -> io::Result<usize> {
        self.poll_transmit().map_or(Ok(0), |queue| queue.write_to(out))
    }

    /// Whether [`poll_transmit`](Self::poll_transmit) would give anything.
    pub(crate) fn is_ready(&self) -> bool {
        let has_data = || !self.short.is_empty() || self.open.iter().any(|m| m.ready_len > 0);
        !self.staged.is_empty() || !self.handshakes.is_empty() || (!self.held && has_data())
    }

    pub(crate) fn poll_transmit(&mut self) -> Option<&mut SendQueue> {
        if self.staged.is_empty() {
            self.acks.subtract(std::mem::take(&mut self.staged_acks));
            self.stage();
        }
        (!self.staged.is_empty()).then_some(&mut self.staged)
    }

    /// Queues a body of `size` bytes that begins with `parts`. The rest is [supplied](Self::supply).
    pub(crate) fn push_start(
        &mut self,
        envelope: Envelope,
        size: usize,
        parts: Parts,
        weight: usize,
    ) {
        assert!(size <= MAX_MESSAGE_SIZE, "a message of {size} bytes does not fit in a header");
        let ready = Parts::new();
        let mut message =
            Outgoing { envelope, size, weight, unsent: size, ready, ready_len: 0, class: None };
        message.supply(parts);
        self.acks.add(&message, size);
        if envelope.security {
            self.handshakes.push_back(message);
        } else if message.next_chunk_size() == size {
            self.short.push_back(message);
        } else {
            let log_size = size.max(CHUNK_SIZE).ilog2() as u8;
            let class =
                *message.class.insert(Class { log_size, is_streamed: message.ready_len < size });
            self.waiting.entry(class).or_default().push_back(message);
            self.open_next(class);
        }
    }

    /// The streamed messages that should be supplied, in the order of their turns.
    pub(crate) fn running_low(&self) -> impl Iterator<Item = i32> {
        let is_low = |m: &&Outgoing| !self.held && m.ready_len < m.unsent.min(LOW_WATER);
        self.open.iter().filter(is_low).map(|m| m.envelope.id)
    }

    pub(crate) fn supply(&mut self, id: i32, parts: Parts) {
        if let Some(message) = self.open.iter_mut().find(|m| m.envelope.id == id) {
            message.supply(parts);
        }
    }

    /// Stops others from waiting for a streamed message whose supply is stuck. Two take its place,
    /// so that a long run of stuck ones is soon passed.
    pub(crate) fn pass_over(&mut self, id: i32) {
        let message = self.open.iter_mut().find(|m| m.envelope.id == id);
        if let Some(waiting) = message.and_then(|m| self.waiting.get_mut(&m.class.take()?)) {
            self.open.extend(waiting.drain(..waiting.len().min(2)));
        }
    }

    /// Gives up a streamed message. Returns whether part of it has gone out.
    pub(crate) fn abandon(&mut self, id: i32) -> bool {
        let position = self.open.iter().position(|m| m.envelope.id == id);
        let Some(message) = position.and_then(|at| self.open.remove(at)) else { return false };
        let mut rest = QueuedAcks::default();
        rest.add(&message, message.unsent);
        self.acks.subtract(rest);
        message.class.inspect(|&class| self.open_next(class));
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

    /// The long requests that have had a turn since the last call.
    pub(crate) fn drain_advanced(&mut self) -> impl Iterator<Item = i32> {
        self.advanced.drain(..)
    }

    pub(crate) fn queued_acks(&self) -> QueuedAcks {
        let mut acks = self.acks;
        if self.staged.is_empty() {
            acks.subtract(self.staged_acks);
        }
        acks
    }

    /// The memory that its queues keep while they are empty.
    pub(crate) fn capacity(&self) -> usize {
        let queues = self.waiting.values().chain([&self.handshakes, &self.short, &self.open]);
        self.staged.capacity()
            + queues.map(VecDeque::capacity).sum::<usize>() * size_of::<Outgoing>()
    }

    /// Frees that memory, unless it is in use.
    pub(crate) fn trim(&mut self) {
        if self.is_empty() {
            let advanced = std::mem::take(&mut self.advanced);
            *self = Self { held: self.held, advanced, ..Self::new(self.dialect, self.sender) };
        }
    }

    fn open_next(&mut self, class: Class) {
        let width = ((4 << 20) >> class.log_size).max(2);
        if self.open.iter().filter(|m| m.class == Some(class)).count() < width {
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
        while !self.staged.is_full()
            && let Some(mut message) = self.short.pop_front()
        {
            self.stage_chunk(message.size, &mut message);
        }
        let enough = self.staged.len() + 2 * CHUNK_SIZE;
        while let Some(position) = self.open.iter().position(|m| m.ready_len > 0) {
            self.stage_turn_of(position);
            if self.staged.len() >= enough || self.staged.is_full() {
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
        if message.unsent > 0 {
            self.open.push_back(message);
        } else if let Some(class) = message.class {
            self.open_next(class);
        }
    }

    fn stage_chunk(&mut self, chunk_size: usize, message: &mut Outgoing) {
        let header = ChunkHeader {
            dialect: self.dialect,
            envelope: message.envelope,
            total_size: message.size,
            chunk_size,
            sender: self.sender,
        };
        self.staged.push_with(|bytes| header.encode(bytes));
        let mut wanted = chunk_size;
        while wanted > 0
            && let Some(mut part) = message.ready.pop()
        {
            if part.len() > wanted {
                message.ready.push(part.split_off(wanted));
            }
            wanted -= part.len();
            self.staged.push(part);
        }
        self.staged_acks.add(message, chunk_size);
        message.ready_len -= chunk_size;
        message.unsent -= chunk_size;
    }
}
