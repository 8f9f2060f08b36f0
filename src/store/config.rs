//! Settings of a node's stores.

use std::path::PathBuf;

use super::StoreError;
use super::machine::usable_memory;
use crate::budget::Budget;

/// Where a node keeps blocks, and how many. Start from the default and set the fields you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreConfig {
    /// The bytes that blocks may take in memory, bookkeeping included. Whatever its peers do, the
    /// node stays within 1.25 times this and 64 MiB. `None`, the default, means 0.6 of the memory
    /// that the machine or the process's cgroup has, or less where that bound would not fit.
    pub memory: Option<u64>,
    /// The directories that disk blocks are spread over. The default is the system's temporary one.
    pub local_dirs: Vec<PathBuf>,
    /// The most space for their files to take, in whole blocks of the file system. The default is no limit.
    pub disk_quota: Option<u64>,
    /// The directory for [`OFF_HEAP`](crate::StorageLevel::OFF_HEAP) blocks, on tmpfs or a mounted
    /// Alluxio. The default is none, and then that level is an error.
    pub off_heap_dir: Option<PathBuf>,
    /// Whether map outputs share one file per reducer, rather than having a file each.
    /// The default is no, as in Spark.
    pub consolidate_shuffle_files: bool,
    /// Called after many small blocks have left memory, since an allocator may keep their pages.
    /// It is given the resident size that the node accounts for, and may trim the heap. What it
    /// returns counts as taken from `memory`: return how far the process is still above that size,
    /// or 0 if it holds more than the node. The default is none, since the heap is the program's.
    pub trim_heap: Option<fn(u64) -> u64>,
}

impl Default for StoreConfig {
    fn default() -> Self {
        Self {
            memory: None,
            local_dirs: vec![std::env::temp_dir()],
            disk_quota: None,
            off_heap_dir: None,
            consolidate_shuffle_files: false,
            trim_heap: None,
        }
    }
}

impl StoreConfig {
    /// The budget for blocks, and what it leaves for files that are in memory.
    pub(super) fn memory_for_blocks_and_tmpfs(&self) -> Result<(usize, usize), StoreError> {
        let usable = usable_memory();
        let blocks = self.memory.or(usable.map(default_memory)).ok_or(StoreError::UnknownMemory)?;
        let tmpfs = usable.map_or(u64::MAX, |usable| {
            (usable / 20 * 19).saturating_sub(Budget::bound(blocks)).max(usable / 16)
        });
        let size = |bytes: u64| bytes.try_into().unwrap_or(usize::MAX);
        Ok((size(blocks), size(tmpfs)))
    }
}

/// A tenth is left for the kernel's socket buffers and dirty pages, which a cgroup counts too.
fn default_memory(usable: u64) -> u64 {
    (usable / 10 * 6).min(Budget::blocks_within(usable / 10 * 9))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_six_tenths_unless_its_bound_would_exceed_a_small_container() {
        assert_eq!(default_memory(1000 << 20), 600 << 20);
        for usable in [80, 128, 256, 400, 512, 1 << 20].map(|mebibytes| mebibytes << 20) {
            assert!(default_memory(usable) > 0 && Budget::bound(default_memory(usable)) < usable);
        }
    }
}
