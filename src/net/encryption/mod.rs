//! Which connections are encrypted.

#[cfg(feature = "tls")]
mod transport;

use std::net::IpAddr;
use std::str::FromStr;

use crate::budget::Account;
use crate::reactor::Transport;
use crate::wire::sasl::Secret;
use crate::wire::tls::{CertificateError, Certificates};

/// When a node uses TLS. `docs/security.md` says what that protects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encryption {
    /// Whenever there is a secret or a certificate. With only a secret, a peer on loopback that
    /// knows no TLS may log in without it.
    #[default]
    Auto,
    /// With every peer.
    Always,
    /// With none. Spark and nodes of the first release need this beyond loopback.
    Never,
}

impl FromStr for Encryption {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "always" => Ok(Self::Always),
            "never" => Ok(Self::Never),
            _ => Err("use auto, always or never"),
        }
    }
}

/// How TLS begins on a connection.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Start {
    Dialler,
    Acceptor,
    /// As the acceptor, unless the peer begins without it.
    AcceptorIfAsked,
}

pub(super) struct Encryptor {
    is_required_on_loopback: bool,
    is_required_beyond: bool,
    /// `None` if this node takes no TLS.
    #[cfg(feature = "tls")]
    config: Option<crate::wire::tls::TlsConfig>,
}

impl Encryptor {
    pub fn new(
        choice: Encryption,
        secret: Option<&Secret>,
        certificates: Option<&Certificates>,
    ) -> Result<Self, CertificateError> {
        let is_on = choice != Encryption::Never;
        // A certificate is checked only by TLS, so with one, no peer may do without.
        let is_required_on_loopback = choice == Encryption::Always || certificates.is_some();
        let is_required_beyond = is_required_on_loopback || (is_on && secret.is_some());
        Ok(Self {
            is_required_on_loopback,
            is_required_beyond,
            #[cfg(feature = "tls")]
            config: (is_on && is_required_beyond)
                .then(|| crate::wire::tls::TlsConfig::new(secret.cloned(), certificates))
                .transpose()?,
        })
    }

    pub fn is_required_with(&self, ip: IpAddr) -> bool {
        if ip.to_canonical().is_loopback() {
            self.is_required_on_loopback
        } else {
            self.is_required_beyond
        }
    }

    /// If so, it is used with any peer that can.
    pub fn is_possible(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.config.is_some();
        #[cfg(not(feature = "tls"))]
        false
    }

    /// `socket` in TLS, if that [is possible](Self::is_possible). Its memory counts in `account`.
    #[cfg_attr(not(feature = "tls"), allow(unused_variables))]
    pub fn wrap(
        &self,
        socket: Box<dyn Transport>,
        start: Start,
        account: &Account,
    ) -> Box<dyn Transport> {
        #[cfg(feature = "tls")]
        if let Some(config) = &self.config {
            return Box::new(transport::TlsTransport::new(socket, config, start, account));
        }
        socket
    }
}
