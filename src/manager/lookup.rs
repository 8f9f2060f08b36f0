//! Asking the master who holds blocks. Questions that gather behind a call share the next one.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use log::warn;
use parking_lot::Mutex;

use super::Error;
use crate::block::BlockId;
use crate::cluster::{Failover, Miss};
use crate::master::{BlockManagerMaster, Location, MasterError, nameless_block};
use crate::net::{ConnectionManagerId, MessageSender, NetError, Promise, Resolver};
use crate::threads::Pool;
use crate::throttle::Throttle;

pub(super) struct Lookup {
    master: Arc<dyn BlockManagerMaster>,
    sender: MessageSender,
    /// The master may block, so the loop never calls it.
    thread: Pool,
    queries: Mutex<Vec<Query>>,
    failovers: AtomicU64,
    warnings: Throttle,
}

struct Query {
    ids: Vec<BlockId>,
    asks_if_complete: bool,
    resolver: Resolver<Listing, Error>,
}

pub(super) struct Listing {
    /// For each block, in random order.
    pub holders: Vec<Vec<Location>>,
    /// Unless that was asked, a master says that it is not only if some block has no holder.
    pub is_complete: bool,
}

impl Lookup {
    pub fn new(
        master: Arc<dyn BlockManagerMaster>,
        sender: MessageSender,
        thread: Pool,
    ) -> Arc<Self> {
        Arc::new(Self {
            master,
            sender,
            thread,
            queries: Mutex::default(),
            failovers: 0.into(),
            warnings: Throttle::default(),
        })
    }

    pub fn locate(
        self: &Arc<Self>,
        ids: Vec<BlockId>,
        asks_if_complete: bool,
        pause: Duration,
    ) -> Promise<Listing, Error> {
        let (resolver, promise) = self.sender.promise();
        let lookup = Arc::clone(self);
        let ask = move || {
            let mut queries = lookup.queries.lock();
            queries.push(Query { ids, asks_if_complete, resolver });
            if queries.len() == 1 {
                let this = Arc::clone(&lookup);
                lookup.thread.run(move || this.answer_queries());
            }
        };
        if pause.is_zero() {
            ask();
        } else {
            self.sender.after(pause, ask);
        }
        promise
    }

    pub fn failovers(&self) -> u64 {
        self.failovers.load(Relaxed)
    }

    pub fn note_failover(&self, id: &BlockId, cause: &Error) {
        self.failovers.fetch_add(1, Relaxed);
        if self.warnings.lets_pass(Instant::now()) {
            warn!("asking the master where else block {id} is: {cause}");
        }
    }

    fn answer_queries(&self) {
        let queries = std::mem::take(&mut *self.queries.lock());
        let mut ids: Vec<_> = queries.iter().flat_map(|query| query.ids.iter().cloned()).collect();
        ids.extend(queries.iter().any(|query| query.asks_if_complete).then(nameless_block));
        let mut answer = match self.master.locations(&ids) {
            Ok(known) => Ok((known.into_iter(), true)),
            Err(MasterError::Incomplete { known }) => Ok((known.into_iter(), false)),
            Err(cause) => Err(cause),
        };
        for Query { ids, resolver, .. } in queries {
            let listing = answer.as_mut().map(|(known, is_complete)| {
                let mut holders =
                    Vec::from_iter(ids.iter().map(|_| known.next().unwrap_or_default()));
                for holders in &mut holders {
                    fastrand::shuffle(holders);
                }
                Listing { holders, is_complete: *is_complete }
            });
            resolver.settle(listing.map_err(|cause| cause.clone().into()));
        }
    }
}

impl fmt::Debug for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.master.fmt(f)
    }
}

/// Gives `failover` the master's answer about the block at `position` of a query.
pub(super) fn pass_listing(
    failover: &mut Failover<Error>,
    listing: &Result<Listing, Error>,
    position: usize,
    mut accepts: impl FnMut(&Location) -> bool,
) {
    match listing {
        Ok(Listing { holders, is_complete }) => {
            let nodes = Vec::from_iter(
                holders[position].iter().filter(|holder| accepts(holder)).map(|holder| holder.node),
            );
            if !failover.handle_listing(&nodes, *is_complete) {
                failover
                    .handle_master_failure(MasterError::Incomplete { known: Vec::new() }.into());
            }
        }
        Err(cause) => failover.handle_master_failure(cause.clone()),
    }
}

/// Tells `failover` that `holder` has failed, or with `None`, that it lacks the block. Gives back
/// a failure of our own, which no other holder could mend.
pub(super) fn pass_miss(
    failover: &mut Failover<Error>,
    holder: ConnectionManagerId,
    failure: Option<Error>,
) -> Result<(), Error> {
    use NetError::{Cancelled, QueueFull, Shutdown, Sink};
    let miss = match failure {
        None => Miss::Absent,
        Some(own @ Error::Net(Shutdown | Cancelled | QueueFull | Sink(_))) => return Err(own),
        Some(Error::Net(silence)) if silence.is_silence() => Miss::Silent(silence.into()),
        Some(other) => Miss::Failed(other),
    };
    failover.handle_miss(holder, miss);
    Ok(())
}
