//! Writing a block's bytes so that a failure leaves nothing behind.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use log::warn;

use super::file::{Checksums, Place};
use super::{DiskStore, SPAN, SharedFile, StoreError, StoredFile, remove_file};
use crate::block::BlockId;

/// Touches the disk only from the first write on. Dropping it uncommitted undoes its writes.
pub(in crate::store) struct FileWriter {
    disk: Arc<DiskStore>,
    path: PathBuf,
    /// The file that it appends to, unless it writes one of its own.
    shared: Option<Arc<SharedFile>>,
    offset: u64,
    checksums: Checksums,
    file: Option<File>,
    /// Whether there is anything on disk to undo.
    is_dirty: bool,
    pub stays_open: bool,
}

impl FileWriter {
    pub(super) fn aside(disk: Arc<DiskStore>, path: PathBuf) -> Self {
        let checksums = Checksums::default();
        Self {
            disk,
            path,
            shared: None,
            offset: 0,
            checksums,
            file: None,
            is_dirty: false,
            stays_open: true,
        }
    }

    pub(super) fn appending(shared: Arc<SharedFile>) -> Self {
        let mut writer = Self::aside(Arc::clone(&shared.disk), shared.path().into());
        writer.offset = shared.len.load(Relaxed);
        writer.shared = Some(shared);
        writer
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), StoreError> {
        // A file that has vanished since the last write must not be made again, with a hole in it.
        let open =
            || File::options().write(true).create(!self.is_dirty).truncate(false).open(&self.path);
        let file =
            self.file.take().map_or_else(|| self.disk.layout.make_file(&self.path, open), Ok)?;
        self.is_dirty = true;
        self.disk.reserve(bytes.len() as u64)?;
        let end = self.checksums.len + bytes.len() as u64;
        preallocate(&file, self.offset + self.checksums.len, bytes.len());
        // Summing a chunk first brings it into the CPU's cache faster than the kernel's copy would.
        let written = bytes.chunks(4 * SPAN).try_for_each(|chunk| {
            let position = self.offset + self.checksums.len;
            self.checksums.extend(chunk);
            file.write_all_at(chunk, position)
        });
        self.disk.release(end - self.checksums.len);
        self.file = Some(file).filter(|_| self.stays_open);
        let written = written.map_err(|cause| StoreError::from_io(&self.path, cause));
        written.inspect_err(|error| self.disk.warn_of(error))
    }

    /// Does all that can run out of space or descriptors, which is making the file of an empty block.
    pub fn prepare_commit(&mut self) -> Result<(), StoreError> {
        if self.shared.is_none() && !self.is_dirty {
            self.write(&[])?;
        }
        self.file = None;
        Ok(())
    }

    /// For reading the bytes back before they are committed.
    pub fn written_so_far(&self) -> StoredFile {
        StoredFile {
            place: Place::Aside(self.path.as_path().into()),
            offset: self.offset,
            checksums: self.checksums.clone(),
        }
    }

    pub fn commit(mut self, id: &BlockId, generation: u64) -> Result<Arc<StoredFile>, StoreError> {
        let place = match self.shared.take() {
            Some(shared) => {
                shared.len.fetch_add(self.checksums.len, Relaxed);
                Place::Shared(shared)
            }
            None => {
                self.prepare_commit()?;
                self.disk.move_into_place(&self.path, id, generation)?;
                Place::Own { generation }
            }
        };
        self.is_dirty = false;
        Ok(Arc::new(StoredFile {
            place,
            offset: self.offset,
            checksums: std::mem::take(&mut self.checksums),
        }))
    }

    fn cut_back(&self) -> io::Result<()> {
        File::options().write(true).open(&self.path)?.set_len(self.offset)
    }
}

impl Drop for FileWriter {
    fn drop(&mut self) {
        self.disk.release(self.checksums.len);
        match self.shared {
            _ if !self.is_dirty || self.disk.is_closed() => {}
            None => remove_file(&self.path),
            Some(_) => self
                .cut_back()
                .unwrap_or_else(|cause| warn!("cannot truncate {:?}: {cause}", self.path)),
        }
    }
}

/// Finding room for a large write at once makes it a third faster. For a small one, giving that
/// room back costs more than was saved. Where it fails, the write says whether that matters.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn preallocate(file: &File, offset: u64, len: usize) {
    #[cfg(target_os = "linux")]
    if len >= 2 << 20 {
        let _ =
            rustix::fs::fallocate(file, rustix::fs::FallocateFlags::KEEP_SIZE, offset, len as u64);
    }
}
