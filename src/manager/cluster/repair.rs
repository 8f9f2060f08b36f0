//! Bringing a block that is already stored up to its replication factor.

use std::collections::VecDeque;
use std::sync::Arc;

use log::debug;

use super::Cluster;
use super::replication::{Elsewhere, Source};
use crate::block::BlockId;
use crate::manager::Error;
use crate::manager::node::Origin;
use crate::net::{Body, Promise};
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
            return self.replicate_stored(id, Elsewhere::default());
        }
        self.store.raise_replication(id, replication);
        self.reporter.changed(id);
        let id = id.clone();
        let (resolver, promise) = self.promise();
        let cluster = Arc::clone(self);
        self.locate(vec![id.clone()]).then(move |holders| {
            let elsewhere = Elsewhere {
                namesakes: holders.unwrap_or_default().concat(),
                ..Elsewhere::default()
            };
            // A value is encoded first, which is no work for the thread that settled this.
            let sender = cluster.client.sender().clone();
            sender.run_on_worker(move || {
                cluster.replicate_stored(&id, elsewhere).then(|copies| resolver.settle(copies));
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
                let elsewhere = Elsewhere { holders, ..Elsewhere::default() };
                running.push_back(self.replicate_stored(id, elsewhere));
                if running.len() > REPAIRS_AT_ONCE {
                    running.pop_front().map(Promise::wait);
                }
            }
        }
    }

    fn replicate_stored(
        self: &Arc<Self>,
        id: &BlockId,
        elsewhere: Elsewhere,
    ) -> Promise<u8, Error> {
        let others = elsewhere.holders.len() as u8;
        let (Some((level, _)), Ok(Some(found))) = (self.store.describe(id), self.store.peek(id))
        else {
            return Promise::settled(Ok(others));
        };
        let data: Source = match found {
            Found::File(reader) => {
                Box::new(move || Body::from_reader(reader.reopened(), reader.len()))
            }
            Found::Memory(content) => match content.into_bytes(id) {
                Ok(bytes) => Box::new(move || bytes.clone().into()),
                Err(cause) => return Promise::settled(Err(cause.into())),
            },
        };
        let (replication, copies) = self.prepare_replication(id, level, elsewhere, data);
        // A removal since the block was read has not waited for this.
        if self.store.describe(id).is_none() {
            return Promise::settled(Ok(others));
        }
        replication.start(Origin::Peer);
        copies
    }
}
