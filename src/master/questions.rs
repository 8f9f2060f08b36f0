//! What callers other than a node's reports ask of any master.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use super::facts::{Fact, MasterStats, NoticeBody, Removed};
use super::{BlockManagerMaster, BlockReport, MasterError, Order};
use crate::block::BlockSelector;

/// How long a caller waits for the directory to be complete, and how often it asks.
pub(crate) const PATIENCE_FOR_NODES: Duration = Duration::from_secs(30);
pub(crate) const ASK_AGAIN_AFTER: Duration = Duration::from_millis(100);
/// Beyond two round trips. It is well under the time for which a caller waits for the answer.
const REMOVAL_VALID_FOR: Duration = Duration::from_millis(500);

/// The figures of `master`, or `None` if no [`LocalMaster`](super::LocalMaster) stands behind it.
pub fn stats_of(master: &dyn BlockManagerMaster) -> Result<Option<MasterStats>, MasterError> {
    Ok(if let Some(NoticeBody::Census(stats)) = tell(master, Fact::Census)? {
        Some(stats)
    } else {
        None
    })
}

/// Has `master` remove `blocks`, if it knows facts. A request that is held up on its way is void.
pub(crate) fn remove_at(
    master: &dyn BlockManagerMaster,
    blocks: &BlockSelector,
) -> Result<Option<Removed>, MasterError> {
    once_complete(|| {
        let began = Instant::now();
        let Some(NoticeBody::Clock(now)) = tell(master, Fact::Clock)? else { return Ok(None) };
        let by = now.saturating_add((REMOVAL_VALID_FOR + 2 * began.elapsed()).as_micros() as u64);
        Ok(
            if let Some(NoticeBody::Removed(removed)) =
                tell(master, Fact::Remove { blocks: blocks.clone(), by })?
            {
                Some(removed)
            } else {
                None
            },
        )
    })
}

/// Reports `fact` as no node, and returns the answer, if `master` knows facts.
pub(crate) fn tell(
    master: &dyn BlockManagerMaster,
    fact: Fact,
) -> Result<Option<NoticeBody>, MasterError> {
    let nobody = SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into();
    Ok(match master.report(nobody, &[BlockReport::of(fact)])?.unwrap_or_default().pop() {
        Some(Order::Notice(notice)) => Some(*notice.body),
        _ => None,
    })
}

/// Asks again while the directory is incomplete. This blocks.
pub(crate) fn once_complete<T>(ask: impl Fn() -> Result<T, MasterError>) -> Result<T, MasterError> {
    let began = Instant::now();
    loop {
        match ask() {
            Err(MasterError::Incomplete { .. }) if began.elapsed() < PATIENCE_FOR_NODES => {
                thread::sleep(ASK_AGAIN_AFTER);
            }
            answer => return answer,
        }
    }
}
