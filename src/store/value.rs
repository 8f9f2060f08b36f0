//! Typed values as blocks.

use std::any::{Any, TypeId, type_name};
use std::io;
use std::sync::Arc;

use bytes::Bytes;

use super::StoreError;
use crate::block::BlockId;
use crate::threads::catch_panic;

/// A value that can be a block. At a deserialized level it stays in memory as it is, and is
/// encoded only when it spills, replicates or is fetched.
///
/// ```
/// use std::{io, sync::Arc};
/// use blockwire::{BlockId, BlockManager, BlockValue, Bytes, StorageLevel};
///
/// struct Lines(Vec<String>);
///
/// impl BlockValue for Lines {
///     fn encode(&self) -> io::Result<Bytes> {
///         Ok(self.0.join("\n").into())
///     }
///     fn decode(bytes: Bytes) -> io::Result<Self> {
///         Ok(Self(io::BufRead::lines(&bytes[..]).collect::<io::Result<_>>()?))
///     }
///     fn size_estimate(&self) -> usize {
///         self.0.iter().map(|line| size_of::<String>() + line.capacity()).sum()
///     }
/// }
///
/// let manager = BlockManager::offline(Default::default())?;
/// let (id, lines) = (BlockId::rdd(0, 0), Arc::new(Lines(vec!["to be".into()])));
/// manager.put_value(&id, Arc::clone(&lines), StorageLevel::MEMORY_AND_DISK)?;
/// assert!(Arc::ptr_eq(&manager.get_value::<Lines>(&id)?.unwrap(), &lines));
/// # Ok::<(), blockwire::Error>(())
/// ```
pub trait BlockValue: Any + Send + Sync {
    /// The value as bytes.
    fn encode(&self) -> io::Result<Bytes>;

    /// The value that `bytes` encode.
    fn decode(bytes: Bytes) -> io::Result<Self>
    where
        Self: Sized;

    /// The memory that the value holds, which counts against the budget.
    fn size_estimate(&self) -> usize;
}

/// The type that a block was put as, in the space of one pointer.
#[derive(Clone, Copy)]
pub(crate) struct ValueType(fn() -> (TypeId, &'static str));

impl ValueType {
    pub fn of<T: BlockValue>() -> Self {
        Self(|| (TypeId::of::<T>(), type_name::<T>()))
    }

    pub(super) fn expect<T: BlockValue>(self, id: &BlockId) -> Result<(), StoreError> {
        match self.0() {
            (held, _) if held == TypeId::of::<T>() => Ok(()),
            (_, held) => {
                Err(StoreError::WrongType { id: id.clone(), held, wanted: type_name::<T>() })
            }
        }
    }
}

/// A block in memory.
#[derive(Clone)]
pub(crate) enum Content {
    Bytes(Bytes),
    Value { value: Arc<dyn BlockValue>, size: usize },
}

impl Content {
    pub fn of_value<T: BlockValue>(value: Arc<T>) -> Self {
        Self::Value { size: value.size_estimate(), value }
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Value { size, .. } => *size as u64,
        }
    }

    /// A value may be encoded in the middle of another block's put, which its panic must not undo.
    pub fn into_bytes(self, id: &BlockId) -> Result<Bytes, StoreError> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            Self::Value { value, .. } => catch_panic(move || value.encode())
                .unwrap_or_else(|_| Err(io::Error::other("its encoder panicked")))
                .map_err(|cause| StoreError::Encode { id: id.clone(), cause: cause.into() }),
        }
    }

    pub fn into_value<T: BlockValue>(self, id: &BlockId) -> Result<Arc<T>, StoreError> {
        let wanted = type_name::<T>();
        match self {
            Self::Value { value, .. } => {
                (value as Arc<dyn Any + Send + Sync>).downcast().map_err(|_| {
                    StoreError::WrongType { id: id.clone(), held: "value of another type", wanted }
                })
            }
            Self::Bytes(bytes) => T::decode(bytes).map(Arc::new).map_err(|cause| {
                StoreError::Decode { id: id.clone(), wanted, cause: cause.into() }
            }),
        }
    }
}
