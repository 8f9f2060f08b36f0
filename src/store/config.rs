//! Settings of a node's stores.

use std::path::PathBuf;

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::StoreError;

/// Where a node keeps blocks, and how many. Start from the default and set the fields you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreConfig {
    /// The bytes that blocks may take in memory, bookkeeping included. `None`, the default, means
    /// 0.6 of the memory that the machine or the process's cgroup has.
    pub memory: Option<u64>,
    /// The directories that disk blocks are spread over. The default is the system's temporary one.
    pub local_dirs: Vec<PathBuf>,
    /// The most bytes to keep in them. The default is no limit.
    pub disk_quota: Option<u64>,
    /// The directory for [`OFF_HEAP`](crate::StorageLevel::OFF_HEAP) blocks, on tmpfs or a mounted
    /// Alluxio. The default is none, and then that level is an error.
    pub off_heap_dir: Option<PathBuf>,
    /// Whether map outputs share one file per reducer, rather than having a file each.
    /// The default is no, as in Spark.
    pub consolidate_shuffle_files: bool,
}

impl Default for StoreConfig {
    fn default() -> Self {
        Self {
            memory: None,
            local_dirs: vec![std::env::temp_dir()],
            disk_quota: None,
            off_heap_dir: None,
            consolidate_shuffle_files: false,
        }
    }
}

impl StoreConfig {
    pub(crate) fn memory_budget(&self) -> Result<u64, StoreError> {
        self.memory.or_else(|| Some(available_memory()? / 10 * 6)).ok_or(StoreError::UnknownMemory)
    }
}

fn available_memory() -> Option<u64> {
    let mut system = System::new().ok()?;
    let pid = sysinfo::get_current_pid().ok()?;
    system.refresh_memory();
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        ProcessRefreshKind::nothing().without_tasks(),
    );
    let cgroup = system.process(pid).and_then(|process| process.cgroup_limits());
    Some(cgroup.map_or(system.total_memory(), |limits| limits.total_memory))
        .filter(|&bytes| bytes > 0)
}
