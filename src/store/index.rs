//! Which blocks exist, and in which tiers.

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use slab::Slab;

use super::disk::{Extent, StoredFile};
use super::memory::{MemoryStore, Slot};
use super::{Content, StoreStats, TierStats, ValueType};
use crate::block::{
    BlockId, BlockKind, BlockSelector, BlockStatus, BlockTable, SHARDS, StorageLevel, Verdict,
};

/// The event loop needs the index too, so a removal lets go of it after this many blocks.
const REMOVED_AT_A_TIME: usize = 512;

/// Hears of every block whose status changes.
pub(crate) trait Observer: Send + Sync {
    /// Called under the index lock, so it must only take note.
    fn changed(&self, id: &BlockId, is_lost: bool);
}

/// When a block was put, by which a cluster tells it from those that a removal meant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Birth {
    Here(Instant),
    /// On the master's clock.
    Stamped(u64),
}

#[derive(Clone, Copy)]
pub(crate) struct Description {
    pub generation: u64,
    pub level: StorageLevel,
    pub status: BlockStatus,
    pub birth: Birth,
}

/// What a put says of its block.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub level: StorageLevel,
    pub value_type: Option<ValueType>,
    /// A copy has the stamp of its original, and a map output is as old as its writer.
    pub birth: Option<Birth>,
}

impl From<StorageLevel> for Label {
    fn from(level: StorageLevel) -> Self {
        Self { level, value_type: None, birth: None }
    }
}

impl Birth {
    /// A block that has no stamp yet is judged by the master when it is reported.
    pub fn is_before(self, stamp: u64) -> bool {
        matches!(self, Self::Stamped(own) if own < stamp)
    }

    /// Once the same bytes have been put again.
    pub fn renewed(self, again: Self) -> Self {
        match (self, again) {
            (Self::Here(own), Self::Here(at)) => Self::Here(own.max(at)),
            (Self::Stamped(own), Self::Stamped(stamp)) => Self::Stamped(own.max(stamp)),
            (here @ Self::Here(_), _) | (_, here) => here,
        }
    }
}

pub(super) struct Index {
    entries: BlockTable<Entry>,
    pub memory: MemoryStore,
    pub observer: Option<Arc<dyn Observer>>,
    /// Its memory figures are filled in when it is read.
    pub counters: StoreStats,
    /// Set once the node is leaving, after which it takes no new block.
    pub is_leaving: bool,
    /// The map output of each open writer, until that is removed.
    pub open_outputs: Slab<Option<BlockId>>,
    /// The names whose puts have returned to their callers, and are not done yet.
    pub reserved: HashMap<u64, BlockId>,
    last_generation: u64,
    /// The birth of every block while there is no observer, which saves a look at the clock.
    opened: Instant,
}

pub(super) struct Entry {
    /// Tells this put from every other of the same name.
    pub generation: u64,
    pub level: StorageLevel,
    pub value_type: Option<ValueType>,
    pub birth: Birth,
    state: State,
}

enum State {
    /// A put is in progress, and readers wait for it.
    Claimed,
    Memory(Slot),
    File(Arc<StoredFile>),
    /// A reader is bringing it back into memory, so others need not.
    Caching(Arc<StoredFile>),
    Both(Slot, Arc<StoredFile>),
}

/// What a removal leaves to be dropped and deleted outside the lock.
pub(super) struct Removed {
    pub id: BlockId,
    pub level: StorageLevel,
    pub file: Option<Arc<StoredFile>>,
    _content: Option<Content>,
}

impl Removed {
    /// A map output stands for many.
    pub fn blocks(&self) -> usize {
        self.file
            .as_ref()
            .and_then(|file| file.output())
            .map_or(1, |output| output.state().outline.blocks())
    }
}

impl Entry {
    pub fn is_claimed(&self) -> bool {
        matches!(self.state, State::Claimed)
    }

    pub fn slot(&self) -> Option<Slot> {
        match self.state {
            State::Memory(slot) | State::Both(slot, _) => Some(slot),
            _ => None,
        }
    }

