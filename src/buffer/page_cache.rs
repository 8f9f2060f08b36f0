//! Reaching a file only if that needs no wait for the disk. Beyond Linux, there is no way to know.
#![cfg_attr(not(target_os = "linux"), allow(unused_variables))]

use std::fs::File;
use std::path::Path;

pub(crate) fn open_if_cached(path: &Path) -> Option<File> {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
        openat2(CWD, path, OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty(), ResolveFlags::CACHED)
            .ok()
            .map(File::from)
    }
    #[cfg(not(target_os = "linux"))]
    None
}

/// Returns whether it has filled `room`.
pub(crate) fn read_if_cached(file: &File, room: &mut [u8], offset: u64) -> bool {
    #[cfg(target_os = "linux")]
    {
        use rustix::io::{ReadWriteFlags, preadv2};
        preadv2(file, &mut [std::io::IoSliceMut::new(room)], offset, ReadWriteFlags::NOWAIT)
            == Ok(room.len())
    }
    #[cfg(not(target_os = "linux"))]
    false
}

/// False too where the kernel does not say, as before Linux 6.5.
#[cfg(feature = "shuffle-service")]
pub(super) fn is_cached(file: &File, range: &std::ops::Range<u64>) -> bool {
    #[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        const CACHESTAT: libc::c_long = 451;
        let (asked, mut counts) = ([range.start, range.end - range.start], [0_u64; 5]);
        #[allow(unsafe_code, reason = "neither libc nor rustix has this call")]
        // SAFETY: the arrays have the layouts of `cachestat_range` and `cachestat`, and outlive the call.
        let status = unsafe {
            libc::syscall(
                CACHESTAT,
                std::os::fd::AsRawFd::as_raw_fd(file),
                asked.as_ptr(),
                counts.as_mut_ptr(),
                0,
            )
        };
        let page = rustix::param::page_size() as u64;
        // Pages that are still being read count too, and the last is the last to come.
        status == 0
            && counts[0] == range.end.div_ceil(page) - range.start / page
            && read_if_cached(file, &mut [0], range.end - 1)
    }
    #[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
    false
}
