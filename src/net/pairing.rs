//! Which sockets are one peer, dialling that peer back, and what follows from losing a socket.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use log::{Level, debug, log, warn};
use smallvec::SmallVec;

use super::context::{Context, Map};
use super::identity::Identity;
use super::session::{Connection, Fault, ReceivingConnection, SendingConnection};
use super::{ConnectionManagerId, NetError};
use crate::budget::Permit;
use crate::reactor::{Connections, Key, Transport};
use crate::wire::sasl::SaslError;
use crate::wire::{Dialect, QueuedAcks};

// Acks travel on the other socket of the pair, so they can come after the news of a loss.
const GRACE_WITH_RETURN_CONNECTION: Duration = Duration::from_millis(500);
const GRACE_WITHOUT: Duration = Duration::from_millis(100);
/// What an idle connection takes, with its share of its peer.
pub(super) const CONNECTION_OVERHEAD: usize = 1280;

pub(super) struct Peers {
    context: Rc<Context>,
    connections: Connections<Connection>,
    by_id: Map<ConnectionManagerId, Peer>,
    /// The dialects that the caller has chosen.
    dialects: Map<ConnectionManagerId, Dialect>,
    /// How many connections we have dialled, and how many accepted.
    open: [usize; 2],
    losses: VecDeque<(ConnectionManagerId, Loss)>,
}

#[derive(Default)]
struct Peer {
    sending: Option<Key>,
    receiving: SmallVec<[Key; 1]>,
    /// The dialect in which it dialled us, and the IP of ours that it dialled.
    dialled_us: Option<(Dialect, IpAddr)>,
}

/// What the end of a connection means for the work with its peer.
pub(super) enum Loss {
    /// Our requests fail, unless their acks come within the grace period.
    Calls(NetError, Duration),
    /// Acks of ours may not have arrived, so the peer's requests are given up.
    Answers,
    Nothing,
}

impl Peers {
    pub fn new(context: Rc<Context>, connections: Connections<Connection>) -> Self {
        let (by_id, dialects, open, losses) = Default::default();
        Self { context, connections, by_id, dialects, open, losses }
    }

    pub fn now(&self) -> Instant {
        self.connections.now()
    }

    pub fn connections(&mut self) -> &mut Connections<Connection> {
        &mut self.connections
    }

    /// The numbers of peers, of sending connections and of receiving ones.
    pub fn counts(&self) -> [usize; 3] {
        [self.by_id.len(), self.open[0], self.open[1]]
    }

    pub fn sending(&self, key: Key) -> Option<&SendingConnection> {
        self.connections.get(key)?.as_sending()
    }

    pub fn sending_mut(&mut self, key: Key) -> Option<&mut SendingConnection> {
        let Connection::Sending(connection) = self.connections.get_mut(key)? else { return None };
        Some(connection)
    }

    pub fn receiving(&self, key: Key) -> Option<&ReceivingConnection> {
        self.connections.get(key)?.as_receiving()
    }

    pub fn receiving_mut(&mut self, key: Key) -> Option<&mut ReceivingConnection> {
        let Connection::Receiving(connection) = self.connections.get_mut(key)? else { return None };
        Some(connection)
    }

    pub fn all_sending(&self) -> impl Iterator<Item = (Key, &SendingConnection)> {
        self.connections
            .iter()
            .filter_map(|(key, connection)| Some((key, connection.as_sending()?)))
    }

    pub fn all_receiving(&self) -> impl Iterator<Item = (Key, &ReceivingConnection)> {
        self.connections.iter().filter_map(|(key, c)| Some((key, c.as_receiving()?)))
    }

