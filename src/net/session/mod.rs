//! One connection's framing, login and deadlines, with no I/O.

mod arrival;
mod fault;
mod login;
mod progress;
mod receiving;
mod sending;
mod streams;

use std::time::Instant;

pub(super) use self::arrival::{Arrived, Holding, Intake, PARTIAL_MESSAGE_OVERHEAD};
pub(super) use self::fault::Fault;
pub(super) use self::receiving::ReceivingConnection;
pub(super) use self::sending::{Expiry, SendingConnection};
pub(super) use self::streams::{Demand, has_room};
use super::ConnectionManagerId;
use crate::buffer::SendQueue;
use crate::reactor::Session;

/// In Spark's protocol, messages go only from the side that dialled.
pub(super) enum Connection {
    Sending(SendingConnection),
    Receiving(ReceivingConnection),
}

impl Connection {
    pub fn as_sending(&self) -> Option<&SendingConnection> {
        if let Self::Sending(connection) = self { Some(connection) } else { None }
    }

    pub fn as_receiving(&self) -> Option<&ReceivingConnection> {
        if let Self::Receiving(connection) = self { Some(connection) } else { None }
    }

    pub fn peer(&self) -> Option<ConnectionManagerId> {
        match self {
            Self::Sending(connection) => Some(connection.peer()),
            Self::Receiving(connection) => Some(connection.identity()?.peer),
        }
    }

    /// Frees the requests and acks of the calls that are no longer open.
    pub fn retain_calls(&mut self, is_open: impl Fn(i32) -> bool) {
        match self {
            Self::Sending(connection) => connection.retain_requests(is_open),
            Self::Receiving(connection) => connection.retain_acks(is_open),
        }
    }

    /// Frees the buffers that a burst left behind.
    pub fn trim(&mut self) {
        if let Self::Sending(connection) = self {
            connection.trim();
        }
    }
}

impl Session for Connection {
    /// A sending connection is read too, which is how its end is noticed.
    fn wants_to_read(&self) -> bool {
        self.as_receiving().is_none_or(|connection| !connection.is_paused())
    }

    fn wants_to_write(&self) -> bool {
        self.as_sending().is_some_and(SendingConnection::wants_to_write)
    }

    fn poll_read_room(&mut self) -> (&mut [u8], usize) {
        match self {
            Self::Sending(_) => (&mut [], usize::MAX),
            Self::Receiving(connection) => connection.poll_read_room(),
        }
    }

    fn poll_transmit(&mut self) -> Option<&mut SendQueue> {
        if let Self::Sending(connection) = self { connection.poll_transmit() } else { None }
    }

    fn poll_deadline(&self) -> Option<Instant> {
        match self {
            Self::Sending(connection) => connection.poll_deadline(),
            Self::Receiving(connection) => connection.poll_deadline(),
        }
    }
}
