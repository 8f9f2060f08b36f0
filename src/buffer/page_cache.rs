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
