//! What can go wrong in a node's own stores.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::block::BlockId;

/// Why a block could not be stored or read locally. Other blocks are not affected.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum StoreError {
    /// The level allows only memory, and the block is larger than the budget.
    #[error(
        "block {id} of {size} bytes, with its bookkeeping, does not fit in {budget} bytes of memory: use a level that allows disk"
    )]
    #[non_exhaustive]
    TooLarge { id: BlockId, size: u64, budget: u64 },
    /// The level allows only memory, which is taken by the block's own data set.
    #[error(
        "block {id} does not fit in memory without evicting blocks of its own RDD: use a level that allows disk"
    )]
    #[non_exhaustive]
    NoRoom { id: BlockId },
    /// The file system has no space left.
    #[error("the disk is full: cannot write {path:?}")]
    #[non_exhaustive]
    DiskFull { path: PathBuf },
    /// Writing more would pass [`disk_quota`](super::StoreConfig::disk_quota).
    #[error("the disk quota of {quota} bytes is used up")]
    #[non_exhaustive]
    QuotaExceeded { quota: u64 },
    /// None of the directories for a tier can be used. This names the last one tried.
    #[error("cannot keep blocks in {path:?}: {cause}")]
    #[non_exhaustive]
    UnusableRoot { path: PathBuf, cause: Arc<io::Error> },
    /// No budget was set, and the system does not say how much memory it has.
    #[error("cannot tell how much memory this machine has: set a memory budget")]
    UnknownMemory,
    /// The level is off-heap, and there is no [`off_heap_dir`](super::StoreConfig::off_heap_dir).
    #[error(
        "the level OFF_HEAP needs a directory, and this node has none: set off_heap_dir, or --off-heap-dir"
    )]
    NoOffHeapDir,
    /// The block's file is missing or damaged. The block is forgotten, and can be put again.
    #[error("block {id} was lost: {cause}")]
    #[non_exhaustive]
    Lost { id: BlockId, cause: Arc<io::Error> },
    /// Any other failure of the file system. No block is forgotten.
    #[error("cannot use {path:?}: {cause}")]
    #[non_exhaustive]
    Io { path: PathBuf, cause: Arc<io::Error> },
    /// The block was put as a value of another type.
    #[error("block {id} holds a {held}, not a {wanted}")]
    #[non_exhaustive]
    WrongType { id: BlockId, held: &'static str, wanted: &'static str },
    /// The value's own [`encode`](super::BlockValue::encode) failed, or the stream being put did.
    #[error("cannot get the bytes of block {id}: {cause}")]
    #[non_exhaustive]
    Encode { id: BlockId, cause: Arc<io::Error> },
    /// The value's own [`decode`](super::BlockValue::decode) failed.
    #[error("cannot decode block {id} as a {wanted}: {cause}")]
    #[non_exhaustive]
    Decode { id: BlockId, wanted: &'static str, cause: Arc<io::Error> },
    /// A shuffle write named a reducer that the writer was not made for.
    #[error("there is no reducer {reducer} among {reducers}")]
    #[non_exhaustive]
    NoSuchReducer { reducer: u32, reducers: usize },
    /// The block manager has shut down, and its files are gone.
    #[error("the block manager has shut down")]
    Closed,
}

impl StoreError {
    pub(super) fn from_io(path: &Path, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Self::DiskFull { path: path.into() }
            }
            _ => Self::Io { path: path.into(), cause: cause.into() },
        }
    }
}

impl From<StoreError> for io::Error {
    fn from(error: StoreError) -> Self {
        Self::other(error)
    }
}
