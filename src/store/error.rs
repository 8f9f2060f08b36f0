//! What can go wrong in a node's own stores.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{error, fmt, io};

use crate::block::{BlockId, MOST_REDUCERS, MapStatus};

/// Why a block could not be stored or read locally. Other blocks are not affected.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum StoreError {
    /// The level allows only memory, and the block is larger than the budget.
    #[non_exhaustive]
    TooLarge { id: BlockId, size: u64, budget: u64 },
    /// The level allows only memory, which is taken by the block's own data set.
    #[non_exhaustive]
    NoRoom { id: BlockId },
    /// The level allows only memory, which other puts or peers that are reading hold for now.
    #[non_exhaustive]
    Busy { id: BlockId },
    /// So many blocks are in files that their index takes too much of the memory budget.
    #[non_exhaustive]
    IndexFull { budget: u64 },
    /// The directory is on tmpfs, and its files have taken what memory the budget leaves.
    #[non_exhaustive]
    TmpfsFull { path: PathBuf, limit: u64 },
    /// The file system has no space left.
    #[non_exhaustive]
    DiskFull { path: PathBuf },
    /// The file system has space, and no inode left for another file.
    #[non_exhaustive]
    NoInodes { path: PathBuf },
    /// Writing more would pass [`disk_quota`](super::StoreConfig::disk_quota).
    #[non_exhaustive]
    QuotaExceeded { quota: u64 },
    /// Removed blocks that are still being read take the rest of the quota for now.
    #[non_exhaustive]
    QuotaBusy { quota: u64 },
    /// None of the directories for a tier can be used. This names the last one tried.
    #[non_exhaustive]
    UnusableRoot { path: PathBuf, cause: Arc<io::Error> },
    /// No budget was set, and the system does not say how much memory it has.
    UnknownMemory,
    /// The level is off-heap, and there is no [`off_heap_dir`](super::StoreConfig::off_heap_dir).
    NoOffHeapDir,
    /// The block's file is missing or damaged. The block is forgotten, and can be put again.
    #[non_exhaustive]
    Lost { id: BlockId, cause: Arc<io::Error> },
    /// Any other failure of the file system. No block is forgotten.
    #[non_exhaustive]
    Io { path: PathBuf, cause: Arc<io::Error> },
    /// The block was put as a value of another type.
    #[non_exhaustive]
    WrongType { id: BlockId, held: &'static str, wanted: &'static str },
    /// The value's own [`encode`](super::BlockValue::encode) failed, or the stream being put did.
    #[non_exhaustive]
    Encode { id: BlockId, cause: Arc<io::Error> },
    /// The value's own [`decode`](super::BlockValue::decode) failed.
    #[non_exhaustive]
    Decode { id: BlockId, wanted: &'static str, cause: Arc<io::Error> },
    /// A shuffle write named a reducer that the writer was not made for.
    #[non_exhaustive]
    NoSuchReducer { reducer: u32, reducers: usize },
    /// A map output may have 1,048,576 reducers.
    #[non_exhaustive]
    TooManyReducers { reducers: u32 },
    /// Another attempt of the map task has committed first, with other bytes. Give reducers its status.
    #[non_exhaustive]
    OtherAttempt { winner: MapStatus },
    /// The map output was removed after its writer had begun, usually with its shuffle.
    #[non_exhaustive]
    ShuffleRemoved { id: BlockId },
    /// The node is handing its blocks over, and takes no new one.
    Leaving,
    /// Another node has sent a copy of a block that was removed from the cluster.
    RemovedCopy,
    /// The block manager has shut down, and its files are gone.
    Closed,
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooLarge { id, size, budget } => write!(
                f,
                "block {id} of {size} bytes, with its bookkeeping, does not fit in {budget} bytes of memory: use a level that allows disk"
            ),
            Self::NoRoom { id } => write!(
                f,
                "block {id} does not fit in memory without evicting blocks of its own RDD: use a level that allows disk"
            ),
            Self::Busy { id } => {
                write!(f, "block {id} cannot have memory for now, since other transfers hold it")
            }
            Self::IndexFull { budget } => write!(
                f,
                "the index of blocks in files takes too much of the {budget} bytes of memory for this: remove blocks, or raise the budget"
            ),
            Self::TmpfsFull { path, limit } => write!(
                f,
                "{path:?} is in memory, where files may take {limit} bytes: use a directory on a disk, or lower the memory budget"
            ),
            Self::DiskFull { path } => write!(f, "the disk is full: cannot write {path:?}"),
            Self::NoInodes { path } => {
                write!(f, "the file system has no inode left: cannot make {path:?}")
            }
            Self::Leaving => write!(f, "this node is leaving its cluster, and takes no new block"),
            Self::RemovedCopy => write!(f, "this is a copy of a block that has been removed"),
            Self::QuotaExceeded { quota } => {
                write!(f, "the disk quota of {quota} bytes is used up")
            }
            Self::QuotaBusy { quota } => write!(
                f,
                "removed blocks that are still being read take the rest of the disk quota of {quota} bytes"
            ),
            Self::UnusableRoot { path, cause } => {
                write!(f, "cannot keep blocks in {path:?}: {cause}")
            }
            Self::UnknownMemory => {
                write!(f, "cannot tell how much memory this machine has: set a memory budget")
            }
            Self::NoOffHeapDir => write!(
                f,
                "the level OFF_HEAP needs a directory, and this node has none: set off_heap_dir, or --off-heap-dir"
            ),
            Self::Lost { id, cause } => write!(f, "block {id} was lost: {cause}"),
            Self::Io { path, cause } => write!(f, "cannot use {path:?}: {cause}"),
            Self::WrongType { id, held, wanted } => {
                write!(f, "block {id} holds a {held}, not a {wanted}")
            }
            Self::Encode { id, cause } => write!(f, "cannot get the bytes of block {id}: {cause}"),
            Self::Decode { id, wanted, cause } => {
                write!(f, "cannot decode block {id} as a {wanted}: {cause}")
            }
            Self::NoSuchReducer { reducer, reducers } => {
                write!(f, "there is no reducer {reducer} among {reducers}")
            }
            Self::TooManyReducers { reducers } => {
                write!(f, "{reducers} reducers are over the limit of {MOST_REDUCERS}")
            }
            Self::OtherAttempt { winner } => {
                let place = winner.node.map(|node| format!(" at {node}")).unwrap_or_default();
                write!(
                    f,
                    "another attempt has committed {} first{place}, with other bytes",
                    winner.id()
                )
            }
            Self::ShuffleRemoved { id } => write!(f, "{id} was removed while it was being written"),
            Self::Closed => write!(f, "the block manager has shut down"),
        }
    }
}

// A derived source would be the `Arc`, which callers could not downcast.
impl error::Error for StoreError {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        match self {
            Self::UnusableRoot { cause, .. }
            | Self::Lost { cause, .. }
            | Self::Io { cause, .. }
            | Self::Encode { cause, .. }
            | Self::Decode { cause, .. } => Some(&**cause),
            _ => None,
        }
    }
}

impl StoreError {
    pub(super) fn from_io(path: &Path, cause: io::Error) -> Self {
        let has_no_inodes = || {
            let found = path.ancestors().find_map(|directory| rustix::fs::statvfs(directory).ok());
            found.is_some_and(|found| found.f_files > 0 && found.f_favail == 0)
        };
        match cause.kind() {
            io::ErrorKind::StorageFull if has_no_inodes() => Self::NoInodes { path: path.into() },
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
