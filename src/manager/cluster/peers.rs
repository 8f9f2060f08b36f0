//! The nodes that could take a replica, and the choice among them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use log::debug;
use parking_lot::Mutex;

use super::reporter::Reporter;
use crate::master::BlockManagerMaster;
use crate::net::ConnectionManagerId;
use crate::threads::Pool;

const PEER_LIST_LIFETIME: Duration = Duration::from_secs(1);
/// How long a peer that failed is chosen only as a last resort.
const DISTRUST: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Peers {
    nodes: Vec<ConnectionManagerId>,
    asked_at: Option<Instant>,
    failed_at: HashMap<ConnectionManagerId, Instant>,
}

impl Peers {
    /// At random among the best: one that has not failed lately, on a host that has no copy.
    fn choose(
        &self,
        holders: &[ConnectionManagerId],
        failed: &[ConnectionManagerId],
    ) -> Option<ConnectionManagerId> {
        let candidates =
            self.nodes.iter().filter(|node| !holders.contains(node) && !failed.contains(node));
        candidates.copied().min_by_key(|node| {
            let shares_a_host = holders.iter().any(|holder| holder.addr().ip() == node.addr().ip());
            (self.failed_at.contains_key(node), shares_a_host, fastrand::u32(..))
        })
    }
}

pub(super) struct PeerList {
    master: Arc<dyn BlockManagerMaster>,
    reporter: Arc<Reporter>,
    thread: Pool,
    peers: Mutex<Peers>,
}

impl PeerList {
    pub fn new(
        master: Arc<dyn BlockManagerMaster>,
        reporter: Arc<Reporter>,
        thread: Pool,
    ) -> Arc<Self> {
        Arc::new(Self { master, reporter, thread, peers: Mutex::default() })
    }

    pub fn choose(
        &self,
        holders: &[ConnectionManagerId],
        failed: &[ConnectionManagerId],
    ) -> Option<ConnectionManagerId> {
        self.peers.lock().choose(holders, failed)
    }

    /// Returns whether this is news.
    pub fn distrust(&self, peer: ConnectionManagerId) -> bool {
        self.peers.lock().failed_at.insert(peer, Instant::now()).is_none()
    }

    /// Nobody waits for the answer.
    pub fn refresh_if_old(self: &Arc<Self>, now: Instant) {
        let is_old =
            |asked: &mut Instant| now.saturating_duration_since(*asked) > PEER_LIST_LIFETIME;
        if self.peers.lock().asked_at.take_if(is_old).is_some() {
            self.refresh_then(|| {});
        }
    }

    pub fn refresh_then(self: &Arc<Self>, next: impl FnOnce() + Send + 'static) {
        let (list, wanted_at) = (Arc::clone(self), Instant::now());
        self.thread.run(move || {
            list.refresh(wanted_at);
            next();
        });
    }

    /// Asks the master, unless it has been asked since the list was found wanting.
    fn refresh(&self, wanted_at: Instant) {
        if self.peers.lock().asked_at > Some(wanted_at) {
            return;
        }
        let asked_at = Instant::now();
        let nodes = self.master.nodes();
        let mut peers = self.peers.lock();
        peers.failed_at.retain(|_, failed| failed.elapsed() < DISTRUST);
        peers.asked_at = Some(if nodes.is_ok() { asked_at } else { Instant::now() });
        match nodes {
            // A master that has just restarted knows only some of the nodes.
            Ok(nodes)
                if !nodes.contains(&self.reporter.id()) || self.reporter.has_just_rejoined() =>
            {
                peers.nodes.retain(|node| !nodes.contains(node));
                peers.nodes.extend(nodes);
            }
            Ok(nodes) => peers.nodes = nodes,
            Err(cause) => debug!("keeping the old list of peers: {cause}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn choice_prefers_other_hosts_then_spreads_over_them() {
        let node = |text: &str| text.parse::<ConnectionManagerId>().unwrap();
        let [own, neighbour, far, farther] =
            ["127.0.0.1:1", "127.0.0.1:2", "127.0.0.2:1", "127.0.0.3:1"].map(node);
        let peers = Peers { nodes: vec![own, neighbour, far, farther], ..Peers::default() };
        fastrand::seed(1);
        let chosen: Vec<_> = (0..1000).flat_map(|_| peers.choose(&[own], &[])).collect();
        let times = |node| chosen.iter().filter(|&&choice| choice == node).count();
        assert!(times(far) > 400 && times(farther) > 400 && times(far) + times(farther) == 1000);
        assert_eq!(peers.choose(&[own, far], &[farther]), Some(neighbour));
        assert_eq!(peers.choose(&[own, far, neighbour], &[farther]), None);
    }
}
