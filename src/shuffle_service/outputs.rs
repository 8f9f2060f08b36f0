//! Map outputs that are being read: each an index, kept with the open data file that it describes.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use super::executor::{Fault, Files};
use crate::budget::Account;
use crate::wire::service::Part;

/// A live executor deletes its files without a word, and an open one would go on taking space.
const CLOSE_AFTER: Duration = Duration::from_secs(5);
/// Of a larger index, only the two offsets that are needed are read.
const LARGEST_INDEX_KEPT: u64 = 64 << 10;
const ENTRY_OVERHEAD: usize = 256;

/// The executor's serial number, the shuffle and the map.
type Key = (u64, i32, i64);

pub(super) struct Outputs {
    cache: Mutex<Cache>,
    most_bytes: usize,
    most_files: usize,
    /// The files that wait to be sent from. Past its limit, blocks are read instead.
    pub loans: Account,
}

#[derive(Default)]
struct Cache {
    places: HashMap<Key, usize>,
    /// Each with its last use.
    entries: Vec<(Key, Arc<Output>, Instant)>,
    bytes: usize,
    files: usize,
}

struct Output {
    index: Index,
    /// Absent if every block is empty. With its size, and when its inode last changed.
    data: Option<(Arc<File>, Version)>,
}

enum Index {
    Kept(Box<[u8]>),
    Open(File, u64),
}

type Version = (u64, i64, i64);

/// A block's bytes. An empty one needs no file.
pub(super) type Segment = Option<(Arc<File>, Range<u64>)>;

impl Outputs {
    pub fn new(most_bytes: usize) -> Self {
        // Half of the descriptors are for the cache, and an eighth for loans.
        let most_files =
            getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize / 2);
        Self {
            cache: Mutex::default(),
            most_bytes,
            most_files,
            loans: Account::new(most_files / 4),
        }
    }

    /// The bytes of the indexes, and the number of open files.
    pub fn usage(&self) -> (usize, usize) {
        let cache = self.cache.lock();
        (cache.bytes, cache.files)
    }

    pub fn find(
        &self,
        files: &mut Files<'_>,
        shuffle: Option<i32>,
        part: Part,
        now: Instant,
    ) -> Result<Segment, Fault> {
        let Some(shuffle) = shuffle else {
            let opened = files.open(&format!("rdd_{}_{}", part.map, part.start));
            return opened
                .map(|(file, found)| Some((Arc::new(file), 0..found.len())))
                .map_err(|cause| Fault::of(&cause, "Chunk was not found"));
        };
        let key = (files.executor.serial, shuffle, part.map);
        let cached = self.cache.lock().touch(key, now);
        let output = match cached.filter(|output| output.is_current()) {
            Some(output) => output,
            None => {
                self.forget(key);
                let output = Arc::new(Output::open(files, shuffle, part.map)?);
                let _closed_after_unlocking =
                    self.cache.lock().insert(key, Arc::clone(&output), now, self);
                output
            }
        };
        output.segment(part).map_err(|cause| {
            Fault::of(
                &cause,
                format_args!(
                    "Failed to read reducers {}..{} from {}",
                    part.start,
                    part.end,
                    files.executor.path_of(&file_name(shuffle, part.map, "index"))
                ),
            )
        })
    }

    pub fn forget(&self, key: Key) {
        let _closed_after_unlocking = self.cache.lock().remove(key);
    }

    pub fn close_idle(&self, now: Instant) {
        let mut cache = self.cache.lock();
        let idle = Vec::from_iter(
            cache
                .entries
                .iter()
                .filter(|(.., used)| *used + CLOSE_AFTER <= now)
                .map(|(key, ..)| *key),
        );
        let _closed_after_unlocking = Vec::from_iter(idle.into_iter().map(|key| cache.remove(key)));
        drop(cache);
    }
}

impl Cache {
    fn touch(&mut self, key: Key, now: Instant) -> Option<Arc<Output>> {
        let (_, output, used) = &mut self.entries[*self.places.get(&key)?];
        *used = now;
        Some(Arc::clone(output))
    }

