//! Storing a block as its bytes come.

use std::io::{self, Read};
use std::sync::Arc;

use super::catalog::{Catalog, Origin};
use super::claim::{Attempt, Claim, Stored};
use super::compare::Comparison;
use super::disk::FileWriter;
use super::index::{Birth, Label};
use super::memory::{Room, cost};
use super::reader::{BlockReader, Found};
use super::reservation::Reservation;
use super::{Content, StoreError};
use crate::block::{BlockId, BlockStatus, StorageLevel};
use crate::buffer::Buffer;

/// Its name is claimed only when it is finished, so a slow source keeps no reader waiting.
/// Dropping it unfinished leaves nothing behind.
pub(crate) struct BlockWriter {
    catalog: Arc<Catalog>,
    id: BlockId,
    level: StorageLevel,
    birth: Option<Birth>,
    target: Target,
}

enum Target {
    File(FileWriter),
    /// Room is made in step with the bytes, so a put that is cut short has evicted little.
    Memory {
        buffer: Buffer,
        reservation: Reservation,
    },
    /// The name holds a block already, and these bytes may go nowhere but memory.
    Held(Comparison, BlockStatus),
}

impl BlockWriter {
    pub(super) fn to_file(
        catalog: &Arc<Catalog>,
        id: BlockId,
        level: StorageLevel,
        origin: Origin,
    ) -> Result<Self, StoreError> {
        let target = Target::File(file_for(catalog, &id, level, origin)?);
        Ok(Self { catalog: Arc::clone(catalog), id, level, birth: None, target })
    }

    /// For a peer's block of `size` bytes. This never blocks.
    pub(super) fn of_size(
        catalog: &Arc<Catalog>,
        id: BlockId,
        level: StorageLevel,
        size: usize,
    ) -> Result<Self, StoreError> {
        if catalog.lock().is_leaving {
            return Err(StoreError::Leaving);
        }
        let target = match level.uses_memory().then(|| memory_for(catalog, &id, size)) {
            Some(Ok(target @ Target::Memory { .. })) => target,
            Some(held_or_refused) if !level.uses_disk() => held_or_refused?,
            _ => return Self::to_file(catalog, id, level, Origin::Peer),
        };
        Ok(Self { catalog: Arc::clone(catalog), id, level, birth: None, target })
    }

    /// The same writer, for a copy of the block that has this stamp.
    pub fn with_stamp(self, stamp: Option<u64>) -> Self {
        Self { birth: stamp.map(Birth::Stamped), ..self }
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> Result<(), StoreError> {
        let Self { catalog, id, level, target, .. } = self;
        match target {
            Target::File(file) => file.write(bytes),
            Target::Held(comparison, _) => comparison.feed(id, bytes).map_err(retry_if_lost),
            Target::Memory { buffer, reservation } => {
                let sizes = [buffer.as_ref().len() + bytes.len(), buffer.size()];
                let [so_far, whole] = sizes.map(|size| cost(id, size as u64));
                if reservation.grow_to(id, so_far, whole, *level)? {
                    buffer.fill_from(&mut bytes);
                    return Ok(());
                }
                let mut file = file_for(catalog, id, *level, Origin::Peer)?;
                file.write(buffer.as_ref())?;
                file.write(bytes)?;
                *target = Target::File(file);
                Ok(())
            }
        }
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
        let Self { ref catalog, ref id, level, birth, target } = self;
        let label = Label { birth, ..level.into() };
        match target {
            Target::Held(comparison, status) => {
                let is_same = comparison.finish(id).map_err(retry_if_lost)?;
                let mut index = catalog.lock();
                if index.is_leaving {
                    return Err(StoreError::Leaving);
                } else if index.ready(id).is_none() {
                    return Err(StoreError::Busy { id: id.clone() });
                } else if is_same {
                    index.renew(id, birth);
                }
                Ok(Stored::already(is_same, status))
            }
            Target::Memory { buffer, reservation } => {
                let content = Content::Bytes(buffer.freeze());
                match Claim::attempt(catalog, id, label, || Ok(Found::Memory(content.clone())))? {
                    Attempt::Claimed(claim) => Ok(claim.publish_content(content, reservation)),
                    Attempt::Held(stored) => Ok(stored),
                }
            }
            Target::File(file) => {
                let written = || {
                    BlockReader::new(catalog, id, level, Arc::new(file.written_so_far()))
                        .map(Found::File)
                };
                match Claim::attempt(catalog, id, label, written)? {
                    Attempt::Claimed(claim) => {
                        let file = file.commit(id, claim.generation())?;
                        Ok(claim.publish_file(&mut catalog.lock(), file))
                    }
                    Attempt::Held(stored) => Ok(stored),
                }
            }
        }
    }
}

fn file_for(
    catalog: &Catalog,
    id: &BlockId,
    level: StorageLevel,
    origin: Origin,
) -> Result<FileWriter, StoreError> {
    catalog.allow_another_file(origin)?;
    let mut file = FileWriter::aside(catalog.tier(level)?, id);
    // A peer can begin any number of these, and must not be able to use up our descriptors.
    file.stays_open = false;
    Ok(file)
}

fn memory_for(catalog: &Arc<Catalog>, id: &BlockId, size: usize) -> Result<Target, StoreError> {
    let (mut index, cost) = (catalog.lock(), cost(id, size as u64));
    if let Some(held) =
        Found::of(catalog, &mut index, id, Origin::Peer)?.filter(|_| index.get(id).is_some())
    {
        return Ok(Target::Held(Comparison::new(held), index.status_of(id)));
    } else if let Room::Impossible(error) = index.memory.room_for(id, cost, cost) {
        return Err(error);
    }
    drop(index);
    // A pooled buffer would be resident in full before room had been made for it.
    let buffer = catalog.pool.take(size, size <= 1 << 20);
    Ok(Target::Memory { buffer, reservation: Reservation::new(catalog, Origin::Peer) })
}

/// The new bytes have not been kept, so only another try can replace a block that is lost.
fn retry_if_lost(error: StoreError) -> StoreError {
    match error {
        StoreError::Lost { id, .. } => StoreError::Busy { id },
        other => other,
    }
}
