//! Which sockets are one peer, dialling that peer back, and what follows from losing a socket.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use log::{Level, debug, log, warn};
use smallvec::SmallVec;

use super::context::{Context, Map};
use super::encryption::Start;
use super::identity::Identity;
use super::route::Route;
use super::session::{ClientLogin, Connection, Fault, ReceivingConnection, SendingConnection};
use super::{ConnectionManagerId, NetError};
use crate::budget::Permit;
use crate::reactor::{Connections, Key, Link, Transport};
use crate::wire::sasl::SaslError;
use crate::wire::tls::TlsError;
use crate::wire::{Dialect, FrameError, QueuedAcks};

// Acks travel on the other socket of the pair, so they can come after the news of a loss.
const GRACE_WITH_RETURN_CONNECTION: Duration = Duration::from_millis(500);
const GRACE_WITHOUT: Duration = Duration::from_millis(100);
/// What an idle connection takes, with its share of its peer.
pub(super) const CONNECTION_OVERHEAD: usize = 1536;
/// How long the way in which a link ended bears on the next one to that peer.
const MISHAP_REMEMBERED: Duration = Duration::from_secs(60);

pub(super) struct Peers {
    context: Rc<Context>,
    connections: Connections<Connection>,
    by_id: Map<ConnectionManagerId, Peer>,
    /// The dialects that the caller has chosen.
    dialects: Map<ConnectionManagerId, Dialect>,
    /// How many connections we have dialled, and how many accepted.
    open: [usize; 2],
    mishaps: Map<(ConnectionManagerId, Mishap), Instant>,
    losses: VecDeque<(Route, Loss)>,
}

#[derive(Default)]
struct Peer {
    sending: Option<Key>,
    receiving: SmallVec<[Key; 1]>,
    /// The dialect in which it dialled us, and the IP of ours that it dialled.
    dialled_us: Option<(Dialect, IpAddr)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Mishap {
    /// The peer knows the link, so it is given up as soon if it is silent on the next.
    Silence,
    /// The damage may lie in one of its files, so it is to check all that it sends on the next.
    Damage,
}

/// What the end of a connection means for the work with its peer.
pub(super) enum Loss {
    /// Our requests fail, unless their acks come within the grace period.
    Calls(NetError, Duration),
    /// Acks of ours may not have arrived, so the peer's requests are given up.
    Answers,
    /// Nothing fails, but what waits for the peer is looked at again.
    Nothing,
}

impl Peers {
    pub fn new(context: Rc<Context>, connections: Connections<Connection>) -> Self {
        let (by_id, dialects, open, mishaps, losses) = Default::default();
        Self { context, connections, by_id, dialects, open, mishaps, losses }
    }

    pub fn now(&self) -> Instant {
        self.connections.now()
    }

    pub fn connections(&mut self) -> &mut Connections<Connection> {
        &mut self.connections
    }

    /// The numbers of peers, of sending connections and of receiving ones.
    pub fn counts(&self) -> [usize; 3] {
        let links =
            self.connections.iter().filter(|(_, c)| !c.is_dialled() && c.sending().is_some());
        [self.by_id.len() + links.count(), self.open[0], self.open[1]]
    }

    pub fn sending(&self, key: Key) -> Option<&SendingConnection> {
        self.connections.get(key)?.sending()
    }

    pub fn sending_mut(&mut self, key: Key) -> Option<&mut SendingConnection> {
        self.connections.get_mut(key)?.sending_mut()
    }

    pub fn receiving(&self, key: Key) -> Option<&ReceivingConnection> {
        self.connections.get(key)?.receiving()
    }

    pub fn receiving_mut(&mut self, key: Key) -> Option<&mut ReceivingConnection> {
        self.connections.get_mut(key)?.receiving_mut()
    }

    pub fn all_sending(&self) -> impl Iterator<Item = (Key, &SendingConnection)> {
        self.connections.iter().filter_map(|(key, connection)| Some((key, connection.sending()?)))
    }

    pub fn all_receiving(&self) -> impl Iterator<Item = (Key, &ReceivingConnection)> {
        self.connections.iter().filter_map(|(key, c)| Some((key, c.receiving()?)))
    }

    pub fn for_each_connection(&mut self, mut change: impl FnMut(Key, &mut Connection)) {
        for key in self.connections.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            if let Some(connection) = self.connections.get_mut(key) {
                change(key, connection);
            }
        }
    }

    /// When `id` last gave a sign of life on our link to it.
    pub fn heard_at(&self, id: ConnectionManagerId) -> Option<Instant> {
        self.connections.get(self.sending_key(id)?)?.heard_at()
    }

