//! A stretch of a message: bytes in memory, or pages of a file that the kernel holds for us.

use std::fs::File;
use std::io::PipeReader;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use crate::budget::Permit;

#[derive(Debug)]
pub(crate) enum Part {
    Bytes(Bytes),
    Pages(Pages),
}

/// The next `len` bytes of a pipe. Nothing has read them, so their checksum is the one that was stored.
#[derive(Debug)]
pub(crate) struct Pages {
    pub pipe: Arc<PagePipe>,
    pub len: usize,
    pub checksum: u32,
}

/// This is `sendfile` in two halves. The half that may wait for the disk runs on a disk thread, and
/// the pipe keeps the pages from being evicted until the loop does the other.
#[derive(Debug)]
pub(crate) struct PagePipe {
    reader: PipeReader,
    _place: Permit,
    memory: OnceLock<Permit>,
}

impl Part {
    pub fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Pages(pages) => pages.len,
        }
    }

    /// Has it hold `permit` until it has been written.
    pub fn attach(&mut self, permit: Permit) {
        match self {
            Self::Bytes(bytes) => *bytes = permit.attach_to(std::mem::take(bytes)),
            Self::Pages(pages) => _ = pages.pipe.memory.set(permit),
        }
    }
}

impl PagePipe {
    /// The most that Linux lets any user's pipe hold.
    pub const CAPACITY: usize = 1 << 20;

    /// `None` on any failure, which reading the bytes instead will explain or get round.
    #[cfg(target_os = "linux")]
    pub fn fill(file: &File, mut offset: u64, len: usize, place: Permit) -> Option<Arc<Self>> {
        use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};

        let ((reader, writer), end) = (std::io::pipe().ok()?, offset + len as u64);
        let page = rustix::param::page_size();
        fcntl_setpipe_size(&writer, len + offset as usize % page).ok()?;
        while let left @ 1.. = (end - offset) as usize {
            splice(file, Some(&mut offset), &writer, None, left, SpliceFlags::NONBLOCK)
                .ok()
                .filter(|&count| count > 0)?;
        }
        Some(Arc::new(Self { reader, _place: place, memory: OnceLock::new() }))
    }

    #[cfg(not(target_os = "linux"))]
    pub fn fill(_: &File, _: u64, _: usize, _: Permit) -> Option<Arc<Self>> {
        None
    }
}

impl AsFd for PagePipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}
