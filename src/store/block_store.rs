//! Putting, reading and removing blocks.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use log::warn;
use parking_lot::MutexGuard;

use super::catalog::{Catalog, Origin};
use super::claim::{Attempt, Claim, Reserved, Stored};
use super::disk::{FileWriter, SPAN};
use super::index::{Birth, Description, Entry, Label, Observer};
use super::memory::cost;
use super::output::{FileGroups, HeldOutput, OutputWriter};
use super::reader::{BlockReader, Found};
use super::reservation::{Reservation, make_room_at_once};
use super::{BlockValue, BlockWriter, Content, FileSegment, StoreConfig, StoreError, StoreStats};
use crate::block::{BlockId, BlockSelector, BlockStatus, SHARDS, StorageLevel, Verdict};
use crate::budget::Budget;
use crate::buffer::BufferPool;

/// Clones share one store.
#[derive(Clone)]
pub(crate) struct BlockStore {
    catalog: Arc<Catalog>,
    /// Present if shuffle files are consolidated.
    file_groups: Option<Arc<FileGroups>>,
}

/// The answer needs waiting, disk work or the engine's code.
pub(crate) struct WouldBlock;

impl BlockStore {
    /// `transit` replaces the budget's limit on requests.
    pub fn open(config: &StoreConfig, transit: Option<usize>) -> Result<Self, StoreError> {
        let file_groups = config.consolidate_shuffle_files.then(Arc::default);
        Ok(Self { catalog: Catalog::open(config, transit)?, file_groups })
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.catalog.budget
    }

    pub fn pool(&self) -> &Arc<BufferPool> {
        &self.catalog.pool
    }

    pub fn set_observer(&self, observer: Arc<dyn Observer>) {
        self.catalog.lock().observer = Some(observer);
    }

    /// `on_claimed` is given the put's generation once it is known to be the first, before its work begins.
    pub fn put(
        &self,
        id: &BlockId,
        content: Content,
        label @ Label { level, .. }: Label,
        origin: Origin,
        reserved: Option<Reserved>,
        on_claimed: impl FnOnce(u64),
    ) -> Result<Stored, StoreError> {
        let (catalog, tier) = (&self.catalog, self.catalog.tier(level)?);
        if tier.is_closed() {
            return Err(StoreError::Closed);
        }
        let attempt = || Claim::attempt(catalog, id, label, || Ok(Found::Memory(content.clone())));
        let claim = match reserved
            .as_ref()
            .map_or_else(attempt, |reserved| Ok(Attempt::Claimed(reserved.claim())))?
        {
            Attempt::Claimed(claim) => claim,
            Attempt::Held(stored) => return Ok(stored),
        };
        on_claimed(claim.generation());
        let mut reservation = Reservation::new(catalog, origin);
        let cost = cost(id, content.size());
        if level.uses_memory() && reservation.grow_to(id, cost, cost, level)? {
            return Ok(claim.publish_content(content, reservation));
        }
        catalog.allow_another_file(origin)?;
        let file = FileWriter::write_whole(tier, id, claim.generation(), &content.into_bytes(id)?)?;
        let displaced = std::mem::take(&mut reservation.displaced);
        Ok(Stored { displaced, ..claim.publish_file(&mut catalog.lock(), file) })
    }

    /// Makes readers of a free name wait for a put that is yet to begin.
    pub fn reserve(&self, id: &BlockId, level: StorageLevel) -> Option<Reserved> {
        Reserved::take(&self.catalog, id, level.into())
    }

    /// Whether a put would find its name free and memory unused, and so wait for nothing.
    pub fn has_room_for(&self, id: &BlockId, size: usize) -> bool {
        let index = self.catalog.lock();
        index.get(id).is_none()
            && index.part(id).is_none()
            && index.memory.used() + cost(id, size as u64) <= index.memory.budget()
    }

    /// Stores a new block if that takes no waiting and no disk work. Returns whether it did.
    pub fn put_now(&self, id: &BlockId, bytes: Bytes, level: StorageLevel) -> bool {
        let mut index = self.catalog.lock();
        let has_room = level.uses_memory()
            && !index.is_leaving
            && index.get(id).is_none()
            && index.part(id).is_none()
            && !self.catalog.is_trim_due(&index)
            && make_room_at_once(&mut index, id, cost(id, bytes.len() as u64));
        if has_room {
            index.claim(id, level.into());
            index.attach_content(id, Content::Bytes(bytes));
        }
        has_room
    }

