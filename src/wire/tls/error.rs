//! What every build knows of TLS: its files, and how it fails.

use std::io;
use std::path::PathBuf;

/// The PEM files with which a node proves that it belongs to a cluster, and checks that its peers do.
///
/// Any certificate that the CA has signed is a member's, whatever names it holds. So use a CA
/// that signs nothing else.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Certificates {
    /// This node's certificate, and any between it and the CA. It serves both as client and as server.
    pub chain: PathBuf,
    /// Its private key.
    pub key: PathBuf,
    /// One or more certificates of the CA.
    pub authority: PathBuf,
}

impl Certificates {
    /// The files are read when the node starts.
    pub fn new(
        chain: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
        authority: impl Into<PathBuf>,
    ) -> Self {
        Self { chain: chain.into(), key: key.into(), authority: authority.into() }
    }
}

/// One of the [`Certificates`] cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot use {path:?} as {role}: {cause}")]
#[non_exhaustive]
pub struct CertificateError {
    /// The file.
    pub path: PathBuf,
    pub(super) role: &'static str,
    pub(super) cause: String,
}

/// Why a connection could not be encrypted, or did not stay so. It travels inside an [`io::Error`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum TlsError {
    #[error(
        "it does not speak TLS. It may have no secret. If it is Spark, an older blockwire or `conform`, give this side `--encryption never`"
    )]
    NotSpoken,
    #[error(
        "it closed on our TLS greeting, as a node with no secret does, or a proxy with no node behind it. If it is Spark or an older blockwire, give this side `--encryption never`"
    )]
    Unanswered,
    #[error(
        "it takes only TLS. Give both sides the same secret or CA, and the same `--encryption`"
    )]
    Required,
    #[error(
        "it starts with TLS, and this node has no secret or certificate, has `--encryption never`, or lacks the `tls` feature"
    )]
    Unwanted,
    #[error(
        "it takes TLS, and this build lacks the `tls` feature. To send in the clear, choose `--encryption never`"
    )]
    NotBuilt,
    #[error("wrong secret: the two nodes' secrets differ, or only one has one")]
    WrongSecret,
    #[error("the peer's certificate {0}")]
    TheirCertificate(String),
    #[error("the peer says that our certificate {0}")]
    OurCertificate(&'static str),
    #[error("TLS failed: {0}")]
    Other(String),
}

impl TlsError {
    /// Whether no other attempt can go better. The rest may be the work of the network.
    pub(crate) fn is_refusal(&self) -> bool {
        !matches!(self, Self::NotSpoken | Self::Unanswered | Self::Other(_))
    }

    /// The one that `error` carries, if any.
    pub fn within(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }
}

impl From<TlsError> for io::Error {
    fn from(error: TlsError) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

#[cfg(feature = "tls")]
impl From<rustls::Error> for TlsError {
    fn from(error: rustls::Error) -> Self {
        use rustls::AlertDescription as Alert;
        use rustls::CertificateError as Flaw;
        use rustls::Error::{AlertReceived, InvalidCertificate, NoCertificatesPresented};

        const EXPIRED: &str = "has expired, or is not valid yet";
        const FOREIGN: &str = "is not signed by the CA that it is checked against";
        const MISSING: &str =
            "is missing: give `--tls-cert`, `--tls-key` and `--tls-ca` to both sides or to neither";
        match error {
            InvalidCertificate(flaw) => Self::TheirCertificate(match flaw {
                Flaw::Expired | Flaw::ExpiredContext { .. } => "has expired".into(),
                Flaw::NotValidYet | Flaw::NotValidYetContext { .. } => "is not valid yet".into(),
                Flaw::UnknownIssuer | Flaw::BadSignature => FOREIGN.into(),
                Flaw::Other(cause) if cause.to_string().contains("CertVersion") => {
                    "is not X.509 version 3: make it with an extension".into()
                }
                other => format!("is not valid: {other}"),
            }),
            NoCertificatesPresented => Self::TheirCertificate(MISSING.into()),
            AlertReceived(Alert::CertificateExpired) => Self::OurCertificate(EXPIRED),
            AlertReceived(Alert::UnknownCA | Alert::DecryptError) => Self::OurCertificate(FOREIGN),
            AlertReceived(Alert::CertificateRequired) => Self::OurCertificate(MISSING),
            AlertReceived(
                Alert::BadCertificate | Alert::UnsupportedCertificate | Alert::CertificateUnknown,
            ) => {
                Self::OurCertificate("is not one of X.509 version 3 for both a client and a server")
            }
            other => Self::Other(other.to_string()),
        }
    }
}
