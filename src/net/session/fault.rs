//! Why a connection ends, and who is to blame.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::time::Duration;

pub(in crate::net) enum Fault {
    /// The socket failed, or the peer closed it.
    Network(io::Error),
    /// The peer broke the protocol or a limit, which is worth a warning.
    Peer(io::Error),
    /// We chose to close it, for this reason.
    Ours(&'static str),
}

impl Fault {
    pub fn peer(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::Peer(io::Error::new(ErrorKind::InvalidData, cause))
    }

    pub fn stalled(limit: Duration) -> Self {
        Self::Peer(io::Error::new(ErrorKind::TimedOut, format!("no progress for {limit:?}")))
    }
}

impl From<Fault> for io::Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Network(cause) | Fault::Peer(cause) => cause,
            Fault::Ours(reason) => Self::other(format!("we closed it, because {reason}")),
        }
    }
}