    pub fn is_dialled(&self, key: Key) -> bool {
        self.connections.get(key).is_some_and(Connection::is_dialled)
    }

    pub fn route_of(&self, key: Key) -> Option<Route> {
        self.connections.get(key)?.route(key)
    }

    /// Whether this connection of ours was also accepted here.
    pub fn is_to_self(&self, link: Link) -> bool {
        self.connections
            .iter()
            .any(|(_, c)| !c.is_dialled() && c.receiving().is_some_and(|c| c.link() == link))
    }

    pub fn sending_key(&self, route: impl Into<Route>) -> Option<Key> {
        match route.into() {
            Route::Node(id) => self.by_id.get(&id)?.sending,
            Route::Link(key) => Some(key),
        }
    }

    pub fn sending_to(&self, id: impl Into<Route>) -> Option<&SendingConnection> {
        self.sending(self.sending_key(id)?)
    }

    pub fn receiving_keys(&self, id: ConnectionManagerId) -> SmallVec<[Key; 1]> {
        self.by_id.get(&id).map(|peer| SmallVec::from_slice(&peer.receiving)).unwrap_or_default()
    }

    pub fn set_dialect(&mut self, id: ConnectionManagerId, dialect: Dialect) {
        self.dialects.insert(id, dialect);
    }

    /// The dialect of the next message on `route`, and the acks that are ahead of it.
    pub fn way_back_to(&self, route: Route) -> (Dialect, QueuedAcks) {
        match (self.sending_to(route), route) {
            (Some(connection), _) => (connection.dialect(), connection.queued_acks()),
            (None, Route::Node(id)) => (self.dialect_for(id), QueuedAcks::default()),
            (None, Route::Link(_)) => Default::default(),
        }
    }

    /// Why a request to `peer` has had no ack within `after`.
    pub fn explain_timeout(&self, peer: ConnectionManagerId, after: Duration) -> NetError {
        if self.sending_to(peer).is_some_and(|connection| !connection.is_established()) {
            return NetError::Connect { peer, cause: Arc::new(Fault::stalled(after).into()) };
        }
        if self
            .sending_to(peer)
            .is_some_and(|c| matches!(c.login(), ClientLogin::Encrypting) && !c.is_link())
        {
            return NetError::Connect {
                peer,
                cause: Arc::new(io::Error::new(
                    io::ErrorKind::TimedOut,
                    format!(
                        "no answer to our TLS greeting for {after:?}. If it is Spark, give this side `--encryption never`"
                    ),
                )),
            };
        }
        NetError::Timeout { peer, after, dialled_back: self.has_way_to_answer(peer) }
    }

    fn has_way_to_answer(&self, id: ConnectionManagerId) -> bool {
        let has_dialled_back =
            |peer: &Peer| peer.dialled_us.is_some() || !peer.receiving.is_empty();
        self.by_id.get(&id).is_some_and(has_dialled_back) || self.has_link_to(id)
    }

    pub fn has_link_to(&self, id: ConnectionManagerId) -> bool {
        self.sending_to(id)
            .is_some_and(|c| c.is_link() || matches!(c.login(), ClientLogin::Encrypting))
    }

    /// The dialect in which to dial `id`.
    fn dialect_for(&self, id: ConnectionManagerId) -> Dialect {
        let theirs =
            self.by_id.get(&id).and_then(|peer| peer.dialled_us).map(|(dialect, _)| dialect);
        theirs.or_else(|| self.dialects.get(&id).copied()).unwrap_or(self.context.config.dialect)
    }

    pub fn accept(&mut self, transport: Box<dyn Transport>) {
        let link = transport.link();
        let accepted = self.admit(self.open[1]).and_then(|permit| {
            let session = Connection::accepted(Rc::clone(&self.context), link, permit, self.now());
            let Context { encryptor, budget, .. } = &*self.context;
            let transport = encryptor.wrap(transport, Start::AcceptorIfAsked, &budget.connections);
            self.connections.accept(transport, session)
        });
        if let Err(cause) = accepted {
            self.context.counters().connections_rejected += 1;
            return warn!("closing the connection from {}: {cause}", link.from);
        }
        self.open[1] += 1;
        self.context.counters().connections_accepted += 1;
    }

