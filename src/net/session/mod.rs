//! One connection's framing, login, flow control and deadlines, with no I/O.

mod arrival;
mod connection;
mod fault;
mod liveness;
mod login;
mod progress;
mod receiving;
mod sending;
mod streams;

pub(super) use self::arrival::{Arrived, Holding, Intake, PARTIAL_MESSAGE_OVERHEAD};
pub(super) use self::connection::Connection;
pub(super) use self::fault::Fault;
pub(super) use self::liveness::PING_EVERY;
pub(super) use self::login::ClientLogin;
pub(super) use self::receiving::ReceivingConnection;
pub(super) use self::sending::{Expiry, SendingConnection};
pub(super) use self::streams::{Demand, has_room};
