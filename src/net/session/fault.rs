//! Why a connection ends, and who is to blame.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::time::Duration;

use crate::wire::tls::TlsError;

pub(in crate::net) enum Fault {
    /// The socket failed, or the peer closed it.
    Network(io::Error),
    /// The peer broke the protocol or a limit, which is worth a warning.
    Peer(io::Error),
    /// We chose to close it, for this reason.
    Ours(&'static str),
    /// The peer has answered no ping for this long.
    Silent(Duration),
}

impl Fault {
    pub fn peer(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::Peer(io::Error::new(ErrorKind::InvalidData, cause))
    }

    pub fn of_transport(cause: io::Error) -> Self {
        if TlsError::within(&cause).is_some() { Self::Peer(cause) } else { Self::Network(cause) }
    }

    pub fn another_protocol() -> Self {
        Self::peer("it wrote back on our socket, so it speaks another protocol")
    }

    pub fn stalled(limit: Duration) -> Self {
        Self::Peer(io::Error::new(ErrorKind::TimedOut, format!("no progress for {limit:?}")))
    }
}

impl From<Fault> for io::Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Network(cause) | Fault::Peer(cause) => cause,
            Fault::Silent(limit) => {
                Self::new(ErrorKind::TimedOut, format!("it has been silent for {limit:?}"))
            }
            Fault::Ours(reason) => Self::other(format!("we closed it, because {reason}")),
        }
    }
}