    pub fn file(&self) -> Option<&Arc<StoredFile>> {
        match &self.state {
            State::File(file) | State::Caching(file) | State::Both(_, file) => Some(file),
            _ => None,
        }
    }

    pub fn must_spill(&self) -> bool {
        self.level.uses_disk() && self.file().is_none()
    }

    /// Returns whether that is a change, which it is only for a block that is in a file alone.
    pub fn set_caching(&mut self, is_caching: bool) -> bool {
        self.state = match &self.state {
            State::File(file) if is_caching => State::Caching(Arc::clone(file)),
            State::Caching(file) if !is_caching => State::File(Arc::clone(file)),
            _ => return false,
        };
        true
    }

    /// With neither slot nor file it counts as claimed, so the caller must remove it.
    fn place(&mut self, slot: Option<Slot>, file: Option<Arc<StoredFile>>) {
        self.state = match (slot, file) {
            (None, None) => State::Claimed,
            (Some(slot), None) => State::Memory(slot),
            (None, Some(file)) => State::File(file),
            (Some(slot), Some(file)) => State::Both(slot, file),
        };
    }
}

impl Index {
    pub fn new(memory: MemoryStore) -> Self {
        let (entries, counters) = Default::default();
        Self {
            entries,
            memory,
            observer: None,
            counters,
            is_leaving: false,
            open_outputs: Slab::new(),
            reserved: HashMap::default(),
            last_generation: 0,
            opened: Instant::now(),
        }
    }

    pub fn get(&self, id: &BlockId) -> Option<&Entry> {
        self.entries.get(id)
    }

    pub fn get_mut(&mut self, id: &BlockId) -> Option<&mut Entry> {
        self.entries.get_mut(id)
    }

    pub fn ready(&self, id: &BlockId) -> Option<&Entry> {
        self.get(id).filter(|entry| !entry.is_claimed())
    }

    /// The entry of this very put, unless it has been removed.
    pub fn current(&mut self, id: &BlockId, generation: u64) -> Option<&mut Entry> {
        self.get_mut(id).filter(|entry| entry.generation == generation)
    }

    /// The file of the map output `id`.
    pub fn output(&self, id: &BlockId) -> Option<&Arc<StoredFile>> {
        self.get(id)
            .filter(|entry| !entry.level.uses_off_heap())?
            .file()
            .filter(|file| file.output().is_some())
    }

    /// The map output that has the block `id`, and where. It has none by name until it is accepted.
    pub fn part(&self, id: &BlockId) -> Option<(BlockId, &Arc<StoredFile>, Extent)> {
        let (output, reducer, digest) = id.in_output()?;
        let file = self.output(&output)?;
        let state = file.output()?.state();
        let is_meant = digest.map_or(matches!(state.verdict, Verdict::Accepted { .. }), |digest| {
            digest == state.outline.digest
        });
        let range = state.outline.block(reducer).filter(|_| is_meant)?;
        Some((output, file, Extent { reducer: Some(reducer), range }))
    }

    /// Removes the blocks of a map output that `selector` names one by one. Returns how many went, and
    /// the output if they were its last.
    pub fn remove_part(
        &mut self,
        selector: &BlockSelector,
        before: Option<u64>,
    ) -> Option<(usize, Option<Removed>)> {
        let id = selector.part_of_output().filter(|id| {
            self.get(id)
                .is_some_and(|entry| before.is_none_or(|before| entry.birth.is_before(before)))
        })?;
        let BlockKind::MapOutput { shuffle, map } = id.kind() else { return None };
        let file = Arc::clone(self.output(&id)?);
        let outline = &mut file.output()?.state().outline;
        let mut reducers = selector.reducers_among(outline.reducers());
        reducers.retain(|&reducer| outline.remove(reducer));
        for &reducer in &reducers {
            self.note_change(&BlockId::shuffle(shuffle, map, reducer));
        }
        Some((reducers.len(), if outline.blocks() == 0 { self.remove(&id) } else { None }))
    }

    pub fn is_claimed(&self, id: &BlockId) -> bool {
        self.get(id).is_some_and(Entry::is_claimed)
    }

