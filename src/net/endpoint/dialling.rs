//! Opening the one sending connection to a peer.

use std::io;
use std::net::{IpAddr, SocketAddr};

use super::login::ClientLogin;
use super::sending::SendingConnection;
use super::{Endpoint, Key, Readiness, Sockets, Stream};
use crate::net::ConnectionManagerId;
use crate::wire::Outbox;

impl<S: Sockets> Endpoint<S> {
    /// The connection to `id`, dialled now if there is none. A failure is never remembered.
    pub(super) fn connection_to(&mut self, id: ConnectionManagerId) -> io::Result<Key> {
        match self.peers.get(&id).and_then(|peer| peer.sending) {
            Some(key) => Ok(key),
            None => self.dial(id),
        }
    }

    fn dial(&mut self, id: ConnectionManagerId) -> io::Result<Key> {
        let listen = self.shared.config.listen;
        let limit = self.limits().connections;
        let key = self.sending.next_key(limit);
        let key = key.ok_or_else(|| {
            io::Error::other(format!("this node is at its limit of {limit} connections"))
        })?;

        // The peer answers to the IP that we come from, and knows us by the one that it dialled.
        let dialled_ip = self.peers.get(&id).and_then(|peer| peer.dialled_us).map(|(_, ip)| ip);
        let (from, to) = (dialled_ip.unwrap_or(listen.ip()), id.addr());
        if dialled_ip.is_none() && !can_be_answered(from, to.ip()) {
            let cause = format!(
                "it could not answer us on {listen}: listen on an address that it can reach"
            );
            return Err(io::Error::new(io::ErrorKind::AddrNotAvailable, cause));
        }
        let mut stream = self.sockets.dial(from, to)?;
        self.sockets.watch(&mut stream, key)?;

        let has_secret = self.shared.config.secret.is_some();
        let mut outbox = Outbox::new(
            self.dialect_of(id),
            SocketAddr::new(stream.link().from.ip(), listen.port()),
        );
        outbox.hold(has_secret);
        let login = if has_secret { ClientLogin::NotStarted } else { ClientLogin::Done };
        let mut connection = SendingConnection::new(stream, id, outbox, login, self.now);
        connection.early = (has_secret && !self.has_logged_in(id)).then(Default::default);
        self.sending.insert(key, connection);
        self.peers.entry(id).or_default().sending = Some(key);
        self.stats.connections_dialled += 1;
        self.arm(self.after(self.shared.config.connect_timeout));
        Ok(key)
    }

    pub(super) fn handle_sending_event(&mut self, key: Key, readiness: Readiness) {
        let Some(connection) = self.sending.get_mut(key) else { return };
        if !connection.is_established {
            match connection.stream.is_established() {
                Ok(true) => {
                    (connection.is_established, connection.last_progress) = (true, self.now);
                }
                Ok(false) => return,
                Err(cause) => return self.lose_sending(key, cause),
            }
        }
        if (readiness.readable || readiness.closed)
            && let Err(cause) = connection.check_open(&mut self.read_buffer)
        {
            return self.lose_sending(key, cause);
        }
        connection.is_blocked = false;
        self.schedule_write(key);
    }
}

fn can_be_answered(listen: IpAddr, peer: IpAddr) -> bool {
    let is_dual_stack = listen.is_ipv6() && listen.is_unspecified();
    (listen.is_ipv4() == peer.is_ipv4() || is_dual_stack)
        && (peer.is_loopback() || !listen.is_loopback())
}
