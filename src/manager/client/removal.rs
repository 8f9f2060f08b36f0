//! Removing blocks from a whole cluster.

use log::warn;

use super::BlockClient;
use crate::block::BlockSelector;
use crate::manager::Error;
use crate::manager::protocol::NodeCall;
use crate::master::{BlockManagerMaster, once_complete, remove_at};
use crate::net::ConnectionManagerId;

/// Enough for a replica, and a repair from that replica. Puts that keep coming cannot prolong it.
const ROUNDS: usize = 3;

impl BlockClient {
    /// Removes blocks from the whole cluster, and says how many copies went. Once it has returned, no
    /// read through `master` gives them again. A holder that is away drops its copies when it is back.
    ///
    /// A node of the first release cannot do that, and neither can the nodes of a master that has no
    /// [`LocalMaster`](crate::LocalMaster) behind it. There, a holder that cannot be reached is an error.
    pub fn remove_everywhere(
        &self,
        master: &dyn BlockManagerMaster,
        blocks: impl Into<BlockSelector>,
    ) -> Result<usize, Error> {
        let blocks = blocks.into();
        let Some(removed) = remove_at(master, &blocks)? else {
            return self.remove_in_rounds(master, &blocks, None);
        };
        if !removed.are_all_members {
            return self.remove_in_rounds(master, &blocks, Some((removed.nodes, removed.copies)));
        }
        let hasty = self.hasty(Some(self.sender().config().failover_timeout));
        let tell = |node| (node, hasty.control::<bool>(node, NodeCall::CatchUp));
        for (node, caught_up) in Vec::from_iter(removed.nodes.into_iter().map(tell)) {
            match caught_up.wait() {
                Ok(true) => {}
                Ok(false) => {
                    warn!("{node} will drop the removed blocks when it reaches the master");
                }
                Err(cause) => warn!("{node} will drop the removed blocks when it is back: {cause}"),
            }
        }
        Ok(removed.copies)
    }

    /// `unlisted` is the holders that the master has just struck off, and the number of their copies.
    fn remove_in_rounds(
        &self,
        master: &dyn BlockManagerMaster,
        blocks: &BlockSelector,
        mut unlisted: Option<(Vec<ConnectionManagerId>, usize)>,
    ) -> Result<usize, Error> {
        let (mut total, mut failures) = (0_usize, Vec::new());
        // A node answers once its replicas have landed, and the next round finds those.
        for _ in 0..ROUNDS {
            let (mut holders, mut count) = match unlisted.take() {
                Some((holders, copies)) => (holders, Some(copies)),
                None => (once_complete(|| master.holders(blocks))?, None),
            };
            holders.retain(|holder| failures.iter().all(|(failed, _)| failed != holder));
            if holders.is_empty() {
                break;
            }
            let (remove, mut answered) =
                (|peer| (peer, self.remove_async(peer, blocks.clone())), 0_usize);
            for (peer, removal) in Vec::from_iter(holders.into_iter().map(remove)) {
                match removal.wait() {
                    Ok(count) => answered = answered.saturating_add(count),
                    Err(cause) => failures.push((peer, cause)),
                }
            }
            total = total.saturating_add(*count.get_or_insert(answered));
        }
        failures.pop().map_or(Ok(total), |(_, cause)| Err(cause))
    }
}
