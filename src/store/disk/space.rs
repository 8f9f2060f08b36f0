//! The space that files really take.

use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use crate::budget::{Account, Budget, Permit};
use crate::store::StoreError;

/// An inode, and an entry in a directory.
const FILE_OVERHEAD: u64 = 256;

/// What the file system under one directory charges for a file.
#[derive(Clone, Copy)]
pub(super) struct FileSystem {
    /// Files take whole blocks of this size.
    block_size: u32,
    is_in_memory: bool,
}

/// The space that one tier's files may take.
pub(super) struct Quota {
    files: Account,
    /// The part of `files` that has been deleted, and stays taken until its readers are done.
    deleted: Account,
    /// The memory that files on tmpfs may take, in any tier.
    tmpfs: Account,
    budget: Arc<Budget>,
}

/// One file's share of the quota, and of the memory if it is on tmpfs.
pub(super) struct Space {
    quota: Permit,
    deleted: OnceLock<Box<Permit>>,
    memory: Option<Permit>,
    block_size: u32,
}

impl FileSystem {
    pub fn of(directory: &Path) -> io::Result<Self> {
        // NFS gives the size of its transfers here, which no file is rounded to.
        let block_size = match rustix::fs::statvfs(directory)?.f_frsize {
            size @ 512..=0x1_0000 => size as u32,
            _ => 4096,
        };
        #[cfg(target_os = "linux")]
        let is_in_memory = {
            const TMPFS_AND_RAMFS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
            TMPFS_AND_RAMFS.contains(&(rustix::fs::statfs(directory)?.f_type as u32))
        };
        #[cfg(not(target_os = "linux"))]
        let is_in_memory = false;
        Ok(Self { block_size, is_in_memory })
    }
}

impl Quota {
    pub fn new(limit: Option<u64>, tmpfs: &Account, budget: &Arc<Budget>) -> Self {
        let files =
            Account::new(limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX));
        Self {
            files,
            deleted: Account::unlimited(),
            tmpfs: tmpfs.clone(),
            budget: Arc::clone(budget),
        }
    }

    pub fn empty_space(&self, FileSystem { block_size, is_in_memory }: FileSystem) -> Space {
        let memory = is_in_memory.then(|| self.tmpfs.take(0));
        Space { quota: self.files.take(0), deleted: OnceLock::new(), memory, block_size }
    }

    pub fn limit_and_use(&self) -> (Option<u64>, u64) {
        (
            (self.files.limit() < usize::MAX).then_some(self.files.limit() as u64),
            self.files.used() as u64,
        )
    }

    pub fn note_deleted(&self, space: &Space) {
        space.deleted.get_or_init(|| Box::new(self.deleted.take(space.quota.bytes())));
    }

    /// Counts the file at `path` as `len` bytes long.
    pub fn resize(&self, space: &mut Space, len: u64, path: &Path) -> Result<(), StoreError> {
        let bytes = (len.next_multiple_of(space.block_size.into()) + FILE_OVERHEAD) as usize;
        let limit = |permit: &Permit| permit.account().limit() as u64;
        if !space.quota.try_resize(bytes) {
            let quota = limit(&space.quota);
            if bytes - space.quota.bytes() > self.files.room() + self.deleted.used() {
                return Err(StoreError::QuotaExceeded { quota });
            }
            self.budget.note_shortage();
            return Err(StoreError::QuotaBusy { quota });
        }
        if let Some(memory) = &mut space.memory
            && !memory.try_resize(bytes)
        {
            return Err(StoreError::TmpfsFull { path: path.into(), limit: limit(memory) });
        }
        Ok(())
    }
}
