//! The space that files really take.

use std::io;
use std::path::Path;

use crate::budget::{Account, Permit};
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

/// One file's share of the quota, and of the memory if it is on tmpfs.
pub(super) struct Space {
    quota: Permit,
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

    pub fn empty_space(self, quota: &Account, memory: &Account) -> Space {
        let memory = self.is_in_memory.then(|| memory.take(0));
        Space { quota: quota.take(0), memory, block_size: self.block_size }
    }
}

impl Space {
    /// Counts the file at `path` as `len` bytes long.
    pub fn resize(&mut self, len: u64, path: &Path) -> Result<(), StoreError> {
        let bytes = (len.next_multiple_of(self.block_size.into()) + FILE_OVERHEAD) as usize;
        let limit = |permit: &Permit| permit.account().limit() as u64;
        if !self.quota.try_resize(bytes) {
            return Err(StoreError::QuotaExceeded { quota: limit(&self.quota) });
        }
        if let Some(memory) = &mut self.memory
            && !memory.try_resize(bytes)
        {
            return Err(StoreError::TmpfsFull { path: path.into(), limit: limit(memory) });
        }
        Ok(())
    }
}
