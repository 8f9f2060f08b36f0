//! Block names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use smol_str::{SmolStr, SmolStrBuilder, format_smolstr};

use crate::printable;

/// The name of a block: one of Spark's forms, or any other non-empty text.
///
/// Two ids are equal when their names are. `Display` escapes control characters, and
/// [`name`](Self::name) gives the exact text.
///
/// ```
/// use blockwire::{BlockId, BlockKind};
///
/// let id: BlockId = "rdd_4_2".parse()?;
/// assert_eq!(id, BlockId::rdd(4, 2));
/// assert_eq!(BlockId::new("tables/users")?.kind(), BlockKind::Custom);
/// # Ok::<(), blockwire::EmptyBlockName>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BlockId(SmolStr);

/// The form of a [`BlockId`], with its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's pattern names its fields")]
pub enum BlockKind<'a> {
    /// `rdd_RDD_PARTITION`
    Rdd { rdd: u32, partition: u32 },
    /// `shuffle_SHUFFLE_MAP_REDUCE`
    Shuffle { shuffle: u32, map: u32, reduce: u32 },
    /// `shuffle_SHUFFLE_MAP_REDUCE.data`
    ShuffleData { shuffle: u32, map: u32, reduce: u32 },
    /// `shuffle_SHUFFLE_MAP_REDUCE.index`
    ShuffleIndex { shuffle: u32, map: u32, reduce: u32 },
    /// `shuffle_SHUFFLE_MAP_all`, which is blockwire's name for a whole map output.
    MapOutput { shuffle: u32, map: u32 },
    /// `broadcast_BROADCAST` or `broadcast_BROADCAST_FIELD`
    Broadcast { broadcast: u64, field: Option<&'a str> },
    /// `taskresult_TASK`
    TaskResult { task: u64 },
    /// `input-STREAM-UNIQUE`
    Stream { stream: u32, unique: u64 },
    /// `test_ANYTHING`
    Test(&'a str),
    /// An engine's own name. It works between blockwire nodes, and Spark rejects it.
    Custom,
}

/// The one name that no block may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a block name cannot be empty")]
pub struct EmptyBlockName;

impl BlockId {
    /// The block called `name`.
    pub fn new(name: impl AsRef<str>) -> Result<Self, EmptyBlockName> {
        Self::from_name(name.as_ref().into())
    }

    pub(crate) fn from_name(name: SmolStr) -> Result<Self, EmptyBlockName> {
        if name.is_empty() { Err(EmptyBlockName) } else { Ok(Self(name)) }
    }

    /// One partition of a cached data set.
    pub fn rdd(rdd: u32, partition: u32) -> Self {
        Self(format_smolstr!("rdd_{rdd}_{partition}"))
    }

    /// What one map task wrote for one reducer.
    pub fn shuffle(shuffle: u32, map: u32, reduce: u32) -> Self {
        Self(format_smolstr!("shuffle_{shuffle}_{map}_{reduce}"))
    }

    /// All that one map task wrote, with its index. Removing it removes each reducer's block.
    pub fn map_output(shuffle: u32, map: u32) -> Self {
        Self(format_smolstr!("shuffle_{shuffle}_{map}_all"))
    }

    /// A name that only the attempt with this digest answers to.
    pub(crate) fn of_attempt(shuffle: u32, map: u32, reduce: u32, digest: u64) -> Self {
        Self(format_smolstr!("shuffle_{shuffle}_{map}_{reduce}@{digest}"))
    }

    /// The map output that would have this block, its reducer, and the digest if it names one.
    pub(crate) fn in_output(&self) -> Option<(Self, u32, Option<u64>)> {
        let parts = self.name().strip_prefix("shuffle_")?;
        let (parts, digest) = parts
            .split_once('@')
            .map_or(Some((parts, None)), |(parts, digest)| Some((parts, Some(number(digest)?))))?;
        let BlockKind::Shuffle { reduce, .. } = shuffle_form(parts)? else { return None };
        let mut name = SmolStrBuilder::new();
        name.push_str(&self.name()[.."shuffle_".len() + parts.rfind('_')?]);
        name.push_str("_all");
        Some((Self(name.finish()), reduce, digest))
    }

    pub(crate) fn is_map_output(&self) -> bool {
        self.name().ends_with("_all") && matches!(self.kind(), BlockKind::MapOutput { .. })
    }

    /// The names of the first `reducers` blocks, if this is a map output.
    pub(crate) fn blocks_of_output(&self, reducers: u32) -> impl Iterator<Item = Self> + use<> {
        let parts = if let BlockKind::MapOutput { shuffle, map } = self.kind() {
            Some((shuffle, map))
        } else {
            None
        };
        parts.into_iter().flat_map(move |(shuffle, map)| {
            (0..reducers).map(move |reduce| Self::shuffle(shuffle, map, reduce))
        })
    }

    /// A broadcast value.
    pub fn broadcast(broadcast: u64) -> Self {
        Self(format_smolstr!("broadcast_{broadcast}"))
    }

    /// One piece of a broadcast value that was split up.
    pub fn broadcast_piece(broadcast: u64, piece: u32) -> Self {
        Self(format_smolstr!("broadcast_{broadcast}_piece{piece}"))
    }

    /// The result of a task.
    pub fn task_result(task: u64) -> Self {
        Self(format_smolstr!("taskresult_{task}"))
    }

    /// One batch of an input stream.
    pub fn stream(stream: u32, unique: u64) -> Self {
        Self(format_smolstr!("input-{stream}-{unique}"))
    }

    /// The exact name.
    pub fn name(&self) -> &str {
        &self.0
    }

    /// Which of Spark's forms the name has.
    pub fn kind(&self) -> BlockKind<'_> {
        spark_form(self.name()).unwrap_or(BlockKind::Custom)
    }

    /// The data set that this block is a partition of.
    pub fn rdd_id(&self) -> Option<u32> {
        // Eviction asks this of every block, so other forms are not parsed.
        match rdd_form(self.name().strip_prefix("rdd_")?)? {
            BlockKind::Rdd { rdd, .. } => Some(rdd),
            _ => None,
        }
    }

    /// The shuffle that this block belongs to.
    pub fn shuffle_id(&self) -> Option<u32> {
        match self.kind() {
            BlockKind::Shuffle { shuffle, .. }
            | BlockKind::MapOutput { shuffle, .. }
            | BlockKind::ShuffleData { shuffle, .. }
            | BlockKind::ShuffleIndex { shuffle, .. } => Some(shuffle),
            _ => None,
        }
    }
}

