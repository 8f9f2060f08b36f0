//! TLS 1.3 between blockwire nodes, and the proof of the secret that follows its handshake.

#[cfg(feature = "tls")]
mod config;
mod error;
#[cfg(feature = "tls")]
mod stream;

#[cfg(feature = "tls")]
pub use config::TlsConfig;
#[cfg(feature = "shuffle-service")]
pub(crate) use config::public_server;
pub use error::{CertificateError, Certificates, TlsError};
#[cfg(feature = "tls")]
pub use stream::TlsStream;

/// The application protocol that the dialler names in its first record, which is not encrypted.
pub const ALPN: &[u8] = b"blockwire";

/// Whether a connection that begins with this byte begins with TLS. A header begins with 0.
pub fn is_first_byte(byte: u8) -> bool {
    byte == 0x16
}
