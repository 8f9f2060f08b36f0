//! The two roles of a login. No thread waits for one, and data queues behind it.

use crate::net::LoginFailure;
use crate::wire::sasl::{self, ExpectedProof, SaslError, Secret, Step};

/// What a connection may send before it has logged in. Spark's login takes under 2 KiB.
const BYTES_BEFORE_LOGIN: usize = 8 << 10;

/// Our login on a sending connection.
pub(in crate::net) enum ClientLogin {
    /// It starts with the first data, since the connection may be there only for the peer's login.
    Unused,
    SaidHello {
        message_id: i32,
    },
    Responded(ExpectedProof),
    /// The peer has asked for TLS, which the transport has yet to begin.
    AskedToEncrypt,
    /// The transport does the login.
    Encrypting,
    Done,
}

impl ClientLogin {
    pub fn is_unused(&self) -> bool {
        matches!(self, Self::Unused)
    }

    pub fn is_hello(&self, id: i32) -> bool {
        matches!(*self, Self::SaidHello { message_id } if message_id == id)
    }

    pub fn awaits_proof(&self) -> bool {
        matches!(self, Self::Responded(_))
    }

    pub fn is_under_way(&self) -> bool {
        matches!(
            self,
            Self::SaidHello { .. } | Self::Responded(_) | Self::AskedToEncrypt | Self::Encrypting
        )
    }

    /// Returns the token to answer with, if there is one.
    pub(super) fn handle_token(
        &mut self,
        secret: &Secret,
        token: &[u8],
        is_own_nonce: impl Fn(&str) -> bool,
    ) -> Result<Option<Vec<u8>>, LoginFailure> {
        match self {
            Self::SaidHello { .. } => {
                if sasl::challenge_nonce(token).is_ok_and(|nonce| is_own_nonce(&nonce)) {
                    return Err(LoginFailure::Reflected);
                }
                let (response, expected) = sasl::respond(secret, token, &sasl::fresh_nonce())?;
                *self = Self::Responded(expected);
                return Ok(Some(response));
            }
            Self::Responded(expected) => {
                expected.check(token)?;
                *self = Self::Done;
            }
            Self::Unused | Self::AskedToEncrypt | Self::Encrypting | Self::Done => {}
        }
        Ok(None)
    }
}

/// A peer's login on a receiving connection.
pub(super) enum ServerLogin {
    /// This node has no secret. A peer that tries to log in is told so once.
    NotRequired {
        has_tried: bool,
    },
    Open {
        nonce: Option<String>,
        bytes_left: usize,
    },
    Done,
}

impl ServerLogin {
    pub fn new(is_required: bool) -> Self {
        if is_required {
            Self::Open { nonce: None, bytes_left: BYTES_BEFORE_LOGIN }
        } else {
            Self::NotRequired { has_tried: false }
        }
    }

    /// Returns the token to answer with, if there is one.
    pub fn handle_token(
        &mut self,
        secret: &Secret,
        step: Step,
        token: &[u8],
        nonce_prefix: &str,
    ) -> Result<Option<Vec<u8>>, SaslError> {
        match (&mut *self, step) {
            (Self::Open { nonce: nonce @ None, .. }, Step::Hello) => Ok(Some(sasl::challenge(
                nonce.insert(format!("{nonce_prefix}{}", sasl::fresh_nonce())),
            ))),
            (Self::Open { nonce: Some(nonce), .. }, Step::Response) => {
                let proof = sasl::verify(secret, nonce, token)?;
                *self = Self::Done;
                Ok(Some(proof))
            }
            (Self::Open { .. }, _) => Err(SaslError::Malformed),
            _ => Ok(None),
        }
    }
}
