//! What rides in reports and orders beside blocks, so that it passes through an engine's wrapper.

use serde::{Deserialize, Serialize};

use super::removals::Removal;
use crate::block::{BlockId, BlockSelector, Verdict};
use crate::net::ConnectionManagerId;

/// A time, such as when a copy's block was put.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Born {
    At(u64),
    /// This many microseconds before the report was made. The answer gives it its stamp.
    Ago(u64),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Fact {
    /// A node's first words after it has registered.
    Joining {
        id: String,
        /// It has applied every removal up to this time. With no master so far, that is its start.
        heard: Born,
        horizon: u64,
    },
    Remembered(Removal),
    Standing(Standing),
    /// This and those below are each a report of their own, and need not come from a node.
    Clock,
    /// It is void after that stamp, so that one which its caller has given up on takes no later put.
    Remove {
        blocks: BlockSelector,
        by: u64,
    },
    Census,
    /// The master has begun to serve at an address where another may have had nodes.
    Serving,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Standing {
    /// How far it has applied the master's log of removals.
    pub position: u64,
    /// The [`floor`](News::floor) that it has applied.
    pub floor: u64,
    pub has_listed_all: bool,
    pub is_leaving: bool,
    pub is_copying: bool,
}

/// What a [`LocalMaster`](super::LocalMaster) tells a node beside its orders. Pass it on as it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    pub(crate) body: Box<NoticeBody>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum NoticeBody {
    News(News),
    Removed(Removed),
    Census(MasterStats),
    Clock(u64),
}

/// The answer to each report of a node that has joined.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct News {
    pub now: u64,
    /// The stamp at which a node last joined.
    pub last_joined: u64,
    pub horizon: u64,
    /// The node has missed removals that are forgotten, so what it got before this stamp must go.
    pub floor: u64,
    /// The log from the node's position on, up to this one.
    pub removals: Vec<Removal>,
    pub position: u64,
    pub has_more: bool,
    /// The copies in this report that had been removed already.
    pub stale: Vec<Removal>,
    /// One for each map output in this report.
    pub verdicts: Vec<(BlockId, Verdict)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Removed {
    pub copies: usize,
    /// The nodes to tell.
    pub nodes: Vec<ConnectionManagerId>,
    /// Whether every node would learn of the removal by itself.
    pub are_all_members: bool,
}

/// What a master knows of its cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MasterStats {
    /// The live nodes.
    pub nodes: u64,
    /// Those of them that are handing their blocks over.
    pub leaving_nodes: u64,
    /// The copies that they hold.
    pub copies: u64,
    /// The blocks that wait for a copy to be made again.
    pub blocks_lacking_copies: u64,
    /// The nodes that have been dropped for their silence.
    pub nodes_lost: u64,
    /// Whether it has heard from every node that may be alive.
    pub is_complete: bool,
}

impl Notice {
    /// Replaces each node's address.
    pub(crate) fn translate(
        &mut self,
        translate: impl Fn(ConnectionManagerId) -> ConnectionManagerId,
    ) {
        match &mut *self.body {
            NoticeBody::Removed(removed) => {
                removed.nodes = removed.nodes.iter().copied().map(translate).collect();
            }
            NoticeBody::News(news) => {
                for (_, verdict) in &mut news.verdicts {
                    if let Verdict::LostTo(winner) = verdict {
                        winner.node = winner.node.map(|node| translate(node.into()).addr());
                    }
                }
            }
            NoticeBody::Census(_) | NoticeBody::Clock(_) => {}
        }
    }
}

impl Born {
    /// The stamp, for a report that the master took at `now`. It errs late, so that a put is
    /// never taken for older than a removal that came before it: clocks differ by under a thousandth.
    pub fn stamp(self, now: u64) -> u64 {
        match self {
            Self::At(stamp) => stamp,
            Self::Ago(age) => now.saturating_sub(age - age / 1000),
        }
    }
}
