//! Recorded bytes that can be sent more than once, wherever they were kept.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use blockwire::{Body, Bytes};

use crate::capture::Kept;
use crate::files::file_body;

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
            Source::Disk(file) => file_body(file, self.range.start as u64..self.range.end as u64),
        }
    }
}
