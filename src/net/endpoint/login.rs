//! Logins, as state of the connections. No thread waits for one, and data queues behind it.

use std::io;
use std::time::Duration;

use log::warn;

use super::early::EARLY_REQUEST_PATIENCE;
use super::peer::Identity;
use super::receiving::malformed;
use super::{Endpoint, Key, Sockets, Stream};
use crate::net::{Body, ConnectionManagerId, LoginFailure, NetError};
use crate::wire::Envelope;
use crate::wire::sasl::{self, ExpectedProof, SaslError, Secret, SecurityMessage, Step};

/// What a connection may send before it has logged in. Spark's login takes under 2 KiB.
const BYTES_BEFORE_LOGIN: usize = 8 << 10;
/// A peer that sends data first has no secret, and learns of its mistake when we close.
const TIME_AFTER_EARLY_DATA: Duration = Duration::from_secs(1);

/// Our login on a sending connection.
pub(super) enum ClientLogin {
    NotStarted,
    SaidHello { message_id: i32 },
    Responded(ExpectedProof),
    Done,
}

impl ClientLogin {
    pub fn is_under_way(&self) -> bool {
        matches!(self, Self::SaidHello { .. } | Self::Responded(_))
    }
}

/// A peer's login on a receiving connection.
pub(super) enum ServerLogin {
    Open { nonce: Option<String>, bytes_left: usize },
    Done,
}

impl ServerLogin {
    pub fn new(is_required: bool) -> Self {
        if is_required {
            Self::Open { nonce: None, bytes_left: BYTES_BEFORE_LOGIN }
        } else {
            Self::Done
        }
    }

    pub fn is_done(&self) -> bool {
        matches!(self, Self::Done)
    }

    /// How much may be read now.
    pub fn allowance(&self) -> io::Result<usize> {
        match *self {
            Self::Open { bytes_left: 0, .. } => {
                Err(malformed("it sent too much without logging in: it needs the secret"))
            }
            Self::Open { bytes_left, .. } => Ok(bytes_left),
            Self::Done => Ok(usize::MAX),
        }
    }

    pub fn count(&mut self, bytes: usize) {
        if let Self::Open { bytes_left, .. } = self {
            *bytes_left -= bytes;
        }
    }
}

impl<S: Sockets> Endpoint<S> {
    pub(super) fn has_logged_in(&self, id: ConnectionManagerId) -> bool {
        let keys = self.peers.get(&id).into_iter().flat_map(|peer| &peer.receiving);
        keys.filter_map(|&key| self.receiving.get(key)).any(|connection| connection.login.is_done())
    }

    /// Starts our login if this is the connection's first data.
    pub(super) fn begin_login(&mut self, key: Key) {
        let Some(connection) = self.sending.get_mut(key) else { return };
        if matches!(connection.login, ClientLogin::NotStarted) {
            let message_id = self.ids.issue();
            connection.login = ClientLogin::SaidHello { message_id };
            connection.last_progress = self.now;
            let peer = connection.peer;
            self.send_token(key, message_id, self.connection_id(key), Vec::new());
            self.arm(self.after(self.shared.config.connect_timeout));
            self.resume_reading(peer);
        }
    }

    /// Spark wants `HOST_PORT_COUNTER`, with a counter that fits a Java `int`.
    fn connection_id(&self, key: Key) -> String {
        let from = self
            .sending
            .get(key)
            .map_or(self.shared.config.listen, |connection| connection.stream.link().from);
        format!("{}_{}_{}", from.ip(), self.shared.config.listen.port(), from.port())
    }

    fn send_token(&mut self, key: Key, message_id: i32, connection_id: String, token: Vec<u8>) {
        self.enqueue(
            key,
            Envelope::security(message_id),
            SecurityMessage { connection_id, token }.encode().into(),
        );
    }

    pub(super) fn handle_login_message(
        &mut self,
        key: Key,
        from: Identity,
        envelope: Envelope,
        body: &[u8],
    ) {
        let Some(secret) = self.shared.config.secret.clone() else {
            return self.decline_login(key, from.peer, envelope.id);
        };
        let outcome = SecurityMessage::decode(body).and_then(|message| match message.step()? {
            step @ (Step::Hello | Step::Response) => {
                self.continue_their_login(key, from, &secret, step, message)
            }
            Step::Challenge | Step::Proof => self.route_to_our_login(key, from, &secret, message),
        });
        if let Err(cause) = outcome {
            self.lose_receiving(key, malformed(cause));
        }
    }

    fn decline_login(&mut self, key: Key, peer: ConnectionManagerId, message_id: i32) {
        let Some(connection) = self.receiving.get_mut(key) else { return };
        if std::mem::replace(&mut connection.has_tried_login, true) {
            let cause = malformed("it keeps logging in, but this node has no secret");
            return self.lose_receiving(key, cause);
        }
        warn!("{peer} wants to log in, but this node has no secret");
        let can_say_so = self.dialect_of(peer).has_error_acks();
        let answer =
            if can_say_so { Err("this node has no secret".into()) } else { Ok(Body::default()) };
        self.send_answer(peer, message_id, answer);
    }

