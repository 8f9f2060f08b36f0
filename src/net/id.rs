//! The address of a node.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// The IP and port at which a node listens.
///
/// Parsing looks host names up, so `localhost:7337` and `127.0.0.1:7337` are one peer.
///
/// ```
/// use blockwire::ConnectionManagerId;
///
/// let peer: ConnectionManagerId = "127.0.0.1:7337".parse()?;
/// assert_eq!(peer.addr().port(), 7337);
/// # Ok::<(), blockwire::NetError>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "SocketAddr")]
pub struct ConnectionManagerId(SocketAddr);

impl ConnectionManagerId {
    /// The node's socket address.
    pub fn addr(self) -> SocketAddr {
        self.0
    }

    /// The IP of this machine from which the node is reached, and so the one to listen on for its
    /// acks. This asks the routing table and sends nothing.
    pub fn local_ip_toward(self) -> io::Result<IpAddr> {
        let any: IpAddr = if self.0.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let probe = UdpSocket::bind((any, 0))?;
        probe.connect(self.0)?;
        Ok(probe.local_addr()?.ip())
    }
}

/// The wildcard address stands for this machine, as it does in `connect`.
impl From<SocketAddr> for ConnectionManagerId {
    fn from(mut addr: SocketAddr) -> Self {
        addr.set_ip(match addr.ip().to_canonical() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        });
        Self(addr)
    }
}

impl fmt::Display for ConnectionManagerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for ConnectionManagerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
