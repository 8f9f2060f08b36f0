//! Keeping the exact bytes of some bodies: in memory up to a budget, and past it on disk.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use blockwire::wire::ChunkHeader;

const MEMORY_BUDGET: usize = 48 << 20;
/// A body this short is never worth a file.
const ALWAYS_IN_MEMORY: usize = 16 << 10;

type Wish = dyn Fn(&ChunkHeader, SocketAddr) -> bool;

pub struct Stash {
    wanted: Box<Wish>,
    in_memory: Arc<AtomicUsize>,
}

/// One body. A failure to keep it shows when it is read.
pub enum Kept {
    Memory(Vec<u8>, #[expect(dead_code, reason = "held for its drop")] Share),
    Disk(BufWriter<File>),
    Failed(io::Error),
}

/// A part of the memory budget, given back on drop.
pub struct Share(usize, Arc<AtomicUsize>);

impl Stash {
    /// Keeps the bodies for whose first header and receiver `wanted` is true.
    pub fn new(wanted: impl Fn(&ChunkHeader, SocketAddr) -> bool + 'static) -> Self {
        Self { wanted: Box::new(wanted), in_memory: Arc::default() }
    }

    pub fn nothing() -> Self {
        Self::new(|_, _| false)
    }

    pub(super) fn open(&self, header: &ChunkHeader, receiver: SocketAddr) -> Option<Box<Kept>> {
        let size = header.total_size;
        (self.wanted)(header, receiver).then(|| {
            Box::new(
                if size <= ALWAYS_IN_MEMORY || self.in_memory.load(Relaxed) + size <= MEMORY_BUDGET
                {
                    self.in_memory.fetch_add(size, Relaxed);
                    Kept::Memory(Vec::with_capacity(size), Share(size, self.in_memory.clone()))
                } else {
                    tempfile::tempfile().map(BufWriter::new).map_or_else(Kept::Failed, Kept::Disk)
                },
            )
        })
    }
}

impl Kept {
    pub(super) fn append(&mut self, data: &[u8]) {
        match self {
            Self::Memory(bytes, _) => bytes.extend_from_slice(data),
            Self::Disk(file) => {
                if let Err(error) = file.write_all(data) {
                    *self = Self::Failed(error);
                }
            }
            Self::Failed(_) => {}
        }
    }

    /// Writes out the bytes at `range` of the body.
    pub fn copy_to(&mut self, range: Range<usize>, out: &mut impl Write) -> io::Result<()> {
        match self {
            Self::Memory(bytes, _) => out.write_all(&bytes[range]),
            Self::Disk(file) => {
                file.seek(SeekFrom::Start(range.start as u64))?;
                io::copy(&mut file.get_ref().take(range.len() as u64), out).map(drop)
            }
            Self::Failed(error) => {
                Err(io::Error::other(format!("cannot keep a message in a temporary file: {error}")))
            }
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0, Relaxed);
    }
}
