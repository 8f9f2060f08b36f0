//! Putting one direction of a TCP connection in order.

use std::collections::BTreeMap;

use super::{Nanos, Segment};

/// No retransmission lies this far back, so such a segment belongs to another connection.
const MAX_REWIND: i64 = 64 << 20;
/// What a held segment costs beyond its bytes.
const HELD_OVERHEAD: usize = 128;

/// The stream, in order.
pub enum Event<'a> {
    /// The new bytes of one packet.
    Bytes(&'a [u8], Nanos),
    /// This many bytes are in no packet of the capture.
    Missing(u64),
    /// This many bytes were cut off a packet.
    Snapped(u64),
}

/// A point in the capture, by both of its measures.
#[derive(Clone, Copy, Default)]
pub struct Moment {
    pub time: Nanos,
    pub packet: u64,
}

/// Positions count bytes from the first one seen, so they do not wrap as sequence numbers do.
pub struct Reassembler {
    /// The sequence number of position 0.
    origin: u32,
    next: i64,
    /// How far the receiver says it has got.
    acked: i64,
    finished: bool,
    /// Segments that lie beyond a hole.
    held: BTreeMap<i64, Span<Vec<u8>>>,
    held_bytes: usize,
}

struct Span<Data> {
    data: Data,
    snapped: usize,
    fin: bool,
    arrived: Moment,
}

/// The first stretch of bytes that later ones are waiting for.
pub struct Hole {
    pub since: Moment,
    /// The receiver has the bytes, so they will not be sent again.
    pub acked: bool,
}

impl Reassembler {
    pub fn starting_with(segment: &Segment) -> Self {
        let (origin, held) = (segment.data_sequence(), BTreeMap::new());
        Self { origin, next: 0, acked: 0, finished: false, held, held_bytes: 0 }
    }

    /// Whether `segment` can be of this connection, rather than a later one on the same ports.
    pub fn owns(&self, segment: &Segment, payload: &[u8]) -> bool {
        if segment.syn {
            return segment.data_sequence() == self.origin;
        }
        let position = self.position(segment.data_sequence());
        let is_past_the_end = self.finished && !(0..=self.next).contains(&position);
        payload.is_empty() || (!is_past_the_end && self.next - position < MAX_REWIND)
    }

    /// Whether the stream has been delivered up to its FIN.
    pub fn is_finished(&self) -> bool {
        self.finished
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    pub fn hole(&self) -> Option<Hole> {
        let (&end, span) = self.held.first_key_value()?;
        Some(Hole { since: span.arrived, acked: self.acked >= end })
    }

    pub fn acknowledge(&mut self, sequence: u32) {
        self.acked = self.acked.max(self.position(sequence));
    }

    pub fn push(
        &mut self,
        segment: &Segment,
        data: &[u8],
        now: Moment,
        out: &mut impl FnMut(Event),
    ) {
        let position = self.position(segment.data_sequence());
        let (snapped, fin) = (segment.snapped, segment.fin);
        if position <= self.next {
            self.deliver(position, Span { data, snapped, fin, arrived: now }, 0, out);
            // The receiver could not read what was held until this segment came.
            self.release(now.time, out);
        } else if !self.finished
            && self.held.get(&position).is_none_or(|twin| twin.data.len() < data.len())
        {
            let span = Span { data: data.to_vec(), snapped, fin, arrived: now };
            self.held_bytes += data.len() + HELD_OVERHEAD;
            if let Some(twin) = self.held.insert(position, span) {
                self.held_bytes -= twin.data.len() + HELD_OVERHEAD;
            }
        }
    }

    /// Stops waiting for the first hole.
    pub fn skip_hole(&mut self, out: &mut impl FnMut(Event)) {
        if let Some((&end, _)) = self.held.first_key_value() {
            out(Event::Missing((end - self.next) as u64));
            self.next = end;
            self.release(0, out);
        }
    }

    /// Delivers all that is held, since no more will come.
    pub fn flush(&mut self, out: &mut impl FnMut(Event)) {
        while !self.held.is_empty() {
            self.skip_hole(out);
        }
        // One more than the bytes may be the ack of a FIN.
        if !self.finished && self.acked > self.next + 1 {
            out(Event::Missing((self.acked - self.next) as u64));
        }
    }

    fn position(&self, sequence: u32) -> i64 {
        let expected = self.origin.wrapping_add(self.next as u32);
        self.next + i64::from(sequence.wrapping_sub(expected) as i32)
    }

    fn release(&mut self, not_before: Nanos, out: &mut impl FnMut(Event)) {
        while let Some(first) = self.held.first_entry().filter(|first| *first.key() <= self.next) {
            let (position, span) = first.remove_entry();
            self.held_bytes -= span.data.len() + HELD_OVERHEAD;
            self.deliver(position, span, not_before, out);
        }
    }

    fn deliver(
        &mut self,
        position: i64,
        span: Span<impl AsRef<[u8]>>,
        not_before: Nanos,
        out: &mut impl FnMut(Event),
    ) {
        if self.finished {
            return;
        }
        let data = span.data.as_ref();
        let seen = (self.next - position) as usize;
        if let Some(new) = data.get(seen..).filter(|new| !new.is_empty()) {
            out(Event::Bytes(new, span.arrived.time.max(not_before)));
            self.next += new.len() as i64;
        }
        let end = position + (data.len() + span.snapped) as i64;
        if end > self.next {
            out(Event::Snapped((end - self.next) as u64));
            self.next = end;
        }
        self.finished = span.fin && end == self.next;
    }
}
