//! Writing one map task's output, in either of Spark's layouts.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::disk::{DiskStore, FileWriter, SharedFile};
use super::{BlockStore, StoreError};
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
    fn take(&self, disk: &Arc<DiskStore>, shuffle: u32, reducers: u32) -> FileGroup {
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
    store: Arc<BlockStore>,
    shuffle: u32,
    outputs: Vec<Output>,
    group: Option<FileGroup>,
    buffer_size: usize,
    /// After a failed write the output has a hole, so it must not be committed.
    failure: Option<StoreError>,
}

struct Output {
    id: BlockId,
    buffer: Vec<u8>,
    file: FileWriter,
}

impl BlockStore {
    pub fn shuffle_writer(
        self: &Arc<Self>,
        shuffle: u32,
        map: u32,
        reducers: u32,
    ) -> ShuffleWriter {
        let group =
            self.file_groups.as_ref().map(|groups| groups.take(&self.disk, shuffle, reducers));
        let output = |reducer| {
            let id = BlockId::shuffle(shuffle, map, reducer);
            let mut file = group
                .as_ref()
                .map_or_else(|| self.disk.writer(&id), |g| g.files[reducer as usize].appender());
            file.stays_open = reducers as usize <= OPEN_FILES_PER_WRITER;
            Output { id, buffer: Vec::new(), file }
        };
        let outputs = (0..reducers).map(output).collect();
        let buffer_size =
            (BUFFERED_PER_WRITER / (reducers as usize).max(1)).clamp(4 << 10, 256 << 10);
        ShuffleWriter {
            store: Arc::clone(self),
            shuffle,
            outputs,
            group,
            buffer_size,
            failure: None,
        }
    }
}

impl ShuffleWriter {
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
        self.failure.take().map_or(Ok(()), Err)?;
        // What is likely to fail comes first, while an earlier run's output is still in place.
        self.outputs
            .iter_mut()
            .try_for_each(|output| output.flush().and_then(|()| output.file.prepare_commit()))?;
        let store = &self.store;

        // Claiming all the names at once keeps two runs of one task from mixing their blocks.
        let mut index = store.index.lock();
        store.settled.wait_while(&mut index, |index| {
            self.outputs.iter().any(|output| index.is_pending(&output.id))
        });
        let claim = |output: &Output| {
            (index.remove(&output.id), index.claim(&output.id, StorageLevel::DISK_ONLY, None))
        };
        let claims: Vec<_> = self.outputs.iter().map(claim).collect();
        drop(index);

        let (mut ids, mut files, mut failure) = (Vec::new(), Vec::new(), None);
        for (Output { id, file, .. }, (replaced, generation)) in self.outputs.drain(..).zip(claims)
        {
            if let Some((entry, _)) = replaced {
                store.delete_file(&id, &entry);
            }
            if failure.is_none() {
                match file.commit(&id, generation) {
                    Ok(file) => files.push(file),
                    Err(error) => failure = Some(error),
                }
            }
            ids.push(id);
        }
        if failure.is_some() {
            for (id, file) in ids.iter().zip(files.drain(..)) {
                store.disk.delete(id, &file);
            }
        }

        let sizes = files.iter().map(|file| file.len()).collect();
        let mut files = files.into_iter();
        let mut index = store.index.lock();
        for id in &ids {
            let outcome = failure.clone().map_or_else(|| Ok(files.next()), Err);
            let _returned_below = store.end_put(&mut index, id, outcome);
        }
        drop(index);
        if let Some(observer) = store.observer.get() {
            observer.flush();
        }
        failure.map_or(Ok(sizes), Err)
    }

    /// Discards what was written. The same as dropping the writer.
    pub fn abort(self) {}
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
        if let (Some(group), Some(groups)) = (self.group.take(), &self.store.file_groups) {
            groups.give_back(self.shuffle, group);
        }
    }
}

impl fmt::Debug for ShuffleWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShuffleWriter").field("shuffle", &self.shuffle).finish_non_exhaustive()
    }
}
