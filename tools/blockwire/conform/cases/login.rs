//! Section 6: the node as SASL server, and as SASL client.

use blockwire::Secret;
use blockwire::wire::Envelope;
use blockwire::wire::sasl::{self, SecurityMessage, Step};

use crate::conform::answer::quote;
use crate::conform::block::Block;
use crate::conform::case::{Case, Needs, Outcome, Stop, case, failed, require};
use crate::conform::login::{offer_encryption, require_proof};
use crate::conform::node::Node;
use crate::conform::peer::Peer;

const fn with_secret(id: &'static str, rule: &'static str, run: fn(&Node) -> Outcome) -> Case {
    case(id, rule, run).needs(Needs::Secret)
}

pub const CASES: &[Case] = &[
    with_secret("login/server-proves-the-secret", "6.1", |node| node.stranger()?.log_in()),
    with_secret("login/server-echoes-the-id", "6.1", |node| {
        let mut peer = node.stranger()?;
        peer.login.connection_id = format!("localhost_{}_2147483647", peer.sockets.address.port());
        peer.log_in()
    }),
    with_secret("login/two-at-once", "6.1", |node| {
        let mut first = node.stranger()?;
        let mut second = node.stranger()?;
        let challenge = first.fetch_challenge()?;
        second.log_in()?;
        first.finish_login(&challenge)
    }),
    with_secret("login/client-logs-in-before-its-ack", "6.2", |node| {
        let mut owed = OwedAck::new(node)?;
        let response = owed.challenge(sasl::challenge)?;
        owed.peer.require_silence("nothing before the node has its proof")?;
        let proof = owed.peer.proof_for(&response)?;
        owed.peer.send_token(response.connection_id, proof)?;
        owed.peer.ack(owed.request).map(drop)
    }),
    with_secret("login/client-id-has-three-parts", "6.2", |node| {
        let id = OwedAck::new(node)?.connection_id;
        let is_number = |part: &str| part.parse::<i32>().is_ok();
        let parts: Vec<_> = id.split('_').collect();
        let is_valid = matches!(parts[..], [_, port, count] if is_number(port) && is_number(count));
        require(is_valid, "HOST_PORT_COUNTER", quote(&id))
    }),
    with_secret("login/client-waits-for-a-reason", "6.2", |node| {
        let mut peer = node.stranger()?;
        peer.login.answers_node = false;
        peer.log_in()?;
        peer.require_silence("no login while the node has nothing to send")
    }),
    with_secret("login/steps-are-not-acked", "6.3", |node| {
        let mut peer = node.peer()?;
        peer.require_served()?;
        peer.require_silence("no ack of a login message")
    }),
    with_secret("login/request-without-one", "6.4", |node| is_shut_out(node.stranger()?)),
    with_secret("login/request-halfway-through", "6.4", |node| {
        let mut peer = node.stranger()?;
        peer.fetch_challenge()?;
        is_shut_out(peer)
    }),
    with_secret("login/counts-for-one-connection", "6.4", |node| {
        let mut member = node.peer()?;
        member.require_served()?;
        let mut impostor = node.stranger()?;
        impostor.framer = member.framer;
        is_shut_out(impostor)
    }),
    with_secret("login/wrong-secret", "6.5", |node| {
        let secret = Secret::new(sasl::fresh_nonce()).ok();
        let mut peer = node.stranger()?;
        let (response, _) =
            Node { secret, ..node.clone() }.respond(&peer.fetch_challenge()?, "c")?;
        is_refused(peer, response)
    }),
    with_secret("login/response-without-a-digest", "6.5", |node| {
        let mut peer = node.stranger()?;
        peer.fetch_challenge()?;
        is_refused(peer, b"charset=utf-8,qop=auth".into())
    }),
    with_secret("login/recorded-response", "6.6", |node| {
        let mut first = node.stranger()?;
        let mut second = node.stranger()?;
        let (response, _) = node.respond(&first.fetch_challenge()?, "c")?;
        first.send_own_token(response.clone())?;
        first.await_step(Step::Proof)?;
        second.fetch_challenge()?;
        is_refused(second, response)
    }),
    with_secret("login/client-checks-the-proof", "6.7", |node| {
        let mut owed = OwedAck::new(node)?;
        let response = owed.challenge(sasl::challenge)?;
        owed.peer.send_token(response.connection_id, format!("rspauth={:032}", 0).into())?;
        owed.peer.require_silence("no data after a wrong proof")
    }),
    with_secret("login/server-takes-both-passwords", "6.8", |node| {
        skip_unless_passwords_differ(node)?;
        [sasl::challenge, offer_encryption].into_iter().try_for_each(|challenge| {
            let mut peer = node.stranger()?;
            let nonce = nonce_of(&peer.fetch_challenge()?)?;
            peer.finish_login(&challenge(&nonce))
        })
    }),
    with_secret("login/client-picks-the-password", "6.8", |node| {
        skip_unless_passwords_differ(node)?;
        [sasl::challenge, offer_encryption].into_iter().try_for_each(|challenge| {
            let mut owed = OwedAck::new(node)?;
            let response = owed.challenge(challenge)?;
            let token = String::from_utf8_lossy(&response.token);
            let cnonce = token.split("cnonce=\"").nth(1).and_then(|rest| rest.split('"').next());
            let cnonce = cnonce.ok_or_else(|| failed("a quoted cnonce", quote(&token)))?;
            let (_, expected) = node.respond(&challenge(&owed.peer.login.nonce), cnonce)?;
            require_proof(&expected, &owed.peer.proof_for(&response)?)
        })
    }),
    with_secret("login/own-nonce-is-not-answered", "6.9", |node| {
        let mut accomplice = node.stranger()?;
        let reflected = accomplice.fetch_challenge()?;
        let mut owed = OwedAck::new(node)?;
        owed.peer.send_token(owed.connection_id, reflected)?;
        owed.peer.require_silence("no response to the node's own challenge")
    }),
    with_secret("login/a-megabyte-is-too-much", "6.10", |node| {
        let mut peer = node.stranger()?;
        peer.write(&peer.framer.chunk(Envelope::security(2), 2 << 20, &vec![0; 1 << 20]))?;
        peer.require_close()
    }),
    case("login/answered-without-a-secret", "6.11", |node| {
        let mut peer = node.stranger()?;
        let id = peer.send_own_token(Vec::new())?;
        peer.success(id).map(drop)
    })
    .needs(Needs::NoSecret),
];

