//! `blockwire serve`

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use blockwire::{Address, BlockManager, Config, Dialect, Master, Membership};
use clap::builder::{OsStringValueParser, TypedValueParser};
use signal_hook::consts::SIGTERM;

use crate::capture::Recorder;
use crate::daemon::{Daemon, Network};
use crate::metrics::Metrics;
use crate::monitor::{Monitor, Monitored};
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

    /// Directory for blocks on disk; repeat it, or use commas, for several disks [default: the temporary one]
    #[arg(long, value_name = "DIR", value_delimiter = ',', value_parser = OsStringValueParser::new().map(trimmed_path))]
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

    /// After SIGTERM, hand blocks over to other nodes for this long at most
    #[arg(long, value_name = "TIME", default_value = "25s", value_parser = humantime::parse_duration)]
    grace: Duration,

    #[command(flatten)]
    monitor: Monitor,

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
    let (grace, has_master) = (args.grace, args.master.is_some());
    let Some((daemon, (node, metrics, recorder))) = Daemon::start(|| start(args))? else {
        return Ok(ExitCode::SUCCESS);
    };
    let signal = daemon.announce_and_wait(node.connection_manager().local_addr(), metrics)?;
    let leaving = Arc::clone(&node);
    let handover = (signal == SIGTERM && has_master)
        .then(|| daemon.in_background(move || leaving.decommission(grace)));
    node.shutdown();
    // After a second signal, it has yet to log what it could not save.
    handover.map(|handover| handover.recv_timeout(Duration::from_secs(1)));
    recorder.map(Recorder::finish).transpose()?;
    Ok(ExitCode::SUCCESS)
}

fn start(mut args: Args) -> Result<(Arc<BlockManager>, Option<SocketAddr>, Option<Recorder>)> {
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
    config.measure_latency = args.monitor.metrics.is_some();
    args.local_dir.retain(|path| !path.as_os_str().is_empty());
    if !args.local_dir.is_empty() {
        config.store.local_dirs = args.local_dir;
    }
    let recorder = args.record.as_deref().map(Recorder::create).transpose()?;
    config.net.tap = recorder.as_ref().map(Recorder::tap);
    let node = Arc::new(BlockManager::start(config)?);
    Ok((Arc::clone(&node), args.monitor.serve(node)?, recorder))
}

/// People write a space after a comma.
pub fn trimmed_path(text: OsString) -> PathBuf {
    text.to_str().map_or_else(|| (&text).into(), |text| text.trim().into())
}

impl Monitored for BlockManager {
    fn metrics(&self) -> Metrics {
        Metrics::of_node(&self.node_status())
    }

    fn unreadiness(&self) -> Option<&'static str> {
        match self.membership() {
            Membership::Leaving => Some("it is leaving"),
            Membership::Unregistered => Some("it is not registered with its master"),
            _ => None,
        }
    }
}
