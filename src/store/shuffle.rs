//! Writing one map task's output, in either of Spark's layouts.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::StoreError;
use super::catalog::Catalog;
use super::claim::Claim;
use super::disk::{DiskStore, FileWriter, SharedFile};
use crate::block::{BlockId, StorageLevel};

/// What one writer buffers, over all its reducers.
const BUFFERED_PER_WRITER: usize = 8 << 20;
/// With more reducers than this, files are closed between writes so that descriptors last.
const OPEN_FILES_PER_WRITER: usize = 32;

/// A file for each reducer, which one map task at a time appends to.
struct FileGroup {
    number: u64,
    files: Vec<Arc<SharedFile>>,
}

/// The groups that no writer is using, by shuffle. A file goes once nothing refers to it.
#[derive(Default)]
pub(super) struct FileGroups {
    idle: Mutex<HashMap<u32, Vec<FileGroup>>>,
    made: AtomicU64,
}

impl FileGroups {
    fn take(&self, disk: &DiskStore, shuffle: u32, reducers: u32) -> FileGroup {
        let idle = self.idle.lock().entry(shuffle).or_default().pop();
        let mut group = idle.unwrap_or_else(|| FileGroup {
            number: self.made.fetch_add(1, Relaxed),
            files: Vec::new(),
        });
        for reducer in group.files.len() as u32..reducers {
            group.files.push(
                disk.shared_file(&format!("merged_shuffle_{shuffle}_{reducer}_{}", group.number)),
            );
        }
        group
    }

    /// The group of a shuffle that was removed meanwhile is not kept, or its files would never go.
    fn give_back(&self, shuffle: u32, group: FileGroup) {
        if let Some(idle) = self.idle.lock().get_mut(&shuffle) {
            idle.push(group);
        }
    }

    pub fn forget(&self, shuffle: u32) {
        let _deleted_after_unlocking = self.idle.lock().remove(&shuffle);
    }
}

/// Streams one map task's output to disk, as a block for each reducer.
///
/// Nothing is visible before [`commit`](Self::commit), and dropping the writer aborts it.
/// When a map task runs again on this node, its latest commit wins here. If its output is or will
/// be on another node too, first remove it or use a new map id, or readers may get either run's.
///
/// ```
/// use blockwire::{BlockId, BlockManager};
///
/// let manager = BlockManager::offline(Default::default())?;
/// let mut writer = manager.shuffle_writer(0, 7, 2);
/// writer.write(1, b"for reducer 1")?;
/// assert_eq!(writer.commit()?, [0, 13]);
/// assert_eq!(manager.get(&BlockId::shuffle(0, 7, 1))?.unwrap(), "for reducer 1");
/// # Ok::<(), blockwire::Error>(())
/// ```
pub struct ShuffleWriter {
    catalog: Arc<Catalog>,
    shuffle: u32,
    outputs: Vec<Output>,
    /// The files that it appends to, and where they go back to.
    group: Option<(FileGroup, Arc<FileGroups>)>,
    buffer_size: usize,
    /// After a failed write the output has a hole, so it must not be committed.
    failure: Option<StoreError>,
}

struct Output {
    id: BlockId,
    buffer: Vec<u8>,
    file: FileWriter,
}

impl ShuffleWriter {
    pub(super) fn new(
        catalog: Arc<Catalog>,
        groups: Option<Arc<FileGroups>>,
        shuffle: u32,
        map: u32,
        reducers: u32,
    ) -> Self {
        let disk = catalog.disk();
        let group = groups.map(|groups| (groups.take(disk, shuffle, reducers), groups));
        let output = |reducer| {
            let id = BlockId::shuffle(shuffle, map, reducer);
            let mut file = match &group {
                Some((group, _)) => {
                    FileWriter::appending(disk, &id, &group.files[reducer as usize])
                }
                None => FileWriter::aside(disk, &id),
            };
            file.stays_open = reducers as usize <= OPEN_FILES_PER_WRITER;
            Output { id, buffer: Vec::new(), file }
        };
        let outputs = (0..reducers).map(output).collect();
        let buffer_size =
            (BUFFERED_PER_WRITER / (reducers as usize).max(1)).clamp(4 << 10, 256 << 10);
        Self { catalog, shuffle, outputs, group, buffer_size, failure: None }
    }

