//! Options that several commands share.

use std::env;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use blockwire::master::RemoteMaster;
use blockwire::net::{Certificates, Encryption};
use blockwire::{
    Address, BlockClient, ConnectionManager, ConnectionManagerId, Dialect, NetConfig, NetError,
    Secret,
};

/// Where `serve` listens, and where the other commands look for it.
pub const DEFAULT_NODE: &str = "127.0.0.1:7337";

/// How long each of a name's addresses gets to accept a connection.
pub const TIME_FOR_ADDRESS: Duration = Duration::from_secs(3);

const SECRET_VARIABLE: &str = "BLOCKWIRE_SECRET";

/// A mistake in the call that only shows after parsing. It makes the exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WrongCall(pub String);

impl WrongCall {
    pub fn exposed(ip: IpAddr) -> Self {
        Self(format!(
            "listening on {ip} would let anyone connect: give --secret-file or {SECRET_VARIABLE}, or opt out with --insecure"
        ))
    }
}

#[derive(clap::Args, Debug)]
pub struct Security {
    /// File that holds the cluster's secret [default: the BLOCKWIRE_SECRET variable]
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,

    /// Listen beyond loopback without a secret, open to anyone who can connect
    #[arg(long)]
    pub insecure: bool,
}

impl Security {
    pub fn secret(&self) -> Result<Option<Secret>> {
        let secret = match (&self.secret_file, env::var(SECRET_VARIABLE)) {
            (Some(path), _) => Secret::from_file(path).context("--secret-file"),
            (None, Ok(text)) => Secret::new(text).context(SECRET_VARIABLE),
            (None, Err(env::VarError::NotPresent)) => return Ok(None),
            (None, Err(_)) => Err(anyhow::anyhow!("{SECRET_VARIABLE} is not UTF-8 text")),
        };
        secret.map(Some).map_err(|error| WrongCall(with_causes(&error)).into())
    }
}

/// The security of a command that runs a connection manager.
#[derive(clap::Args, Debug)]
pub struct Protection {
    #[command(flatten)]
    security: Security,

    /// When to use TLS: auto (with a secret or certificate), always, or never (for Spark or an older blockwire beyond loopback)
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    encryption: Encryption,

    /// This side's certificate, as PEM. Every peer then needs one from the same CA
    #[arg(long, value_name = "FILE", requires_all = ["tls_key", "tls_ca"])]
    tls_cert: Option<PathBuf>,

    /// Its private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// The CA's certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_ca: Option<PathBuf>,
}

impl Protection {
    /// The default settings, with this address and these options.
    pub fn config(&self, listen: SocketAddr) -> Result<NetConfig> {
        let mut config = NetConfig::default();
        config.listen = listen;
        config.secret = self.security.secret()?;
        config.insecure = self.security.insecure;
        config.encryption = self.encryption;
        if let (Some(chain), Some(key), Some(authority)) =
            (&self.tls_cert, &self.tls_key, &self.tls_ca)
        {
            config.certificates = Some(Certificates::new(chain, key, authority));
        }
        Ok(config)
    }
}

/// How a command talks to nodes.
#[derive(clap::Args, Debug)]
pub struct Dial {
    /// Header layout: 1.0 for Spark 1.0, or 1.1 for Spark 1.1 to 1.5 [default: 1.1, or as recorded]
    #[arg(long)]
    pub dialect: Option<Dialect>,

    /// How long to wait for an answer while nothing moves
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = humantime::parse_duration)]
    pub timeout: Duration,

    /// Where Spark or an older node dials back to answer [default: a free port of the IP that reaches the node]
    #[arg(long, value_name = "ADDR", value_parser = parse_listen)]
    listen: Option<SocketAddr>,

    #[command(flatten)]
    protection: Protection,
}

impl Dial {
    /// The node at `address`, and a client that it can dial back if it has to.
    pub fn start(&self, address: &Address) -> Result<(ConnectionManager, ConnectionManagerId)> {
        let peer = address.reach(self.timeout.min(TIME_FOR_ADDRESS))?;
        let listen = match self.listen {
            Some(listen) => listen,
            None => {
                (peer.local_ip_toward().with_context(|| format!("cannot reach {peer}"))?, 0).into()
            }
        };
        let mut config = self.protection.config(listen)?;
        config.dialect = self.dialect.unwrap_or_default();
        config.ack_timeout = self.timeout;
        config.connect_timeout = config.connect_timeout.min(self.timeout);
        Ok((ConnectionManager::start(config)?, peer))
    }

    /// A client for asking every node, of which one that is stopped should not hold the answer up.
    pub fn surveying(&self, connections: &ConnectionManager) -> BlockClient {
        BlockClient::new(
            connections.sender().with_ack_timeout(self.timeout.min(Duration::from_secs(5))),
        )
    }
}

/// One node, or a whole cluster through its master.
#[derive(clap::Args, Debug)]
#[group(multiple = false)]
pub struct Target {
    /// The node, as HOST:PORT
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_NODE)]
    node: Address,

    /// The cluster's master, instead of one node
    #[arg(long, value_name = "ADDR")]
    master: Option<Address>,
}

impl Target {
    /// Also returns where the node or the master was found.
    pub fn connect(
        &self,
        dial: &Dial,
    ) -> Result<(ConnectionManager, ConnectionManagerId, Option<RemoteMaster>)> {
        let (connections, peer) = dial.start(self.master.as_ref().unwrap_or(&self.node))?;
        let master = self.master.as_ref().map(|_| RemoteMaster::new(connections.sender(), peer));
        Ok((connections, peer, master))
    }
}

/// Unlike the address of a peer, this may be the wildcard.
pub fn parse_listen(text: &str) -> Result<SocketAddr, NetError> {
    text.parse().or_else(|_| text.parse().map(ConnectionManagerId::addr))
}

/// An error and its sources, but for those that it has named itself, as the library's errors do.
pub fn with_causes(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |text, cause| {
        if text.contains(&cause) { text } else { format!("{text}: {cause}") }
    })
}
