//! The nodes that could take a copy, and the choice among them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::net::ConnectionManagerId;

/// How long a peer that failed is chosen only as a last resort.
const DISTRUST: Duration = Duration::from_secs(30);

pub(super) struct Peers {
    own: Option<ConnectionManagerId>,
    others: Vec<ConnectionManagerId>,
    failed_at: BTreeMap<ConnectionManagerId, Instant>,
    random: fastrand::Rng,
}

impl Peers {
    pub fn new(seed: u64) -> Self {
        Self {
            own: None,
            others: Vec::new(),
            failed_at: BTreeMap::new(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn all(&self) -> &[ConnectionManagerId] {
        &self.others
    }

    /// At random among the best: one that has not failed lately, on a host that has no copy.
    pub fn choose(
        &mut self,
        holders: &[ConnectionManagerId],
        is_barred: impl Fn(ConnectionManagerId) -> bool,
    ) -> Option<ConnectionManagerId> {
        let candidates =
            self.others.iter().filter(|&&node| !holders.contains(&node) && !is_barred(node));
        candidates.copied().min_by_key(|node| {
            let shares_a_host = holders
                .iter()
                .chain(&self.own)
                .any(|holder| holder.addr().ip() == node.addr().ip());
            (self.failed_at.contains_key(node), shares_a_host, self.random.u32(..))
        })
    }

    /// Returns whether this is news.
    pub fn distrust(&mut self, peer: ConnectionManagerId, now: Instant) -> bool {
        self.failed_at.insert(peer, now).is_none()
    }

    /// A master that has just restarted knows only some of the nodes, so its list only adds to ours.
    pub fn update(
        &mut self,
        own: ConnectionManagerId,
        nodes: &[ConnectionManagerId],
        is_whole: bool,
        now: Instant,
    ) {
        let is_whole = is_whole && nodes.contains(&own);
        self.others.retain(|node| !is_whole && !nodes.contains(node));
        self.others.extend(nodes);
        self.others.retain(|&node| node != own);
        self.own = Some(own);
        self.failed_at.retain(|_, failed| now - *failed < DISTRUST);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn choice_prefers_other_hosts_then_spreads_over_them() {
        let nodes @ [own, neighbour, far, farther] =
            ["127.0.0.1:1", "127.0.0.1:2", "127.0.0.2:1", "127.0.0.3:1"]
                .map(|text| text.parse().unwrap());
        let mut peers = Peers::new(1);
        peers.update(own, &nodes, true, Instant::now());
        let chosen: Vec<_> = (0..1000).flat_map(|_| peers.choose(&[], |_| false)).collect();
        let times = |node| chosen.iter().filter(|&&choice| choice == node).count();
        assert!(times(far) > 400 && times(farther) > 400 && times(far) + times(farther) == 1000);
        assert_eq!(peers.choose(&[far], |node| node == farther), Some(neighbour));
        assert_eq!(peers.choose(&[far, neighbour], |node| node == farther), None);
    }
}
