//! The service's settings, and why it may not start.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use crate::wire::sasl::Secret;
use crate::wire::tls::CertificateError;

/// Each setting names its counterpart in Spark, whose clients must be set up to match.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServiceConfig {
    /// Where to listen. The default is a free port of 127.0.0.1.
    pub listen: SocketAddr,
    /// `spark.local.dir`. Executors may register only directories under these, and the first keeps the registrations.
    pub local_dirs: Vec<PathBuf>,
    /// `spark.authenticate.secret`. With one, every connection logs in. The default is none.
    pub secret: Option<Secret>,
    /// Allows listening beyond loopback with no secret. The default is no.
    pub insecure: bool,
    /// Whether a client may log in by SASL, and so go on in the clear. The default is yes.
    pub allows_sasl: bool,
    /// Whether `spark.network.crypto.authEngineVersion` is 2. The default is no.
    pub derives_session_key: bool,
    /// `spark.network.crypto.cipher`. The default is CTR.
    pub cipher: Cipher,
    /// `spark.ssl.rpc.certChain` and `privateKey`, as PEM. With them, every connection is TLS. The default is none.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// `spark.shuffle.io.connectionTimeout`. The default is 120 s.
    pub idle_timeout: Duration,
    /// `spark.shuffle.service.index.cache.size`. The default is 16 MiB.
    pub index_cache: usize,
}

/// How a connection is encrypted after a key exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cipher {
    /// `AES/CTR/NoPadding`, which does not notice a change to the bytes.
    Ctr,
    /// `AES/GCM/NoPadding`
    Gcm,
}

/// Why the service has not started.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum ServiceError {
    #[error("the shuffle service needs the directories that executors keep their files under")]
    NoLocalDirs,
    #[error("cannot use {path:?}: {cause}")]
    Directory {
        path: PathBuf,
        #[source]
        cause: io::Error,
    },
    #[error(
        "listening on {addr} would let anyone read and delete shuffle data: set a secret, or opt out with `insecure`"
    )]
    Exposed { addr: SocketAddr },
    #[error("cannot listen on {addr}: {cause}")]
    Listen {
        addr: SocketAddr,
        #[source]
        cause: io::Error,
    },
    #[error(transparent)]
    Certificate(#[from] CertificateError),
}

impl ServiceConfig {
    /// The default settings for these roots.
    pub fn new(local_dirs: Vec<PathBuf>) -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            local_dirs,
            secret: None,
            insecure: false,
            allows_sasl: true,
            derives_session_key: false,
            cipher: Cipher::Ctr,
            tls: None,
            idle_timeout: Duration::from_secs(120),
            index_cache: 16 << 20,
        }
    }
}
