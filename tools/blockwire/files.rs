//! The standard streams, scratch space and parts of files.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use blockwire::Body;
use tempfile::SpooledTempFile;

/// As a file, it has a size and can be read by position if it was redirected from one.
pub fn standard_input() -> io::Result<File> {
    io::stdin().as_fd().try_clone_to_owned().map(File::from)
}

/// As a file, it is not searched for line ends.
pub fn standard_output() -> io::Result<File> {
    io::stdout().as_fd().try_clone_to_owned().map(File::from)
}

/// Holds a block that comes from a pipe or goes to one. A large one moves to a temporary file.
pub fn scratch_file() -> SpooledTempFile {
    SpooledTempFile::new(64 << 20)
}

/// It reads by position, so any number of these can stream from one file at once.
pub fn file_body(file: &Arc<File>, range: Range<u64>) -> Body {
    let reader = PositionedReader { file: Arc::clone(file), position: range.start };
    Body::from_reader(reader, range.end.saturating_sub(range.start))
}

struct PositionedReader {
    file: Arc<File>,
    position: u64,
}

impl Read for PositionedReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Standard output, whose reader may leave early, as `head` does.
pub struct Output<W> {
    pub inner: W,
    /// Whether the command has more to do than print, and so carries on then.
    pub is_outlived: bool,
}

impl<W> Output<W> {
    fn forgive<T>(&self, outcome: io::Result<T>, instead: T) -> io::Result<T> {
        match outcome {
            Err(cause) if self.is_outlived && cause.kind() == io::ErrorKind::BrokenPipe => {
                Ok(instead)
            }
            other => other,
        }
    }
}

impl<W: Write> Write for Output<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let outcome = self.inner.write(bytes);
        self.forgive(outcome, bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let outcome = self.inner.flush();
        self.forgive(outcome, ())
    }
}
