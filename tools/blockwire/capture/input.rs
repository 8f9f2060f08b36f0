//! Where a capture's bytes come from.

use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;

use anyhow::{Context, Result};

use crate::files::standard_input;

/// A capture that is ready to be read.
pub struct Input {
    pub(super) name: String,
    pub(super) file: File,
    /// Unknown for a pipe.
    pub len: Option<u64>,
}

/// A capture that can be read several times, one after the other.
pub struct Rereadable(Input);

impl Input {
    /// The file at `path`, or standard input for `-`.
    pub fn open(path: &Path) -> Result<Self> {
        let (name, file) = if path == "-" {
            ("standard input".into(), standard_input())
        } else {
            (path.display().to_string(), File::open(path))
        };
        let file = file.with_context(|| format!("cannot open {name}"))?;
        let metadata = file.metadata()?;
        Ok(Self { name, file, len: metadata.is_file().then_some(metadata.len()) })
    }
}

impl Rereadable {
    /// A pipe is first copied to a temporary file.
    pub fn new(mut input: Input) -> Result<Self> {
        if input.len.is_none() {
            let failure = || format!("cannot copy {} to a temporary file", input.name);
            let mut copy = tempfile::tempfile().with_context(failure)?;
            input.len = Some(io::copy(&mut input.file, &mut copy).with_context(failure)?);
            input.file = copy;
        }
        Ok(Self(input))
    }

    pub fn size(&self) -> Option<u64> {
        self.0.len
    }

    pub fn input(&self) -> Result<Input> {
        let mut file = self.0.file.try_clone()?;
        file.rewind()?;
        Ok(Input { name: self.0.name.clone(), file, len: self.0.len })
    }
}
