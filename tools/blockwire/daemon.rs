//! What `serve` and `master` share: their network options, and running until a signal comes.

use crossbeam_channel::{Receiver, Select, unbounded};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use blockwire::NetConfig;
use blockwire::net::{IpNet, Limits};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::options::Protection;
use crate::size::parse_size;

type SetLimit = fn(&mut Limits, usize);

const LIMITS: [(&str, SetLimit); 12] = [
    ("message-size", |limits, value| limits.message_size = value),
    ("transit-bytes", |limits, value| limits.transit_bytes = Some(value)),
    ("transit-bytes-per-connection", |limits, value| limits.transit_bytes_per_connection = value),
    ("partial-messages", |limits, value| limits.partial_messages = value),
    ("partial-messages-per-connection", |limits, value| {
        limits.partial_messages_per_connection = value;
    }),
    ("connections", |limits, value| limits.connections = value),
    ("queued-replies", |limits, value| limits.queued_replies = value),
    ("queued-reply-bytes", |limits, value| limits.queued_reply_bytes = value),
    ("pending-requests", |limits, value| limits.pending_requests = value),
    ("pending-request-bytes", |limits, value| limits.pending_request_bytes = value),
    ("records-per-batch", |limits, value| limits.records_per_batch = value),
    ("name-length", |limits, value| limits.name_length = value),
];

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Network")]
pub struct Network {
    #[command(flatten)]
    protection: Protection,

    /// Believe the IP in a header if it is in this network, for peers behind NAT
    #[arg(long, value_name = "CIDR")]
    trust_network: Vec<IpNet>,

    /// Change a limit, such as message-size=256m or connections=1000
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_limit)]
    limit: Vec<(SetLimit, usize)>,

    /// Close a connection that stands still in the middle of a message [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    stall_timeout: Option<Duration>,

    /// Poll for this long before sleeping; 0s never polls [default: 50us]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    spin: Option<Duration>,
}

impl Network {
    pub fn config(&self, listen: SocketAddr) -> Result<NetConfig> {
        let mut config = self.protection.config(listen)?;
        config.trusted_networks.clone_from(&self.trust_network);
        config.stall_timeout = self.stall_timeout.unwrap_or(config.stall_timeout);
        config.spin = self.spin.unwrap_or(config.spin);
        self.limit.iter().for_each(|&(set, value)| set(&mut config.limits, value));
        Ok(config)
    }
}

fn parse_limit(text: &str) -> Result<(SetLimit, usize), String> {
    let (name, value) = text.split_once('=').unwrap_or((text, ""));
    let known = LIMITS.iter().find(|(known, _)| *known == name);
    let (_, set) = known
        .ok_or_else(|| format!("the limits are {}", LIMITS.map(|(name, _)| name).join(", ")))?;
    Ok((*set, parse_size(value)?.try_into().unwrap_or(usize::MAX)))
}

/// How long a start that a signal has met may still take. One that ends is then shut down cleanly.
const LAST_OF_START: Duration = Duration::from_millis(500);

/// The signals that end the process.
pub struct Daemon(Receiver<i32>);

impl Daemon {
    /// `None` means that a signal came, and the start is stuck.
    pub fn start<T: Send + 'static>(
        start: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Option<(Self, T)>> {
        // Each peer takes two descriptors, and the usual soft limit of 1024 is there only for `select`.
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        let (mut signals, (pass_on, signalled)) = (Signals::new([SIGINT, SIGTERM])?, unbounded());
        thread::spawn(move || signals.forever().try_for_each(|signal| pass_on.send(signal)));
        let daemon = Self(signalled);
        let service = daemon.in_background(start).recv_timeout(LAST_OF_START).ok().transpose()?;
        Ok(service.map(|service| (daemon, service)))
    }

    /// Returns the signal.
    pub fn announce_and_wait(&self, addr: SocketAddr, metrics: Option<SocketAddr>) -> Result<i32> {
        writeln!(io::stdout(), "listening on {addr}")?;
        // A reader may have closed its end after the line that it waits for.
        let _ = metrics.map(|addr| writeln!(io::stdout(), "metrics on {addr}"));
        Ok(self.0.recv()?)
    }

    /// Returns once `work` is done or a signal is waiting, with the channel that gets its result.
    pub fn in_background<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Receiver<T> {
        let (done, result) = unbounded();
        thread::spawn(move || done.send(work()));
        let mut either = Select::new();
        either.recv(&self.0);
        either.recv(&result);
        either.ready();
        result
    }
}
