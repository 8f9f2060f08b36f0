//! Asking the master who holds blocks. Questions that gather behind a call share the next one.

use std::sync::Arc;

use bytes::Bytes;

use super::Cluster;
use crate::block::BlockId;
use crate::manager::Error;
use crate::master::Location;
use crate::net::{ConnectionManagerId, Delegation, Promise, Resolver};

/// For each block, its holders other than this node, in random order.
pub(in crate::manager) type Holders = Vec<Vec<ConnectionManagerId>>;

pub(super) struct Query {
    ids: Vec<BlockId>,
    resolver: Resolver<Holders, Error>,
}

impl Cluster {
    pub fn locate(self: &Arc<Self>, ids: Vec<BlockId>) -> Promise<Holders, Error> {
        let (resolver, promise) = self.promise();
        let mut queries = self.queries.lock();
        queries.push(Query { ids, resolver });
        let is_first = queries.len() == 1;
        drop(queries);
        if is_first && !self.on_lookup_thread(|cluster| cluster.answer_queries()) {
            let _settled_by_dropping = std::mem::take(&mut *self.queries.lock());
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
        let client = self.client.clone().for_follow_ups();
        let (resolver, promise) = self.promise();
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

    /// After [`leave`](Self::leave) the job is dropped, which settles its promises, and this is false.
    pub(super) fn on_lookup_thread(
        self: &Arc<Self>,
        job: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) -> bool {
        let Some((lookups, callbacks)) = self.lookups.lock().clone() else { return false };
        let cluster = Arc::clone(self);
        lookups.run(move || {
            let _delegation = Delegation::to(callbacks);
            job(&cluster);
        });
        true
    }

    fn answer_queries(&self) {
        let queries = std::mem::take(&mut *self.queries.lock());
        let own = self.id();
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
