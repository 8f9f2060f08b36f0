//! Storage levels.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::printable;

const DISK: u8 = 8;
const MEMORY: u8 = 4;
const OFF_HEAP: u8 = 2;
const DESERIALIZED: u8 = 1;

/// Where a block may be kept, and on how many nodes. Every value of this type is valid.
///
/// ```
/// use blockwire::StorageLevel;
///
/// let level: StorageLevel = "MEMORY_AND_DISK_SER_3".parse()?;
/// assert_eq!(level, StorageLevel::MEMORY_AND_DISK_SER.with_replication(3)?);
/// # Ok::<(), blockwire::LevelError>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StorageLevel {
    flags: u8,
    replication: u8,
}

/// A level as a Put record spells it, which need not be valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawLevel {
    /// The sum of 8 for disk, 4 for memory, 2 for off-heap and 1 for deserialized.
    pub flags: i32,
    /// How many nodes should hold the block.
    pub replication: i32,
}

/// Why something is not a [`StorageLevel`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LevelError {
    /// The flags allow no tier.
    #[error("invalid storage level: it allows neither memory, disk nor off-heap")]
    NoTier,
    /// The factor is outside Spark's range.
    #[error("invalid storage level: the replication factor is {0}, and must be 1 to 39")]
    Replication(i32),
    /// Off-heap was combined with something else.
    #[error("invalid storage level: off-heap excludes the other flags and replication")]
    OffHeapCombined,
    /// The text names no level.
    #[error(
        "unknown storage level \"{}\": use one of {}; add _2, _3 and so on to replicate",
        printable(.0),
        StorageLevel::NAMED.map(|(name, _)| name).join(", ")
    )]
    UnknownName(String),
}

impl StorageLevel {
    /// On disk.
    pub const DISK_ONLY: Self = Self::of(DISK, 1);
    /// On disk, on two nodes.
    pub const DISK_ONLY_2: Self = Self::of(DISK, 2);
    /// In memory as a value. Eviction forgets it.
    pub const MEMORY_ONLY: Self = Self::of(MEMORY | DESERIALIZED, 1);
    /// [`MEMORY_ONLY`](Self::MEMORY_ONLY) on two nodes.
    pub const MEMORY_ONLY_2: Self = Self::of(MEMORY | DESERIALIZED, 2);
    /// In memory as bytes. Eviction forgets it.
    pub const MEMORY_ONLY_SER: Self = Self::of(MEMORY, 1);
    /// [`MEMORY_ONLY_SER`](Self::MEMORY_ONLY_SER) on two nodes.
    pub const MEMORY_ONLY_SER_2: Self = Self::of(MEMORY, 2);
    /// In memory as a value. Eviction writes it to disk.
    pub const MEMORY_AND_DISK: Self = Self::of(MEMORY | DISK | DESERIALIZED, 1);
    /// [`MEMORY_AND_DISK`](Self::MEMORY_AND_DISK) on two nodes.
    pub const MEMORY_AND_DISK_2: Self = Self::of(MEMORY | DISK | DESERIALIZED, 2);
    /// In memory as bytes. Eviction writes it to disk.
    pub const MEMORY_AND_DISK_SER: Self = Self::of(MEMORY | DISK, 1);
    /// [`MEMORY_AND_DISK_SER`](Self::MEMORY_AND_DISK_SER) on two nodes.
    pub const MEMORY_AND_DISK_SER_2: Self = Self::of(MEMORY | DISK, 2);
    /// In the off-heap directory, from which it may vanish.
    pub const OFF_HEAP: Self = Self::of(OFF_HEAP, 1);

    const NAMED: [(&str, Self); 6] = [
        ("MEMORY_ONLY", Self::MEMORY_ONLY),
        ("MEMORY_ONLY_SER", Self::MEMORY_ONLY_SER),
        ("MEMORY_AND_DISK", Self::MEMORY_AND_DISK),
        ("MEMORY_AND_DISK_SER", Self::MEMORY_AND_DISK_SER),
        ("DISK_ONLY", Self::DISK_ONLY),
        ("OFF_HEAP", Self::OFF_HEAP),
    ];

    const fn of(flags: u8, replication: u8) -> Self {
        Self { flags, replication }
    }

    /// The same tiers on `replication` nodes, from 1 to 39.
    pub fn with_replication(self, replication: u8) -> Result<Self, LevelError> {
        RawLevel { flags: self.flags.into(), replication: replication.into() }.try_into()
    }

    /// The same tiers on one node, which is what a replica is sent with.
    pub const fn unreplicated(self) -> Self {
        Self::of(self.flags, 1)
    }

