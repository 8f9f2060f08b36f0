//! Bytes that go from a file to a socket without being read.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use crate::budget::Permit;

#[derive(Debug)]
pub(crate) struct FileRange {
    file: Arc<File>,
    range: Range<u64>,
    _descriptor: Option<Permit>,
}

impl FileRange {
    #[cfg_attr(not(feature = "shuffle-service"), allow(dead_code))]
    pub fn new(file: Arc<File>, range: Range<u64>, descriptor: Option<Permit>) -> Self {
        Self { file, range, _descriptor: descriptor }
    }

    pub fn len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }

    pub fn advance(&mut self, count: usize) {
        self.range.start += count as u64;
    }

    /// Like one write.
    #[cfg(target_os = "linux")]
    pub fn send_to(&self, out: impl AsFd) -> io::Result<usize> {
        Ok(rustix::fs::sendfile(out, &*self.file, Some(&mut { self.range.start }), self.len())?)
    }

    #[cfg(not(target_os = "linux"))]
    pub fn send_to(&self, _: impl AsFd) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Waits for the disk, so that sending will not have to. Sending to `/dev/null` copies nothing,
    /// though for many pages it costs more than asking whether they are there.
    #[cfg(feature = "shuffle-service")]
    pub fn bring_into_cache(mut self) -> io::Result<()> {
        if self.len() >= 256 << 10 && super::page_cache::is_cached(&self.file, &self.range) {
            return Ok(());
        }
        thread_local! {
            static NOWHERE: std::cell::OnceCell<File> = const { std::cell::OnceCell::new() };
        }
        NOWHERE.with(|nowhere| {
            let nowhere = match nowhere.get() {
                Some(open) => open,
                None => File::options()
                    .write(true)
                    .open("/dev/null")
                    .map(|open| nowhere.get_or_init(|| open))?,
            };
            while self.len() > 0 {
                self.advance(
                    std::num::NonZero::new(self.send_to(nowhere)?)
                        .ok_or(io::ErrorKind::UnexpectedEof)?
                        .get(),
                );
            }
            Ok(())
        })
    }
}
