//! What passes between the reactor and the state of one connection.

use std::io;
use std::time::Instant;

use crate::buffer::SendQueue;

/// One connection's part of a protocol. It does no I/O, and reads no clock.
pub(crate) trait Session {
    fn wants_to_read(&self) -> bool;

    fn wants_to_write(&self) -> bool;

    /// Where the next read goes: first into this room of the session's own, and then at most this
    /// many bytes into the reactor's scratch buffer. They must not both be empty.
    fn poll_read_room(&mut self) -> (&mut [u8], usize);

    /// The bytes to write next, if there are any.
    fn poll_transmit(&mut self) -> Option<&mut SendQueue>;

    fn poll_deadline(&self) -> Option<Instant>;
}

/// What has happened to a connection.
pub(crate) enum Event<'a> {
    /// Dialling has succeeded.
    Connected,
    /// The connection is encrypted, and its peer has proved itself.
    Secured,
    /// `direct` bytes were read into the session's room, and then `scratch`. With neither, it is a sign of life.
    Received { direct: usize, scratch: &'a [u8] },
    /// A turn of writing is over. If it is blocked, the socket takes no more for now.
    Sent { bytes: usize, is_blocked: bool },
    /// The session's deadline has come.
    Deadline,
    /// The socket has failed or the peer has closed it. The protocol must close the connection.
    Ended(io::Error),
}
