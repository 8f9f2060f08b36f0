//! What is found out before the first case, so that a wrong call is one error and not a hundred.

use anyhow::{Context, Result, bail};
use blockwire::Dialect;
use blockwire::wire::sasl::Step;

use super::block::Block;
use super::case::Outcome;
use super::node::Node;

pub const DIALECTS: [Dialect; 2] = [Dialect::V1_1, Dialect::V1_0];

/// The dialects in which the node answers.
pub fn dialects(node: &Node) -> Result<Vec<Dialect>> {
    let (mut spoken, mut reasons) = (Vec::new(), Vec::new());
    for dialect in DIALECTS {
        let probe = || node.for_case(dialect, node.timeout);
        // A login's first step also shows whether the node has a secret. But a node without one may
        // close on it, as dialect 1.0 does on any request that it cannot parse.
        match answers_hello(&probe()).or_else(|_| answers_request(&probe())) {
            Ok(has_secret) => check_secret(&probe(), has_secret).map(|()| spoken.push(dialect))?,
            Err(stop) => reasons.push(format!("dialect {dialect}: {stop}")),
        }
    }
    if spoken.is_empty() {
        bail!(
            "it answers in neither dialect. Name one with --dialect to run the cases anyway\n  {}",
            reasons.join("\n  ")
        );
    }
    for reason in &reasons {
        eprintln!("Not testing {reason}");
    }
    Ok(spoken)
}

fn check_secret(node: &Node, has_secret: bool) -> Result<()> {
    match (has_secret, node.secret.is_some()) {
        (true, false) => bail!("it asks for a login. Give its secret with --secret-file"),
        (false, true) => bail!("a secret was given, and the node has none"),
        (true, true) => node.stranger()?.log_in().context("the login failed: is the secret right?"),
        (false, false) => Ok(()),
    }
}

/// Returns whether the node has a secret.
fn answers_hello(node: &Node) -> Outcome<bool> {
    let mut peer = node.stranger()?;
    let id = peer.send_own_token(Vec::new())?;
    let has_secret = peer.wait_for("a challenge or an ack", |peer| {
        peer.take_step(Step::Challenge).map(|_| true).or_else(|| peer.take_ack(id).map(|_| false))
    })?;
    peer.require_own_dialect()?;
    Ok(has_secret)
}

/// The request has a body, so that a node of the other dialect has a whole header to refuse.
fn answers_request(node: &Node) -> Outcome<bool> {
    let mut peer = node.stranger()?;
    peer.ask(&[Block::new(1).put()])?;
    peer.require_own_dialect()?;
    Ok(false)
}
