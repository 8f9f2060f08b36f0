//! The nodes in a capture, and how much each sent and received.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use blockwire::Dialect;
use foldhash::HashMap;

use super::Message;

#[derive(Default)]
pub struct Census {
    routes: HashMap<Route, Tally>,
}

#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Route {
    origin: SocketAddr,
    /// What the sender calls itself, such as 127.0.1.1 on Debian.
    claimed: SocketAddr,
    receiver: SocketAddr,
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub messages: u64,
    /// Those of them that are block messages and ask for an ack.
    pub block_requests: u64,
    pub bytes: u64,
    /// The dialect of one of them.
    pub dialect: Dialect,
}

pub struct Node {
    pub address: SocketAddr,
    /// Its other addresses.
    pub aliases: BTreeSet<SocketAddr>,
    pub sent: Tally,
    pub received: Tally,
}

impl Census {
    pub fn count(&mut self, message: &Message) {
        let (header, receiver) = (&message.header, message.receiver);
        let route = Route { origin: message.origin(), claimed: header.sender, receiver };
        self.routes.entry(route).or_default().add(Tally {
            messages: 1,
            block_requests: message.is_block_request().into(),
            bytes: header.total_size as u64,
            dialect: header.dialect,
        });
    }

    /// The nodes, in the order of their addresses.
    pub fn nodes(&self) -> Vec<Node> {
        let routes: BTreeMap<_, _> = self.routes.iter().collect();
        // An address that packets came from stands for itself, whoever else claims it.
        let claims = routes.keys().map(|route| (route.claimed, route.origin));
        let origins = routes.keys().map(|route| (route.origin, route.origin));
        let owners: HashMap<_, _> = claims.chain(origins).collect();

        let mut nodes = BTreeMap::new();
        for (route, &tally) in routes {
            let sender = nodes.entry(route.origin).or_insert_with(|| Node::at(route.origin));
            sender.sent.add(tally);
            if route.claimed != route.origin && owners[&route.claimed] == route.origin {
                sender.aliases.insert(route.claimed);
            }
            let receiver = *owners.get(&route.receiver).unwrap_or(&route.receiver);
            nodes.entry(receiver).or_insert_with(|| Node::at(receiver)).received.add(tally);
        }
        nodes.into_values().collect()
    }
}

impl Tally {
    fn add(&mut self, other: Self) {
        self.messages += other.messages;
        self.block_requests += other.block_requests;
        self.bytes += other.bytes;
        self.dialect = other.dialect;
    }
}

impl Node {
    fn at(address: SocketAddr) -> Self {
        Self {
            address,
            aliases: BTreeSet::new(),
            sent: Tally::default(),
            received: Tally::default(),
        }
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        [self.address].into_iter().chain(self.aliases.iter().copied())
    }
}
