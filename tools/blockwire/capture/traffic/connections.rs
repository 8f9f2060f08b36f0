//! The table of TCP connections, and the bounds on what they hold.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use foldhash::HashMap;

use super::direction::Direction;
use super::reassembler::Moment;
use super::stream::Harvest;
use super::{Losses, Message, Nanos, Stash};

const MAX_CONNECTIONS: usize = 1 << 15;
/// For segments that wait behind a hole, over all connections.
const MAX_HELD_BYTES: usize = 48 << 20;
/// For messages that wait because an older one may still turn up.
const MAX_DELAYED_BYTES: usize = 16 << 20;
/// How often waiting connections are looked at.
const SWEEP_EVERY: Moment = Moment { time: 100_000_000, packet: 1024 };

/// A TCP packet, apart from its payload.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub time: Nanos,
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub sequence: u32,
    pub ack: Option<u32>,
    pub syn: bool,
    pub fin: bool,
    pub reset: bool,
    /// How many bytes the snap length cut off the payload.
    pub snapped: usize,
}

/// A connection's two ends, the lesser first.
type Ends = (SocketAddr, SocketAddr);

/// Takes a capture's segments, and gives its whole messages in the order in which they finished.
pub struct Connections {
    table: HashMap<Ends, [Option<Direction>; 2]>,
    /// The directions that hold bytes, and some that no longer do.
    waiting: BTreeSet<(Ends, usize)>,
    held_bytes: usize,
    /// Whether one of them is ours.
    behind: bool,
    harvest: Harvest,
    /// How many of the harvest's messages have been delayed, and their weight.
    delayed: (usize, usize),
    released: u64,
    now: Moment,
    swept: Moment,
}

impl Segment {
    /// The sequence number of the first byte of the payload. A SYN takes up one itself.
    pub(super) fn data_sequence(&self) -> u32 {
        self.sequence.wrapping_add(self.syn.into())
    }
}

impl Connections {
    pub fn new(stash: Stash) -> Self {
        Self {
            table: HashMap::default(),
            waiting: BTreeSet::new(),
            held_bytes: 0,
            behind: false,
            harvest: Harvest {
                stash,
                messages: Vec::new(),
                losses: Losses::default(),
                calls: Default::default(),
            },
            delayed: (0, 0),
            released: 0,
            now: Moment::default(),
            swept: Moment::default(),
        }
    }

    pub fn push(&mut self, segment: &Segment, payload: &[u8]) {
        self.now = Moment { time: segment.time, packet: self.now.packet + 1 };
        self.route(segment, payload);
        if !self.waiting.is_empty()
            && (self.held_bytes > MAX_HELD_BYTES
                || self.now.packet - self.swept.packet >= SWEEP_EVERY.packet
                || self.now.time.saturating_sub(self.swept.time) >= SWEEP_EVERY.time)
        {
            self.sweep();
        }
        if self.table.len() > MAX_CONNECTIONS {
            self.evict(MAX_CONNECTIONS / 2);
        }
    }

    /// Ends every connection. The last messages are then ready.
    pub fn finish(&mut self) -> Losses {
        self.evict(self.table.len());
        self.sweep();
        std::mem::take(&mut self.harvest.losses)
    }

    /// The messages that are ready.
    pub fn drain(&mut self) -> impl Iterator<Item = Message> {
        let messages = &mut self.harvest.messages;
        if self.behind {
            let added: usize = messages[self.delayed.0..].iter().map(Message::footprint).sum();
            self.delayed = (messages.len(), self.delayed.1 + added);
        }
        let mut ready = 0;
        if !self.behind || self.delayed.1 > MAX_DELAYED_BYTES {
            if !messages.is_sorted_by_key(|message| message.finished) {
                messages.sort_by_key(|message| message.finished);
            }
            for message in messages.iter_mut() {
                message.number = self.released;
                self.released += 1;
            }
            ready = messages.len();
            self.delayed = (0, 0);
        }
        messages.drain(..ready)
    }

    fn route(&mut self, segment: &Segment, payload: &[u8]) {
        let (from, to) = (segment.from, segment.to);
        let (ends, side) = if from <= to { ((from, to), 0) } else { ((to, from), 1) };
        let opens = !segment.reset && (segment.syn || payload.len() + segment.snapped > 0);
        let directions = if opens {
            Some(self.table.entry(ends).or_default())
        } else {
            self.table.get_mut(&ends)
        };
        let Some(directions) = directions else { return };
        if segment.reset {
            return directions.iter_mut().flatten().for_each(|each| each.close(segment.time));
        }
        if let (Some(opposite), Some(ack)) = (&mut directions[1 - side], segment.ack) {
            opposite.acknowledge(ack);
        }
        let opposite_port = directions[1 - side].as_ref().and_then(Direction::claimed_port);
        let slot = &mut directions[side];
        if let Some(mut earlier) = slot.take_if(|direction| !direction.owns(segment, payload)) {
            self.held_bytes -= earlier.held_bytes();
            earlier.finish(&mut self.harvest);
        }
        if !(opens || segment.fin && slot.is_some()) {
            return;
        }
        let direction = slot.get_or_insert_with(|| Direction::starting_with(segment));
        direction.set_opposite_port(opposite_port);
        let held_before = direction.held_bytes();
        direction.push(segment, payload, self.now, &mut self.harvest);
        let held = direction.held_bytes();
        self.held_bytes = self.held_bytes + held - held_before;
        if held > 0 {
            self.waiting.insert((ends, side));
            self.behind |= direction.is_behind();
        } else if held_before > 0 {
            self.waiting.remove(&(ends, side));
            self.behind &= !self.waiting.is_empty();
        }
    }

    fn sweep(&mut self) {
        // Giving up all that hold over half the mean frees at least half of the bytes.
        let too_much = if self.held_bytes > MAX_HELD_BYTES {
            self.held_bytes / (2 * self.waiting.len().max(1))
        } else {
            usize::MAX
        };
        self.swept = self.now;
        self.held_bytes = 0;
        self.behind = false;
        self.waiting.retain(|(ends, side)| {
            let Some(direction) = self.table.get_mut(ends).and_then(|both| both[*side].as_mut())
            else {
                return false;
            };
            direction.expire(self.now, direction.held_bytes() > too_much, &mut self.harvest);
            self.held_bytes += direction.held_bytes();
            self.behind |= direction.is_behind();
            direction.held_bytes() > 0
        });
    }

    /// Ends `count` connections: the longest idle, and those that are ours last.
    fn evict(&mut self, count: usize) {
        let worth = |each: &Direction| (each.is_ours(), each.last_packet());
        let mut ranked: Vec<_> = self
            .table
            .iter()
            .map(|(ends, both)| (both.iter().flatten().map(worth).max(), *ends))
            .collect();
        ranked.sort_unstable();
        for (_, ends) in &ranked[..count] {
            for mut direction in self.table.remove(ends).into_iter().flatten().flatten() {
                self.held_bytes -= direction.held_bytes();
                direction.finish(&mut self.harvest);
            }
        }
    }
}
