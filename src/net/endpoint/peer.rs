//! Pairing sockets with the nodes behind them.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Instant;

use smallvec::SmallVec;

use super::sending::SendingConnection;
use super::{Endpoint, Key, Sockets, Stream};
use crate::net::handler::Ticket;
use crate::net::{ConnectionManagerId, IpNet, Request};
use crate::wire::{ChunkHeader, Dialect};

/// What we have going on with one node. It exists only while there is something.
#[derive(Default)]
pub(super) struct Peer {
    pub sending: Option<Key>,
    pub receiving: SmallVec<[Key; 1]>,
    /// The dialect in which it dialled us, and the IP of ours that it dialled.
    pub dialled_us: Option<(Dialect, IpAddr)>,
    /// How many acks it owes us.
    pub owed: usize,

    /// Its requests that wait for its acks to drain, and those that wait for a worker.
    pub waiting_for_room: VecDeque<(Ticket, Request)>,
    pub waiting_for_worker: VecDeque<(Ticket, Request)>,
    pub on_workers: usize,
    /// The charges of all three. They drain without help from any other node.
    pub backlog_bytes: usize,
    pub spool_bytes: usize,
    pub unanswered: usize,

    /// Rises whenever acks may have been lost, after which the peer may be another process.
    pub epoch: u64,
    /// Set once a request has failed in dialect 1.0: when to stop waiting for the other answers.
    pub closing_by: Option<Instant>,
}

/// Who is at the other end of a receiving connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Identity {
    /// What its headers say.
    pub claimed: SocketAddr,
    /// Where its acks go.
    pub peer: ConnectionManagerId,
    /// Another address under which we may have asked it.
    pub alias: Option<ConnectionManagerId>,
    /// It has to log in, and then may ack from any of its interfaces.
    is_member: bool,
    /// Whether the alias rests on that login alone.
    is_alias_unproven: bool,
}

impl Identity {
    /// A header's IP is dialled only inside `trusted` networks. It counts as an alias also when
    /// the connection comes from this machine or has to log in.
    pub fn new(
        source: SocketAddr,
        claimed: SocketAddr,
        trusted: &[IpNet],
        must_log_in: bool,
    ) -> Self {
        let mut observed = source;
        observed.set_port(claimed.port());
        let observed = ConnectionManagerId::from(observed);
        let named = ConnectionManagerId::from(claimed);
        let (peer, alias) = if trusted.iter().any(|network| network.contains(&claimed.ip())) {
            (named, Some(observed))
        } else {
            (observed, (must_log_in || source.ip() == Ipv4Addr::LOCALHOST).then_some(named))
        };
        let is_alias_unproven = peer == observed && source.ip() != Ipv4Addr::LOCALHOST;
        Self {
            claimed,
            peer,
            alias: alias.filter(|&alias| alias != peer),
            is_member: must_log_in,
            is_alias_unproven,
        }
    }

    pub fn before_login(self) -> Self {
        Self { alias: self.alias.filter(|_| !self.is_alias_unproven), is_member: false, ..self }
    }

    pub fn names(self) -> impl Iterator<Item = ConnectionManagerId> {
        [self.peer].into_iter().chain(self.alias)
    }

    pub fn speaks_for(self, asked: ConnectionManagerId) -> bool {
        self.peer == asked
            || self.alias == Some(asked)
            || (self.is_member && asked.addr().port() == self.claimed.port())
    }
}

impl<S: Sockets> Endpoint<S> {
    /// Pairs a receiving connection with its peer, on its first header.
    pub(super) fn pair(&mut self, key: Key, identity: Identity, header: ChunkHeader) {
        let Some(connection) = self.receiving.get(key) else { return };
        let local_ip = connection.stream.link().to.ip();
        for name in identity.names() {
            self.peers.entry(name).or_default().receiving.push(key);
        }
        let peer = self.peers.entry(identity.peer).or_default();
        peer.dialled_us = Some((header.dialect, local_ip));

        // It knows us by the dialect and the IP that it dialled. A connection in use stays as it is,
        // or two nodes could take turns to switch for ever.
        let is_outdated = |c: &SendingConnection<S::Stream>| {
            c.outbox.is_empty()
                && (c.outbox.dialect() != header.dialect || c.stream.link().from.ip() != local_ip)
        };
        let outdated =
            peer.sending.filter(|&sending| self.sending.get(sending).is_some_and(is_outdated));
        if let Some(sending) = outdated.filter(|_| peer.owed == 0 && peer.unanswered == 0) {
            self.remove_sending(sending);
        }
    }

    /// The dialect of the next message to `id`.
    pub(super) fn dialect_of(&self, id: ConnectionManagerId) -> Dialect {
        let peer = self.peers.get(&id);
        let in_use = peer
            .and_then(|peer| self.sending.get(peer.sending?))
            .map(|sending| sending.outbox.dialect());
        in_use
            .or_else(|| Some(peer?.dialled_us?.0))
            .or_else(|| self.dialects.get(&id).copied())
            .unwrap_or(self.shared.config.dialect)
    }

    pub(super) fn owes_us(&self, identity: Identity) -> bool {
        let logging_in = |peer: &Peer| {
            peer.sending
                .and_then(|key| self.sending.get(key))
                .is_some_and(|c| c.login.is_under_way())
        };
        identity
            .names()
            .filter_map(|name| self.peers.get(&name))
            .any(|peer| peer.owed > 0 || logging_in(peer))
    }

    pub(super) fn has_dialled_back(&self, id: ConnectionManagerId) -> bool {
        self.peers
            .get(&id)
            .is_some_and(|peer| peer.dialled_us.is_some() || !peer.receiving.is_empty())
    }

    pub(super) fn forget_if_idle(&mut self, id: ConnectionManagerId) {
        let is_idle = |peer: &Peer| {
            peer.sending.is_none()
                && peer.receiving.is_empty()
                && peer.owed + peer.unanswered + peer.on_workers + peer.spool_bytes == 0
        };
        if self.peers.get(&id).is_some_and(is_idle) {
            self.peers.remove(&id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity(source: &str, claimed: &str, trusted: &[&str], must_log_in: bool) -> Identity {
        let trusted: Vec<_> = trusted.iter().map(|network| network.parse().unwrap()).collect();
        Identity::new(source.parse().unwrap(), claimed.parse().unwrap(), &trusted, must_log_in)
    }

    fn id(text: &str) -> ConnectionManagerId {
        text.parse().unwrap()
    }

    #[test]
    fn a_header_cannot_name_a_third_host() {
        let stranger = identity("192.0.2.1:40000", "192.0.2.9:7337", &[], false);
        assert_eq!(stranger.peer, id("192.0.2.1:7337"));
        assert!(!stranger.speaks_for(id("192.0.2.9:7337")));
    }

    #[test]
    fn a_peer_that_logs_in_may_ack_for_its_other_interface_but_is_not_dialled_there() {
        let member = identity("192.0.2.1:40000", "192.0.2.9:7337", &[], true);
        assert_eq!(member.peer, id("192.0.2.1:7337"));
        assert!(member.speaks_for(id("192.0.2.9:7337")) && member.speaks_for(id("192.0.2.5:7337")));
        assert!(
            !member.speaks_for(id("192.0.2.9:7338"))
                && !member.before_login().speaks_for(id("192.0.2.9:7337"))
        );
    }

    #[test]
    fn a_header_is_believed_inside_a_trusted_network() {
        let behind_nat =
            identity("192.0.2.1:40000", "198.51.100.9:7337", &["198.51.100.0/24"], false);
        assert_eq!(behind_nat.peer, id("198.51.100.9:7337"));
    }
}