    fn route_to_our_login(
        &mut self,
        key: Key,
        from: Identity,
        secret: &Secret,
        message: SecurityMessage,
    ) -> Result<(), SaslError> {
        // A peer with several interfaces may answer from another than the one that we dialled.
        let others =
            self.sending.iter().filter(|(_, c)| c.login.is_under_way() && from.speaks_for(c.peer));
        let ours = self
            .sending_keys(from)
            .chain(others.map(|(key, _)| key))
            .find(|&key| self.connection_id(key) == message.connection_id);
        match (ours, self.receiving.get(key).map(|connection| &connection.login)) {
            (Some(sending), _) => self.continue_our_login(key, sending, secret, message),
            (None, Some(ServerLogin::Open { nonce: Some(_), .. })) => {
                return Err(SaslError::Directive("response"));
            }
            // It answers a connection of ours that has closed since.
            (None, _) => {}
        }
        Ok(())
    }

    fn continue_their_login(
        &mut self,
        key: Key,
        from: Identity,
        secret: &Secret,
        step: Step,
        message: SecurityMessage,
    ) -> Result<(), SaslError> {
        let Some(connection) = self.receiving.get_mut(key) else { return Ok(()) };
        let token = match (&mut connection.login, step) {
            (ServerLogin::Done, _) => return Ok(()),
            (ServerLogin::Open { nonce: nonce @ None, .. }, Step::Hello) => {
                sasl::challenge(nonce.insert(self.nonce_prefix.clone() + &sasl::fresh_nonce()))
            }
            (ServerLogin::Open { nonce: Some(nonce), .. }, Step::Response) => {
                let proof = sasl::verify(secret, nonce, &message.token)?;
                connection.login = ServerLogin::Done;
                proof
            }
            (ServerLogin::Open { .. }, _) => return Err(SaslError::Malformed),
        };
        if step == Step::Response {
            for key in self.sending_keys(from).collect::<Vec<_>>() {
                self.release_early_requests(key);
            }
        }
        let peer = from.peer;
        match self.connection_to(peer) {
            Ok(sending) => {
                let message_id = self.ids.issue();
                self.send_token(sending, message_id, message.connection_id, token);
            }
            Err(cause) => {
                self.lose_receiving(key, malformed(format!("cannot dial {peer} back: {cause}")));
            }
        }
        Ok(())
    }

    fn continue_our_login(
        &mut self,
        arrived_on: Key,
        key: Key,
        secret: &Secret,
        message: SecurityMessage,
    ) {
        let return_link = self.receiving.get(arrived_on).map(|connection| connection.stream.link());
        let Some(connection) = self.sending.get_mut(key) else { return };
        // A node that sends to itself does meet its own nonce.
        let is_foreign = |nonce: &str| {
            !nonce.starts_with(&self.nonce_prefix) || return_link == Some(connection.stream.link())
        };
        let outcome = match &connection.login {
            ClientLogin::SaidHello { .. } => match sasl::challenge_nonce(&message.token) {
                Ok(nonce) if !is_foreign(&nonce) => Err(LoginFailure::Reflected),
                _ => sasl::respond(secret, &message.token, &sasl::fresh_nonce())
                    .map(Some)
                    .map_err(Into::into),
            },
            ClientLogin::Responded(expected) => {
                expected.check(&message.token).map(|()| None).map_err(Into::into)
            }
            ClientLogin::NotStarted | ClientLogin::Done => return,
        };
        match outcome {
            Ok(Some((response, expected))) => {
                connection.login = ClientLogin::Responded(expected);
                let message_id = self.ids.issue();
                self.send_token(key, message_id, message.connection_id, response);
            }
            Ok(None) => {
                connection.login = ClientLogin::Done;
                connection.outbox.hold(false);
                self.schedule_write(key);
                self.arm(self.after(EARLY_REQUEST_PATIENCE));
            }
            Err(cause) => self.fail_login(key, cause),
        }
    }

    /// Such a message is dropped. It can only tell us that the peer has no secret.
    pub(super) fn handle_before_login(&mut self, key: Key, from: Identity, envelope: Envelope) {
        let acks_our_hello = |&key: &Key| {
            let login = self.sending.get(key).map(|connection| &connection.login);
            matches!(login, Some(&ClientLogin::SaidHello { message_id }) if message_id == envelope.ack_id)
        };
        let refused = self.sending_keys(from.before_login()).find(acks_our_hello);
        if let Some(sending) = refused {
            return self.fail_login(sending, LoginFailure::PeerHasNoSecret);
        }
        let soon = self.after(TIME_AFTER_EARLY_DATA);
        if let Some(connection) =
            self.receiving.get_mut(key).filter(|connection| soon < connection.log_in_by)
        {
            warn!(
                "dropping messages from {}, which has not logged in: it needs the secret",
                from.peer
            );
            connection.log_in_by = soon;
        }
    }

    pub(super) fn fail_login(&mut self, key: Key, cause: LoginFailure) {
        if let Some(peer) = self.sending.get(key).map(|connection| connection.peer) {
            self.close_sending(key, &NetError::Login { peer, cause }, Duration::ZERO);
        }
    }

    fn sending_keys(&self, identity: Identity) -> impl Iterator<Item = Key> {
        identity.names().filter_map(|name| self.peers.get(&name)?.sending)
    }
}
