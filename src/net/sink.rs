//! Where a body goes that is not held whole.

use std::io::{self, Write};
use std::sync::Arc;

use parking_lot::Mutex;

use super::Spool;

pub(super) enum Sink {
    Request(Box<dyn Spool>),
    Ack(Box<dyn Write + Send>),
}

impl Sink {
    pub fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Request(spool) => spool.write_all(bytes),
            Self::Ack(writer) => writer.write_all(bytes),
        }
    }
}

/// A writer that the I/O threads borrow, and that its owner takes back once the ack is whole.
pub(crate) struct Lent<W>(Arc<Mutex<Option<W>>>);

impl<W: Write + Send + 'static> Lent<W> {
    pub fn new(writer: W) -> (Self, Box<dyn Write + Send>) {
        let shared = Arc::new(Mutex::new(Some(writer)));
        (Self(Arc::clone(&shared)), Box::new(Self(shared)))
    }

    /// Call this only after success. After a failure, a write may still be in progress.
    pub fn take_back(self) -> W {
        self.0.lock().take().expect("only the owner takes it, once")
    }
}

impl<W: Write> Write for Lent<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().as_mut().map_or(Ok(0), |writer| writer.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
