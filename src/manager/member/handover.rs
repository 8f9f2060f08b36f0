//! Passing a node's blocks to its peers before it goes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use log::{info, warn};

use super::Member;
use crate::block::BlockId;
use crate::cluster::{Purpose, Task};
use crate::manager::Error;
use crate::net::Promise;
use crate::store::BlockStore;

/// The blocks, and their bytes, that are on their way at once.
const MOST_BLOCKS: usize = 256;
const MOST_BYTES: u64 = 64 << 20;
const NAMES_IN_LOG: usize = 100;

/// What came of a [`decommission`](crate::BlockManager::decommission).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Handover {
    /// How many of the node's blocks another node now holds.
    pub saved: usize,
    /// The blocks that are not known to be anywhere else.
    pub unsaved: Vec<BlockId>,
}

pub(in crate::manager) fn hand_over(
    store: &BlockStore,
    member: Option<&Member>,
    grace: Duration,
) -> Handover {
    let began = Instant::now();
    let left = || grace.saturating_sub(began.elapsed());
    store.begin_leaving();
    // Those with no other copy go first, in case the time runs out.
    let with_factor = |(id, _)| store.describe(&id).map(|held| (held.level.replication(), id));
    let mut blocks = Vec::from_iter(store.list().filter_map(with_factor));
    blocks.sort_by_key(|(factor, _)| *factor);
    let mut blocks = blocks.into_iter().map(|(_, id)| id);

    let mut handover = Handover::default();
    if let Some(member) = member {
        member.replicator.begin_leaving(left() / 4); // Two holders that leave at once must not each count on the other.
        let _ = member.reporter.heartbeat_now().wait_timeout(left() / 4);
        let (mut moving, mut bytes) = (VecDeque::<(BlockId, u64, Promise<u8, Error>)>::new(), 0);
        loop {
            while moving.len() < MOST_BLOCKS
                && bytes < MOST_BYTES
                && !left().is_zero()
                && !member.reporter.is_stopping()
                && let Some(id) = blocks.next()
            {
                let Some(held) = store.describe(&id) else { continue };
                let task = Task::of(&id, &held);
                bytes += held.status.size();
                moving.push_back((
                    id,
                    held.status.size(),
                    member.replicator.copy(task, Purpose::TopUp, None),
                ));
            }
            let Some((id, size, elsewhere)) = moving.pop_front() else { break };
            bytes -= size;
            match elsewhere.wait_timeout(left()) {
                Ok(Ok(1..)) => handover.saved += 1,
                _ => handover.unsaved.push(id),
            }
        }
    }
    handover.unsaved.extend(blocks);
    handover.log();
    handover
}

impl Handover {
    fn log(&self) {
        let Self { saved, unsaved } = self;
        if unsaved.is_empty() {
            return info!("all {saved} blocks are on other nodes");
        }
        let names = Vec::from_iter(unsaved.iter().take(NAMES_IN_LOG).map(BlockId::to_string));
        let more = if unsaved.len() > NAMES_IN_LOG { " and more" } else { "" };
        warn!(
            "{} of {} blocks could not be handed over: {}{more}",
            unsaved.len(),
            saved + unsaved.len(),
            names.join(", ")
        );
    }
}
