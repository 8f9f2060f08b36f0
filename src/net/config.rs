//! Settings of a [`ConnectionManager`](super::ConnectionManager).

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use super::{Address, Encryption};
use crate::reactor::Tap;
use crate::wire::sasl::Secret;
use crate::wire::tls::Certificates;
use crate::wire::{Dialect, MAX_MESSAGE_SIZE, link};

/// How a node listens, dials and waits. Start from the default and set the fields you need.
///
/// ```
/// use blockwire::{ConnectionManager, NetConfig, Secret};
///
/// let mut config = NetConfig::default();
/// config.secret = Some(Secret::new("s3cret")?);
/// config.limits.message_size = 16 << 20;
/// let manager = ConnectionManager::start(config)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NetConfig {
    /// Where to listen. The default is a free port of 127.0.0.1. Spark and nodes of the first
    /// release dial this to answer, so their clients too need an address that they can reach.
    pub listen: SocketAddr,
    /// Where other nodes reach this one, if that is not its listening port at the IP that the master
    /// sees, as behind NAT or a published port. The default is none.
    pub advertise: Option<Address>,
    /// With a secret, every connection logs in. The default is none.
    pub secret: Option<Secret>,
    /// By default, TLS is used whenever there is a secret or a certificate.
    pub encryption: Encryption,
    /// With these, every peer needs a certificate from the same CA. The default is none.
    pub certificates: Option<Certificates>,
    /// Allows listening beyond loopback with no secret or certificate. The default is no.
    pub insecure: bool,
    /// The dialect for peers that have not dialled us first. The default is 1.1.
    pub dialect: Dialect,
    /// Networks in which a header's IP is believed, for peers behind NAT or with several
    /// interfaces. By default, answers go only to the IP that a request came from.
    pub trusted_networks: Vec<IpNet>,
    /// Threads that run handlers, and as many again that run callbacks, readers and writers. More
    /// start while most of those are blocked. The default is 4.
    pub workers: usize,
    /// How long the loop and waiting callers poll before they sleep, since waking a thread costs
    /// more than a round trip. They stop polling while the cores are busy. The default is 50 µs.
    pub spin: Duration,
    /// How long dialling may take, and then our login. The default is 10 s.
    pub connect_timeout: Duration,
    /// How long a request waits for its ack. It starts again whenever a long request or its ack
    /// moves, so size alone never times a transfer out. The default is Spark's 120 s.
    pub ack_timeout: Duration,
    /// How long a connection may stand still in the middle of a message. The default is 60 s.
    pub stall_timeout: Duration,
    /// How long a blockwire node that owes an ack may be silent, pings included. The default is 5 s.
    pub silence_timeout: Duration,
    /// How long a block's holder may be silent before another, or the master, is asked. Keep it over
    /// the second that lies between two pings. The default is 2.5 s.
    pub failover_timeout: Duration,
    /// How long an accepted connection has to log in. The default is 5 s.
    pub login_timeout: Duration,
    /// Bounds on what peers and callers can make the node hold.
    pub limits: Limits,
    /// Sees every byte that is sent or received. The default is none.
    pub tap: Option<Arc<dyn Tap>>,
    /// False only where a simulation needs a node of the first release.
    pub(super) knows_links: bool,
}

impl Default for NetConfig {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            advertise: None,
            secret: None,
            encryption: Encryption::default(),
            certificates: None,
            insecure: false,
            dialect: Dialect::default(),
            trusted_networks: Vec::new(),
            workers: 4,
            spin: Duration::from_micros(50),
            connect_timeout: Duration::from_secs(10),
            ack_timeout: Duration::from_secs(120),
            stall_timeout: Duration::from_secs(60),
            silence_timeout: Duration::from_secs(5),
            failover_timeout: Duration::from_millis(2500),
            login_timeout: Duration::from_secs(5),
            limits: Limits::default(),
            tap: None,
            knows_links: true,
        }
    }
}

/// The bounds on a node's queues, buffers and tables. `docs/configuration.md` has the defaults,
/// and what happens past each.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The bytes in one message, sent or received. With Spark, and in a batch, they stay under 2 GiB.
    pub message_size: usize,
    /// The bytes of all requests that are arriving or unanswered. `None` means an eighth of the
    /// memory budget and 20 MiB under a `BlockManager`, and 2 GiB otherwise. Queued acks and reading
    /// ahead may each take a quarter as much again.
    pub transit_bytes: Option<usize>,
    /// One connection's share of those bytes.
    pub transit_bytes_per_connection: usize,
    /// The messages that are unfinished at once on all connections.
    pub partial_messages: usize,
    /// The messages that are unfinished at once on one connection.
    pub partial_messages_per_connection: usize,
    /// The connections in each direction.
    pub connections: usize,
    /// The acks queued for one peer.
    pub queued_replies: usize,
    /// Their bytes. A quarter of `transit_bytes` applies if that is less.
    pub queued_reply_bytes: usize,
    /// Our requests that wait for an ack.
    pub pending_requests: usize,
    /// Their bytes. Those up to 64 KiB are counted apart, so that large ones never hold them up.
    pub pending_request_bytes: usize,
    /// The records in one block message.
    pub records_per_batch: usize,
    /// The UTF-16 units in a block name that a peer sends.
    pub name_length: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            message_size: link::LARGEST_MESSAGE,
            transit_bytes: None,
            transit_bytes_per_connection: usize::MAX,
            partial_messages: 65_536,
            partial_messages_per_connection: 16_384,
            connections: 16_384,
            queued_replies: 16_384,
            queued_reply_bytes: 256 << 20,
            pending_requests: 65_536,
            pending_request_bytes: 256 << 20,
            records_per_batch: 131_072,
            name_length: 1024,
        }
    }
}

impl Limits {
    pub(crate) fn largest_message(&self, is_on_link: bool) -> usize {
        self.message_size.min(if is_on_link { link::LARGEST_MESSAGE } else { MAX_MESSAGE_SIZE })
    }
}
