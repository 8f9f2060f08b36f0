//! Bringing a block that is already stored up to its replication factor.

use std::collections::VecDeque;
use std::sync::Arc;

use log::debug;

use super::Cluster;
use crate::block::BlockId;
use crate::manager::Error;
use crate::manager::node::Origin;
use crate::net::{Body, ConnectionManagerId, Promise};
use crate::store::{Found, Observer, Prior};

/// Repair shares the network and the peers' memory with the engine's own work.
const REPAIRS_AT_ONCE: usize = 8;

impl Cluster {
    /// For a put that was streamed to its file, or that repeats an earlier one.
    pub fn top_up(
        self: &Arc<Self>,
        id: &BlockId,
        replication: u8,
        prior: Prior,
    ) -> Promise<u8, Error> {
        if prior == Prior::Absent {
            return self.replicate_stored(id, Vec::new());
        }
        self.store.raise_replication(id, replication);
        self.reporter.changed(id);
        let id = id.clone();
        let (resolver, promise) = self.promise();
        let cluster = Arc::clone(self);
        self.locate(vec![id.clone()]).then(move |holders| {
            // A value is encoded first, which is no work for the thread that settled this.
            let holders = holders.unwrap_or_default().concat();
            let sender = cluster.client.sender().clone();
            sender.run_on_worker(move || {
                cluster.replicate_stored(&id, holders).then(|copies| resolver.settle(copies));
            });
        });
        promise
    }

    /// Blocks until `ids` have been dealt with. The master orders again what fails.
    pub(super) fn repair(self: &Arc<Self>, ids: &[BlockId]) {
        let mut running = VecDeque::new();
        for batch in ids.chunks(1024) {
            let holders = match self.locate(batch.to_vec()).wait() {
                Ok(holders) => holders,
                Err(cause) => return debug!("cannot repair: {cause}"),
            };
            for (id, holders) in batch.iter().zip(holders) {
                running.push_back(self.replicate_stored(id, holders));
                if running.len() > REPAIRS_AT_ONCE {
                    running.pop_front().map(Promise::wait);
                }
            }
        }
    }

    fn replicate_stored(
        self: &Arc<Self>,
        id: &BlockId,
        holders: Vec<ConnectionManagerId>,
    ) -> Promise<u8, Error> {
        let (Some((level, _)), Ok(Some(found))) = (self.store.describe(id), self.store.peek(id))
        else {
            return Promise::settled(Ok(holders.len() as u8));
        };
        match found {
            Found::File(reader) => self.replicate(id, level, holders, Origin::Peer, move || {
                Body::from_reader(reader.reopened(), reader.len())
            }),
            Found::Memory(content) => match content.into_bytes(id) {
                Ok(bytes) => {
                    self.replicate(id, level, holders, Origin::Peer, move || bytes.clone().into())
                }
                Err(cause) => Promise::settled(Err(cause.into())),
            },
        }
    }
}
