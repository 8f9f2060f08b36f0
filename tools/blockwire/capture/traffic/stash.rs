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

/// One body.
pub enum Kept {
    Memory(Budgeted),
    /// A failure to keep it shows when it is read.
    Disk(io::Result<BufWriter<File>>),
}

/// Bytes whose capacity counts against the memory budget until they are dropped.
pub struct Budgeted {
    bytes: Vec<u8>,
    in_memory: Arc<AtomicUsize>,
}

impl Stash {
    /// Keeps the bodies for whose first header and receiver `wanted` is true.
    pub fn new(wanted: impl Fn(&ChunkHeader, SocketAddr) -> bool + 'static) -> Self {
        Self { wanted: Box::new(wanted), in_memory: Arc::default() }
    }

    pub fn nothing() -> Self {
        Self::new(|_, _| false)
    }

    pub(super) fn open(&self, header: &ChunkHeader, receiver: SocketAddr) -> Option<Box<Kept>> {
        (self.wanted)(header, receiver).then(|| Box::new(self.room_for(header.total_size)))
    }

    fn room_for(&self, size: usize) -> Kept {
        if size > ALWAYS_IN_MEMORY && self.in_memory.load(Relaxed) + size > MEMORY_BUDGET {
            return Kept::Disk(tempfile::tempfile().map(BufWriter::new).map_err(explain));
        }
        let bytes = Vec::with_capacity(size);
        self.in_memory.fetch_add(bytes.capacity(), Relaxed);
        Kept::Memory(Budgeted { bytes, in_memory: self.in_memory.clone() })
    }
}

impl Kept {
    pub(super) fn append(&mut self, data: &[u8]) {
        match self {
            Self::Memory(kept) => kept.bytes.extend_from_slice(data),
            Self::Disk(file) => {
                if let Ok(Err(error)) = file.as_mut().map(|file| file.write_all(data)) {
                    *file = Err(explain(error));
                }
            }
        }
    }

    /// Writes out the bytes at `range` of the body.
    pub fn copy_to(&mut self, range: Range<usize>, out: &mut impl Write) -> io::Result<()> {
        match self {
            Self::Memory(kept) => out.write_all(&kept.bytes[range]),
            Self::Disk(file) => {
                io::copy(&mut seek(file, range.start)?.take(range.len() as u64), out).map(drop)
            }
        }
    }

    pub fn overwrite(&mut self, offset: usize, data: &[u8]) -> io::Result<()> {
        match self {
            Self::Memory(kept) => (&mut kept.bytes[offset..]).write_all(data),
            Self::Disk(file) => seek(file, offset)?.write_all(data),
        }
    }
}

fn seek(file: &mut io::Result<BufWriter<File>>, offset: usize) -> io::Result<&File> {
    let file = file.as_mut().map_err(|error| io::Error::other(error.to_string()))?;
    file.seek(SeekFrom::Start(offset as u64))?;
    Ok(file.get_ref())
}

fn explain(error: io::Error) -> io::Error {
    io::Error::other(format!("cannot keep a message in a temporary file: {error}"))
}

impl AsRef<[u8]> for Budgeted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Budgeted {
    fn drop(&mut self) {
        self.in_memory.fetch_sub(self.bytes.capacity(), Relaxed);
    }
}
