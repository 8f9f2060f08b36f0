//! A test peer's part in the two logins: its own, and the node's.

use std::net::SocketAddr;

use blockwire::wire::Envelope;
use blockwire::wire::sasl::{self, ExpectedProof, SecurityMessage, Step};

use super::case::{Outcome, failed};
use super::peer::Peer;

pub struct Login {
    /// The id of this peer's own login.
    pub connection_id: String,
    /// The nonce with which it challenges the node.
    pub nonce: String,
    /// Off while a case plays the server by hand.
    pub answers_node: bool,
}

impl Login {
    pub fn new(address: SocketAddr) -> Self {
        let connection_id = format!("{}_{}_1", address.ip(), address.port());
        Self { connection_id, nonce: sasl::fresh_nonce(), answers_node: true }
    }
}

impl Peer<'_> {
    /// If the node has a secret, logs in and has the node log in too. Spark 1.0 and 1.1 stall on a
    /// burst of requests that comes between the two.
    pub fn log_in_both_ways(&mut self) -> Outcome {
        if self.node.secret.is_some() {
            self.log_in()?;
            self.ask(&[])?;
        }
        Ok(())
    }

    pub fn log_in(&mut self) -> Outcome {
        let challenge = self.fetch_challenge()?;
        self.finish_login(&challenge)
    }

    pub fn fetch_challenge(&mut self) -> Outcome<Vec<u8>> {
        self.send_own_token(Vec::new())?;
        Ok(self.await_step(Step::Challenge)?.token)
    }

    pub fn finish_login(&mut self, challenge: &[u8]) -> Outcome {
        let (response, expected) = self.node.respond(challenge, &sasl::fresh_nonce())?;
        self.send_own_token(response)?;
        require_proof(&expected, &self.await_step(Step::Proof)?.token)
    }

    /// Sends a step of this peer's own login, and returns the message's id.
    pub fn send_own_token(&mut self, token: Vec<u8>) -> Outcome<i32> {
        self.send_token(self.login.connection_id.clone(), token)
    }

    pub fn send_token(&mut self, connection_id: String, token: Vec<u8>) -> Outcome<i32> {
        let envelope = Envelope::security(self.ids.issue());
        let body = SecurityMessage { connection_id, token }.encode();
        self.write(&self.framer.whole(envelope, &body))?;
        Ok(envelope.id)
    }

    pub fn await_step(&mut self, step: Step) -> Outcome<SecurityMessage> {
        self.wait_for(format_args!("the login step {step:?}"), |peer| peer.take_step(step))
    }

    /// A server's step counts only if it echoes this peer's connection id.
    pub fn take_step(&mut self, step: Step) -> Option<SecurityMessage> {
        let from_server = matches!(step, Step::Challenge | Step::Proof);
        let (position, message) =
            self.sockets.mail.iter().enumerate().find_map(|(at, message)| {
                let body = message.header.envelope.security.then_some(&message.body)?;
                let message = SecurityMessage::decode(body).ok()?;
                let is_ours = message.connection_id == self.login.connection_id;
                (message.step() == Ok(step) && is_ours == from_server).then_some((at, message))
            })?;
        self.sockets.mail.remove(position);
        Some(message)
    }

    /// Plays the server for whichever step of the node's login has arrived.
    pub fn answer_login(&mut self) -> Outcome {
        if self.node.secret.is_none() {
            return Ok(());
        }
        if let Some(hello) = self.take_step(Step::Hello) {
            self.send_token(hello.connection_id, sasl::challenge(&self.login.nonce))?;
        }
        if let Some(response) = self.take_step(Step::Response) {
            let proof = self.proof_for(&response)?;
            self.send_token(response.connection_id, proof)?;
        }
        Ok(())
    }

    pub fn proof_for(&self, response: &SecurityMessage) -> Outcome<Vec<u8>> {
        sasl::verify(self.node.required_secret()?, &self.login.nonce, &response.token)
            .map_err(|error| failed("a right response to the challenge", error))
    }
}

pub fn require_proof(expected: &ExpectedProof, proof: &[u8]) -> Outcome {
    expected.check(proof).map_err(|error| failed("the proof that goes with the password", error))
}

/// A challenge like Spark 1.5's, which calls for the wrapped password.
pub fn offer_encryption(nonce: &str) -> Vec<u8> {
    let plain = sasl::challenge(nonce);
    let offer = r#"qop="auth-conf,auth",cipher="3des,rc4""#;
    String::from_utf8_lossy(&plain).replace(r#"qop="auth""#, offer).into()
}
