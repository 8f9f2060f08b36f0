//! One direction of one TCP connection, and how long it waits for what it lacks.

use super::reassembler::{Moment, Reassembler};
use super::stream::{Harvest, Stream, Verdict};
use super::{Nanos, Segment};

/// How far a capture may misplace a packet: by this much time, or this many packets.
const DISORDER: Moment = Moment { time: 1_000_000_000, packet: 4096 };
/// How long TCP may take to send a lost packet again.
const RETRANSMISSION: Nanos = 120_000_000_000;

pub struct Direction {
    tcp: Reassembler,
    /// `None` once it has ended or proved to be another protocol. `tcp` stays, to tell a late
    /// duplicate from a new connection.
    stream: Option<Box<Stream>>,
    last_seen: Moment,
    /// When a FIN or a reset passed.
    closed: Option<Nanos>,
    claimed_port: Option<u16>,
}

impl Direction {
    pub fn starting_with(segment: &Segment) -> Self {
        Self {
            tcp: Reassembler::starting_with(segment),
            stream: Some(Box::new(Stream::new(segment.from, segment.to, !segment.syn))),
            last_seen: Moment::default(),
            closed: None,
            claimed_port: None,
        }
    }

    pub fn owns(&self, segment: &Segment, payload: &[u8]) -> bool {
        let reopens = segment.syn && self.closed.is_some_and(|closed| segment.time > closed);
        !reopens && self.tcp.owns(segment, payload)
    }

    pub fn is_ours(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.verdict() == Verdict::Ours)
    }

    /// Whether it may yet yield a message that is older than the current packet.
    pub fn is_behind(&self) -> bool {
        self.is_ours() && self.held_bytes() > 0
    }

    pub fn last_packet(&self) -> u64 {
        self.last_seen.packet
    }

    pub fn held_bytes(&self) -> usize {
        self.stream.as_ref().map_or(0, |stream| stream.held_bytes() + self.tcp.held_bytes())
    }

    pub fn acknowledge(&mut self, sequence: u32) {
        self.tcp.acknowledge(sequence);
    }

    /// The port at which its sender says that it listens.
    pub fn claimed_port(&self) -> Option<u16> {
        self.claimed_port
    }

    pub fn set_opposite_port(&mut self, port: Option<u16>) {
        self.stream.iter_mut().for_each(|stream| stream.opposite_port = port);
    }

    pub fn close(&mut self, time: Nanos) {
        self.closed.get_or_insert(time);
    }

    pub fn push(&mut self, segment: &Segment, payload: &[u8], now: Moment, harvest: &mut Harvest) {
        self.last_seen = now;
        if segment.fin {
            self.close(now.time);
        }
        let Some(stream) = &mut self.stream else { return };
        self.tcp.push(segment, payload, now, &mut |event| stream.handle(event, harvest));
        self.claimed_port = stream.claimed_port();
        if self.tcp.is_finished() || stream.verdict() == Verdict::Foreign {
            self.finish(harvest);
        }
    }

    /// Gives up on what is overdue, or with `all` on everything that it waits for.
    pub fn expire(&mut self, now: Moment, all: bool, harvest: &mut Harvest) {
        let Some(stream) = &mut self.stream else { return };
        let age = |since: Moment| now.time.saturating_sub(since.time);
        let is_stale = |since: Moment| {
            age(since) > DISORDER.time || now.packet - since.packet > DISORDER.packet
        };
        while let Some(hole) = self.tcp.hole()
            && (all || hole.acked && is_stale(hole.since) || age(hole.since) > RETRANSMISSION)
        {
            self.tcp.skip_hole(&mut |event| stream.handle(event, harvest));
        }
        if all || is_stale(self.last_seen) {
            stream.decide(harvest);
        }
    }

    pub fn finish(&mut self, harvest: &mut Harvest) {
        if let Some(mut stream) = self.stream.take() {
            self.tcp.flush(&mut |event| stream.handle(event, harvest));
            stream.finish(harvest);
        }
    }
}
