//! Which blocks exist, and in which tiers.

use std::sync::Arc;

use super::memory::{MemoryStore, Slot};
use super::{Content, StoreStats, StoredFile, TierStats, ValueType};
use crate::block::{BlockId, BlockSelector, BlockStatus, BlockTable, StorageLevel};

pub(super) struct Index {
    entries: BlockTable<Entry>,
    pub memory: MemoryStore,
    /// Its memory figures are filled in when it is read.
    pub counters: StoreStats,
    last_generation: u64,
}

/// An entry with neither slot nor file is a put in progress.
pub(super) struct Entry {
    /// Tells this put from every other of the same name.
    pub generation: u64,
    pub level: StorageLevel,
    pub value_type: Option<ValueType>,
    pub slot: Option<Slot>,
    pub file: Option<Arc<StoredFile>>,
    /// Whether a reader is bringing it back into memory.
    pub is_being_cached: bool,
}

impl Entry {
    fn is_ready(&self) -> bool {
        self.slot.is_some() || self.file.is_some()
    }

    pub fn must_spill(&self) -> bool {
        self.level.uses_disk() && self.file.is_none()
    }
}

impl Index {
    pub fn new(memory_budget: u64) -> Self {
        let memory = MemoryStore::new(memory_budget);
        Self {
            entries: BlockTable::default(),
            memory,
            counters: StoreStats::default(),
            last_generation: 0,
        }
    }

    pub fn get(&self, id: &BlockId) -> Option<&Entry> {
        self.entries.get(id)
    }

    pub fn get_mut(&mut self, id: &BlockId) -> Option<&mut Entry> {
        self.entries.get_mut(id)
    }

    pub fn ready(&self, id: &BlockId) -> Option<&Entry> {
        self.get(id).filter(|entry| entry.is_ready())
    }

    /// The entry of this very put, unless it has been removed.
    pub fn current(&mut self, id: &BlockId, generation: u64) -> Option<&mut Entry> {
        self.get_mut(id).filter(|entry| entry.generation == generation)
    }

    pub fn is_pending(&self, id: &BlockId) -> bool {
        self.get(id).is_some_and(|entry| !entry.is_ready())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&BlockId, &Entry)> {
        self.entries.iter().filter(|(_, entry)| entry.is_ready())
    }

    pub fn select(&self, selector: &BlockSelector) -> Vec<BlockId> {
        let ready = self.entries.select(selector).filter(|(_, entry)| entry.is_ready());
        ready.map(|(id, _)| id.clone()).collect()
    }

    pub fn status(&self, entry: &Entry) -> BlockStatus {
        let size = entry.file.as_ref().map(|file| file.len());
        let (off_heap, disk) =
            if entry.level.uses_off_heap() { (size, None) } else { (None, size) };
        BlockStatus { memory: entry.slot.map(|slot| self.memory.peek(slot).size()), off_heap, disk }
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

    pub fn next_generation(&mut self) -> u64 {
        self.last_generation += 1;
        self.last_generation
    }

    /// Begins a put of a name that has no entry, and returns its generation.
    pub fn claim(
        &mut self,
        id: &BlockId,
        level: StorageLevel,
        value_type: Option<ValueType>,
    ) -> u64 {
        let generation = self.next_generation();
        let entry =
            Entry { generation, level, value_type, slot: None, file: None, is_being_cached: false };
        self.entries.get_or_insert_with(id, || entry);
        generation
    }

    pub fn attach_content(&mut self, id: &BlockId, content: Content) {
        if let Some(entry) = self.entries.get_mut(id) {
            entry.slot = Some(self.memory.insert(id.clone(), content));
        }
    }

    pub fn attach_file(&mut self, id: &BlockId, file: Arc<StoredFile>) {
        if let Some(entry) = self.entries.get_mut(id) {
            file_tier(&mut self.counters, entry.level).add(file.len());
            entry.file = Some(file);
        }
    }

    /// Returns the content, to be dropped outside the lock. With no file, the block is forgotten.
    pub fn detach_content(&mut self, id: &BlockId) -> Option<Content> {
        let entry = self.entries.get_mut(id)?;
        let content = self.memory.remove(entry.slot.take()?);
        if !entry.is_ready() {
            self.entries.remove(id);
        }
        Some(content)
    }

    /// Returns whether `file` was the block's. With nothing in memory, the block is forgotten.
    pub fn detach_file(&mut self, id: &BlockId, file: &Arc<StoredFile>) -> bool {
        let Some(entry) = self.entries.get_mut(id) else { return false };
        if entry.file.take_if(|held| Arc::ptr_eq(held, file)).is_none() {
            return false;
        }
        file_tier(&mut self.counters, entry.level).subtract(file.len());
        if !entry.is_ready() {
            self.entries.remove(id);
        }
        true
    }

    /// Returns what must be dropped or deleted outside the lock.
    pub fn remove(&mut self, id: &BlockId) -> Option<(Entry, Option<Content>)> {
        let entry = self.entries.remove(id)?;
        if let Some(file) = &entry.file {
            file_tier(&mut self.counters, entry.level).subtract(file.len());
        }
        let content = entry.slot.map(|slot| self.memory.remove(slot));
        Some((entry, content))
    }
}

fn file_tier(counters: &mut StoreStats, level: StorageLevel) -> &mut TierStats {
    if level.uses_off_heap() { &mut counters.off_heap } else { &mut counters.disk }
}
