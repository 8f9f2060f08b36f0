//! Giving the allocator's free pages back.
//!
//! glibc has a heap for each thread, and frees only the top of one by itself. So when small blocks
//! are evicted for large ones, their pages stay resident, and the peak would be twice the budget.

/// Keeps the free top of each heap small. Left to itself, glibc raises that to 64 MiB as large
/// buffers are freed, and trimming reaches the top of only one heap.
pub fn limit_free_tops() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code, reason = "it is a C function")]
    // SAFETY: it takes the allocator's own lock, and these values are within their ranges.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 8);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
    }
}

/// Trims the heap if the process is above `expected` bytes, and returns how far it still is.
pub fn trim(expected: u64) -> u64 {
    let excess = || resident_bytes().unwrap_or(0).saturating_sub(expected);
    if excess() == 0 {
        return 0;
    }
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code, reason = "it is a C function")]
    // SAFETY: it has no preconditions, takes the allocator's own locks, and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
    excess()
}

fn resident_bytes() -> Option<u64> {
    let sizes = std::fs::read_to_string("/proc/self/statm").ok()?;
    let pages: u64 = sizes.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}
