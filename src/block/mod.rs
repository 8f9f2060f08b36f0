//! What every layer says about a block: its name, its level and where it is.

mod id;
mod level;
mod map_status;
mod outline;
mod selector;
mod status;
mod table;

pub(crate) use id::spark_placement;
pub use id::{BlockId, BlockKind, EmptyBlockName};
pub use level::{LevelError, RawLevel, StorageLevel};
pub use map_status::MapStatus;
pub(crate) use outline::{MOST_REDUCERS, Outline, Verdict};
pub use selector::BlockSelector;
pub use status::BlockStatus;
pub(crate) use table::{BlockTable, SHARDS, shrink_if_sparse};