    /// Begins a block of any size, which goes straight to its file.
    pub fn file_writer(&self, id: BlockId, level: StorageLevel) -> Result<BlockWriter, StoreError> {
        BlockWriter::to_file(&self.catalog, id, level, Origin::Caller)
    }

    /// Begins a peer's block of `size` bytes, which goes where its level and the room allow.
    pub fn writer_for_peer(
        &self,
        id: BlockId,
        level: StorageLevel,
        size: usize,
    ) -> Result<BlockWriter, StoreError> {
        BlockWriter::of_size(&self.catalog, id, level, size)
    }

    pub fn output_writer(&self, shuffle: u32, map: u32, reducers: u32) -> OutputWriter {
        OutputWriter::new(
            Arc::clone(&self.catalog),
            self.file_groups.as_ref(),
            (shuffle, map),
            reducers,
        )
    }

    pub fn output(&self, id: &BlockId) -> Option<HeldOutput> {
        HeldOutput::find(&self.catalog, id)
    }

    /// Passes on the master's verdict on the map output that it was told of with this `birth`.
    pub fn judge(&self, id: &BlockId, birth: Birth, verdict: Verdict) {
        let mut index = self.catalog.lock();
        let Some(output) = index
            .output(id)
            .filter(|_| index.get(id).is_some_and(|entry| entry.birth == birth))
            .and_then(|file| file.output())
        else {
            return;
        };
        let mut state = output.state();
        state.verdict = verdict;
        if let Verdict::Accepted { is_replacement } = verdict {
            state.outline.is_replacement = is_replacement;
            return;
        }
        drop(state);
        let removed = index.remove(id);
        drop(index);
        for output in removed.into_iter() {
            self.catalog.dispose(output);
        }
    }

    pub fn get_bytes(&self, id: &BlockId) -> Result<Option<Bytes>, StoreError> {
        let content = self.get_content(id, |_| Ok(()), |bytes, _| Ok(Content::Bytes(bytes)))?;
        content.map(|content| content.into_bytes(id)).transpose()
    }

