//! What can go wrong between nodes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{error, fmt, io};

use super::ConnectionManagerId;
use crate::printable;
use crate::wire::Dialect;
use crate::wire::sasl::SaslError;
use crate::wire::tls::{CertificateError, TlsError};

/// Why a message got no ack, or a node could not start.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum NetError {
    /// The peer could not be dialled, so it has none of the message.
    #[non_exhaustive]
    Connect { peer: ConnectionManagerId, cause: Arc<io::Error> },
    /// A connection with the peer ended before the ack came. The request may have run.
    #[non_exhaustive]
    ConnectionLost {
        peer: ConnectionManagerId,
        cause: Arc<io::Error>,
        dialect: Dialect,
        dialled_back: bool,
    },
    /// No ack came in time. The request may have run, or may yet.
    #[non_exhaustive]
    Timeout { peer: ConnectionManagerId, after: Duration, dialled_back: bool },
    /// The peer has sent nothing for so long that another was asked instead. The request may yet run.
    #[non_exhaustive]
    Silent { peer: ConnectionManagerId, after: Duration },
    /// The peer answered that the request failed.
    #[non_exhaustive]
    Remote { peer: ConnectionManagerId, text: String },
    /// The peer had no room for the request, and did not run it.
    #[non_exhaustive]
    Busy { peer: ConnectionManagerId, text: String },
    /// The login failed, so the peer has none of the message.
    #[non_exhaustive]
    Login { peer: ConnectionManagerId, cause: LoginFailure },
    /// The message or its ack is over the size limit.
    #[non_exhaustive]
    TooLarge { size: u64, limit: usize },
    /// The peer is Spark or a node of the first release, which does not know the request.
    #[non_exhaustive]
    NoLink { peer: ConnectionManagerId },
    /// The reader behind a streamed [`Body`](super::Body) failed.
    Body(Arc<io::Error>),
    /// The writer that an ack was streamed to failed.
    Sink(Arc<io::Error>),
    /// Too many requests are waiting for acks, and this sender does not wait for room.
    QueueFull,
    /// The connection manager has shut down.
    Shutdown,
    /// The stream or fetcher that the request was for has been dropped.
    Cancelled,
    /// Waiting here would stop the loop that settles the promise.
    WaitOnLoop,
    /// The text names no node.
    #[non_exhaustive]
    Address { text: String, cause: Arc<io::Error> },
    /// The host's name could not be looked up.
    #[non_exhaustive]
    Lookup { text: String, cause: Arc<io::Error> },
    /// The listener or its threads could not be set up.
    #[non_exhaustive]
    Listen { addr: SocketAddr, cause: Arc<io::Error> },
    /// A certificate or key cannot be used.
    Certificate(CertificateError),
    /// The settings need TLS, and this build lacks the `tls` feature or they also turn it off.
    NoTls,
    /// The address is beyond loopback, with neither a secret nor the `insecure` setting.
    #[non_exhaustive]
    Exposed { addr: SocketAddr },
}

impl fmt::Display for NetError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connect { peer, cause } => write!(f, "cannot connect to {peer}: {cause}"),
            Self::ConnectionLost { peer, cause, dialect, dialled_back } => write!(
                f,
                "lost the connection to {peer}: {cause}{}",
                loss_hint(*dialect, *dialled_back)
            ),
            Self::Timeout { peer, after, dialled_back } => write!(
                f,
                "no answer from {peer} within {after:?}{}",
                if *dialled_back { "" } else { NEVER_DIALLED_BACK }
            ),
            Self::Silent { peer, after } => write!(f, "{peer} has been silent for {after:?}"),
            Self::Remote { peer, text } => {
                write!(f, "{peer} answered with an error: {}", first_line(text))
            }
            Self::Busy { peer, text } => write!(f, "{peer} is busy: {}", first_line(text)),
            Self::Login { peer, cause } => write!(f, "cannot log in to {peer}: {cause}"),
            Self::TooLarge { size, limit } => write!(
                f,
                "a message of {size} bytes is over the limit of {limit}: split it into smaller ones"
            ),
            Self::NoLink { peer } => {
                write!(f, "{peer} is Spark or an older node, and cannot take this request")
            }
            Self::Body(cause) => write!(f, "cannot read the message to send: {cause}"),
            Self::Sink(cause) => write!(f, "cannot write the answer: {cause}"),
            Self::QueueFull => write!(
                f,
                "too many requests are waiting for acks: wait for some of them, then send again"
            ),
            Self::Cancelled => write!(f, "the request was cancelled"),
            Self::Shutdown => write!(f, "the connection manager has shut down"),
            Self::WaitOnLoop => write!(
                f,
                "cannot wait for a promise on the event loop's thread: give it a callback instead"
            ),
            Self::Address { text, cause } => {
                write!(f, "cannot use \"{}\" as HOST:PORT: {cause}", printable(text))
            }
            Self::Lookup { text, cause } => {
                write!(f, "cannot look up {}: {cause}", printable(text))
            }
            Self::Listen { addr, cause } => write!(f, "cannot listen on {addr}: {cause}"),
            Self::Certificate(cause) => cause.fmt(f),
            Self::NoTls if cfg!(feature = "tls") => {
                write!(f, "certificates need TLS, which `--encryption never` turns off")
            }
            Self::NoTls => write!(
                f,
                "these settings need TLS, and this build lacks the `tls` feature: add it, or choose `Encryption::Never` to send in the clear"
            ),
            Self::Exposed { addr } => write!(
                f,
                "listening on {addr} would let anyone connect: set a secret, or opt out with `insecure`"
            ),
        }
    }
}

