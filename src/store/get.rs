//! Reading blocks: memory first, then their file.

use std::cell::Cell;
use std::sync::Arc;

use bytes::Bytes;

use super::disk::SPAN;
use super::{BlockReader, BlockStore, BlockValue, Content, Entry, Index, StoreError};
use crate::block::{BlockId, StorageLevel};
use crate::buffer::Buffer;

/// A block, where it was found. Nothing has been read from a file yet.
pub(crate) enum Found {
    Memory(Content),
    File(BlockReader),
}

/// The answer needs waiting, disk work or the engine's code.
pub(crate) struct WouldBlock;

impl BlockStore {
    pub fn get_bytes(self: &Arc<Self>, id: &BlockId) -> Result<Option<Bytes>, StoreError> {
        self.get_content(id, |_| Ok(()), |bytes, _| Ok(Content::Bytes(bytes)))?
            .map(|content| content.into_bytes(id))
            .transpose()
    }

    pub fn get_value<T: BlockValue>(
        self: &Arc<Self>,
        id: &BlockId,
    ) -> Result<Option<Arc<T>>, StoreError> {
        let was_put_as_value = Cell::new(false);
        let check_type = |entry: &Entry| {
            was_put_as_value.set(entry.value_type.is_some());
            entry.value_type.map_or(Ok(()), |held| held.expect::<T>(id))
        };
        // A block that was put as bytes stays those bytes: encoding a value again need not give them back.
        let decode = |bytes, level: StorageLevel| match Content::Bytes(bytes) {
            bytes if level.is_deserialized() && was_put_as_value.get() => {
                Ok(Content::of_value(bytes.into_value::<T>(id)?))
            }
            bytes => Ok(bytes),
        };
        self.get_content(id, check_type, decode)?.map(|content| content.into_value(id)).transpose()
    }

    /// Finds a block to stream. One on disk is cached again first, if its level allows and
    /// `cache_buffer` gives a buffer for its size.
    pub fn find(
        self: &Arc<Self>,
        id: &BlockId,
        cache_buffer: &mut dyn FnMut(u64) -> Option<Buffer>,
    ) -> Result<Option<Found>, StoreError> {
        let (mut reader, generation) = match self.look_up(id, |_| Ok(()))? {
            Some((Found::File(reader), generation)) => (reader, generation),
            other => return Ok(other.map(|(found, _)| found)),
        };
        let buffer = reader.level().uses_memory().then(|| cache_buffer(reader.len())).flatten();
        let outcome = match buffer
            .and_then(|buffer| Some((buffer, self.begin_caching(id, generation, reader.len())?)))
        {
            Some((buffer, mut caching)) => {
                let bytes = buffer.fill_with(SPAN, |span| reader.read_span(span));
                bytes.map(|bytes| {
                    Found::Memory(caching.content.insert(Content::Bytes(bytes)).clone())
                })
            }
            None if reader.level().uses_off_heap() => match reader.open() {
                Ok(()) => return Ok(Some(Found::File(reader))),
                Err(error) => Err(error),
            },
            None => return Ok(Some(Found::File(reader))),
        };
        match outcome {
            Err(StoreError::Lost { .. }) if reader.is_gone() => self.find(id, cache_buffer),
            other => other.map(Some),
        }
    }

    /// Like [`find`](Self::find), for the event loop.
    pub fn find_now(self: &Arc<Self>, id: &BlockId) -> Result<Option<Found>, WouldBlock> {
        let mut index = self.index.lock();
        let found = match index.get(id) {
            None => None,
            Some(&Entry { slot: Some(slot), .. })
                if matches!(index.memory.peek(slot), Content::Bytes(_)) =>
            {
                Some(Found::Memory(index.memory.get(slot).clone()))
            }
            Some(&Entry { file: Some(ref file), level, .. })
                if level.uses_disk() && !level.uses_memory() =>
            {
                Some(Found::File(self.reader(id, level, Arc::clone(file)).map_err(|_| WouldBlock)?))
            }
            Some(_) => return Err(WouldBlock),
        };
        count_read(&mut index, found.is_some());
        Ok(found)
    }

    /// The block as it lies, without counting as a use or changing a tier.
    pub fn peek(self: &Arc<Self>, id: &BlockId) -> Result<Option<Found>, StoreError> {
        let index = self.index.lock();
        index.ready(id).map(|entry| self.peek_entry(&index, id, entry)).transpose()
    }

    pub(super) fn peek_entry(
        self: &Arc<Self>,
        index: &Index,
        id: &BlockId,
        entry: &Entry,
    ) -> Result<Found, StoreError> {
        Ok(match (entry.slot, &entry.file) {
            (Some(slot), _) => Found::Memory(index.memory.peek(slot).clone()),
            (None, Some(file)) => Found::File(self.reader(id, entry.level, Arc::clone(file))?),
            (None, None) => unreachable!("callers wait until the put has ended"),
        })
    }

    /// `prepare` turns the bytes of a file into what memory should hold.
    fn get_content(
        self: &Arc<Self>,
        id: &BlockId,
        check: impl Fn(&Entry) -> Result<(), StoreError>,
        prepare: impl Fn(Bytes, StorageLevel) -> Result<Content, StoreError>,
    ) -> Result<Option<Content>, StoreError> {
        loop {
            let (mut reader, generation) = match self.look_up(id, &check)? {
                None => return Ok(None),
                Some((Found::Memory(content), _)) => return Ok(Some(content)),
                Some((Found::File(reader), generation)) => (reader, generation),
            };
            let content = match reader.read_all() {
                Err(StoreError::Lost { .. }) if reader.is_gone() => continue,
                bytes => prepare(bytes?, reader.level())?,
            };
            if reader.level().uses_memory()
                && let Some(mut caching) = self.begin_caching(id, generation, content.size())
            {
                caching.content = Some(content.clone());
            }
            return Ok(Some(content));
        }
    }

    /// Counts as a use. Returns the block with its generation.
    fn look_up(
        self: &Arc<Self>,
        id: &BlockId,
        check: impl Fn(&Entry) -> Result<(), StoreError>,
    ) -> Result<Option<(Found, u64)>, StoreError> {
        let mut index = self.index.lock();
        loop {
            let found = match index.get(id) {
                None => None,
                Some(Entry { slot: None, file: None, .. }) => {
                    self.settled.wait(&mut index);
                    continue;
                }
                Some(entry @ &Entry { slot, generation, .. }) => {
                    check(entry)?;
                    match slot {
                        Some(slot) => {
                            Some((Found::Memory(index.memory.get(slot).clone()), generation))
                        }
                        None => Some((self.peek_entry(&index, id, entry)?, generation)),
                    }
                }
            };
            count_read(&mut index, found.is_some());
            return Ok(found);
        }
    }
}

fn count_read(index: &mut Index, is_hit: bool) {
    if is_hit {
        index.counters.hits += 1;
    } else {
        index.counters.misses += 1;
    }
}
