//! What every layer says about a block: its name, its level and where it is.

mod id;
mod level;
mod selector;
mod status;
mod table;

pub use id::{BlockId, BlockKind, EmptyBlockName};
pub use level::{LevelError, RawLevel, StorageLevel};
pub use selector::BlockSelector;
pub use status::BlockStatus;
pub(crate) use table::{BlockTable, SHARDS, shrink_if_sparse};