    pub fn for_each_connection(&mut self, mut change: impl FnMut(&mut Connection)) {
        for key in self.connections.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            self.connections.get_mut(key).map(&mut change);
        }
    }

    pub fn sending_key(&self, id: ConnectionManagerId) -> Option<Key> {
        self.by_id.get(&id)?.sending
    }

    pub fn sending_to(&self, id: ConnectionManagerId) -> Option<&SendingConnection> {
        self.sending(self.sending_key(id)?)
    }

    pub fn receiving_keys(&self, id: ConnectionManagerId) -> SmallVec<[Key; 1]> {
        self.by_id.get(&id).map(|peer| SmallVec::from_slice(&peer.receiving)).unwrap_or_default()
    }

    pub fn set_dialect(&mut self, id: ConnectionManagerId, dialect: Dialect) {
        self.dialects.insert(id, dialect);
    }

    /// The dialect of the next message to `id`, and the acks that are ahead of it.
    pub fn way_back_to(&self, id: ConnectionManagerId) -> (Dialect, QueuedAcks) {
        if let Some(connection) = self.sending_to(id) {
            return (connection.dialect(), connection.queued_acks());
        }
        let theirs =
            self.by_id.get(&id).and_then(|peer| peer.dialled_us).map(|(dialect, _)| dialect);
        let dialect = theirs.or_else(|| self.dialects.get(&id).copied());
        (dialect.unwrap_or(self.context.config.dialect), QueuedAcks::default())
    }

    pub fn has_dialled_back(&self, id: ConnectionManagerId) -> bool {
        self.by_id
            .get(&id)
            .is_some_and(|peer| peer.dialled_us.is_some() || !peer.receiving.is_empty())
    }

    pub fn accept(&mut self, transport: Box<dyn Transport>) {
        let link = transport.link();
        let accepted = self.admit(self.open[1]).and_then(|permit| {
            let session =
                ReceivingConnection::new(Rc::clone(&self.context), link, permit, self.now());
            self.connections.accept(transport, Connection::Receiving(session))
        });
        if let Err(cause) = accepted {
            self.context.counters().connections_rejected += 1;
            return warn!("closing the connection from {}: {cause}", link.from);
        }
        self.open[1] += 1;
        self.context.counters().connections_accepted += 1;
    }

    /// Pairs a receiving connection with its peer, on its first header. `is_idle` says that no
    /// request to or from that peer is open.
    pub fn pair(&mut self, key: Key, identity: Identity, dialect: Dialect, is_idle: bool) {
        let Some(local_ip) = self.receiving(key).map(|c| c.link().to.ip()) else { return };
        for name in identity.names() {
            self.by_id.entry(name).or_default().receiving.push(key);
        }
        self.by_id.entry(identity.peer).or_default().dialled_us = Some((dialect, local_ip));
        // It knows us by the dialect and the IP that it dialled. A connection in use stays as it is,
        // or two nodes could take turns to switch for ever.
        let is_outdated = |c: &SendingConnection| {
            c.is_empty() && (c.dialect() != dialect || c.link().from.ip() != local_ip)
        };
        if is_idle && self.sending_to(identity.peer).is_some_and(is_outdated) {
            self.remove_sending(identity.peer);
        }
    }

    /// The connection to `id`, dialled now if there is none. A failure is never remembered.
    pub fn connection_to(&mut self, id: ConnectionManagerId) -> io::Result<&mut SendingConnection> {
        let key = self.sending_key(id).map_or_else(|| self.dial(id), Ok)?;
        self.sending_mut(key).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    pub fn lose(&mut self, key: Key, fault: Fault) {
        match self.connections.get(key) {
            Some(Connection::Sending(connection)) => self.lose_sending_to(connection.peer(), fault),
            Some(Connection::Receiving(_)) => self.lose_receiving(key, fault),
            None => {}
        }
    }

    pub fn lose_sending_to(&mut self, peer: ConnectionManagerId, fault: Fault) {
        let Some(connection) = self.sending_to(peer) else { return };
        let fault = connection.explain(fault);
        let has_gone_away = !matches!(fault, Fault::Peer(_));
        let cause = Arc::new(io::Error::from(fault));
        if !connection.is_established() {
            return self.fail_sending_to(peer, NetError::Connect { peer, cause });
        }
        // Closing is all that a server says to a wrong response.
        if connection.login().awaits_proof() && cause.kind() == io::ErrorKind::UnexpectedEof {
            let cause = SaslError::WrongSecret.into();
            return self.fail_sending_to(peer, NetError::Login { peer, cause });
        }
        let (dialect, dialled_back) = (connection.dialect(), self.has_dialled_back(peer));
        let can_still_ack = !self.receiving_keys(peer).is_empty();
        let grace = if can_still_ack { GRACE_WITH_RETURN_CONNECTION } else { GRACE_WITHOUT };
        let error = NetError::ConnectionLost { peer, cause, dialect, dialled_back };
        self.close_sending(peer, error, grace, has_gone_away);
    }

    /// Closes a connection that has carried none of our requests.
    pub fn fail_sending_to(&mut self, peer: ConnectionManagerId, error: NetError) {
        self.close_sending(peer, error, Duration::ZERO, false);
    }

    /// Closes the peer's connections to us, or it would wait for acks that will never come.
    /// They get this turn's read, and no more: closing one later would make the peer close the
    /// connection that we have dialled since, and so on for ever.
    pub fn lose_acks(&mut self, id: ConnectionManagerId) {
        self.losses.push_back((id, Loss::Answers));
        let now = self.now();
        for key in self.receiving_keys(id) {
            if let Some(connection) = self.receiving_mut(key) {
                connection.close_at(now);
            }
        }
    }

    pub fn poll_loss(&mut self) -> Option<(ConnectionManagerId, Loss)> {
        self.losses.pop_front()
    }

    /// Call this only when no request to or from `id` is open.
    pub fn forget_if_unconnected(&mut self, id: ConnectionManagerId) {
        if self
            .by_id
            .get(&id)
            .is_some_and(|peer| peer.sending.is_none() && peer.receiving.is_empty())
        {
            self.by_id.remove(&id);
        }
    }

    fn has_logged_in(&self, id: ConnectionManagerId) -> bool {
        let is_logged_in = |&key: &Key| self.receiving(key).is_some_and(|c| c.is_logged_in());
        self.receiving_keys(id).iter().any(is_logged_in)
    }

    /// Room for one more connection, given how many are `open` in its direction.
    fn admit(&self, open: usize) -> io::Result<Permit> {
        let limit = self.context.config.limits.connections;
        if open >= limit {
            return Err(io::Error::other(format!(
                "this node is at its limit of {limit} connections"
            )));
        }
        let permit = self.context.budget.connections.try_take(CONNECTION_OVERHEAD);
        permit.ok_or_else(|| io::Error::other("this node's memory allows no more connections"))
    }

    fn dial(&mut self, id: ConnectionManagerId) -> io::Result<Key> {
        let (permit, listen) = (self.admit(self.open[0])?, self.context.config.listen);
        // The peer answers to the IP that we come from, and knows us by the one that it dialled.
        let dialled_ip = self.by_id.get(&id).and_then(|peer| peer.dialled_us).map(|(_, ip)| ip);
        if dialled_ip.is_none() && !can_be_answered(listen.ip(), id.addr().ip()) {
            let cause = format!(
                "it could not answer us on {listen}: listen on an address that it can reach"
            );
            return Err(io::Error::new(io::ErrorKind::AddrNotAvailable, cause));
        }
        let (context, now) = (Rc::clone(&self.context), self.now());
        let (dialect, has_logged_in) = (self.way_back_to(id).0, self.has_logged_in(id));
        let key = self.connections.dial(dialled_ip.unwrap_or(listen.ip()), id.addr(), |link| {
            let mut connection = SendingConnection::new(context, link, dialect, permit, now);
            if has_logged_in {
                connection.handle_peer_logged_in(now);
            }
            Connection::Sending(connection)
        })?;
        self.by_id.entry(id).or_default().sending = Some(key);
        self.open[0] += 1;
        self.context.counters().connections_dialled += 1;
        Ok(key)
    }

    fn close_sending(
        &mut self,
        peer: ConnectionManagerId,
        error: NetError,
        grace: Duration,
        has_gone_away: bool,
    ) {
        let Some(connection) = self.sending_to(peer) else { return };
        // A client that goes away in the middle of an answer is no news, but one that cannot be dialled is.
        let is_news = connection.queued_acks().count > 0 && !has_gone_away;
        log!(if is_news { Level::Warn } else { Level::Debug }, "{error}");
        // A connection that never had data of ours was there for the peer's login.
        if connection.has_carried_acks() || connection.login().is_unused() {
            self.lose_acks(peer);
        }
        self.remove_sending(peer);
        self.losses.push_back((peer, Loss::Calls(error, grace)));
    }

    fn remove_sending(&mut self, id: ConnectionManagerId) -> Option<Connection> {
        let key = self.by_id.get_mut(&id)?.sending.take()?;
        self.open[0] -= 1;
        self.connections.close(key)
    }

    fn lose_receiving(&mut self, key: Key, fault: Fault) {
        let Some(from) = self.receiving(key).map(|c| c.link().from) else { return };
        let is_peers_fault = matches!(fault, Fault::Peer(_));
        let cause = Arc::new(io::Error::from(fault));
        if is_peers_fault {
            self.context.counters().connections_rejected += 1;
            warn!("closing the connection from {from}: {cause}");
        } else {
            debug!("the connection from {from} has ended: {cause}");
        }
        let Some(Connection::Receiving(connection)) = self.connections.close(key) else { return };
        self.open[1] -= 1;
        for peer in connection.identity().into_iter().flat_map(Identity::names) {
            self.by_id.entry(peer).and_modify(|peer| peer.receiving.retain(|other| *other != key));
            // Only a connection that has logged in can have lost an ack.
            let loss = if connection.is_logged_in() && !self.has_logged_in(peer) {
                let (cause, (dialect, _)) = (Arc::clone(&cause), self.way_back_to(peer));
                let grace = self.sending_key(peer).map_or(Duration::ZERO, |_| GRACE_WITHOUT);
                Loss::Calls(
                    NetError::ConnectionLost { peer, cause, dialect, dialled_back: true },
                    grace,
                )
            } else {
                Loss::Nothing
            };
            self.losses.push_back((peer, loss));
            // One that was dialled only for its login has no use now, and a stranger could keep it open.
            let is_unused = self.sending_to(peer).is_some_and(|c| c.login().is_unused());
            if is_unused && self.receiving_keys(peer).is_empty() {
                self.remove_sending(peer);
            }
        }
        // A link that has stalled may be dead both ways, so the next send starts afresh.
        if let Some(Identity { peer, .. }) = connection.identity()
            && connection.is_logged_in()
            && connection.has_stalled(self.now())
            && !self.has_logged_in(peer)
        {
            self.lose_sending_to(peer, Fault::stalled(self.context.config.stall_timeout));
        }
    }
}

fn can_be_answered(listen: IpAddr, peer: IpAddr) -> bool {
    let is_dual_stack = listen.is_ipv6() && listen.is_unspecified();
    (listen.is_ipv4() == peer.is_ipv4() || is_dual_stack)
        && (peer.is_loopback() || !listen.is_loopback())
}
