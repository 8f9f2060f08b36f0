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
mod error;
mod message;
mod secret;

#[cfg(feature = "shuffle-service")]
pub(crate) use digest::challenge_offering_encryption;
pub use digest::{ExpectedProof, challenge, challenge_nonce, fresh_nonce, respond, verify};
pub use error::SaslError;
pub use message::{SecurityMessage, Step};
pub use secret::{Secret, SecretError};