    /// Appends `bytes` to the block for `reducer`.
    pub fn write(&mut self, reducer: u32, bytes: &[u8]) -> Result<(), StoreError> {
        let reducers = self.outputs.len();
        let output = self
            .outputs
            .get_mut(reducer as usize)
            .ok_or(StoreError::NoSuchReducer { reducer, reducers })?;
        output
            .write(bytes, self.buffer_size)
            .inspect_err(|error| self.failure = Some(error.clone()))
    }

    /// Makes every block readable, the empty ones too, and returns their sizes by reducer.
    pub fn commit(mut self) -> Result<Vec<u64>, StoreError> {
        self.failure.clone().map_or(Ok(()), Err)?;
        // What is likely to fail comes first, while an earlier run's output is still in place.
        self.outputs
            .iter_mut()
            .try_for_each(|output| output.flush().and_then(|()| output.file.prepare_commit()))
            .inspect_err(|error| self.failure = Some(error.clone()))?;
        let outputs = self.outputs.drain(..).map(|output| (output.id, output.file));
        let (ids, writers): (Vec<_>, Vec<_>) = outputs.unzip();
        let sizes = replace_all(&self.catalog, &ids, writers);
        let observer = self.catalog.lock().observer.clone();
        observer.inspect(|observer| observer.flush());
        sizes
    }

    /// Discards what was written. The same as dropping the writer.
    pub fn abort(self) {}
}

/// Stores all of the blocks or none, and returns their sizes.
fn replace_all(
    catalog: &Catalog,
    ids: &[BlockId],
    writers: Vec<FileWriter>,
) -> Result<Vec<u64>, StoreError> {
    // Claiming all the names at once keeps two runs of one task from mixing their blocks.
    let mut index = catalog.lock_unclaimed(ids.iter());
    if index.is_leaving {
        return Err(StoreError::Leaving);
    }
    let replaced: Vec<_> = ids.iter().filter_map(|id| index.take(id)).collect();
    let claim = |id| Claim::new(catalog, &mut index, id, StorageLevel::DISK_ONLY.into());
    let claims: Vec<_> = ids.iter().map(claim).collect();
    drop(index);
    for removed in replaced {
        catalog.dispose(removed);
    }

    let mut files = Vec::new();
    for ((id, claim), writer) in ids.iter().zip(&claims).zip(writers) {
        let file = writer.commit(id, claim.generation()).inspect_err(|_| {
            ids.iter()
                .zip(&files)
                .for_each(|(id, file): (_, &Arc<_>)| catalog.disk().delete(id, file));
        })?;
        files.push(file);
    }
    let mut index = catalog.lock();
    let publish =
        |(claim, file): (Claim<'_>, _)| claim.publish_file(&mut index, file).status.size();
    Ok(claims.into_iter().zip(files).map(publish).collect())
}

impl Output {
    fn write(&mut self, bytes: &[u8], buffer_size: usize) -> Result<(), StoreError> {
        if self.buffer.len() + bytes.len() > buffer_size {
            self.flush()?;
        }
        if bytes.len() >= buffer_size {
            return self.file.write(bytes);
        }
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> Result<(), StoreError> {
        if !self.buffer.is_empty() {
            self.file.write(&self.buffer)?;
            self.buffer.clear();
        }
        Ok(())
    }
}

impl Drop for ShuffleWriter {
    fn drop(&mut self) {
        // The files must be cut back before the next task appends to them.
        self.outputs.clear();
        // After a failure, the next task gets new files, in directories that work.
        if let Some((group, groups)) = self.group.take().filter(|_| self.failure.is_none()) {
            groups.give_back(self.shuffle, group);
        }
    }
}

impl fmt::Debug for ShuffleWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShuffleWriter").field("shuffle", &self.shuffle).finish_non_exhaustive()
    }
}
