//! Bringing a block that is already stored up to its replication factor.

use std::collections::VecDeque;
use std::sync::Arc;

use log::debug;

use super::lookup::Lookup;
use super::replication::{Elsewhere, Replicator, Source};
use super::reporter::Reporter;
use crate::block::BlockId;
use crate::manager::Error;
use crate::net::{Body, FileReader, MessageSender, Promise};
use crate::store::{BlockReader, BlockStore, Found, Observer, Prior};
use crate::threads::Pool;

/// Repair shares the network and the peers' memory with the engine's own work.
const REPAIRS_AT_ONCE: usize = 8;

/// A replica is read and checked here, so that damage is never blamed on its receiver.
impl FileReader for BlockReader {}

pub(in crate::manager) struct Repairer {
    pub(super) store: BlockStore,
    pub(super) sender: MessageSender,
    pub(super) reporter: Arc<Reporter>,
    pub(super) lookup: Arc<Lookup>,
    pub(super) replicator: Arc<Replicator>,
    pub(super) thread: Pool,
}

impl Repairer {
    /// For a put that was streamed, or that repeats an earlier one.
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
        let (resolver, promise) = self.sender.promise();
        let repairer = Arc::clone(self);
        self.lookup.locate(vec![id.clone()]).then(move |holders| {
            let elsewhere = Elsewhere {
                to_compare: holders.unwrap_or_default().concat(),
                ..Elsewhere::default()
            };
            // A value is encoded first, which is no work for the thread that settled this.
            repairer.sender.threads().handlers.clone().run(move || {
                repairer.replicate_stored(&id, elsewhere).then(|copies| resolver.settle(copies));
            });
        });
        promise
    }

    /// The master orders again what fails.
    pub(super) fn repair(self: &Arc<Self>, ids: Vec<BlockId>) {
        let repairer = Arc::clone(self);
        self.thread.run(move || repairer.repair_now(&ids));
    }

    fn repair_now(&self, ids: &[BlockId]) {
        let mut running = VecDeque::new();
        for batch in ids.chunks(1024) {
            let holders = match self.lookup.locate(batch.to_vec()).wait() {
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

    fn replicate_stored(&self, id: &BlockId, elsewhere: Elsewhere) -> Promise<u8, Error> {
        let others = elsewhere.holders.len() as u8;
        let (Some((level, _)), Ok(Some(found))) = (self.store.describe(id), self.store.peek(id))
        else {
            return Promise::settled(Ok(others));
        };
        let data: Source = match found {
            Found::File(reader) => {
                Box::new(move || Body::from_file(reader.reopened(), reader.len()))
            }
            Found::Memory(content) => match content.into_bytes(id) {
                Ok(bytes) => Box::new(move || bytes.clone().into()),
                Err(cause) => return Promise::settled(Err(cause.into())),
            },
        };
        let (replication, copies) = self.replicator.prepare(id, level, elsewhere, data);
        // A removal since the block was read has not waited for this.
        if self.store.describe(id).is_none() {
            return Promise::settled(Ok(others));
        }
        replication.start();
        copies
    }
}
