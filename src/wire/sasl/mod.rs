//! Logging in: Spark's use of SASL DIGEST-MD5 (RFC 2831), in both roles.
//!
//! ```
//! use blockwire::wire::sasl::{self, Secret};
//!
//! let secret = Secret::new("s3cret")?;
//! let nonce = sasl::fresh_nonce();
//! let challenge = sasl::challenge(&nonce);
//! let (response, expected) = sasl::respond(&secret, &challenge, &sasl::fresh_nonce())?;
//! let proof = sasl::verify(&secret, &nonce, &response)?;
//! expected.check(&proof)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod digest;
mod directives;
mod message;
mod secret;

pub use digest::{ExpectedProof, challenge, challenge_nonce, fresh_nonce, respond, verify};
pub use message::{SecurityMessage, Step};
pub use secret::{Secret, SecretError};

/// Why a login failed. No variant holds anything that a peer sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum SaslError {
    #[error("malformed login message")]
    Malformed,
    #[error("a login token lacks its \"{0}\" directive, or repeats it")]
    Directive(&'static str),
    #[error("a login token has the wrong \"{0}\"")]
    Mismatch(&'static str),
    #[error("the peer insists on encryption, which this protocol cannot carry")]
    NoCommonProtection,
    #[error("wrong secret: the two nodes' secrets differ")]
    WrongSecret,
}