    /// This level, with disk allowed too if it allows memory.
    pub(crate) const fn with_spilling(self) -> Self {
        if self.uses_memory() { Self::of(self.flags | DISK, self.replication) } else { self }
    }

    /// Whether the block may be kept on disk.
    pub const fn uses_disk(self) -> bool {
        self.flags & DISK != 0
    }

    /// Whether the block may be kept in memory.
    pub const fn uses_memory(self) -> bool {
        self.flags & MEMORY != 0
    }

    /// Whether the block is kept in the off-heap directory.
    pub const fn uses_off_heap(self) -> bool {
        self.flags & OFF_HEAP != 0
    }

    /// Whether a typed value stays a value in memory, rather than being encoded.
    pub const fn is_deserialized(self) -> bool {
        self.flags & DESERIALIZED != 0
    }

    /// How many nodes should hold the block.
    pub const fn replication(self) -> u8 {
        self.replication
    }
}

impl TryFrom<RawLevel> for StorageLevel {
    type Error = LevelError;

    fn try_from(raw: RawLevel) -> Result<Self, LevelError> {
        // Spark ignores unknown bits, and the deserialized bit means nothing outside memory.
        let flags = raw.flags as u8 & (DISK | MEMORY | OFF_HEAP | DESERIALIZED);
        if flags & (DISK | MEMORY | OFF_HEAP) == 0 {
            return Err(LevelError::NoTier);
        }
        if !(1..40).contains(&raw.replication) {
            return Err(LevelError::Replication(raw.replication));
        }
        let level = Self::of(flags, raw.replication as u8);
        if level.uses_off_heap() && level != Self::OFF_HEAP {
            return Err(LevelError::OffHeapCombined);
        }
        Ok(if level.uses_memory() { level } else { Self { flags: flags & !DESERIALIZED, ..level } })
    }
}

impl From<StorageLevel> for RawLevel {
    fn from(level: StorageLevel) -> Self {
        Self { flags: level.flags.into(), replication: level.replication.into() }
    }
}

impl FromStr for StorageLevel {
    type Err = LevelError;

    fn from_str(text: &str) -> Result<Self, LevelError> {
        let (name, replication) = text
            .rsplit_once('_')
            .and_then(|(name, factor)| Some((name, factor.parse().ok()?)))
            .unwrap_or((text, 1));
        let (_, level) = Self::NAMED
            .into_iter()
            .find(|(known, _)| known.eq_ignore_ascii_case(name))
            .ok_or_else(|| LevelError::UnknownName(text.to_owned()))?;
        RawLevel { replication, ..level.into() }.try_into()
    }
}

impl fmt::Display for StorageLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, _) = Self::NAMED
            .into_iter()
            .find(|(_, level)| level.flags == self.flags)
            .expect("every valid combination of flags has a name");
        match self.replication {
            1 => f.pad(name),
            factor => f.pad(&format!("{name}_{factor}")),
        }
    }
}

impl fmt::Debug for StorageLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for StorageLevel {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for StorageLevel {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn level(flags: i32, replication: i32) -> Result<StorageLevel, LevelError> {
        RawLevel { flags, replication }.try_into()
    }

    #[test]
    fn every_valid_level_has_a_name_that_parses_back() {
        let valid: Vec<_> =
            (0..16).flat_map(|flags| [1, 2, 39].map(|n| level(flags, n))).flatten().collect();
        assert_eq!(valid.len(), 19);
        for level in valid {
            assert_eq!(level.to_string().parse(), Ok(level));
            assert_eq!(serde_json::from_value(serde_json::json!(level)).ok(), Some(level));
        }
    }

    #[test]
    fn flags_are_sparks() {
        assert_eq!(level(12, 2), Ok(StorageLevel::MEMORY_AND_DISK_SER_2));
        assert_eq!(level(5, 1), Ok(StorageLevel::MEMORY_ONLY));
        assert_eq!(level(2, 1), Ok(StorageLevel::OFF_HEAP));
    }

    #[test]
    fn invalid_levels_name_their_fault() {
        assert_eq!(level(1, 1), Err(LevelError::NoTier));
        assert_eq!(level(4, 0), Err(LevelError::Replication(0)));
        assert_eq!(level(4, 40), Err(LevelError::Replication(40)));
        assert_eq!(level(6, 1), Err(LevelError::OffHeapCombined));
        assert_eq!("OFF_HEAP_2".parse::<StorageLevel>(), Err(LevelError::OffHeapCombined));
        let unknown = "RAM".parse::<StorageLevel>().unwrap_err().to_string();
        assert!(unknown.contains("MEMORY_AND_DISK_SER, DISK_ONLY"), "{unknown}");
    }
}