    /// Returns those that have made room. Reducers read the outputs in turn, so the oldest would always be the next.
    fn insert(
        &mut self,
        key: Key,
        output: Arc<Output>,
        now: Instant,
        limits: &Outputs,
    ) -> Vec<Arc<Output>> {
        let (mut evicted, (bytes, files)) = (Vec::from_iter(self.remove(key)), output.weight());
        (self.bytes, self.files) = (self.bytes + bytes, self.files + files);
        self.places.insert(key, self.entries.len());
        self.entries.push((key, output, now));
        while self.bytes > limits.most_bytes || self.files > limits.most_files {
            evicted.extend(self.remove(self.entries[fastrand::usize(..self.entries.len())].0));
        }
        evicted
    }

    fn remove(&mut self, key: Key) -> Option<Arc<Output>> {
        let place = self.places.remove(&key)?;
        let (_, output, _) = self.entries.swap_remove(place);
        self.places.extend(self.entries.get(place).map(|(moved, ..)| (*moved, place)));
        let (bytes, files) = output.weight();
        (self.bytes, self.files) = (self.bytes - bytes, self.files - files);
        Some(output)
    }
}

impl Output {
    fn open(files: &mut Files<'_>, shuffle: i32, map: i64) -> Result<Self, Fault> {
        let ([index_name, data_name], executor) =
            (["index", "data"].map(|ending| file_name(shuffle, map, ending)), files.executor);
        let failed = |name: &str, cause| {
            Fault::of(&cause, format_args!("Failed to open file: {}", executor.path_of(name)))
        };
        let index = files.open(&index_name).and_then(|(file, found)| {
            if found.len() > LARGEST_INDEX_KEPT {
                return Ok(Index::Open(file, found.len()));
            }
            let mut bytes = vec![0; found.len() as usize];
            file.read_exact_at(&mut bytes, 0).map(|()| Index::Kept(bytes.into()))
        });
        let index = index.map_err(|cause| failed(&index_name, cause))?;
        let data = match files.open(&data_name) {
            Ok((file, found)) => Some((Arc::new(file), version_of(&found))),
            Err(cause) if cause.kind() == ErrorKind::NotFound => None,
            Err(cause) => return Err(failed(&data_name, cause)),
        };
        Ok(Self { index, data })
    }

    /// Spark replaces an index and its data together, and unlinking or renaming a file changes its inode.
    fn is_current(&self) -> bool {
        self.data.as_ref().is_some_and(|(file, version)| {
            file.metadata().is_ok_and(|now| now.nlink() > 0 && version_of(&now) == *version)
        })
    }

    fn segment(&self, Part { start, end, .. }: Part) -> io::Result<Segment> {
        let (from, to) = (self.index.offset(start)?, self.index.offset(end)?);
        match &self.data {
            _ if from < 0 || to < from => Err(io::Error::other("the offsets are out of order")),
            _ if from == to => Ok(None),
            Some((file, (size, ..))) if to as u64 <= *size => {
                Ok(Some((Arc::clone(file), from as u64..to as u64)))
            }
            _ => Err(io::Error::other("the data file is missing, or shorter than that")),
        }
    }

    fn weight(&self) -> (usize, usize) {
        match &self.index {
            Index::Kept(bytes) => (ENTRY_OVERHEAD + bytes.len(), 1),
            Index::Open(..) => (ENTRY_OVERHEAD, 2),
        }
    }
}

impl Index {
    fn offset(&self, reducer: i32) -> io::Result<i64> {
        let (at, mut bytes) =
            (u64::try_from(reducer).map_or(u64::MAX, |reducer| 8 * reducer), [0; 8]);
        match self {
            Self::Kept(kept) if at < kept.len() as u64 / 8 * 8 => {
                bytes.copy_from_slice(&kept[at as usize..][..8]);
            }
            Self::Open(file, len) if at < len / 8 * 8 => file.read_exact_at(&mut bytes, at)?,
            _ => return Err(io::Error::other("it has no such reducer")),
        }
        Ok(i64::from_be_bytes(bytes))
    }
}

pub(super) fn file_name(shuffle: i32, map: i64, ending: &str) -> String {
    format!("shuffle_{shuffle}_{map}_0.{ending}")
}

fn version_of(found: &Metadata) -> Version {
    (found.len(), found.ctime(), found.ctime_nsec())
}
