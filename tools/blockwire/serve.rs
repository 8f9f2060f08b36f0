//! `blockwire serve`

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use blockwire::{Address, BlockManager, Config, Dialect, Master};

use crate::capture::Recorder;
use crate::daemon::{Daemon, Network};
use crate::options::{DEFAULT_NODE, parse_listen};
use crate::size::parse_size;

/// Run a node that stores and serves blocks
#[derive(clap::Args, Debug)]
#[command(
    after_help = "Example:\n  blockwire serve --memory 2g --local-dir /mnt/scratch --master 127.0.0.1:7338"
)]
pub struct Args {
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_NODE, value_parser = parse_listen)]
    listen: SocketAddr,

    /// Memory for blocks, such as 512m or 8g. The process stays within 1.25 times this and 64 MiB
    /// [default: up to 0.6 of what the process may use]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,

    /// Directory for blocks on disk; repeat it for several disks [default: the temporary one]
    #[arg(long, value_name = "DIR")]
    local_dir: Vec<PathBuf>,

    /// The most to keep in those directories
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    disk_quota: Option<u64>,

    /// Directory for OFF_HEAP blocks, on tmpfs or a mounted Alluxio
    #[arg(long, value_name = "DIR")]
    off_heap_dir: Option<PathBuf>,

    /// The master to register with, which replication needs
    #[arg(long, value_name = "ADDR")]
    master: Option<Address>,

    /// Where others reach this node, behind NAT or a published port [default: its port at the IP that the master sees]
    #[arg(long, value_name = "HOST:PORT", requires = "master")]
    advertise: Option<Address>,

    /// Header layout for the peers that this node dials first
    #[arg(long, default_value_t)]
    dialect: Dialect,

    /// Write the node's traffic to this file, as pcapng
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,

    #[command(flatten)]
    network: Network,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let daemon = Daemon::prepare()?;
    let mut config = Config::default();
    config.net = args.network.config(args.listen)?;
    config.net.dialect = args.dialect;
    config.master = args.master.map(Master::Named);
    config.net.advertise = args.advertise;
    config.store.memory = args.memory;
    crate::heap::limit_free_tops();
    config.store.trim_heap = Some(crate::heap::trim);
    config.store.disk_quota = args.disk_quota;
    config.store.off_heap_dir = args.off_heap_dir;
    if !args.local_dir.is_empty() {
        config.store.local_dirs = args.local_dir;
    }
    let recorder = args.record.as_deref().map(Recorder::create).transpose()?;
    config.net.tap = recorder.as_ref().map(Recorder::tap);
    let node = BlockManager::start(config)?;
    daemon.announce_and_wait(node.connection_manager().local_addr())?;
    drop(node);
    recorder.map(Recorder::finish).transpose()?;
    Ok(ExitCode::SUCCESS)
}
