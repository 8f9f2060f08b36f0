//! Streaming a block to its file.

use std::io::{self, Read};
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::disk::FileWriter;
use super::put::Claim;
use super::{BlockStore, Found, Prior, StoreError, Stored};
use crate::block::{BlockId, StorageLevel};

/// A block that is written to its file as it comes. Dropping it unfinished leaves nothing behind.
pub(crate) struct BlockWriter {
    store: Arc<BlockStore>,
    id: BlockId,
    level: StorageLevel,
    file: FileWriter,
}

impl BlockStore {
    /// Begins a block that goes straight to its file. Its name is claimed only when it is finished,
    /// so a slow source keeps no reader waiting.
    pub fn writer(
        self: &Arc<Self>,
        id: BlockId,
        level: StorageLevel,
    ) -> Result<BlockWriter, StoreError> {
        let mut file = self.tier(level)?.writer(&id);
        // A peer can begin any number of these, and must not be able to use up our descriptors.
        file.stays_open = false;
        Ok(BlockWriter { file, store: Arc::clone(self), id, level })
    }
}

impl BlockWriter {
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), StoreError> {
        self.file.write(bytes)
    }

    pub fn write_from(&mut self, mut source: impl Read) -> Result<(), StoreError> {
        let mut buffer = vec![0; 256 << 10];
        loop {
            match source.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Ok(count) => self.write(&buffer[..count])?,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => {
                    return Err(StoreError::Encode { id: self.id.clone(), cause: cause.into() });
                }
            }
        }
    }

    pub fn finish(self) -> Result<Stored, StoreError> {
        let Self { store, id, level, file } = self;
        let new_bytes =
            || Ok(Found::File(store.reader(&id, level, Arc::new(file.written_so_far()))?));
        let mut index = match store.lock_if_vacant(&id, level, new_bytes)? {
            Claim::Vacant(index) => index,
            Claim::Held(stored) => return Ok(stored),
        };
        let generation = index.claim(&id, level, None);
        let outcome = MutexGuard::unlocked(&mut index, || file.commit(&id, generation));
        let status = store.end_put(&mut index, &id, outcome.map(Some))?;
        Ok(Stored { prior: Prior::Absent, status, displaced: Vec::new() })
    }
}
