//! Everything that has no peer to stand beside: interfaces, the stores, clusters and hostile peers.

mod calls;
mod cluster;
mod commands;
mod flight;
mod hostile;
mod link;
mod local;
mod resident;
mod rig;
mod shuffle;

use anyhow::Result;
use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Args {
    /// What to measure [default: all but the soak]
    #[arg(value_enum)]
    topics: Vec<Topic>,

    #[arg(long, hide = true)]
    exchange_node: Option<u32>,

    #[arg(long, hide = true)]
    exchange_master: Option<std::net::SocketAddr>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Topic {
    /// Blocking, future and callback calls; threads, peers and a secret
    Calls,
    /// Sizes from 0 bytes to 1 GiB
    Sizes,
    /// Polling on and off while every core is busy, and an idle node
    Busy,
    /// A round trip of 20 ms, and a block of 5 GiB
    Link,
    /// Memory hits beside moka, eviction, spills and shuffle writes
    Local,
    /// Peak resident memory under a 64 MiB budget
    Resident,
    /// Replication, the fetcher, 100 nodes and a master with a million blocks
    Cluster,
    /// Whole shuffles beside a plain write
    Shuffle,
    /// Shuffles beside one on Arrow Flight
    Flight,
    /// A block of 3 GiB, and ten million small ones
    Scale,
    /// A 1 GiB file beside a plain TCP copy, start-up and the word count
    Commands,
    /// 5,000 peers, and 2,000 malformed streams
    Hostile,
    /// Ten minutes of traffic while connections are killed
    Soak,
}

fn main() -> Result<()> {
    let Args { mut topics, exchange_node, exchange_master } = Args::parse();
    if let Some((number, master)) = exchange_node.zip(exchange_master) {
        return cluster::exchange(number, master);
    }
    if topics.is_empty() {
        topics.extend(Topic::value_variants().iter().filter(|&&topic| topic != Topic::Soak));
    }
    let maximum = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: maximum, maximum },
    )?;
    topics.into_iter().try_for_each(|topic| match topic {
        Topic::Calls => calls::interfaces(),
        Topic::Sizes => calls::sizes(),
        Topic::Busy => calls::busy_and_idle(),
        Topic::Link => link::run(),
        Topic::Local => local::run(),
        Topic::Resident => resident::run(),
        Topic::Cluster => cluster::run(),
        Topic::Shuffle => shuffle::whole(),
        Topic::Flight => flight::run(),
        Topic::Scale => shuffle::scale(),
        Topic::Commands => commands::run(),
        Topic::Hostile => hostile::run(),
        Topic::Soak => hostile::soak(),
    })
}
