//! The blocks that cases store. Names are random, so that no run meets another's blocks.

use blockwire::wire::Record;
use blockwire::{BlockId, Bytes, RawLevel, StorageLevel};

#[derive(Clone)]
pub struct Block {
    pub id: BlockId,
    pub data: Bytes,
}

impl Block {
    pub fn new(size: usize) -> Self {
        Self::named("test_conform#", size)
    }

    /// A block whose name is `pattern` with each `#` made the same random number of 31 bits.
    pub fn named(pattern: &str, size: usize) -> Self {
        let name = pattern.replace('#', &fastrand::i32(1_000_000_000..).to_string());
        let mut data = vec![0; size];
        fastrand::fill(&mut data);
        Self { id: BlockId::new(name).expect("patterns are not empty"), data: data.into() }
    }

    pub fn several(count: usize, size: usize) -> Vec<Self> {
        (0..count).map(|_| Self::new(size)).collect()
    }

    /// Another block of the same name.
    pub fn rival(&self) -> Self {
        Self { id: self.id.clone(), ..Self::new(self.data.len() + 1) }
    }

    /// At a level that neither decodes the bytes nor forgets them when memory is short.
    pub fn put(&self) -> Record {
        Record::put(self.id.clone(), self.data.clone(), StorageLevel::MEMORY_AND_DISK_SER)
    }

    pub fn put_at(&self, flags: i32, replication: i32) -> Record {
        Record::put(self.id.clone(), self.data.clone(), RawLevel { flags, replication })
    }

    /// A Put that every node parses and then fails, since its level has no tier.
    pub fn failing_put(&self) -> Record {
        self.put_at(0, 1)
    }

    pub fn get(&self) -> Record {
        Record::get(self.id.clone())
    }

    pub fn got(&self) -> Record {
        Record::got(self.id.clone(), self.data.clone())
    }
}
