//! The body of a message that has the security flag.

use bytes::{Buf, BufMut, Bytes};

use super::SaslError;
use super::directives::Directives;
use crate::wire::utf16;

/// One step of a login.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecurityMessage {
    /// `HOST_PORT_COUNTER`, chosen by the side that logs in and echoed by the other.
    pub connection_id: String,
    /// The SASL token.
    pub token: Vec<u8>,
}

/// The four steps of a login, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The client asks to log in.
    Hello,
    /// The server names a nonce.
    Challenge,
    /// The client proves that it has the secret.
    Response,
    /// The server proves that it has the secret.
    Proof,
}

impl SecurityMessage {
    /// The message's body.
    pub fn encode(&self) -> Bytes {
        let mut body = Vec::new();
        utf16::encode(&self.connection_id, &mut body);
        body.put_i32(self.token.len() as i32);
        body.put_slice(&self.token);
        body.into()
    }

    /// Reads a message's body.
    pub fn decode(mut body: &[u8]) -> Result<Self, SaslError> {
        let connection_id = utf16::decode(&mut body).map_err(|_| SaslError::Malformed)?.into();
        let len = body.try_get_u32().map_err(|_| SaslError::Malformed)?;
        let token = body.get(..len as usize).ok_or(SaslError::Malformed)?.to_vec();
        Ok(Self { connection_id, token })
    }

    /// Which step the token is.
    pub fn step(&self) -> Result<Step, SaslError> {
        let directives = Directives::parse(&self.token)?;
        Ok(if self.token.is_empty() {
            Step::Hello
        } else if directives.has("rspauth") {
            Step::Proof
        } else if directives.has("response") {
            Step::Response
        } else {
            Step::Challenge
        })
    }
}