/// The directory and the subdirectory in which Spark keeps a file, from the absolute value of Java's string hash.
pub(crate) fn spark_placement(
    name: &str,
    directories: usize,
    subdirectories: usize,
) -> (usize, usize) {
    let hash = name
        .encode_utf16()
        .fold(0_i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    let hash = hash.checked_abs().unwrap_or(0) as usize;
    (hash % directories, hash / directories % subdirectories)
}

fn spark_form(name: &str) -> Option<BlockKind<'_>> {
    if let Some(rest) = name.strip_prefix("input-") {
        let (stream, unique) = rest.split_once('-')?;
        return Some(BlockKind::Stream { stream: number(stream)?, unique: number(unique)? });
    }
    match name.split_once('_')? {
        ("rdd", rest) => rdd_form(rest),
        ("shuffle", rest) => shuffle_form(rest),
        ("broadcast", rest) => {
            let (id, field) = rest.split_once('_').map_or((rest, None), |(id, f)| (id, Some(f)));
            Some(BlockKind::Broadcast { broadcast: number(id)?, field })
        }
        ("taskresult", task) => Some(BlockKind::TaskResult { task: number(task)? }),
        ("test", rest) => Some(BlockKind::Test(rest)),
        _ => None,
    }
}

fn rdd_form(parts: &str) -> Option<BlockKind<'static>> {
    let (rdd, partition) = parts.split_once('_')?;
    Some(BlockKind::Rdd { rdd: number(rdd)?, partition: number(partition)? })
}

