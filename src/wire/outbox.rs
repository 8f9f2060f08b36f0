//! Cutting queued messages into chunks, and letting them take turns.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};
use std::net::SocketAddr;

use bytes::Bytes;
use smallvec::SmallVec;

use super::link::{self, Frame, INITIAL_WINDOW};
use super::{ChunkHeader, Dialect, Envelope, MAX_MESSAGE_SIZE};
use crate::buffer::{Part, SendQueue};

/// The buffers of one body. Most bodies are a record's head and its data.
pub(crate) type Parts = SmallVec<[Part; 2]>;

/// A small message waits for two or three such chunks of large ones.
const CHUNK_SIZE: usize = 256 << 10;
/// A streamed body is asked for more when it has less than this at hand.
const LOW_WATER: usize = 512 << 10;

/// A streamed body is asked for more only while its window has this much room for it.
const WINDOW_FOR_SUPPLY: usize = INITIAL_WINDOW / 4 * 3;
/// On a link, a long request starts with a chunk this short, which its handler can look at.
const PREVIEW_CHUNK: usize = 4096;
/// Only a peer that has stopped reading lets this many frames gather.
const MOST_FRAMES: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Framing {
    Plain,
    /// Chunks are sealed, which a peer that knows no link ignores.
    Offered {
        encrypts: bool,
    },
    /// Frames are sent too, and windows are kept.
    Linked,
}

/// The messages waiting for one connection.
///
/// They take turns chunk by chunk, so a small message passes a large one. Only a few messages of
/// about the same size are under way at once, since the receiver must hold all that are.
#[derive(Debug)]
pub struct Outbox {
    dialect: Dialect,
    sender: SocketAddr,
    framing: Framing,
    staged: SendQueue,
    frames: Vec<Frame>,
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
    /// Apart from those of acks that go at the pace of their sinks.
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
    /// How far the receiver has let it be sent, once it has said so.
    limit: Option<usize>,
    /// Whether it has had to wait for its receiver's sink. Others then no longer wait for it.
    is_paced: bool,
    has_moved: bool,
}