    pub fn list_shard(&self, shard: usize) -> Vec<(BlockId, BlockStatus)> {
        let ready = self.entries.shard(shard).filter(|(_, entry)| !entry.is_claimed());
        ready.map(|(id, entry)| (id.clone(), self.status(entry))).collect()
    }

    pub fn status(&self, entry: &Entry) -> BlockStatus {
        let size = entry.file().map(|file| file.len());
        let (off_heap, disk) =
            if entry.level.uses_off_heap() { (size, None) } else { (None, size) };
        BlockStatus {
            memory: entry.slot().map(|slot| self.memory.peek(slot).size()),
            off_heap,
            disk,
        }
    }

    pub fn describe(&self, id: &BlockId) -> Option<Description> {
        if self.get(id).is_none() {
            let (output, _, Extent { range, .. }) = self.part(id)?;
            let status =
                BlockStatus { disk: Some(range.end - range.start), ..BlockStatus::default() };
            return Some(Description {
                status,
                level: StorageLevel::DISK_ONLY,
                ..self.describe(&output)?
            });
        }
        let entry @ &Entry { generation, level, birth, .. } = self.ready(id)?;
        Some(Description { generation, level, status: self.status(entry), birth })
    }

    pub fn status_of(&self, id: &BlockId) -> BlockStatus {
        self.get(id).map(|entry| self.status(entry)).unwrap_or_default()
    }

    pub fn stats(&self) -> StoreStats {
        let memory = &self.memory;
        StoreStats {
            memory_budget: memory.budget(),
            memory_used: memory.used(),
            memory: memory.contents(),
            ..self.counters
        }
    }

    pub fn count_read(&mut self, is_hit: bool) {
        self.counters.hits += u64::from(is_hit);
        self.counters.misses += u64::from(!is_hit);
    }

    pub fn next_generation(&mut self) -> u64 {
        self.last_generation += 1;
        self.last_generation
    }

    /// Begins a put of a name that has no entry, and returns its generation.
    pub fn claim(&mut self, id: &BlockId, Label { level, value_type, birth }: Label) -> u64 {
        let generation = self.next_generation();
        let entry = Entry {
            generation,
            level,
            value_type,
            birth: birth.unwrap_or(Birth::Here(self.opened)),
            state: State::Claimed,
        };
        self.entries.get_or_insert_with(id, || entry);
        generation
    }

    /// Call this in place of a reservation that has just been released.
    pub fn attach_content(&mut self, id: &BlockId, content: Content) -> Option<Slot> {
        self.note_birth(id);
        let entry = self.entries.get_mut(id)?;
        let slot = self.memory.insert(id.clone(), content);
        entry.place(Some(slot), entry.file().cloned());
        self.note_change(id);
        Some(slot)
    }

    pub fn attach_file(&mut self, id: &BlockId, file: Arc<StoredFile>) {
        if let Some(output) = file.output().filter(|_| self.observer.is_none()) {
            output.state().verdict = Verdict::Accepted { is_replacement: false };
        }
        self.note_birth(id);
        if let Some(entry) = self.entries.get_mut(id) {
            file_tier(&mut self.counters, entry.level).add(file.len());
            entry.place(entry.slot(), Some(file));
            self.note_change(id);
        }
    }

    /// Returns the content, to be dropped outside the lock. With no file, the block is forgotten.
    pub fn evict(&mut self, id: &BlockId) -> Option<Content> {
        let entry = self.entries.get_mut(id)?;
        let slot = entry.slot()?;
        entry.place(None, entry.file().cloned());
        if entry.is_claimed() {
            self.entries.remove(id);
        }
        self.counters.evictions += 1;
        self.note_change(id);
        Some(self.free(slot))
    }

