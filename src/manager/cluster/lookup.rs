//! Asking the master who holds blocks. Questions that gather behind a call share the next one.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::reporter::Reporter;
use crate::block::BlockId;
use crate::manager::{BlockClient, Error};
use crate::master::{BlockManagerMaster, Location};
use crate::net::{ConnectionManagerId, MessageSender, Promise, Resolver};
use crate::threads::Pool;

/// For each block, its holders other than this node, in random order.
pub(in crate::manager) type Holders = Vec<Vec<ConnectionManagerId>>;

pub(in crate::manager) struct Lookup {
    master: Arc<dyn BlockManagerMaster>,
    reporter: Arc<Reporter>,
    sender: MessageSender,
    thread: Pool,
    queries: Mutex<Vec<Query>>,
}

struct Query {
    ids: Vec<BlockId>,
    resolver: Resolver<Holders, Error>,
}

impl Lookup {
    pub(super) fn new(
        master: Arc<dyn BlockManagerMaster>,
        reporter: Arc<Reporter>,
        sender: MessageSender,
        thread: Pool,
    ) -> Arc<Self> {
        Arc::new(Self { master, reporter, sender, thread, queries: Mutex::default() })
    }

    pub fn locate(self: &Arc<Self>, ids: Vec<BlockId>) -> Promise<Holders, Error> {
        let (resolver, promise) = self.sender.promise();
        let mut queries = self.queries.lock();
        queries.push(Query { ids, resolver });
        if queries.len() == 1 {
            let lookup = Arc::clone(self);
            self.thread.run(move || lookup.answer_queries());
        }
        promise
    }

    /// A block from its other holders. If they all lack it, `local_loss` is the result.
    pub fn get_elsewhere(
        self: &Arc<Self>,
        id: &BlockId,
        local_loss: Option<Error>,
    ) -> Promise<Option<Bytes>, Error> {
        let id = id.clone();
        let client = BlockClient::new(self.sender.clone());
        let (resolver, promise) = self.sender.promise();
        self.locate(vec![id.clone()]).then(move |holders| match holders {
            Ok(holders) => client.get_from_any_async(holders.concat(), &id).then(|result| {
                match (result, local_loss) {
                    (Ok(None), Some(loss)) => resolver.settle(Err(loss)),
                    (result, _) => resolver.settle(result),
                }
            }),
            Err(cause) => resolver.settle(Err(local_loss.unwrap_or(cause))),
        });
        promise
    }

    fn answer_queries(&self) {
        let queries = std::mem::take(&mut *self.queries.lock());
        let own = self.reporter.id();
        let ids: Vec<_> = queries.iter().flat_map(|query| query.ids.iter().cloned()).collect();
        let others = |locations: Vec<Location>| {
            let mut holders: Vec<_> = locations
                .into_iter()
                .map(|location| location.node)
                .filter(|&node| node != own)
                .collect();
            fastrand::shuffle(&mut holders);
            holders
        };
        let mut answers = self
            .master
            .locations(&ids)
            .map(|all| all.into_iter().map(others).chain(std::iter::repeat(Vec::new())));
        for Query { ids, resolver } in queries {
            resolver.settle(
                answers
                    .as_mut()
                    .map(|answers| answers.take(ids.len()).collect())
                    .map_err(|cause| cause.clone().into()),
            );
        }
    }
}
