//! Host names, and looking them up.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};

use super::{ConnectionManagerId, NetError};
use crate::printable;

/// `HOST:PORT`, whose host is looked up each time that it is needed.
///
/// ```
/// # let node = blockwire::ConnectionManager::start(Default::default())?;
/// let address: blockwire::Address = format!("localhost:{}", node.id().addr().port()).parse()?;
/// assert_eq!(address.reach(std::time::Duration::from_secs(5))?, node.id());
/// # Ok::<(), blockwire::NetError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(String);

impl Address {
    /// All the nodes that it may mean, IPv4 first as in Spark. There is at least one. This blocks.
    pub fn resolve(&self) -> Result<Vec<ConnectionManagerId>, NetError> {
        look_up(&self.0)
            .map_err(|cause| NetError::Lookup { text: self.0.clone(), cause: cause.into() })
    }

    /// The first of those that accepts a connection within `timeout`. An only one is not tried.
    pub fn reach(&self, timeout: Duration) -> Result<ConnectionManagerId, NetError> {
        let (nodes, mut failures) = (self.resolve()?, Vec::new());
        if let [only] = nodes[..] {
            return Ok(only);
        }
        for &node in &nodes {
            match TcpStream::connect_timeout(&node.addr(), timeout) {
                Ok(_) => return Ok(node),
                Err(cause) => failures.push(format!("{node}: {cause}")),
            }
        }
        let cause =
            io::Error::other(format!("no address of {self} answers ({})", failures.join("; ")));
        Err(NetError::Connect { peer: nodes[0], cause: cause.into() })
    }
}

fn look_up(text: &str) -> io::Result<Vec<ConnectionManagerId>> {
    let mut nodes = Vec::new();
    for node in text.to_socket_addrs()?.map(ConnectionManagerId::from) {
        nodes.extend((!nodes.contains(&node)).then_some(node));
    }
    nodes.sort_by_key(|node| node.addr().is_ipv6());
    if nodes.is_empty() { Err(io::ErrorKind::NotFound.into()) } else { Ok(nodes) }
}

impl FromStr for Address {
    type Err = NetError;

    /// Checks the form, and looks nothing up.
    fn from_str(text: &str) -> Result<Self, NetError> {
        let is_name = |host: &str| {
            !host.is_empty() && !host.contains(|c: char| c.is_whitespace() || c == '/')
        };
        match text.rsplit_once(':') {
            Some((host, port)) if is_name(host) && port.parse::<u16>().is_ok() => {
                Ok(Self(text.into()))
            }
            _ => Err(NetError::Address {
                text: text.into(),
                cause: io::Error::other("it needs a host, a colon and a port up to 65535").into(),
            }),
        }
    }
}

impl From<ConnectionManagerId> for Address {
    fn from(node: ConnectionManagerId) -> Self {
        Self(SocketAddr::to_string(&node.addr()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        printable(&self.0).fmt(f)
    }
}

impl FromStr for ConnectionManagerId {
    type Err = NetError;

    /// Reads `HOST:PORT`, and looks the host up now. Of several addresses it takes the first IPv4
    /// one, as Spark does. [`Address::reach`] tries them all.
    fn from_str(text: &str) -> Result<Self, NetError> {
        look_up(text)
            .map(|nodes| nodes[0])
            .map_err(|cause| NetError::Address { text: text.to_owned(), cause: cause.into() })
    }
}
