//! Where a request's ack goes.

use super::ConnectionManagerId;
use crate::reactor::Key;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Route {
    /// On the connection that we dial to this node.
    Node(ConnectionManagerId),
    /// Back on this accepted link. Behind NAT its dialler's address may be another's too, so it
    /// counts as a peer of its own, and gets no request of ours.
    Link(Key),
}

impl Route {
    pub fn node(self) -> Option<ConnectionManagerId> {
        if let Self::Node(id) = self { Some(id) } else { None }
    }
}

impl From<ConnectionManagerId> for Route {
    fn from(id: ConnectionManagerId) -> Self {
        Self::Node(id)
    }
}
