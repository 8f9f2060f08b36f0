//! Routing login messages. Except on a link, each answer comes on another socket than its step.

use super::encryption::Start;
use super::identity::Identity;
use super::pairing::Peers;
use super::session::{ClientLogin, Fault};
use super::{LoginFailure, NetError};
use crate::reactor::Key;
use crate::wire::Envelope;
use crate::wire::link::Frame;
use crate::wire::sasl::{SaslError, Secret, SecurityMessage, Step};
use crate::wire::tls::TlsError;

/// Takes a login message that came on `key`. An error closes that connection.
pub(super) fn handle_message(
    peers: &mut Peers,
    key: Key,
    from: Identity,
    secret: &Secret,
    body: &[u8],
) -> Result<(), Fault> {
    let message = SecurityMessage::decode(body).map_err(Fault::peer)?;
    let step = message.step().map_err(Fault::peer)?;
    // On a link, only the side that dialled logs in.
    if peers.is_dialled(key) && matches!(step, Step::Hello | Step::Response) {
        return Err(Fault::peer(SaslError::Malformed));
    }
    match step {
        Step::Hello | Step::Response => continue_theirs(peers, key, from, secret, step, message),
        Step::Challenge | Step::Proof => continue_ours(peers, key, from, secret, message),
    }
}

/// Drops a message from a peer that has not logged in. An ack of our hello says that it has no secret.
pub(super) fn handle_data_before_login(
    peers: &mut Peers,
    key: Key,
    from: Identity,
    envelope: Envelope,
) {
    let is_acked =
        |&name: &_| peers.sending_to(name).is_some_and(|c| c.login().is_hello(envelope.ack_id));
    let now = peers.now();
    if let Some(peer) = from.before_login().names().find(is_acked) {
        peers.fail_sending_to(peer, NetError::Login { peer, cause: LoginFailure::PeerHasNoSecret });
    } else if let Some(connection) = peers.receiving_mut(key) {
        connection.turn_away("which has not logged in: it needs the secret", now);
    }
}

/// Answers the first message of a peer that is to go on with TLS, or not at all.
pub(super) fn ask_for_tls(peers: &mut Peers, key: Key) -> Result<(), Fault> {
    let now = peers.now();
    let Some(sending) = peers.sending_mut(key) else {
        return Err(Fault::peer(TlsError::NotSpoken));
    };
    sending.send_frame(Frame::Encrypt);
    match peers.receiving_mut(key) {
        Some(connection) if connection.can_go_on_with_tls() => peers.encrypt(key, Start::Acceptor),
        Some(connection) => connection.turn_away("which does not encrypt: it needs the secret or a certificate, or both sides need `--encryption never`", now),
        None => {}
    }
    Ok(())
}

/// Begins TLS if the peer that we have dialled has asked for it, and gives that peer up if we cannot.
pub(super) fn encrypt_if_asked(peers: &mut Peers, key: Key) {
    let Some(connection) =
        peers.sending(key).filter(|c| matches!(c.login(), ClientLogin::AskedToEncrypt))
    else {
        return;
    };
    let peer = connection.peer();
    if connection.has_offered_tls() {
        peers.encrypt(key, Start::Dialler);
    } else {
        peers.fail_sending_to(peer, NetError::Login { peer, cause: TlsError::Required.into() });
    }
}

fn continue_theirs(
    peers: &mut Peers,
    key: Key,
    from: Identity,
    secret: &Secret,
    step: Step,
    SecurityMessage { connection_id, token }: SecurityMessage,
) -> Result<(), Fault> {
    let now = peers.now();
    let answer = peers.receiving_mut(key).map(|c| c.handle_token(secret, step, &token));
    let Some(token) = answer.transpose().map_err(Fault::peer)?.flatten() else { return Ok(()) };
    let route = peers.route_of(key).unwrap_or(from.peer.into());
    if step == Step::Response {
        for name in from.names() {
            if let Some(connection) = peers.sending_key(name).and_then(|key| peers.sending_mut(key))
            {
                connection.handle_peer_logged_in(now);
            }
        }
    }
    let cannot_dial = |cause| Fault::peer(format!("cannot dial {} back: {cause}", from.peer));
    let connection = peers.connection_back(route).map_err(cannot_dial)?;
    connection.send_token(&SecurityMessage { connection_id, token });
    Ok(())
}

fn continue_ours(
    peers: &mut Peers,
    key: Key,
    from: Identity,
    secret: &Secret,
    message: SecurityMessage,
) -> Result<(), Fault> {
    let Some(receiving) = peers.receiving(key) else { return Ok(()) };
    let (is_dialled, is_mid_login, now) =
        (peers.is_dialled(key), receiving.is_challenged(), peers.now());
    let ours =
        if is_dialled { Some(key) } else { find_logging_in(peers, from, &message.connection_id) };
    if peers.sending(key).is_none()
        && let Some(peer) = ours.and_then(|key| peers.route_of(key)?.node())
    {
        peers.withdraw_offer(peer);
    }
    let is_to_self =
        ours.and_then(|key| peers.sending(key)).is_some_and(|c| peers.is_to_self(c.link()));
    let Some(connection) = ours.and_then(|key| peers.sending_mut(key)) else {
        // It is a response that lacks its directive, or it answers a connection that has closed since.
        return if is_mid_login {
            Err(Fault::peer(SaslError::Directive("response")))
        } else {
            Ok(())
        };
    };
    let peer = connection.peer();
    if let Err(cause) = connection.handle_token(secret, message, is_to_self, now) {
        peers.fail_sending_to(peer, NetError::Login { peer, cause });
    } else if is_dialled
        && !connection.login().is_under_way()
        && let Some(receiving) = peers.receiving_mut(key)
    {
        receiving.handle_proof();
    }
    Ok(())
}

/// The connection whose login `from` has answered on another socket.
fn find_logging_in(peers: &Peers, from: Identity, login_id: &str) -> Option<Key> {
    let named = from.names().filter_map(|name| peers.sending_key(name));
    // A peer with several interfaces may answer from another than the one that we dialled.
    let others =
        peers.all_sending().filter(|(_, c)| c.login().is_under_way() && from.speaks_for(c.peer()));
    let is_meant =
        |&key: &Key| peers.sending(key).is_some_and(|c| !c.is_link() && c.login_id() == login_id);
    named.chain(others.map(|(key, _)| key)).find(is_meant)
}
