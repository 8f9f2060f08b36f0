//! What the index remembers of a block's file. The file itself holds the bare bytes, as in Spark.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use log::warn;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::layout::Root;
use super::map_output::{MapOutput, SPAN};
use super::space::Space;
use crate::budget::Permit;

pub(in crate::store) struct StoredFile {
    pub(super) place: Place,
    pub(super) checksums: Checksums,
    pub(super) output: Option<Box<MapOutput>>,
    pub(super) _index: Permit,
}

/// All of a stored file's bytes, or one reducer's in a map output.
#[derive(Clone)]
pub(in crate::store) struct Extent {
    pub reducer: Option<u32>,
    pub range: Range<u64>,
}

pub(super) enum Place {
    /// The file named for the block.
    Own { generation: u64, root: Root, space: Space },
    /// A file that has not been given that name yet.
    Aside(Box<Path>),
    /// A map output in a file group: the files, and where its block starts in each.
    Scattered(Arc<[Arc<SharedFile>]>, Box<[u64]>),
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

    /// One CRC-32 of all the bytes.
    pub fn combined(&self) -> u32 {
        let mut whole = crc32fast::Hasher::new();
        for (&sum, start) in self.sums.iter().zip((0..).step_by(SPAN)) {
            whole.combine(&crc32fast::Hasher::new_with_initial_len(
                sum,
                (self.len - start).min(SPAN as u64),
            ));
        }
        whole.finalize()
    }
}

impl StoredFile {
    pub fn len(&self) -> u64 {
        self.checksums.len
    }

    pub fn output(&self) -> Option<&MapOutput> {
        self.output.as_deref()
    }

    pub fn whole(&self) -> Extent {
        Extent { reducer: None, range: 0..self.len() }
    }

    /// Where `extent` starts in its file. `None` if it lies in many.
    pub fn offset_of(&self, extent: &Extent) -> Option<u64> {
        match &self.place {
            Place::Scattered(_, offsets) => Some(offsets[extent.reducer? as usize]),
            _ => Some(extent.range.start),
        }
    }

    /// Of the span that starts `position` bytes into `extent`.
    pub fn checksum_at(&self, extent: &Extent, position: u64) -> u32 {
        let sums = self
            .output()
            .zip(extent.reducer)
            .map_or(&self.checksums.sums[..], |(output, reducer)| {
                output.sums_of(reducer, &extent.range)
            });
        sums[(position / SPAN as u64) as usize]
    }

    /// Reads and checks the whole span that starts `position` bytes into `extent`, which lies in `file`.
    pub fn read_span(
        &self,
        file: &impl FileExt,
        extent: &Extent,
        position: u64,
        span: &mut [u8],
    ) -> io::Result<()> {
        file.read_exact_at(span, self.offset_of(extent).unwrap_or(0) + position)?;
        self.check(extent, position, span)
    }

    /// The same for the whole of a map output in a file group, as if that were one file.
    pub fn read_scattered_span(&self, position: u64, span: &mut [u8]) -> io::Result<()> {
        let (Place::Scattered(files, offsets), Some(output)) = (&self.place, self.output()) else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let (outline, end) = (output.state().outline.clone(), position + span.len() as u64);
        for reducer in 0..outline.reducers() {
            let block = outline.start_of(reducer);
            let (from, to) = (block.max(position), outline.start_of(reducer + 1).min(end));
            if from < to {
                let part = &mut span[(from - position) as usize..(to - position) as usize];
                fs::File::open(&files[reducer as usize].path)?
                    .read_exact_at(part, offsets[reducer as usize] + from - block)?;
            }
        }
        if end > outline.total() {
            let from = outline.total().max(position);
            span[(from - position) as usize..].copy_from_slice(
                &output.trailer()
                    [(from - outline.total()) as usize..(end - outline.total()) as usize],
            );
        }
        self.check(&self.whole(), position, span)
    }

    fn check(&self, extent: &Extent, position: u64, span: &[u8]) -> io::Result<()> {
        if self.checksum_at(extent, position) != crc32fast::hash(span) {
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
            output: None,
            checksums,
            _index: crate::budget::Account::unlimited().take(0),
        };

        let file = SevenBytesAtATime(bytes);
        let mut read = vec![0; SPAN + 100];
        stored.read_span(&file, &stored.whole(), 0, &mut read[..SPAN]).unwrap();
        stored.read_span(&file, &stored.whole(), SPAN as u64, &mut read[SPAN..]).unwrap();
        assert!(read == file.0);
    }
}
