//! What can go wrong in a login.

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
