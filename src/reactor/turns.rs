//! Giving each connection a bounded turn to read and write, and telling the protocol what happened.

use std::time::Instant;

use super::connections::Connections;
use super::session::{Event, Session};
use super::transport::{Key, Readiness, Transport};

const SCRATCH_SIZE: usize = 64 << 10;
// What one connection may do before the others get a turn.
const READS_PER_TURN: usize = 16;
const BYTES_PER_TURN: usize = 512 << 10;

/// All that a loop knows and decides.
pub(crate) trait Protocol {
    type Session: Session;
    type Command;

    fn connections(&mut self) -> &mut Connections<Self::Session>;

    fn handle_accepted(&mut self, transport: Box<dyn Transport>);

    fn handle_event(&mut self, key: Key, event: Event<'_>);

    fn handle_command(&mut self, command: Self::Command);

    /// Does what follows from the commands and events so far, and what has fallen due.
    fn poll(&mut self);

    /// When [`poll`](Self::poll) must be called even if nothing happens.
    fn poll_deadline(&self) -> Option<Instant>;

    fn is_finished(&self) -> bool;
}

/// Its transports and the time are passed in, so a simulation runs it unchanged.
pub(crate) struct Reactor<P> {
    pub protocol: P,
    scratch: Box<[u8]>,
}

impl<P: Protocol> Reactor<P> {
    pub fn new(protocol: P) -> Self {
        Self { protocol, scratch: vec![0; SCRATCH_SIZE].into() }
    }

    pub fn set_time(&mut self, now: Instant) {
        self.protocol.connections().set_time(now);
    }

    /// Whether [`turn`](Self::turn) must be called again before sleeping.
    pub fn has_work(&mut self) -> bool {
        !self.protocol.connections().touched().is_empty()
    }

    pub fn next_deadline(&mut self) -> Option<Instant> {
        let alarm = self.protocol.connections().next_alarm();
        alarm.into_iter().chain(self.protocol.poll_deadline()).min()
    }

    pub fn handle_readiness(&mut self, key: Key, readiness: Readiness) {
        let Some((_, socket)) = self.protocol.connections().touch(key) else { return };
        match socket.handle_readiness(readiness) {
            Ok(false) => {}
            Ok(true) => self.protocol.handle_event(key, Event::Connected),
            Err(cause) => self.protocol.handle_event(key, Event::Ended(cause)),
        }
    }

    /// Reads come first, so that their answers go out in the same turn.
    pub fn turn(&mut self) {
        self.protocol.poll();
        for step in [Self::read, Self::write] {
            for position in 0..self.protocol.connections().touched().len() {
                let key = self.protocol.connections().touched()[position];
                step(self, key);
            }
        }
        while let Some(key) = self.protocol.connections().pop_alarm() {
            self.meet_deadline(key);
        }
        self.protocol.poll();
        self.protocol.connections().end_turn();
    }

    fn read(&mut self, key: Key) {
        let (mut direct_total, mut scratch_total) = (0, 0);
        for _ in 0..READS_PER_TURN {
            let Some((session, socket)) = self.protocol.connections().touch(key) else { return };
            // Bytes in the scratch buffer are small messages, which cost far more for their size.
            let has_turn = direct_total < BYTES_PER_TURN && scratch_total < SCRATCH_SIZE;
            if !(has_turn && socket.may_read() && session.wants_to_read()) {
                return;
            }
            let (room, scratch_len) = session.poll_read_room();
            let scratch = &mut self.scratch[..scratch_len.min(SCRATCH_SIZE)];
            let (outcome, room) = (socket.read(room, scratch), room.len());
            let has_heard = socket.poll_heard();
            if socket.poll_secured() {
                self.protocol.handle_event(key, Event::Secured);
            }
            let event = match outcome {
                Ok(0) if !has_heard => continue,
                Ok(count) => {
                    let direct = count.min(room);
                    direct_total += direct;
                    scratch_total += count - direct;
                    Event::Received { direct, scratch: &scratch[..count - direct] }
                }
                Err(cause) => Event::Ended(cause),
            };
            self.protocol.handle_event(key, event);
        }
    }

    fn write(&mut self, key: Key) {
        let Some((session, socket)) = self.protocol.connections().touch(key) else { return };
        if !(socket.may_write() && (session.wants_to_write() || socket.has_output())) {
            return;
        } else if let Err(cause) = socket.flush() {
            return self.protocol.handle_event(key, Event::Ended(cause));
        }
        let mut bytes = 0;
        while bytes < BYTES_PER_TURN
            && socket.may_write()
            && let Some(queue) = session.poll_transmit()
        {
            match socket.write(queue) {
                Ok(count) => bytes += count,
                Err(cause) => return self.protocol.handle_event(key, Event::Ended(cause)),
            }
        }
        let is_blocked = !socket.may_write();
        self.protocol.handle_event(key, Event::Sent { bytes, is_blocked });
    }

    fn meet_deadline(&mut self, key: Key) {
        if let Some((_, socket)) = self.protocol.connections().touch(key) {
            socket.assume_ready();
            self.read(key);
            self.write(key);
        }
        let connections = self.protocol.connections();
        let deadline = connections.get(key).and_then(Session::poll_deadline);
        if deadline.is_some_and(|deadline| deadline <= connections.now()) {
            self.protocol.handle_event(key, Event::Deadline);
        }
    }
}