fn shuffle_form(parts: &str) -> Option<BlockKind<'static>> {
    let (shuffle, rest) = parts.split_once('_')?;
    let (map, rest) = rest.split_once('_')?;
    let (reduce, ending) = rest.split_at(rest.find('.').unwrap_or(rest.len()));
    let shuffle = number(shuffle)?;
    let map = number(map)?;
    if rest == "all" {
        return Some(BlockKind::MapOutput { shuffle, map });
    }
    let reduce = number(reduce)?;
    match ending {
        "" => Some(BlockKind::Shuffle { shuffle, map, reduce }),
        ".data" => Some(BlockKind::ShuffleData { shuffle, map, reduce }),
        ".index" => Some(BlockKind::ShuffleIndex { shuffle, map, reduce }),
        _ => None,
    }
}

/// Only the spelling that Spark writes counts, so that equal parts mean equal names.
fn number<T: FromStr>(digits: &str) -> Option<T> {
    let canonical = digits == "0" || digits.starts_with(|c| matches!(c, '1'..='9'));
    digits.parse().ok().filter(|_| canonical)
}

impl FromStr for BlockId {
    type Err = EmptyBlockName;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::new(name)
    }
}

impl TryFrom<&str> for BlockId {
    type Error = EmptyBlockName;

    fn try_from(name: &str) -> Result<Self, EmptyBlockName> {
        Self::new(name)
    }
}

impl fmt::Display for BlockId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format_smolstr!("{}", printable(self.name())))
    }
}

impl fmt::Debug for BlockId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name().fmt(f)
    }
}

impl Serialize for BlockId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for BlockId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::BlockKind::*;
    use super::*;

    #[test]
    fn every_spark_form_is_parsed() {
        for (name, kind) in [
            ("rdd_12_0", Rdd { rdd: 12, partition: 0 }),
            ("shuffle_1_2_3", Shuffle { shuffle: 1, map: 2, reduce: 3 }),
            ("shuffle_1_2_0.data", ShuffleData { shuffle: 1, map: 2, reduce: 0 }),
            ("shuffle_1_2_0.index", ShuffleIndex { shuffle: 1, map: 2, reduce: 0 }),
            ("broadcast_5", Broadcast { broadcast: 5, field: None }),
            ("broadcast_5_piece0", Broadcast { broadcast: 5, field: Some("piece0") }),
            ("taskresult_9000000000", TaskResult { task: 9_000_000_000 }),
            ("input-0-1400000000000", Stream { stream: 0, unique: 1_400_000_000_000 }),
            ("test_a/b_c", Test("a/b_c")),
        ] {
            assert_eq!(BlockId::new(name).unwrap().kind(), kind, "{name}");
        }
    }

    #[test]
    fn near_misses_are_an_engines_own_names() {
        for name in [
            "rdd_1",
            "rdd_01_2",
            "rdd_+1_2",
            "rdd_1_2_3",
            "rdd_4294967296_0",
            "shuffle_1_2_3.x",
            "x",
        ] {
            let id = BlockId::new(name).unwrap();
            assert_eq!((id.kind(), id.name()), (Custom, name));
        }
        assert_eq!(BlockId::new(""), Err(EmptyBlockName));
    }

    #[test]
    fn constructors_spell_names_as_spark_does() {
        assert_eq!(BlockId::shuffle(1, 2, 3).name(), "shuffle_1_2_3");
        assert_eq!(BlockId::broadcast_piece(5, 0).name(), "broadcast_5_piece0");
        assert_eq!(BlockId::task_result(7).name(), "taskresult_7");
        assert_eq!(BlockId::stream(0, 14).name(), "input-0-14");
    }
}
