//! Naming a node of a capture on the command line.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

/// `IP:PORT`, `IP` or `PORT`.
#[derive(Clone, Copy, Debug)]
pub enum Peer {
    Address(SocketAddr),
    Ip(IpAddr),
    Port(u16),
}

impl Peer {
    pub fn matches(self, address: SocketAddr) -> bool {
        match self {
            Self::Address(wanted) => wanted == address,
            Self::Ip(ip) => ip == address.ip(),
            Self::Port(port) => port == address.port(),
        }
    }
}

impl FromStr for Peer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = text.parse().map(Self::Address).or_else(|_| text.parse().map(Self::Ip));
        address.or_else(|_| text.parse().map(Self::Port)).map_err(|_| "use IP:PORT, IP or PORT")
    }
}