/// A node that has begun its own login, because it has an ack to send.
struct OwedAck<'a> {
    peer: Peer<'a>,
    request: i32,
    connection_id: String,
}

impl<'a> OwedAck<'a> {
    fn new(node: &'a Node) -> Outcome<Self> {
        let mut peer = node.stranger()?;
        peer.login.answers_node = false;
        peer.log_in()?;
        let request = peer.send(&[])?;
        let connection_id = peer.await_step(Step::Hello)?.connection_id;
        Ok(Self { peer, request, connection_id })
    }

    /// Returns the node's response.
    fn challenge(&mut self, token: fn(&str) -> Vec<u8>) -> Outcome<SecurityMessage> {
        self.peer.send_token(self.connection_id.clone(), token(&self.peer.login.nonce))?;
        self.peer.await_step(Step::Response)
    }
}

fn nonce_of(challenge: &[u8]) -> Outcome<String> {
    sasl::challenge_nonce(challenge).map_err(|error| failed("a challenge with a nonce", error))
}

fn skip_unless_passwords_differ(node: &Node) -> Outcome {
    let (one_line, _) = node.respond(&sasl::challenge("n"), "c")?;
    let (wrapped, _) = node.respond(&offer_encryption("n"), "c")?;
    if one_line == wrapped { Err(Stop::Skipped("needs a secret over 57 bytes")) } else { Ok(()) }
}

fn is_shut_out(mut peer: Peer) -> Outcome {
    let block = Block::new(10);
    peer.login.answers_node = false;
    peer.send(&[block.put()])?;
    peer.require_silence("no answer before the login")?;
    peer.node.require_absent(&block)
}

fn is_refused(mut peer: Peer, response: Vec<u8>) -> Outcome {
    peer.send_own_token(response)?;
    peer.require_close()?;
    peer.require_silence("no proof")
}
