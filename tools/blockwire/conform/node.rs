//! The node under test, as one case sees it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use blockwire::wire::sasl::{self, ExpectedProof};
use blockwire::{Dialect, Secret};

use super::answer::require_gots;
use super::block::Block;
use super::case::{Outcome, Stop, failed};
use super::peer::Peer;

pub const NO_SECRET: &str = "needs a secret";

#[derive(Clone)]
pub struct Node {
    pub address: SocketAddr,
    pub dialect: Dialect,
    pub secret: Option<Secret>,
    /// How long one case may take.
    pub timeout: Duration,
    /// When the current case is out of time.
    pub deadline: Instant,
}

impl Node {
    /// The same node with the clock started anew.
    pub fn for_case(&self, dialect: Dialect, timeout: Duration) -> Self {
        Self { dialect, deadline: Instant::now() + timeout, ..self.clone() }
    }

    /// A new peer that has logged in. It has a port of its own, so the node knows nothing of it.
    pub fn peer(&self) -> Outcome<Peer<'_>> {
        let mut peer = self.stranger()?;
        peer.log_in_both_ways()?;
        Ok(peer)
    }

    /// A new peer that has sent nothing yet.
    pub fn stranger(&self) -> Outcome<Peer<'_>> {
        Peer::connect(self)
    }

    /// Checks that a Get of `block` is left out of the answer, or fails.
    pub fn require_absent(&self, block: &Block) -> Outcome {
        let mut peer = self.peer()?;
        let id = peer.send(&[block.get()])?;
        peer.success(id)?.map_or(Ok(()), |ack| require_gots(&ack, []))
    }

    pub fn required_secret(&self) -> Outcome<&Secret> {
        self.secret.as_ref().ok_or(Stop::Skipped(NO_SECRET))
    }

    pub fn respond(&self, challenge: &[u8], cnonce: &str) -> Outcome<(Vec<u8>, ExpectedProof)> {
        sasl::respond(self.required_secret()?, challenge, cnonce)
            .map_err(|error| failed("a DIGEST-MD5 challenge", error))
    }
}
