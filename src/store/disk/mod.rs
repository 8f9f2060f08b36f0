//! Blocks in files. The off-heap tier is a second [`DiskStore`].

mod file;
mod layout;
mod scratch;
mod writer;

use std::fs::{self, File};
use std::hash::BuildHasher;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use foldhash::fast::FixedState;
use log::warn;
use parking_lot::{Mutex, MutexGuard};

use self::file::Place;
pub(super) use self::file::{SPAN, SharedFile, StoredFile};
use self::layout::DiskBlockManager;
pub(super) use self::writer::FileWriter;
use super::StoreError;
use crate::block::BlockId;

/// Where a block's bytes lie in a file. Reading them there bypasses the checksums.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileSegment {
    /// The file.
    pub path: PathBuf,
    /// Where the block starts in it.
    pub offset: u64,
    /// The block's size.
    pub length: u64,
}

pub(super) struct DiskStore {
    layout: DiskBlockManager,
    quota: Option<u64>,
    used: AtomicU64,
    files_begun: AtomicU64,
    warned_at: Mutex<Option<Instant>>,
    /// The generation of the file under each block's name. Renames and deletions hold its stripe,
    /// so a slow thread never replaces or deletes the file of a later put.
    owners: [Mutex<HashMap<BlockId, u64>>; 32],
}

impl DiskStore {
    pub fn on_local_disks(roots: &[PathBuf], quota: Option<u64>) -> Result<Arc<Self>, StoreError> {
        Ok(Self::new(DiskBlockManager::create(roots, ".blockwire.lock")?, quota))
    }

    /// The directory may be a mount that other machines share, and their locks cannot be seen.
    pub fn off_heap(root: &Path) -> Result<Arc<Self>, StoreError> {
        let lock_name =
            format!(".blockwire-{}.lock", sysinfo::System::host_name().unwrap_or_default());
        Ok(Self::new(DiskBlockManager::create(&[root.into()], &lock_name)?, None))
    }

    fn new(layout: DiskBlockManager, quota: Option<u64>) -> Arc<Self> {
        Arc::new(Self {
            layout,
            quota,
            used: 0.into(),
            files_begun: 0.into(),
            warned_at: Mutex::default(),
            owners: Default::default(),
        })
    }

    pub fn write(
        self: &Arc<Self>,
        id: &BlockId,
        generation: u64,
        bytes: &[u8],
    ) -> Result<Arc<StoredFile>, StoreError> {
        let mut writer = self.writer(id);
        writer.write(bytes)?;
        writer.commit(id, generation)
    }

    /// Writes aside, so that a half-written file is never under the block's name.
    pub fn writer(self: &Arc<Self>, id: &BlockId) -> FileWriter {
        let number = self.files_begun.fetch_add(1, Relaxed);
        FileWriter::aside(Arc::clone(self), self.layout.aside_path(id, number))
    }

    pub fn shared_file(self: &Arc<Self>, name: &str) -> Arc<SharedFile> {
        Arc::new(SharedFile::new(Arc::clone(self), self.layout.directory_of(name).join(name)))
    }

    pub fn segment(&self, id: &BlockId, file: &StoredFile) -> FileSegment {
        let path = match &file.place {
            Place::Own { generation } => self.layout.path_of(id, *generation),
            Place::Aside(path) => path.to_path_buf(),
            Place::Shared(shared) => shared.path().into(),
        };
        FileSegment { path, offset: file.offset, length: file.len() }
    }

    pub fn open(&self, id: &BlockId, file: &StoredFile) -> io::Result<File> {
        File::open(self.segment(id, file).path)
    }

    /// A segment of a shared file takes its space until the whole file goes.
    pub fn delete(&self, id: &BlockId, file: &StoredFile) {
        let Place::Own { generation } = file.place else { return };
        let mut owners = self.owners_of(id);
        if owners.get(id) == Some(&generation) {
            owners.remove(id);
            remove_file(&self.layout.path_of(id, generation));
        }
        self.release(file.len());
    }

    pub fn close(&self) {
        self.layout.close();
    }

    pub fn is_closed(&self) -> bool {
        self.layout.is_closed()
    }

    fn move_into_place(
        &self,
        aside: &Path,
        id: &BlockId,
        generation: u64,
    ) -> Result<(), StoreError> {
        let mut owners = self.owners_of(id);
        let path = self.layout.path_of(id, generation);
        let owner = owners.get(id).copied();
        if owner > Some(generation) {
            remove_file(aside);
            return Ok(());
        }
        self.layout.make_file(&path, || fs::rename(aside, &path))?;
        owners.insert(id.clone(), generation);
        // A name that had to be shortened has another path in each generation.
        if let Some(old) = owner.map(|old| self.layout.path_of(id, old))
            && old != path
        {
            remove_file(&old);
        }
        Ok(())
    }

    fn owners_of(&self, id: &BlockId) -> MutexGuard<'_, HashMap<BlockId, u64>> {
        self.owners[FixedState::default().hash_one(id) as usize % self.owners.len()].lock()
    }

    /// A peer hears of its own put's failure, but the operator has to learn that a disk is failing.
    fn warn_of(&self, error: &StoreError) {
        let mut warned_at = self.warned_at.lock();
        if warned_at.is_none_or(|warned| warned.elapsed() > Duration::from_secs(60)) {
            *warned_at = Some(Instant::now());
            warn!("{error}");
        }
    }

    fn reserve(&self, bytes: u64) -> Result<(), StoreError> {
        let quota = self.quota.unwrap_or(u64::MAX);
        let within_quota = |used: u64| used.checked_add(bytes).filter(|&used| used <= quota);
        self.used
            .try_update(Relaxed, Relaxed, within_quota)
            .map(drop)
            .map_err(|_| StoreError::QuotaExceeded { quota })
    }

    fn release(&self, bytes: u64) {
        self.used.fetch_sub(bytes, Relaxed);
    }
}

fn remove_file(path: &Path) {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            warn!("cannot delete {path:?}: {cause}");
        }
        _ => {}
    }
}
