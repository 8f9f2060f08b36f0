//! What callers other than a node's reports ask of any master.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use super::facts::{Fact, MasterStats, NoticeBody};
use super::{BlockManagerMaster, BlockReport, MasterError, Order};

/// How long a caller waits for the directory to be complete, and how often it asks.
pub(crate) const PATIENCE_FOR_NODES: Duration = Duration::from_secs(30);
pub(crate) const ASK_AGAIN_AFTER: Duration = Duration::from_millis(100);

/// The figures of `master`, or `None` if no [`LocalMaster`](super::LocalMaster) stands behind it.
pub fn stats_of(master: &dyn BlockManagerMaster) -> Result<Option<MasterStats>, MasterError> {
    Ok(if let Some(NoticeBody::Census(stats)) = tell(master, Fact::Census)? {
        Some(stats)
    } else {
        None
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
