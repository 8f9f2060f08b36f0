//! The slab of connections, which notes each one that is touched.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use super::session::Session;
use super::socket::Socket;
use super::tap::Tap;
use super::timers::{Timer, Timers};
use super::transport::{Dialler, Key, Link, Transport};

/// A key is a slot in these low bits, and a serial number above them.
const SLOT_BITS: u32 = 24;

pub(crate) struct Connections<S> {
    slots: Slab<Connection<S>>,
    serial: usize,
    dialler: Dialler,
    tap: Option<Arc<dyn Tap>>,
    /// The connections that the next turn must look at.
    touched: Vec<Key>,
    /// For each connection with a deadline, a time that is no later. So a deadline that keeps
    /// moving away costs a comparison each time.
    alarms: Timers<Key>,
    now: Instant,
}

struct Connection<S> {
    key: Key,
    session: S,
    socket: Socket,
    alarm: Option<Timer>,
    is_touched: bool,
}

fn slot(key: Key) -> usize {
    key.0 & ((1 << SLOT_BITS) - 1)
}

impl<S: Session> Connections<S> {
    pub fn new(dialler: Dialler, tap: Option<Arc<dyn Tap>>, now: Instant) -> Self {
        let (slots, alarms) = (Slab::new(), Timers::new());
        Self { slots, serial: 0, dialler, tap, touched: Vec::new(), alarms, now }
    }

    /// When the present turn began.
    pub fn now(&self) -> Instant {
        self.now
    }

    pub fn dial(
        &mut self,
        from: IpAddr,
        to: SocketAddr,
        session: impl FnOnce(Link) -> S,
    ) -> io::Result<Key> {
        let transport = (self.dialler)(from, to)?;
        self.insert(session(transport.link()), transport, false)
    }

    pub fn accept(&mut self, transport: Box<dyn Transport>, session: S) -> io::Result<Key> {
        self.insert(session, transport, true)
    }

    /// Puts a layer, such as TLS, around the transport of `key`.
    pub fn wrap(&mut self, key: Key, wrap: impl FnOnce(Box<dyn Transport>) -> Box<dyn Transport>) {
        if self.touch(key).is_some() {
            // A slab fills the slot that was emptied last.
            let connection = self.slots.remove(slot(key));
            self.slots.insert(Connection { socket: connection.socket.wrapped(wrap), ..connection });
        }
    }

    pub fn get(&self, key: Key) -> Option<&S> {
        Some(&self.slots.get(slot(key)).filter(|connection| connection.key == key)?.session)
    }

    /// The reactor will ask this session what it now wants.
    pub fn get_mut(&mut self, key: Key) -> Option<&mut S> {
        self.touch(key).map(|(session, _)| session)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, &S)> {
        self.slots.iter().map(|(_, connection)| (connection.key, &connection.session))
    }

    pub fn close(&mut self, key: Key) -> Option<S> {
        self.get(key)?;
        let connection = self.slots.remove(slot(key));
        self.alarms.cancel(connection.alarm);
        Some(connection.session)
    }

    pub(super) fn set_time(&mut self, now: Instant) {
        self.now = now;
    }

    pub(super) fn touch(&mut self, key: Key) -> Option<(&mut S, &mut Socket)> {
        let connection = find(&mut self.slots, key)?;
        if !std::mem::replace(&mut connection.is_touched, true) {
            self.touched.push(key);
        }
        Some((&mut connection.session, &mut connection.socket))
    }

    pub(super) fn touched(&self) -> &[Key] {
        &self.touched
    }

    pub(super) fn next_alarm(&self) -> Option<Instant> {
        self.alarms.next_due()
    }

    pub(super) fn pop_alarm(&mut self) -> Option<Key> {
        let key = self.alarms.pop_due(self.now)?;
        find(&mut self.slots, key)?.alarm = None;
        self.touch(key).map(|_| key)
    }

    /// Sets the alarms of the touched connections. Those with I/O to do stay touched.
    pub(super) fn end_turn(&mut self) {
        self.touched.retain(|&key| {
            let Some(connection) = find(&mut self.slots, key) else { return false };
            let Connection { session, socket, alarm, is_touched, .. } = connection;
            if let Some(deadline) = session.poll_deadline()
                && alarm.is_none_or(|(due, _)| deadline < due)
            {
                let earlier = self.alarms.set(deadline, key);
                self.alarms.cancel(alarm.replace(earlier));
            }
            *is_touched = (socket.may_read() && session.wants_to_read())
                || (socket.may_write() && (session.wants_to_write() || socket.has_output()));
            *is_touched
        });
    }

    fn insert(
        &mut self,
        session: S,
        mut transport: Box<dyn Transport>,
        is_established: bool,
    ) -> io::Result<Key> {
        self.serial += 1;
        let key = Key(self.serial << SLOT_BITS | self.slots.vacant_key());
        transport.watch(key)?;
        let socket = Socket::new(transport, is_established, self.tap.as_ref());
        self.slots.insert(Connection { key, session, socket, alarm: None, is_touched: true });
        self.touched.push(key);
        Ok(key)
    }
}

fn find<S>(slots: &mut Slab<Connection<S>>, key: Key) -> Option<&mut Connection<S>> {
    slots.get_mut(slot(key)).filter(|connection| connection.key == key)
}
