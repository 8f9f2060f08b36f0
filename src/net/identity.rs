//! Who is at the other end of a receiving connection.

use std::net::{Ipv4Addr, SocketAddr};

use ipnet::IpNet;

use super::ConnectionManagerId;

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

    /// Whoever answers on a link is the node that was dialled, whatever it calls itself.
    pub fn of_dialled(peer: ConnectionManagerId, claimed: SocketAddr) -> Self {
        Self { claimed, peer, alias: None, is_member: false, is_alias_unproven: false }
    }

    pub fn before_login(self) -> Self {
        let alias = if self.is_alias_unproven { None } else { self.alias };
        Self { alias, is_member: false, ..self }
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
