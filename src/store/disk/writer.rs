//! Writing a block's bytes so that a failure leaves nothing behind.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use log::warn;

use super::SPAN;
use super::disk_store::DiskStore;
use super::file::{Checksums, Place, SharedFile, StoredFile, remove_file};
use super::layout::Root;
use super::map_output::MapOutput;
use super::space::Space;
use crate::block::BlockId;
use crate::budget::Account;
use crate::store::StoreError;

/// Touches the disk only from the first write on. Dropping it uncommitted undoes its writes.
/// If its directory fails or fills, a file of its own moves to another.
pub(in crate::store) struct FileWriter {
    disk: Arc<DiskStore>,
    id: BlockId,
    root: Root,
    /// The roots in which it has failed.
    tried: Vec<Root>,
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
        let root = disk.layout().root_for(id.name(), &[]).unwrap_or_default();
        Self::new(
            disk,
            id,
            root,
            disk.next_aside_path(root),
            Target::Own(disk.empty_space(root)),
            0,
        )
    }

    /// Only one may exist for a file at a time.
    fn appending(disk: &Arc<DiskStore>, id: &BlockId, shared: &Arc<SharedFile>) -> Self {
        Self::new(
            disk,
            id,
            shared.root,
            shared.path.clone(),
            Target::Shared(Arc::clone(shared)),
            *shared.len.lock(),
        )
    }

    fn new(
        disk: &Arc<DiskStore>,
        id: &BlockId,
        root: Root,
        path: PathBuf,
        target: Target,
        offset: u64,
    ) -> Self {
        let (disk, target, checksums) = (Arc::clone(disk), Some(target), Checksums::default());
        Self {
            disk,
            id: id.clone(),
            root,
            tried: Vec::new(),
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
        let written = self.checksums.len;
        self.anywhere(written, |this| this.write_here(bytes, this.offset + written))?;
        if self.stays_open { Ok(()) } else { self.close() }
    }

    /// Does all that can run out of space or descriptors, which is making the file of an empty block.
    pub fn prepare_commit(&mut self) -> Result<(), StoreError> {
        if matches!(self.target, Some(Target::Own(_))) && !self.is_dirty {
            self.write(&[])?;
        }
        self.close()
    }

    /// For reading the bytes back before they are committed.
    pub fn written_so_far(&self) -> StoredFile {
        StoredFile {
            place: Place::Aside(self.path.as_path().into()),
            output: None,
            checksums: self.checksums.clone(),
            _index: Account::unlimited().take(0),
        }
    }

    pub fn len(&self) -> u64 {
        self.checksums.len
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file to read back from, and the CRC-32 of its bytes.
    pub fn reopen(&mut self) -> Result<(File, u32), StoreError> {
        self.prepare_commit()?;
        Ok((
            File::open(&self.path).map_err(|cause| StoreError::from_io(&self.path, cause))?,
            self.checksums.combined(),
        ))
    }

    /// A copy of a map output is known by its name, and by the index that ends it.
    pub fn commit(mut self, id: &BlockId, generation: u64) -> Result<Arc<StoredFile>, StoreError> {
        let mut output = None;
        if id.is_map_output() {
            output = MapOutput::read(self.reopen()?.0, self.len())
                .map_err(|cause| StoreError::from_io(&self.path, cause))?;
        }
        self.commit_as(id, generation, output)
    }

    pub fn commit_as(
        mut self,
        id: &BlockId,
        generation: u64,
        output: Option<MapOutput>,
    ) -> Result<Arc<StoredFile>, StoreError> {
        self.prepare_commit()?;
        self.anywhere(self.checksums.len, |this| {
            this.disk.move_into_place(&this.path, id, generation, this.root)
        })?;
        let Some(Target::Own(space)) = self.target.take() else {
            unreachable!("a shared file is written only by `scatter`")
        };
        Ok(self.stored_at(Place::Own { generation, root: self.root, space }, output, 0))
    }

    /// Commits a map output by appending each of its blocks to that reducer's file.
    pub fn scatter(
        mut self,
        output: MapOutput,
        files: &Arc<[Arc<SharedFile>]>,
    ) -> Result<Arc<StoredFile>, StoreError> {
        let (mut source, mut buffer, mut writers) =
            (io::BufReader::new(self.reopen()?.0), vec![0; SPAN], Vec::new());
        let outline = output.state().outline.clone();
        for (size, file) in outline.sizes().zip(files.iter()) {
            let mut writer = Self::appending(&self.disk, &self.id, file);
            while writer.len() < size {
                let piece = &mut buffer[..(size - writer.len()).min(SPAN as u64) as usize];
                source.read_exact(piece).map_err(|cause| StoreError::from_io(&self.path, cause))?;
                writer.write(piece)?;
            }
            writer.close()?;
            writers.push(writer);
        }
        let keep = |(mut writer, file): (Self, &Arc<SharedFile>)| {
            (writer.target, *file.len.lock()) = (None, writer.offset + writer.len());
            writer.offset
        };
        let offsets: Box<[u64]> = writers.into_iter().zip(files.iter()).map(keep).collect();
        let weight = size_of_val(&*offsets);
        Ok(self.stored_at(Place::Scattered(Arc::clone(files), offsets), Some(output), weight))
    }

    fn stored_at(
        &mut self,
        place: Place,
        output: Option<MapOutput>,
        weight: usize,
    ) -> Arc<StoredFile> {
        let checksums = std::mem::take(&mut self.checksums);
        let _index = self.disk.index_permit(
            &self.id,
            checksums.len,
            weight + output.as_ref().map_or(0, MapOutput::weight),
        );
        Arc::new(StoredFile { place, checksums, output: output.map(Box::new), _index })
    }

    fn write_here(&mut self, bytes: &[u8], position: u64) -> Result<(), StoreError> {
        self.resize_space(position + bytes.len() as u64)?;
        // A file that has vanished since the last write must not be made again, with a hole in it.
        let open =
            || File::options().write(true).create(!self.is_dirty).truncate(false).open(&self.path);
        let file =
            self.file.take().map_or_else(|| self.disk.layout().make_file(&self.path, open), Ok)?;
        self.is_dirty = true;
        preallocate(&file, position, bytes.len());
        // Summing a chunk first brings it into the CPU's cache faster than the kernel's copy would.
        let written = (position..).step_by(4 * SPAN).zip(bytes.chunks(4 * SPAN)).try_for_each(
            |(position, chunk)| {
                if position == self.offset + self.checksums.len {
                    self.checksums.extend(chunk);
                }
                file.write_all_at(chunk, position)
            },
        );
        self.file = Some(file);
        written.map_err(|cause| StoreError::from_io(&self.path, cause))
    }

    /// Tries `step` in one root after another, each time with the `written` bytes so far.
    fn anywhere(
        &mut self,
        written: u64,
        step: impl Fn(&mut Self) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        use StoreError::{DiskFull, Io, NoInodes, TmpfsFull};
        let mut outcome = step(self);
        while let Err(error @ (DiskFull { .. } | NoInodes { .. } | TmpfsFull { .. } | Io { .. })) =
            &outcome
        {
            self.disk.layout().note_failure(self.root, error);
            self.tried.push(self.root);
            let next = self.disk.layout().root_for(self.id.name(), &self.tried);
            let (Some(root), Some(Target::Own(_))) = (next, &self.target) else { break };
            match self.move_to(root, written) {
                Ok(()) => outcome = step(self),
                Err(_) => self.tried.push(root),
            }
        }
        outcome
    }

    fn move_to(&mut self, root: Root, written: u64) -> Result<(), StoreError> {
        let path = self.disk.next_aside_path(root);
        let mut copy = self.disk.layout().make_file(&path, || File::create(&path))?;
        let copied =
            (written > 0).then(|| io::copy(&mut File::open(&self.path)?.take(written), &mut copy));
        if !matches!(copied.transpose(), Ok(count) if count.unwrap_or(0) == written)
            || close(copy).is_err()
        {
            remove_file(&path);
            return Err(StoreError::from_io(&path, io::ErrorKind::Other.into()));
        }
        if std::mem::replace(&mut self.is_dirty, true) {
            remove_file(&self.path);
        }
        (self.root, self.path, self.file, self.target) =
            (root, path, None, Some(Target::Own(self.disk.empty_space(root))));
        self.resize_space(written)
    }

    /// Which of its writes have failed is then unknown, so the block is not moved.
    fn close(&mut self) -> Result<(), StoreError> {
        self.file
            .take()
            .map_or(Ok(()), close)
            .map_err(|cause| StoreError::from_io(&self.path, cause))
            .inspect_err(|error| {
                self.disk.layout().note_failure(self.root, error);
            })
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

/// NFS and some quotas report a failed write only here, and dropping a file ignores that.
#[allow(unsafe_code, reason = "the standard library has no way to see the result")]
fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor is owned, and is not used again whatever the result.
    if unsafe { libc::close(file.into_raw_fd()) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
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
