//! What the index remembers of a block's file. The file itself holds the bare bytes, as in Spark.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use log::warn;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::layout::Root;
use super::space::Space;
use crate::budget::Permit;

/// The bytes under one checksum: few enough to be checked while they are still in the CPU's cache.
pub(in crate::store) const SPAN: usize = 256 << 10;

pub(in crate::store) struct StoredFile {
    pub(super) place: Place,
    pub(super) offset: u64,
    pub(super) checksums: Checksums,
    pub(super) _index: Permit,
}

pub(super) enum Place {
    /// The file named for the block.
    Own {
        generation: u64,
        root: Root,
        space: Space,
    },
    /// A file that has not been given that name yet.
    Aside(Box<Path>),
    Shared(Arc<SharedFile>),
}

/// The length of a run of bytes, and a CRC-32 for each [`SPAN`] of it.
#[derive(Clone, Default)]
pub(super) struct Checksums {
    pub len: u64,
    sums: SmallVec<[u32; 4]>,
}

impl Checksums {
    pub fn extend(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let begun = (self.len % SPAN as u64) as usize;
            let (now, later) = bytes.split_at(bytes.len().min(SPAN - begun));
            let so_far = if begun > 0 { self.sums.pop() } else { None };
            let mut hasher = crc32fast::Hasher::new_with_initial(so_far.unwrap_or(0));
            hasher.update(now);
            self.sums.push(hasher.finalize());
            self.len += now.len() as u64;
            bytes = later;
        }
    }
}

impl StoredFile {
    pub fn len(&self) -> u64 {
        self.checksums.len
    }

    /// Where it starts in its file.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Of the span that starts `position` bytes into the block.
    pub fn checksum_at(&self, position: u64) -> u32 {
        self.checksums.sums[(position / SPAN as u64) as usize]
    }

    /// Reads and checks the whole span that starts `position` bytes into the block.
    pub fn read_span(&self, file: &impl FileExt, position: u64, span: &mut [u8]) -> io::Result<()> {
        file.read_exact_at(span, self.offset + position)?;
        if self.checksums.sums.get((position / SPAN as u64) as usize)
            != Some(&crc32fast::hash(span))
        {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "its file is damaged: the checksum differs",
            ));
        }
        Ok(())
    }
}

/// A file that holds the segments of many blocks. It is deleted when nothing refers to it.
pub(in crate::store) struct SharedFile {
    pub(super) path: PathBuf,
    pub(super) root: Root,
    /// The end of the last segment that was committed.
    pub(super) len: Mutex<u64>,
    pub(super) space: Mutex<Space>,
}

impl SharedFile {
    pub(super) fn new(path: PathBuf, root: Root, space: Space) -> Self {
        Self { path, root, len: Mutex::new(0), space: Mutex::new(space) }
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        remove_file(&self.path);
    }
}

pub(super) fn remove_file(path: &Path) {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            warn!("cannot delete {path:?}: {cause}");
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct SevenBytesAtATime(Vec<u8>);

    impl FileExt for SevenBytesAtATime {
        fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
            io::Read::read(&mut io::Read::take(&self.0[offset as usize..], 7), buffer)
        }

        fn write_at(&self, _: &[u8], _: u64) -> io::Result<usize> {
            Err(io::ErrorKind::Unsupported.into())
        }
    }

    #[test]
    fn short_reads_give_the_whole_span_however_it_was_written() {
        let bytes: Vec<u8> = (0..SPAN + 100).map(|i| (i % 251) as u8).collect();
        let mut checksums = Checksums::default();
        bytes.chunks(1000).for_each(|chunk| checksums.extend(chunk));
        let stored = StoredFile {
            place: Place::Aside(Path::new("").into()),
            offset: 0,
            checksums,
            _index: crate::budget::Account::unlimited().take(0),
        };

        let file = SevenBytesAtATime(bytes);
        let mut read = vec![0; SPAN + 100];
        stored.read_span(&file, 0, &mut read[..SPAN]).unwrap();
        stored.read_span(&file, SPAN as u64, &mut read[SPAN..]).unwrap();
        assert!(read == file.0);
    }
}