    pub fn encrypt(&mut self, key: Key, start: Start) {
        let (Context { encryptor, budget, .. }, now) = (&*self.context, self.now());
        self.connections
            .wrap(key, |transport| encryptor.wrap(transport, start, &budget.connections));
        if let (Start::Dialler, Some(connection)) = (start, self.sending_mut(key)) {
            connection.begin_encrypting(now);
        }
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
            c.is_empty()
                && !c.is_link()
                && (c.dialect() != dialect || c.link().from.ip() != local_ip)
        };
        if is_idle && self.sending_to(identity.peer).is_some_and(is_outdated) {
            self.remove_sending(identity.peer);
        }
    }

    /// `id` has answered on another socket, so it has not taken our offer of a link.
    pub fn withdraw_offer(&mut self, id: ConnectionManagerId) {
        if self.sending_to(id).is_some_and(SendingConnection::has_offered)
            && let Some(connection) =
                self.sending_key(id).and_then(|key| self.connections.get_mut(key))
        {
            connection.withdraw_offer();
            self.losses.push_back((id.into(), Loss::Nothing));
        }
    }

    /// The connection for our requests to `id`. It is dialled now if there is none.
    pub fn connection_to(&mut self, id: ConnectionManagerId) -> io::Result<&mut SendingConnection> {
        let key = self.sending_key(id).map_or_else(|| self.dial(id, true), Ok)?;
        self.sending_mut(key).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    /// The connection for our answers. A peer that must be dialled back has offered no link, and gets no offer.
    pub fn connection_back(&mut self, route: Route) -> io::Result<&mut SendingConnection> {
        let key = match route {
            Route::Node(id) => self.sending_key(id).map_or_else(|| self.dial(id, false), Ok)?,
            Route::Link(key) => key,
        };
        self.sending_mut(key).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    pub fn lose(&mut self, key: Key, fault: Fault) {
        let Some(connection) = self.connections.get(key) else { return };
        match connection.sending() {
            Some(sending) if connection.is_dialled() => self.lose_dialled(sending.peer(), fault),
            _ => self.lose_accepted(key, fault),
        }
    }

    pub fn lose_way_back_to(&mut self, route: Route, fault: Fault) {
        if let Some(key) = self.sending_key(route) {
            self.lose(key, fault);
        }
    }

    fn lose_dialled(&mut self, peer: ConnectionManagerId, fault: Fault) {
        let mishap = match &fault {
            Fault::Silent(_) => Some(Mishap::Silence),
            Fault::Peer(cause) if FrameError::is_damage(cause) => Some(Mishap::Damage),
            _ => None,
        };
        if let Some(mishap) = mishap {
            let now = self.now();
            self.mishaps.retain(|_, at| now - *at < MISHAP_REMEMBERED);
            self.mishaps.insert((peer, mishap), now);
        }
        let Some(connection) = self.sending_to(peer) else { return };
        let has_gone_away = !matches!(fault, Fault::Peer(_));
        let was_silent = matches!(fault, Fault::Silent(_));
        let mut cause = Arc::new(io::Error::from(fault));
        if !connection.is_established() {
            return self.fail_sending_to(peer, NetError::Connect { peer, cause });
        }
        // A peer that has asked for TLS does speak it.
        if connection.is_link()
            && matches!(TlsError::within(&cause), Some(TlsError::NotSpoken | TlsError::Unanswered))
        {
            cause = Arc::new(TlsError::Other("its handshake was cut or damaged".into()).into());
        }
        if let Some(refusal) = TlsError::within(&cause).filter(|error| error.is_refusal()) {
            return self
                .fail_sending_to(peer, NetError::Login { peer, cause: refusal.clone().into() });
        }
        // Closing is all that a server says to a wrong response.
        if connection.login().awaits_proof() && cause.kind() == io::ErrorKind::UnexpectedEof {
            let cause = SaslError::WrongSecret.into();
            return self.fail_sending_to(peer, NetError::Login { peer, cause });
        }
        let (dialect, dialled_back) =
            (connection.dialect(), was_silent || self.has_way_to_answer(peer));
        let can_still_ack = !self.receiving_keys(peer).is_empty();
        let grace = match (connection.is_link(), can_still_ack) {
            (true, _) => Duration::ZERO,
            (false, true) => GRACE_WITH_RETURN_CONNECTION,
            (false, false) => GRACE_WITHOUT,
        };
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
    pub fn lose_acks(&mut self, route: Route) {
        self.losses.push_back((route, Loss::Answers));
        let now = self.now();
        for key in route.node().map(|id| self.receiving_keys(id)).unwrap_or_default() {
            if let Some(connection) = self.receiving_mut(key) {
                connection.close_at(now);
            }
        }
    }

    pub fn poll_loss(&mut self) -> Option<(Route, Loss)> {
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

    fn dial(&mut self, id: ConnectionManagerId, may_offer: bool) -> io::Result<Key> {
        let (permit, config) = (self.admit(self.open[0])?, &self.context.config);
        let encrypts = self.context.encryptor.is_required_with(id.addr().ip());
        if encrypts && !self.context.encryptor.is_possible() {
            return Err(TlsError::NotBuilt.into());
        }
        let dialect = if encrypts { Dialect::V1_1 } else { self.dialect_for(id) };
        let (listen, now) = (config.listen, self.now());
        let dialled_ip = self.by_id.get(&id).and_then(|peer| peer.dialled_us).map(|(_, ip)| ip);
        let offers = encrypts || (config.knows_links && dialect == Dialect::V1_1 && may_offer);
        // A peer that knows no link answers to the IP that we come from, and knows us by the one that it dialled.
        let from = match dialled_ip {
            Some(ip) => ip,
            None if can_be_answered(listen.ip(), id.addr().ip()) => listen.ip(),
            None if offers => Ipv4Addr::UNSPECIFIED.into(),
            None => {
                let cause = format!(
                    "it could not answer us on {listen}: listen on an address that it can reach"
                );
                return Err(io::Error::new(io::ErrorKind::AddrNotAvailable, cause));
            }
        };
        let had = |mishap| {
            self.mishaps.get(&(id, mishap)).is_some_and(|&at| now - at < MISHAP_REMEMBERED)
        };
        let (was_silent, was_damaged) = (had(Mishap::Silence), had(Mishap::Damage));
        let (context, has_logged_in) = (Rc::clone(&self.context), self.has_logged_in(id));
        let key = self.connections.dial(from, id.addr(), |link| {
            let mut connection = Connection::dialled(context, link, dialect, permit, now);
            if offers {
                connection.offer_link(was_silent, now);
                if !was_damaged && let Some(sending) = connection.sending_mut() {
                    sending.allow_unread();
                }
            } else if has_logged_in && let Some(sending) = connection.sending_mut() {
                sending.handle_peer_logged_in(now);
            }
            connection
        })?;
        if encrypts {
            self.encrypt(key, Start::Dialler);
        }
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
            self.lose_acks(peer.into());
        }
        self.remove_sending(peer);
        self.losses.push_back((peer.into(), Loss::Calls(error, grace)));
    }

    fn remove_sending(&mut self, id: ConnectionManagerId) -> Option<Connection> {
        let key = self.by_id.get_mut(&id)?.sending.take()?;
        self.open[0] -= 1;
        self.connections.close(key)
    }

    fn lose_accepted(&mut self, key: Key, fault: Fault) {
        let Some(from) = self.receiving(key).map(|c| c.link().from) else { return };
        let is_peers_fault = matches!(fault, Fault::Peer(_));
        let cause = Arc::new(io::Error::from(fault));
        if is_peers_fault {
            self.context.counters().connections_rejected += 1;
            warn!("closing the connection from {from}: {cause}");
        } else {
            debug!("the connection from {from} has ended: {cause}");
        }
        let Some(closed) = self.connections.close(key) else { return };
        self.open[1] -= 1;
        let (Some(connection), None) = (closed.receiving(), closed.sending()) else {
            return self.losses.push_back((Route::Link(key), Loss::Answers));
        };
        for peer in connection.identity().into_iter().flat_map(Identity::names) {
            self.by_id.entry(peer).and_modify(|peer| peer.receiving.retain(|other| *other != key));
            // Only a connection that has logged in can have lost an ack.
            let loss = if connection.is_logged_in()
                && !self.has_logged_in(peer)
                && !self.has_link_to(peer)
            {
                let (cause, (dialect, _)) = (Arc::clone(&cause), self.way_back_to(peer.into()));
                let grace = self.sending_key(peer).map_or(Duration::ZERO, |_| GRACE_WITHOUT);
                Loss::Calls(
                    NetError::ConnectionLost { peer, cause, dialect, dialled_back: true },
                    grace,
                )
            } else {
                Loss::Nothing
            };
            self.losses.push_back((peer.into(), loss));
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
            self.lose_dialled(peer, Fault::stalled(self.context.config.stall_timeout));
        }
    }
}

fn can_be_answered(listen: IpAddr, peer: IpAddr) -> bool {
    let is_dual_stack = listen.is_ipv6() && listen.is_unspecified();
    (listen.is_ipv4() == peer.is_ipv4() || is_dual_stack)
        && (peer.is_loopback() || !listen.is_loopback())
}