// A derived source would be the `Arc`, which callers could not downcast.
impl error::Error for NetError {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        match self {
            Self::Connect { cause, .. }
            | Self::ConnectionLost { cause, .. }
            | Self::Address { cause, .. }
            | Self::Lookup { cause, .. }
            | Self::Listen { cause, .. }
            | Self::Body(cause)
            | Self::Sink(cause) => Some(&**cause),
            Self::Login { cause, .. } => Some(cause),
            _ => None,
        }
    }
}

/// Why a login did not succeed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LoginFailure {
    /// The exchange went wrong.
    #[error(transparent)]
    Sasl(#[from] SaslError),
    /// The connection could not be encrypted.
    #[error(transparent)]
    Tls(TlsError),
    /// Only this side has a secret.
    #[error("this side has a secret and the peer has none")]
    PeerHasNoSecret,
    /// The peer tried to have us answer our own challenge.
    #[error("the peer sent back one of our own challenges")]
    Reflected,
}

/// A wrong secret is one failure, with TLS or without.
impl From<TlsError> for LoginFailure {
    fn from(error: TlsError) -> Self {
        if error == TlsError::WrongSecret {
            SaslError::WrongSecret.into()
        } else {
            Self::Tls(error)
        }
    }
}

impl NetError {
    /// Whether the peer has given no sign of life, as when it is stopped or cut off.
    pub(crate) fn is_silence(&self) -> bool {
        match self {
            Self::Connect { cause, .. } | Self::ConnectionLost { cause, .. } => {
                cause.kind() == io::ErrorKind::TimedOut
            }
            other => matches!(other, Self::Silent { .. }),
        }
    }

    /// Whether sending the same message again may succeed.
    pub fn is_retryable(&self) -> bool {
        matches!(
            self,
            Self::Connect { .. }
                | Self::ConnectionLost { .. }
                | Self::Timeout { .. }
                | Self::Silent { .. }
                | Self::Busy { .. }
                | Self::Lookup { .. }
                | Self::QueueFull
        )
    }
}

const NEVER_DIALLED_BACK: &str = ". It accepted the connection but never dialled back. Likely causes: it is stopped, a firewall or \
    NAT keeps it from our listening port, it speaks the other dialect, or it requires a secret";

fn loss_hint(dialect: Dialect, dialled_back: bool) -> &'static str {
    match (dialect.has_error_acks(), dialled_back) {
        (true, true) => "",
        (true, false) => {
            ". It never dialled back. Likely causes: it requires a secret and was given none, it speaks the other dialect, or a firewall or NAT keeps it from our listening port"
        }
        (false, true) => {
            ". In dialect 1.0, that is how a node says that a request failed: its log has the cause"
        }
        (false, false) => {
            ". In dialect 1.0, that is how a node says that a request failed: its log has the cause. It may also \
             require a secret, speak the other dialect, or be kept from dialling back by a firewall or NAT"
        }
    }
}

/// Spark sends whole stack traces.
fn first_line(text: &str) -> impl fmt::Display {
    printable(
        text.lines()
            .next()
            .map_or("(no cause given)", |line| &line[..line.floor_char_boundary(1000)]),
    )
}
