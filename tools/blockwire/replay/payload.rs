//! Recorded bytes that can be sent more than once, wherever they were kept.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use blockwire::{Body, Bytes};

use crate::capture::Kept;

#[derive(Clone)]
pub struct Payload {
    source: Source,
    range: Range<usize>,
}

#[derive(Clone)]
enum Source {
    Memory(Bytes),
    Disk(Arc<File>),
}

/// Reads by position, as several bodies may stream from one file at once.
struct FileReader(Arc<File>, u64);

impl Payload {
    pub fn of(body: Kept, len: usize) -> io::Result<Self> {
        match body {
            Kept::Memory(bytes) => {
                Ok(Self { source: Source::Memory(Bytes::from_owner(bytes)), range: 0..len })
            }
            Kept::Disk(file) => Ok(Self::in_file(Arc::new(file?.into_inner()?), 0..len)),
        }
    }

    pub fn in_file(file: Arc<File>, range: Range<usize>) -> Self {
        Self { source: Source::Disk(file), range }
    }

    /// The bytes at `range` of the same body or file.
    pub fn at(&self, range: Range<usize>) -> Self {
        Self { source: self.source.clone(), range }
    }

    pub fn body(&self) -> Body {
        match &self.source {
            Source::Memory(bytes) => bytes.slice(self.range.clone()).into(),
            Source::Disk(file) => Body::from_reader(
                FileReader(file.clone(), self.range.start as u64),
                self.range.len() as u64,
            ),
        }
    }
}

impl Read for FileReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64)
    }
}