    /// Returns whether `file` was the block's. With nothing in memory, the block is forgotten.
    pub fn detach_file(&mut self, id: &BlockId, file: &Arc<StoredFile>) -> bool {
        let has_it = |entry: &&mut Entry| entry.file().is_some_and(|held| Arc::ptr_eq(held, file));
        let Some(entry) = self.entries.get_mut(id).filter(has_it) else { return false };
        file_tier(&mut self.counters, entry.level).subtract(file.len());
        entry.place(entry.slot(), None);
        if entry.is_claimed() {
            self.entries.remove(id);
        }
        self.observer.iter().for_each(|observer| observer.changed(id, true));
        true
    }

    pub fn remove(&mut self, id: &BlockId) -> Option<Removed> {
        self.take(id).inspect(|_| self.note_change(id))
    }

    fn take(&mut self, id: &BlockId) -> Option<Removed> {
        let entry = self.entries.remove(id)?;
        let file = entry.file().cloned();
        if let Some(file) = &file {
            file_tier(&mut self.counters, entry.level).subtract(file.len());
        }
        let _content = entry.slot().map(|slot| self.free(slot));
        Some(Removed { id: id.clone(), level: entry.level, file, _content })
    }

    /// The same bytes have been put again, so a removal that came before does not mean them.
    pub fn renew(&mut self, id: &BlockId, birth: Option<Birth>) {
        if let Some(entry) = self.entries.get_mut(id) {
            entry.birth = entry.birth.renewed(birth.unwrap_or_else(|| Birth::Here(Instant::now())));
            if let Some(output) = entry.file().and_then(|file| file.output()) {
                output.state().outline.restore_all();
            }
            self.note_change(id);
        }
    }

    pub fn claimed_in(&self, shard: usize) -> Vec<BlockId> {
        self.entries
            .shard(shard)
            .filter(|(_, entry)| entry.is_claimed())
            .map(|(id, _)| id.clone())
            .collect()
    }

    /// Removes some of the selected blocks, and with a stamp only those from before it. `unseen`
    /// starts at its maximum, and is 0 at the end.
    pub fn remove_some(
        &mut self,
        selector: &BlockSelector,
        before: Option<u64>,
        unseen: &mut usize,
    ) -> Vec<Removed> {
        let candidates = if let BlockSelector::Prefix(_) = selector {
            *unseen = SHARDS.min(*unseen) - 1;
            Vec::from_iter(
                self.entries.shard(*unseen).map(|(id, _)| id).filter(|id| selector.matches(id)),
            )
        } else {
            let candidates = self.entries.candidates(selector);
            let end = candidates.len().min(*unseen);
            *unseen = end.saturating_sub(REMOVED_AT_A_TIME);
            Vec::from_iter(candidates[*unseen..end].iter().rev())
        };
        let is_meant = |entry: &Entry| before.is_none_or(|before| entry.birth.is_before(before));
        let meant = candidates.into_iter().filter(|id| self.ready(id).is_some_and(is_meant));
        let meant = Vec::from_iter(meant.cloned());
        // If the master still lists a copy that one of its removals has caught, it must not take that for an eviction.
        if let (Some(observer), Some(_)) = (&self.observer, before) {
            for id in &meant {
                observer.changed(id, true);
            }
        }
        meant.iter().filter_map(|id| self.remove(id)).collect()
    }

    fn free(&mut self, slot: Slot) -> Content {
        let (content, moved) = self.memory.remove(slot);
        if let Some(entry) = moved.and_then(|id| self.entries.get_mut(id))
            && let State::Memory(held) | State::Both(held, _) = &mut entry.state
        {
            *held = slot;
        }
        content
    }

    /// A block is born when it becomes readable, however long its put has taken.
    fn note_birth(&mut self, id: &BlockId) {
        if self.observer.is_some()
            && let Some(Entry { birth: Birth::Here(at), state: State::Claimed, .. }) =
                self.entries.get_mut(id)
            && *at == self.opened
        {
            *at = Instant::now();
        }
    }

    fn note_change(&self, id: &BlockId) {
        if let Some(observer) = &self.observer {
            observer.changed(id, false);
        }
    }
}

fn file_tier(counters: &mut StoreStats, level: StorageLevel) -> &mut TierStats {
    if level.uses_off_heap() { &mut counters.off_heap } else { &mut counters.disk }
}
