//! One tier's files: naming, finding and deleting them.

use std::fs::{self, File};
use std::hash::BuildHasher;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use foldhash::fast::FixedState;

use parking_lot::{Mutex, MutexGuard};
use rustix::process::{Resource, getrlimit};

use super::file::{Extent, Place, SharedFile, StoredFile, remove_file};
use super::layout::{DiskBlockManager, Root};
use super::space::{Quota, Space};
use crate::block::{BlockId, shrink_if_sparse};
use crate::budget::{Account, BLOCK_OVERHEAD, Budget, Permit};
use crate::store::StoreError;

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

pub(in crate::store) struct DiskStore {
    layout: DiskBlockManager,
    pub(super) quota: Quota,
    index: Account,
    files_begun: AtomicU64,

    open_outputs: Mutex<Vec<Weak<StoredFile>>>,
    /// A quarter of the descriptors that the process may have.
    most_open_outputs: usize,
    /// The generation and the root of the file under each block's name. Renames and deletions hold its stripe,
    /// so a slow thread never replaces or deletes the file of a later put.
    owners: [Mutex<HashMap<BlockId, (u64, Root)>>; 32],
}

impl DiskStore {
    pub fn on_local_disks(
        roots: &[PathBuf],
        quota: Option<u64>,
        budget: &Arc<Budget>,
        tmpfs: &Account,
    ) -> Result<Arc<Self>, StoreError> {
        Ok(Self::new(DiskBlockManager::create(roots)?, quota, budget, tmpfs))
    }

    pub fn off_heap(
        root: &Path,
        budget: &Arc<Budget>,
        tmpfs: &Account,
    ) -> Result<Arc<Self>, StoreError> {
        Ok(Self::new(DiskBlockManager::create(&[root.into()])?, None, budget, tmpfs))
    }

    fn new(
        layout: DiskBlockManager,
        quota: Option<u64>,
        budget: &Arc<Budget>,
        tmpfs: &Account,
    ) -> Arc<Self> {
        Arc::new(Self {
            layout,
            quota: Quota::new(quota, tmpfs, budget),
            index: budget.file_index.clone(),
            files_begun: 0.into(),

            open_outputs: Mutex::default(),
            most_open_outputs: getrlimit(Resource::Nofile)
                .current
                .map_or(4096, |limit| (limit / 4).clamp(1, 4096) as usize),
            owners: Default::default(),
        })
    }

    pub fn shared_file(&self, name: &str) -> Arc<SharedFile> {
        let root = self.layout.root_for(name, &[]).unwrap_or_default();
        Arc::new(SharedFile::new(
            self.layout.directory_of(name, root).join(name),
            root,
            self.empty_space(root),
        ))
    }

    /// `None` for the whole of a map output in a file group.
    pub fn segment(&self, id: &BlockId, file: &StoredFile, extent: &Extent) -> Option<FileSegment> {
        let path = match &file.place {
            Place::Own { generation, root, .. } => self.layout.path_of(id, *generation, *root),
            Place::Aside(path) => path.to_path_buf(),
            Place::Scattered(files, _) => files[extent.reducer? as usize].path.clone(),
        };
        Some(FileSegment {
            path,
            offset: file.offset_of(extent)?,
            length: extent.range.end - extent.range.start,
        })
    }

    /// A map output's own file stays open, since every reducer reads a little of it.
    pub fn open(
        &self,
        id: &BlockId,
        file: &Arc<StoredFile>,
        extent: &Extent,
    ) -> io::Result<Arc<File>> {
        let kept = file
            .output()
            .filter(|_| matches!(file.place, Place::Own { .. }))
            .map(|output| &output.file);
        if let Some(open) = kept.and_then(|kept| kept.lock().clone()) {
            return Ok(open);
        }
        let open = Arc::new(File::open(
            self.segment(id, file, extent).ok_or(io::ErrorKind::Unsupported)?.path,
        )?);
        if kept.is_some_and(|kept| kept.lock().replace(Arc::clone(&open)).is_none()) {
            let mut outputs = self.open_outputs.lock();
            // Reducers read the outputs in turn, so closing the oldest would always close the next.
            let closed = (outputs.len() >= self.most_open_outputs)
                .then(|| outputs.swap_remove(fastrand::usize(..self.most_open_outputs)));
            outputs.push(Arc::downgrade(file));
            drop(outputs);
            closed.and_then(|closed| closed.upgrade()?.output()?.file.lock().take());
        }
        Ok(open)
    }

    /// A segment of a shared file takes its space until the whole file goes.
    pub fn delete(&self, id: &BlockId, file: &StoredFile) {
        let Place::Own { generation, root, ref space } = file.place else { return };
        self.quota.note_deleted(space);
        let mut owners = self.owners_of(id);
        if owners.get(id) == Some(&(generation, root)) {
            owners.remove(id);
            shrink_if_sparse(&mut owners);
            remove_file(&self.layout.path_of(id, generation, root));
        }
    }

    /// The quota, the space that files take, and the space that is left.
    pub fn space(&self) -> (Option<u64>, u64, u64) {
        let (limit, used) = self.quota.limit_and_use();
        (limit, used, self.layout.free_space())
    }

    pub fn close(&self) {
        self.layout.close();
    }

    pub fn is_closed(&self) -> bool {
        self.layout.is_closed()
    }

    pub(super) fn layout(&self) -> &DiskBlockManager {
        &self.layout
    }

    pub(super) fn next_aside_path(&self, root: Root) -> PathBuf {
        self.layout.aside_path(root, self.files_begun.fetch_add(1, Relaxed))
    }

    pub(super) fn empty_space(&self, root: Root) -> Space {
        self.quota.empty_space(self.layout.file_system_of(root))
    }

    /// The memory that remembering a block's file takes. Each span's checksum is 4 bytes.
    pub(super) fn index_permit(&self, id: &BlockId, len: u64, more: usize) -> Permit {
        self.index.take(BLOCK_OVERHEAD + id.name().len() + 4 * (len as usize / super::SPAN) + more)
    }

    pub(super) fn move_into_place(
        &self,
        aside: &Path,
        id: &BlockId,
        generation: u64,
        root: Root,
    ) -> Result<(), StoreError> {
        let mut owners = self.owners_of(id);
        let path = self.layout.path_of(id, generation, root);
        let owner = owners.get(id).copied();
        if owner.is_some_and(|(later, _)| later > generation) {
            remove_file(aside);
            return Ok(());
        }
        self.layout.make_file(&path, || fs::rename(aside, &path))?;
        owners.insert(id.clone(), (generation, root));
        // A name that had to be shortened has another path in each generation, as may one whose root has failed.
        if let Some(old) = owner.map(|(old, root)| self.layout.path_of(id, old, root))
            && old != path
        {
            remove_file(&old);
        }
        Ok(())
    }

    fn owners_of(&self, id: &BlockId) -> MutexGuard<'_, HashMap<BlockId, (u64, Root)>> {
        self.owners[FixedState::default().hash_one(id) as usize % self.owners.len()].lock()
    }
}
