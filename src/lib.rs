//! The block layer of a compute engine.

mod block;
mod text;
pub mod wire;

pub use block::{
    BlockId, BlockKind, BlockSelector, BlockStatus, EmptyBlockName, LevelError, RawLevel,
    StorageLevel,
};
pub use bytes::Bytes;
pub use text::printable;
pub use wire::Dialect;
pub use wire::sasl::{Secret, SecretError};
