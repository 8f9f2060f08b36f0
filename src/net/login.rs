//! Routing login messages. Each answer comes on another socket than the step that it answers.

use super::identity::Identity;
use super::pairing::Peers;
use super::session::Fault;
use super::{LoginFailure, NetError};
use crate::reactor::Key;
use crate::wire::Envelope;
use crate::wire::sasl::{SaslError, Secret, SecurityMessage, Step};

/// Takes a login message that came on `key`. An error closes that connection.
pub(super) fn handle_message(
    peers: &mut Peers,
    key: Key,
    from: Identity,
    secret: &Secret,
    body: &[u8],
) -> Result<(), Fault> {
    let message = SecurityMessage::decode(body).map_err(Fault::peer)?;
    match message.step().map_err(Fault::peer)? {
        step @ (Step::Hello | Step::Response) => {
            continue_theirs(peers, key, from, secret, step, message)
        }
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
        connection.handle_data_before_login(now);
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
    if step == Step::Response {
        for name in from.names() {
            if let Some(connection) = peers.sending_key(name).and_then(|key| peers.sending_mut(key))
            {
                connection.handle_peer_logged_in(now);
            }
        }
    }
    let cannot_dial = |cause| Fault::peer(format!("cannot dial {} back: {cause}", from.peer));
    let connection = peers.connection_to(from.peer).map_err(cannot_dial)?;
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
    let (came_on, is_mid_login, now) = (receiving.link(), receiving.is_challenged(), peers.now());
    // A peer with several interfaces may answer from another than the one that we dialled.
    let others =
        peers.all_sending().filter(|(_, c)| c.login().is_under_way() && from.speaks_for(c.peer()));
    let named = from.names().filter_map(|name| peers.sending_key(name));
    let is_meant =
        |&key: &Key| peers.sending(key).is_some_and(|c| c.login_id() == message.connection_id);
    let ours = named.chain(others.map(|(key, _)| key)).find(is_meant);
    let Some(connection) = ours.and_then(|key| peers.sending_mut(key)) else {
        // It is a response that lacks its directive, or it answers a connection that has closed since.
        return if is_mid_login {
            Err(Fault::peer(SaslError::Directive("response")))
        } else {
            Ok(())
        };
    };
    if let Err(cause) = connection.handle_token(secret, message, came_on, now) {
        let peer = connection.peer();
        peers.fail_sending_to(peer, NetError::Login { peer, cause });
    }
    Ok(())
}