    pub fn get_value<T: BlockValue>(&self, id: &BlockId) -> Result<Option<Arc<T>>, StoreError> {
        let was_put_as_value = std::cell::Cell::new(false);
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

    /// Finds a block to stream. For a peer, one on disk is first cached again if there is room.
    pub fn find(&self, id: &BlockId, origin: Origin) -> Result<Option<Found>, StoreError> {
        loop {
            let (mut reader, generation) = match self.look_up(id, origin, |_| Ok(()))? {
                Some((Found::File(reader), generation)) => (reader, generation),
                other => return Ok(other.map(|(found, _)| found)),
            };
            let size = reader.len();
            let outcome = if reader.level().uses_off_heap() {
                reader.open().map(|()| None)
            } else if reader.level().uses_memory() && origin == Origin::Peer {
                self.cache(id, generation, size, origin, || {
                    let buffer = self.catalog.pool.take_aligned(size as usize, 0);
                    buffer.fill_with(SPAN, |span| reader.read_span(span)).map(Content::Bytes)
                })
            } else {
                Ok(None)
            };
            match outcome {
                Err(StoreError::Lost { .. }) if reader.is_gone() => {}
                cached => return Ok(Some(cached?.map_or(Found::File(reader), Found::Memory))),
            }
        }
    }

    /// Finds a block of which a peer wants only a part, and so leaves it where it is.
    pub fn find_in_place(&self, id: &BlockId) -> Result<Option<Found>, StoreError> {
        Ok(self.look_up(id, Origin::Peer, |_| Ok(()))?.map(|(found, _)| found))
    }

    /// Like [`find`](Self::find), for the event loop.
    pub fn find_now(&self, id: &BlockId, origin: Origin) -> Result<Option<Found>, WouldBlock> {
        let mut index = self.catalog.lock();
        let found = match index.get(id).map(|entry| (entry, entry.slot(), entry.file())) {
            None => Found::in_output(&self.catalog, &index, id),
            Some((_, Some(slot), _)) if matches!(index.memory.peek(slot), Content::Bytes(_)) => {
                index.memory.get(slot);
                Some(Found::in_memory(&mut index, slot, origin))
            }
            Some((&Entry { level, .. }, _, Some(file)))
                if level.uses_disk() && !level.uses_memory() =>
            {
                let reader = BlockReader::new(&self.catalog, id, level, Arc::clone(file));
                Some(Found::File(reader.map_err(|_| WouldBlock)?))
            }
            Some(_) => return Err(WouldBlock),
        };
        index.count_read(found.is_some());
        Ok(found)
    }

    /// The block for a peer, as it lies. This does not count as a use, or change a tier.
    pub fn peek(&self, id: &BlockId) -> Result<Option<Found>, StoreError> {
        Found::of(&self.catalog, &mut self.catalog.lock(), id, Origin::Peer)
    }

    /// This does not count as a use, and does not wait for a put in progress.
    pub fn describe(&self, id: &BlockId) -> Option<Description> {
        self.catalog.lock().describe(id)
    }

    /// Every block that is here throughout. The index is locked for a small part of them at a time.
    pub fn list(&self) -> impl Iterator<Item = (BlockId, BlockStatus)> {
        (0..).map_while(|page| self.list_page(page)).flatten()
    }

    /// One of those parts, or `None` past the last.
    pub fn list_page(&self, page: usize) -> Option<Vec<(BlockId, BlockStatus)>> {
        let index = (page < SHARDS).then(|| self.catalog.lock())?;
        let blocks = index.list_shard(page);
        MutexGuard::unlock_fair(index);
        Some(blocks)
    }

    pub fn file_segment(&self, id: &BlockId) -> Option<FileSegment> {
        let index = self.catalog.lock();
        let Some(entry) = index.get(id) else {
            let (output, file, extent) = index.part(id)?;
            return self.catalog.disk().segment(&output, file, &extent);
        };
        self.catalog.tier(entry.level).ok()?.segment(id, entry.file()?, &entry.file()?.whole())
    }

    pub fn stats(&self) -> StoreStats {
        let (disk_quota, disk_used, disk_free) = self.catalog.disk().space();
        StoreStats { disk_quota, disk_used, disk_free, ..self.catalog.lock().stats() }
    }

    /// Raises the factor that a block is known to have, and describes it.
    pub fn raise_replication(&self, id: &BlockId, replication: u8) -> Option<Description> {
        let mut index = self.catalog.lock();
        let level = &mut index.get_mut(id)?.level;
        *level = level.with_replication(replication.max(level.replication())).unwrap_or(*level);
        index.describe(id)
    }

    /// The birth of that very put, even while it is in progress.
    pub fn birth_of(&self, id: &BlockId, generation: u64) -> Option<Birth> {
        self.catalog.lock().current(id, generation).map(|entry| entry.birth)
    }

    /// Gives its stamp to the block that was born here `at` that time.
    pub fn stamp(&self, id: &BlockId, at: Instant, stamp: u64) {
        if let Some(entry) =
            self.catalog.lock().get_mut(id).filter(|entry| entry.birth == Birth::Here(at))
        {
            entry.birth = Birth::Stamped(stamp);
        }
    }

    /// Refuses new puts from now on, and waits for those that have begun.
    pub fn begin_leaving(&self) {
        self.catalog.lock().is_leaving = true;
        for shard in 0..SHARDS {
            let claimed = self.catalog.lock().claimed_in(shard);
            drop(self.catalog.lock_unclaimed(claimed.iter()));
        }
    }

    pub fn is_leaving(&self) -> bool {
        self.catalog.lock().is_leaving
    }

    /// With a stamp, only the blocks from before it go. A put that has not returned to its
    /// caller counts as coming after the removal.
    pub fn remove(&self, selector: &BlockSelector, before: Option<u64>) -> usize {
        if let (BlockSelector::Shuffle(shuffle), Some(groups)) = (selector, &self.file_groups) {
            groups.forget(*shuffle);
        }
        if before.is_none() {
            let mut index = self.catalog.lock();
            for (_, output) in &mut index.open_outputs {
                output.take_if(|id| selector.matches(id));
            }
            let reserved =
                Vec::from_iter(index.reserved.values().filter(|id| selector.matches(id)).cloned());
            drop(index);
            for id in &reserved {
                drop(self.catalog.lock_unclaimed([id].into_iter()));
            }
        }
        let (mut count, emptied) =
            self.catalog.lock().remove_part(selector, before).unwrap_or_default();
        for output in emptied.into_iter() {
            self.catalog.dispose(output);
        }
        let mut unseen = usize::MAX;
        while unseen > 0 {
            let mut index = self.catalog.lock();
            if self.catalog.is_trim_due(&index) {
                self.catalog.trim_heap(&mut index);
            }
            let removed = index.remove_some(selector, before, &mut unseen);
            MutexGuard::unlock_fair(index);
            for block in removed {
                count += block.blocks();
                self.catalog.dispose(block);
            }
        }
        count
    }

    pub fn close(&self) {
        self.catalog.close();
    }

    /// `prepare` turns the bytes of a file into what memory should hold.
    fn get_content(
        &self,
        id: &BlockId,
        check: impl Fn(&Entry) -> Result<(), StoreError>,
        prepare: impl Fn(Bytes, StorageLevel) -> Result<Content, StoreError>,
    ) -> Result<Option<Content>, StoreError> {
        loop {
            let (mut reader, generation) = match self.look_up(id, Origin::Caller, &check)? {
                None => return Ok(None),
                Some((Found::Memory(content), _)) => return Ok(Some(content)),
                Some((Found::File(reader), generation)) => (reader, generation),
            };
            let content = match reader.read_all() {
                Err(StoreError::Lost { .. }) if reader.is_gone() => continue,
                bytes => prepare(bytes?, reader.level())?,
            };
            if reader.level().uses_memory() {
                self.cache(id, generation, content.size(), Origin::Caller, || Ok(content.clone()))?;
            }
            return Ok(Some(content));
        }
    }

    /// Counts as a use. Returns the block with its generation.
    fn look_up(
        &self,
        id: &BlockId,
        origin: Origin,
        check: impl Fn(&Entry) -> Result<(), StoreError>,
    ) -> Result<Option<(Found, u64)>, StoreError> {
        let mut index = self.catalog.lock();
        let (generation, slot) = loop {
            match index.get(id) {
                None => {
                    let part = Found::in_output(&self.catalog, &index, id);
                    index.count_read(part.is_some());
                    return Ok(part.map(|part| (part, 0)));
                }
                Some(entry) if !entry.is_claimed() => {
                    break check(entry).map(|()| (entry.generation, entry.slot()))?;
                }
                Some(_) => drop(index),
            }
            index = self.catalog.lock_unclaimed([id].into_iter());
        };
        index.count_read(true);
        let Some(slot) = slot else {
            return Ok(
                Found::of(&self.catalog, &mut index, id, origin)?.map(|found| (found, generation))
            );
        };
        index.memory.get(slot);
        Ok(Some((Found::in_memory(&mut index, slot, origin), generation)))
    }

    /// Brings a block that is only on disk back into memory, if room can be made without waiting.
    fn cache(
        &self,
        id: &BlockId,
        generation: u64,
        size: u64,
        origin: Origin,
        read: impl FnOnce() -> Result<Content, StoreError>,
    ) -> Result<Option<Content>, StoreError> {
        let catalog = &self.catalog;
        if !catalog.lock().current(id, generation).is_some_and(|entry| entry.set_caching(true)) {
            return Ok(None);
        }
        let mut reservation = Reservation::new(catalog, origin);
        let cost = cost(id, size);
        let grown = reservation.grow_to(id, cost, cost, StorageLevel::MEMORY_AND_DISK);
        let grown =
            grown.inspect_err(|error| warn!("cannot make room in memory for block {id}: {error}"));
        let content = grown.unwrap_or(false).then(read).transpose();
        let mut index = catalog.lock();
        let is_current =
            index.current(id, generation).is_some_and(|entry| entry.set_caching(false));
        match content {
            Ok(Some(content)) if is_current => {
                let slot = reservation.fill(&mut index, id, content);
                Ok(slot.map(|slot| index.memory.share(slot, origin == Origin::Peer)))
            }
            uncached => {
                drop(index);
                uncached.map(|_| None)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deleting_a_damaged_file_late_spares_the_spill_that_replaced_it() {
        let config = StoreConfig { memory: Some(1500), ..StoreConfig::default() };
        let store = BlockStore::open(&config, None).unwrap();
        let (block, other) = (BlockId::rdd(0, 0), BlockId::rdd(1, 0));
        for id in [&block, &other] {
            let (content, level) =
                (Content::Bytes(vec![7; 1000].into()), StorageLevel::MEMORY_AND_DISK_SER);
            store.put(id, content, level.into(), Origin::Caller, None, |_| {}).unwrap();
        }
        store.get_bytes(&block).unwrap();
        let damaged = store.catalog.lock().get(&block).unwrap().file().unwrap().clone();

        assert!(store.catalog.lock().detach_file(&block, &damaged));
        store.get_bytes(&other).unwrap();
        store.catalog.disk().delete(&block, &damaged);
        assert_eq!(store.get_bytes(&block).unwrap().unwrap(), [7; 1000][..]);
    }
}
