//! Looking host names up.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use super::{ConnectionManagerId, NetError};

impl FromStr for ConnectionManagerId {
    type Err = NetError;

    /// Reads `HOST:PORT`. A name with several addresses gives its first IPv4 one, as in Spark.
    fn from_str(text: &str) -> Result<Self, NetError> {
        text.to_socket_addrs()
            .and_then(|addrs| {
                addrs.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::NotFound.into())
            })
            .map(Self::from)
            .map_err(|cause| NetError::Address { text: text.to_owned(), cause: cause.into() })
    }
}
