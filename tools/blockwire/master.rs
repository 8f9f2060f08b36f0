//! `blockwire master`

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use blockwire::LocalMaster;
use blockwire::master::{MasterServer, MasterStats, stats_of};

use crate::daemon::{Daemon, Network};
use crate::metrics::Metrics;
use crate::monitor::{Monitor, Monitored};
use crate::options::parse_listen;

/// Run the directory that tells nodes who holds which block
#[derive(clap::Args, Debug)]
#[command(
    after_help = "Example:\n  blockwire master --listen 0.0.0.0:7338 --secret-file cluster.secret"
)]
pub struct Args {
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7338", value_parser = parse_listen)]
    listen: SocketAddr,

    /// Count a node as lost, and repair its blocks, after this long without a heartbeat [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    node_timeout: Option<Duration>,

    #[command(flatten)]
    monitor: Monitor,

    #[command(flatten)]
    network: Network,
}

struct Service(Arc<LocalMaster>, MasterServer);

pub fn run(args: Args) -> Result<ExitCode> {
    let start = move || {
        let master = Arc::new(LocalMaster::new(
            args.node_timeout.unwrap_or(LocalMaster::DEFAULT_NODE_TIMEOUT),
        ));
        let server = MasterServer::start(master.clone(), args.network.config(args.listen)?)?;
        let service = Arc::new(Service(master, server));
        Ok((Arc::clone(&service), args.monitor.serve(service)?))
    };
    if let Some((daemon, (service, metrics))) = Daemon::start(start)? {
        daemon.announce_and_wait(service.1.connection_manager().local_addr(), metrics)?;
        service.1.connection_manager().shutdown();
    }
    Ok(ExitCode::SUCCESS)
}

impl Monitored for Service {
    fn metrics(&self) -> Metrics {
        let stats: MasterStats = stats_of(&*self.0).ok().flatten().unwrap_or_default();
        Metrics::of_master(&stats, &self.1.connection_manager().stats())
    }

    /// Its nodes must reach it before it can be complete.
    fn unreadiness(&self) -> Option<&'static str> {
        None
    }
}
