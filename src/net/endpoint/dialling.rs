//! Opening the one sending connection to a peer.

use std::io;
use std::net::SocketAddr;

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
        let (listen, limit) = (self.shared.config.listen, self.limits().connections);
        let key = self.sending.next_key(limit);
        let key = key.ok_or_else(|| {
            io::Error::other(format!("this node is at its limit of {limit} connections"))
        })?;

        // The peer answers to the IP that we come from, and knows us by the one that it dialled.
        let from =
            self.peers.get(&id).and_then(|peer| peer.dialled_us).map_or(listen.ip(), |(_, ip)| ip);
        let to = id.addr();
        let is_dual_stack = from.is_ipv6() && from.is_unspecified();
        if (from.is_ipv4() != to.is_ipv4() && !is_dual_stack)
            || (from.is_loopback()
                && !to.ip().is_loopback()
                && self.peers.get(&id).is_none_or(|peer| peer.dialled_us.is_none()))
        {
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
        self.sending.insert(key, SendingConnection::new(stream, id, outbox, login, self.now));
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
                    (connection.is_established, connection.last_progress) = (true, self.now)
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
