//! Writing a block's bytes so that a failure leaves nothing behind.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use log::warn;

use super::disk_store::DiskStore;
use super::file::{Checksums, Place, SPAN, SharedFile, StoredFile, remove_file};
use super::space::Space;
use crate::block::BlockId;
use crate::budget::Account;
use crate::store::StoreError;

/// Touches the disk only from the first write on. Dropping it uncommitted undoes its writes.
pub(in crate::store) struct FileWriter {
    disk: Arc<DiskStore>,
    path: PathBuf,
    /// `None` once it is committed.
    target: Option<Target>,
    offset: u64,
    checksums: Checksums,
    file: Option<File>,
    /// Whether there is anything on disk to undo.
    is_dirty: bool,
    pub stays_open: bool,
}

enum Target {
    Own(Space),
    Shared(Arc<SharedFile>),
}

impl FileWriter {
    pub fn write_whole(
        disk: &Arc<DiskStore>,
        id: &BlockId,
        generation: u64,
        bytes: &[u8],
    ) -> Result<Arc<StoredFile>, StoreError> {
        let mut writer = Self::aside(disk, id);
        writer.write(bytes)?;
        writer.commit(id, generation)
    }

    /// Writes aside, so that a half-written file is never under the block's name.
    pub fn aside(disk: &Arc<DiskStore>, id: &BlockId) -> Self {
        Self::new(disk, disk.next_aside_path(id), Target::Own(disk.empty_space(id.name())), 0)
    }

    /// Only one may exist for a file at a time.
    pub fn appending(disk: &Arc<DiskStore>, shared: &Arc<SharedFile>) -> Self {
        Self::new(disk, shared.path.clone(), Target::Shared(Arc::clone(shared)), *shared.len.lock())
    }

    fn new(disk: &Arc<DiskStore>, path: PathBuf, target: Target, offset: u64) -> Self {
        let (disk, target, checksums) = (Arc::clone(disk), Some(target), Checksums::default());
        Self {
            disk,
            path,
            target,
            offset,
            checksums,
            file: None,
            is_dirty: false,
            stays_open: true,
        }
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), StoreError> {
        self.resize_space(self.offset + self.checksums.len + bytes.len() as u64)?;
        // A file that has vanished since the last write must not be made again, with a hole in it.
        let open =
            || File::options().write(true).create(!self.is_dirty).truncate(false).open(&self.path);
        let file =
            self.file.take().map_or_else(|| self.disk.layout().make_file(&self.path, open), Ok)?;
        self.is_dirty = true;
        preallocate(&file, self.offset + self.checksums.len, bytes.len());
        // Summing a chunk first brings it into the CPU's cache faster than the kernel's copy would.
        let written = bytes.chunks(4 * SPAN).try_for_each(|chunk| {
            let position = self.offset + self.checksums.len;
            self.checksums.extend(chunk);
            file.write_all_at(chunk, position)
        });
        self.file = self.stays_open.then_some(file);
        let written = written.map_err(|cause| StoreError::from_io(&self.path, cause));
        written.inspect_err(|error| self.disk.warn_of(error))
    }

    /// Does all that can run out of space or descriptors, which is making the file of an empty block.
    pub fn prepare_commit(&mut self) -> Result<(), StoreError> {
        if matches!(self.target, Some(Target::Own(_))) && !self.is_dirty {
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
            _index: Account::unlimited().take(0),
        }
    }

    pub fn commit(mut self, id: &BlockId, generation: u64) -> Result<Arc<StoredFile>, StoreError> {
        self.prepare_commit()?;
        if let Some(Target::Own(_)) = self.target {
            self.disk.move_into_place(&self.path, id, generation)?;
        }
        let place = match self.target.take().expect("only a commit takes it") {
            Target::Own(space) => Place::Own { generation, space },
            Target::Shared(shared) => {
                *shared.len.lock() += self.checksums.len;
                Place::Shared(shared)
            }
        };
        let checksums = std::mem::take(&mut self.checksums);
        let _index = self.disk.index_permit(id, checksums.len as usize / SPAN);
        Ok(Arc::new(StoredFile { place, offset: self.offset, checksums, _index }))
    }

    fn resize_space(&mut self, len: u64) -> Result<(), StoreError> {
        match &mut self.target {
            Some(Target::Own(space)) => self.disk.quota.resize(space, len, &self.path),
            Some(Target::Shared(shared)) => {
                self.disk.quota.resize(&mut shared.space.lock(), len, &self.path)
            }
            None => Ok(()),
        }
    }

    fn cut_back(&mut self) -> io::Result<()> {
        self.resize_space(self.offset)?;
        File::options().write(true).open(&self.path)?.set_len(self.offset)
    }
}

impl Drop for FileWriter {
    fn drop(&mut self) {
        match self.target {
            _ if !self.is_dirty || self.disk.is_closed() => {}
            None => {}
            Some(Target::Own(_)) => remove_file(&self.path),
            Some(Target::Shared(_)) => self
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