impl QueuedAcks {
    /// Counts `bytes` of `message`, and the message itself if they are its last.
    fn add(&mut self, message: &Outgoing, bytes: usize) {
        if message.envelope.is_ack() {
            self.bytes += if message.is_paced { 0 } else { bytes };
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
        self.ready_len += parts.iter().map(Part::len).sum::<usize>();
        parts.reverse();
        if !self.ready.is_empty() {
            parts.append(&mut self.ready);
        }
        self.ready = parts;
    }

    fn window(&self, framing: Framing) -> usize {
        let limit = self.limit.unwrap_or(INITIAL_WINDOW);
        if framing == Framing::Linked {
            limit.saturating_sub(self.size - self.unsent)
        } else {
            usize::MAX
        }
    }

    /// A chunk is stretched a little rather than leave a tail that would need a turn of its own.
    fn next_chunk_size(&self, framing: Framing) -> usize {
        let is_preview =
            self.unsent == self.size && self.size > link::LARGEST_CHUNK && !self.envelope.is_ack();
        let most = match self.ready_len {
            _ if is_preview && framing != Framing::Plain => PREVIEW_CHUNK,
            ready if ready <= CHUNK_SIZE + CHUNK_SIZE / 8 => ready,
            _ => CHUNK_SIZE,
        };
        // Pages make a chunk of their own, since their checksum is for all of them and nothing else.
        let (window, mut size) = (self.window(framing), 0);
        for part in self.ready.iter().rev() {
            match part {
                Part::Bytes(bytes) if size < most => size += bytes.len(),
                Part::Pages(pages) if size == 0 => {
                    return if pages.len <= window { pages.len } else { 0 };
                }
                _ => break,
            }
        }
        size.min(most).min(window)
    }

    /// What is read for a message is sent too, so one that waits for its window holds none of it.
    fn may_be_supplied(&self, framing: Framing) -> bool {
        self.window(framing) >= self.unsent.min(self.ready_len + WINDOW_FOR_SUPPLY)
    }
}

impl Outbox {
    /// An empty outbox whose headers name `sender` as the place to answer.
    pub fn new(dialect: Dialect, sender: SocketAddr) -> Self {
        Self {
            dialect,
            sender,
            framing: Framing::Plain,
            staged: SendQueue::default(),
            frames: Vec::new(),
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
            && self.frames.is_empty()
            && self.handshakes.is_empty()
            && self.short.is_empty()
            && self.open.is_empty()
    }

    /// Queues a message whose body is `parts` joined. Large parts are never copied.
    ///
    /// # Panics
    /// If the body is longer than [`MAX_MESSAGE_SIZE`].
    pub fn push(&mut self, envelope: Envelope, parts: impl IntoIterator<Item = Bytes>) {
        let parts: Parts = parts.into_iter().map(Part::Bytes).collect();
        self.push_start(envelope, parts.iter().map(Part::len).sum(), parts, 0);
    }

    /// Writes once, and returns how many bytes went. 0 means that nothing is ready to go.
    pub fn write_to(&mut self, out: &mut impl Write) -> io::Result<usize> {
        self.poll_transmit().map_or(Ok(0), |queue| queue.write_to(out))
    }

    /// Whether [`poll_transmit`](Self::poll_transmit) would give anything.
    pub(crate) fn is_ready(&self) -> bool {
        let has_chunk = |m: &Outgoing| m.next_chunk_size(self.framing) > 0;
        let has_data = || !self.short.is_empty() || self.open.iter().any(has_chunk);
        !(self.staged.is_empty() && self.frames.is_empty() && self.handshakes.is_empty())
            || (!self.held && has_data())
    }

    pub(crate) fn framing(&self) -> Framing {
        self.framing
    }

    pub(crate) fn largest_message(&self) -> usize {
        if self.framing == Framing::Linked { link::LARGEST_MESSAGE } else { MAX_MESSAGE_SIZE }
    }

    pub(crate) fn set_framing(&mut self, framing: Framing) {
        self.framing = framing;
    }

    /// A peer that knows no link gets none.
    pub(crate) fn push_frame(&mut self, frame: Frame) {
        if self.framing == Framing::Linked && self.frames.len() < MOST_FRAMES {
            self.frames.push(frame);
        }
    }

    pub(crate) fn grant(&mut self, id: i32, limit: usize) {
        if let Some(position) = self.open.iter().position(|m| m.envelope.id == id) {
            let message = &mut self.open[position];
            message.limit = Some(message.limit.unwrap_or(INITIAL_WINDOW).max(limit));
            self.pace(position);
        }
    }

    /// The requests that wait for the socket, their turn or their window, and not for their reader.
    pub(crate) fn queued_requests(&self) -> impl Iterator<Item = i32> {
        let open = self.open.iter().filter(|m| m.ready_len > 0 || m.is_paced);
        let queued = self.waiting.values().flatten().chain(&self.short).chain(open);
        queued.filter(|m| !m.envelope.is_ack()).map(|m| m.envelope.id)
    }

    /// Whether any message may come to wait for its window.
    pub(crate) fn needs_windows(&self) -> bool {
        self.open.iter().any(|m| m.size > m.limit.unwrap_or(INITIAL_WINDOW))
    }

    pub(crate) fn has_paced_acks(&self) -> bool {
        self.open.iter().any(|m| m.is_paced && m.envelope.is_ack())
    }

    /// The acks that hold bytes, and whose sinks have taken none since the last call.
    pub(crate) fn idle_acks(&mut self) -> Vec<Envelope> {
        let paced = self.open.iter_mut().filter(|m| m.is_paced && m.envelope.is_ack());
        let idle = paced.filter_map(|m| {
            (!std::mem::take(&mut m.has_moved) && m.ready_len > 0).then_some(m.envelope)
        });
        idle.collect()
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
        assert!(
            size <= self.largest_message(),
            "a message of {size} bytes does not fit in a header"
        );
        let ready = Parts::new();
        let mut message = Outgoing {
            envelope,
            size,
            weight,
            unsent: size,
            ready,
            ready_len: 0,
            class: None,
            limit: None,
            is_paced: false,
            has_moved: true,
        };
        message.supply(parts);
        self.acks.add(&message, size);
        if envelope.security {
            self.handshakes.push_back(message);
        } else if message.next_chunk_size(Framing::Plain) == size {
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
        let is_low = |m: &&Outgoing| {
            !self.held && m.ready_len < m.unsent.min(LOW_WATER) && m.may_be_supplied(self.framing)
        };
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

    /// Gives up a long message. Returns whether the peer holds part of it, and cannot be told to drop that.
    pub(crate) fn abandon(&mut self, id: i32) -> bool {
        let position = self.open.iter().position(|m| m.envelope.id == id);
        let Some(message) = position.and_then(|at| self.open.remove(at)) else { return false };
        let mut rest = QueuedAcks::default();
        rest.add(&message, message.unsent);
        self.acks.subtract(rest);
        message.class.inspect(|&class| self.open_next(class));
        let has_begun = message.unsent < message.size;
        if has_begun {
            self.push_frame(Frame::Reset { id });
        }
        has_begun && self.framing != Framing::Linked
    }

    /// Withdraws the requests that are `unwanted`. Only on a link can one that has had a turn be.
    pub(crate) fn withdraw_requests(&mut self, mut unwanted: impl FnMut(i32) -> bool) {
        for queue in self.waiting.values_mut().chain([&mut self.short]) {
            queue.retain(|m| m.envelope.is_ack() || !unwanted(m.envelope.id));
        }
        let open =
            self.open.iter().filter(|m| self.framing == Framing::Linked && !m.envelope.is_ack());
        for id in open.map(|m| m.envelope.id).filter(|&id| unwanted(id)).collect::<Vec<_>>() {
            self.abandon(id);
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
            *self = Self {
                held: self.held,
                framing: self.framing,
                advanced,
                ..Self::new(self.dialect, self.sender)
            };
        }
    }

    fn open_next(&mut self, class: Class) {
        let width = ((4 << 20) >> class.log_size).max(2);
        if self.open.iter().filter(|m| m.class == Some(class)).count() < width {
            self.open.extend(self.waiting.get_mut(&class).and_then(VecDeque::pop_front));
        }
    }

    /// One round: the frames, the login, a write's worth of short messages, and two chunks' worth of the others.
    fn stage(&mut self) {
        for frame in self.frames.drain(..) {
            self.staged.push(frame.encode(self.sender).into());
        }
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
        while let Some(position) =
            self.open.iter().position(|m| m.next_chunk_size(self.framing) > 0)
        {
            self.stage_turn_of(position);
            if self.staged.len() >= enough || self.staged.is_full() {
                break;
            }
        }
    }

    fn stage_turn_of(&mut self, position: usize) {
        let Some(mut message) = self.open.remove(position) else { return };
        self.stage_chunk(message.next_chunk_size(self.framing), &mut message);
        message.has_moved = true;
        if !message.envelope.is_ack() {
            self.advanced.push(message.envelope.id);
        }
        if message.unsent > 0 {
            self.open.push_back(message);
            self.pace(self.open.len() - 1);
        } else if let Some(class) = message.class {
            self.open_next(class);
        }
    }

    /// Lets others pass an open message, if its receiver's sink is what it now waits for.
    fn pace(&mut self, position: usize) {
        let (framing, message) = (self.framing, &mut self.open[position]);
        let is_blocked = message.next_chunk_size(framing) == 0 && !message.may_be_supplied(framing);
        if is_blocked && message.limit.is_some() && !std::mem::replace(&mut message.is_paced, true)
        {
            self.acks.bytes -= if message.envelope.is_ack() { message.unsent } else { 0 };
            message.class.take().inspect(|&class| self.open_next(class));
        }
    }

    fn stage_chunk(&mut self, chunk_size: usize, message: &mut Outgoing) {
        let Outgoing { envelope, size, unsent, .. } = *message;
        let total_size = link::size_in_header(size);
        if total_size < size && unsent == size {
            let length = Frame::Length { id: envelope.id, more: size - total_size };
            self.staged.push(length.encode(self.sender).into());
        }
        let header = ChunkHeader {
            dialect: self.dialect,
            envelope,
            total_size,
            chunk_size,
            sender: self.sender,
        };
        self.staged.push_with(|bytes| {
            let start = bytes.len();
            header.encode(bytes);
            match self.framing {
                Framing::Plain => {}
                Framing::Offered { encrypts } if envelope.security => {
                    link::offer_with_login(&mut bytes[start..], encrypts);
                }
                _ => link::seal(&mut bytes[start..], checksum_of(&message.ready, chunk_size)),
            }
        });
        let mut wanted = chunk_size;
        while wanted > 0
            && let Some(mut part) = message.ready.pop()
        {
            if let Part::Bytes(bytes) = &mut part
                && bytes.len() > wanted
            {
                message.ready.push(Part::Bytes(bytes.split_off(wanted)));
            }
            wanted -= part.len();
            match part {
                Part::Bytes(bytes) => self.staged.push(bytes),
                Part::Pages(pages) => self.staged.push_pages(pages),
            }
        }
        self.staged_acks.add(message, chunk_size);
        message.ready_len -= chunk_size;
        message.unsent -= chunk_size;
    }
}

/// Of the first `count` bytes of `parts`, which come last part first.
fn checksum_of(parts: &[Part], mut count: usize) -> u32 {
    let mut checksum = crc32fast::Hasher::new();
    for part in parts.iter().rev() {
        let bytes = match part {
            Part::Bytes(bytes) => &bytes[..bytes.len().min(count)],
            Part::Pages(pages) => return pages.checksum,
        };
        checksum.update(bytes);
        count -= bytes.len();
        if count == 0 {
            break;
        }
    }
    checksum.finalize()
}
