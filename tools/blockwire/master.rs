//! `blockwire master`

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use blockwire::LocalMaster;
use blockwire::master::MasterServer;

use crate::daemon::{Daemon, Network};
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
    network: Network,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let daemon = Daemon::prepare()?;
    let master = LocalMaster::new(args.node_timeout.unwrap_or(LocalMaster::DEFAULT_NODE_TIMEOUT));
    let server = MasterServer::start(Arc::new(master), args.network.config(args.listen)?)?;
    daemon.announce_and_wait(server.connection_manager().local_addr())?;
    Ok(ExitCode::SUCCESS)
}
