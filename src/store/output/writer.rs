//! From a map task's records to its file.
//!
//! Records that come in the order of their reducers go straight there. From the first that does
//! not, they are held, spilled in sorted runs if there are too many, and merged at the commit.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::groups::{FileGroup, FileGroups};
use super::held::HeldOutput;
use super::runs::{BUFFER, Records, Run, encode_head, merge};
use crate::block::{BlockId, MOST_REDUCERS, StorageLevel};
use crate::store::catalog::Catalog;
use crate::store::claim::{Attempt, Claim};
use crate::store::disk::{FileWriter, IndexBuilder, SPAN};
use crate::store::index::{Birth, Index, Label};
use crate::store::reader::{BlockReader, Found};
use crate::store::{Prior, StoreError};

pub(crate) struct OutputWriter {
    catalog: Arc<Catalog>,
    id: BlockId,
    reducers: u32,
    began: Instant,
    /// Its place among the index's open writers.
    ticket: usize,
    group: Option<FileGroup>,
    /// `None` only once it is committed.
    ordered: Option<Ordered>,
    held: Option<Records>,
    spill: Option<Spill>,
    /// After a failed write the output has a hole, so it must not be committed.
    failure: Option<StoreError>,
}

/// The output that a name has after a commit.
pub(crate) struct Committed {
    pub prior: Prior,
    pub output: HeldOutput,
}

/// A file of sorted runs, and where each lies with its checksum.
type Spill = (Buffered, Vec<(Range<u64>, u32)>);

/// The file, as far as it is in its final order.
struct Ordered {
    file: Buffered,
    index: IndexBuilder,
}

/// Writes in pieces that are still in the CPU's cache when the kernel copies them.
struct Buffered {
    file: FileWriter,
    buffer: Vec<u8>,
}

impl Buffered {
    fn new(catalog: &Catalog, id: &BlockId) -> Self {
        Self { file: FileWriter::aside(catalog.disk(), id), buffer: Vec::new() }
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), StoreError> {
        if self.buffer.len() + bytes.len() > SPAN {
            self.flush()?;
        }
        if bytes.len() >= SPAN / 2 && self.buffer.is_empty() {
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

    fn len(&self) -> u64 {
        self.file.len() + self.buffer.len() as u64
    }
}

impl Ordered {
    fn new(catalog: &Catalog, id: &BlockId) -> Self {
        Self { file: Buffered::new(catalog, id), index: IndexBuilder::default() }
    }

    fn write(&mut self, reducer: u32, bytes: &[u8]) -> Result<(), StoreError> {
        self.index.extend(reducer, bytes);
        self.file.write(bytes)
    }
}

impl OutputWriter {
    pub(in crate::store) fn new(
        catalog: Arc<Catalog>,
        groups: Option<&Arc<FileGroups>>,
        (shuffle, map): (u32, u32),
        reducers: u32,
    ) -> Self {
        let (id, failure) = (
            BlockId::map_output(shuffle, map),
            (reducers > MOST_REDUCERS).then_some(StoreError::TooManyReducers { reducers }),
        );
        let group = groups
            .filter(|_| failure.is_none())
            .map(|groups| groups.take(catalog.disk(), shuffle, reducers));
        let (ticket, ordered) = (
            catalog.lock().open_outputs.insert(Some(id.clone())),
            Some(Ordered::new(&catalog, &id)),
        );
        Self {
            catalog,
            id,
            reducers,
            began: Instant::now(),
            ticket,
            group,
            ordered,
            held: None,
            spill: None,
            failure,
        }
    }

    pub fn write(&mut self, reducer: u32, bytes: &[u8]) -> Result<(), StoreError> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        } else if reducer >= self.reducers {
            return Err(StoreError::NoSuchReducer { reducer, reducers: self.reducers as usize });
        }
        let written = match &mut self.ordered {
            Some(ordered) if self.held.is_none() && reducer >= ordered.index.reducer() => {
                ordered.write(reducer, bytes)
            }
            _ => bytes.chunks(BUFFER / 16).try_for_each(|chunk| self.hold(reducer, chunk)),
        };
        written.inspect_err(|failure| self.failure = Some(failure.clone()))
    }

    /// The first commit of a name wins here. With other bytes, `output` is the winner's.
    pub fn commit(mut self, level: StorageLevel) -> Result<Committed, StoreError> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let Ordered { mut file, index } = self.put_in_order()?;
        let (trailer, output) = index.finish(self.reducers);
        file.write(&trailer).and_then(|()| file.flush())?;
        let (mut file, catalog, id, ticket) = (file.file, &self.catalog, &self.id, self.ticket);
        file.prepare_commit()?;
        let was_removed = || StoreError::ShuffleRemoved { id: id.clone() };
        let is_wanted = |index: &Index| index.open_outputs[ticket].is_some();
        if !is_wanted(&catalog.lock()) {
            return Err(was_removed());
        }
        let label = Label { birth: Some(Birth::Here(self.began)), ..level.into() };
        let written = || {
            BlockReader::new(catalog, id, level, Arc::new(file.written_so_far())).map(Found::File)
        };
        let claim = match Claim::attempt(catalog, id, label, written)? {
            Attempt::Claimed(claim) => claim,
            Attempt::Held(stored) => {
                let output = HeldOutput::find(catalog, id).ok_or_else(was_removed)?;
                return Ok(Committed { prior: stored.prior, output });
            }
        };
        let file = match &mut self.group {
            Some(group) => {
                file.scatter(output, &group.files).inspect_err(|_| group.has_failed = true)?
            }
            None => file.commit_as(id, claim.generation(), Some(output))?,
        };
        let mut index = catalog.lock();
        if !is_wanted(&index) {
            drop(index);
            catalog.disk().delete(id, &file);
            return Err(was_removed());
        }
        claim.publish_file(&mut index, Arc::clone(&file));
        drop(index);
        Ok(Committed { prior: Prior::Absent, output: HeldOutput::new(catalog, id, file) })
    }

    fn hold(&mut self, reducer: u32, bytes: &[u8]) -> Result<(), StoreError> {
        let held = self.held.get_or_insert_default();
        held.push(reducer, bytes);
        if held.weight() < BUFFER - BUFFER / 16 { Ok(()) } else { self.spill_held() }
    }

    fn spill_held(&mut self) -> Result<(), StoreError> {
        let (file, runs) =
            self.spill.get_or_insert_with(|| (Buffered::new(&self.catalog, &self.id), Vec::new()));
        let (start, mut last, mut checksum) = (file.len(), None, crc32fast::Hasher::new());
        let mut write = |bytes: &[u8]| {
            checksum.update(bytes);
            file.write(bytes)
        };
        self.held.get_or_insert_default().drain(self.reducers, |reducer, size, bytes| {
            if last.replace(reducer) != Some(reducer) {
                write(&encode_head(reducer, size))?;
            }
            write(bytes)
        })?;
        file.flush()?;
        runs.push((start..file.len(), checksum.finalize()));
        Ok(())
    }

    fn put_in_order(&mut self) -> Result<Ordered, StoreError> {
        let mut first = self.ordered.take().expect("only a commit takes it");
        if self.held.is_none() {
            return Ok(first);
        }
        let mut whole = Ordered::new(&self.catalog, &self.id);
        let heads = first
            .index
            .sizes()
            .into_iter()
            .zip(0..)
            .filter(|&(size, _)| size > 0)
            .map(|(size, reducer)| (reducer, size));
        if self.spill.is_none() && first.file.file.len() == 0 {
            // All is in memory, and the ordered records go first within their reducers.
            let (mut heads, mut rest) = (heads.peekable(), &first.file.buffer[..]);
            let mut catch_up = |whole: &mut Ordered, up_to| {
                std::iter::from_fn(|| heads.next_if(|&(reducer, _)| reducer <= up_to)).try_for_each(
                    |(reducer, size)| {
                        whole.write(reducer, rest.split_off(..size as usize).unwrap_or_default())
                    },
                )
            };
            self.held.take().unwrap_or_default().drain(self.reducers, |reducer, _, bytes| {
                catch_up(&mut whole, reducer).and_then(|()| whole.write(reducer, bytes))
            })?;
            return catch_up(&mut whole, u32::MAX).map(|()| whole);
        }
        self.spill_held()?;
        self.held = None;
        let (mut spill, ranges) = self.spill.take().expect("it has just been made");
        first.file.flush()?;
        let ((first_file, checksum), (spill_file, _), count) =
            (first.file.file.reopen()?, spill.file.reopen()?, ranges.len() + 1);
        let ordered = Run::new(&first_file, 0..first.file.len(), checksum, count).with_heads(heads);
        let mut runs = Vec::from_iter(
            [ordered].into_iter().chain(
                ranges
                    .into_iter()
                    .map(|(range, checksum)| Run::new(&spill_file, range, checksum, count)),
            ),
        );
        let merged =
            merge(&mut runs, self.reducers, |reducer, bytes| Ok(whole.write(reducer, bytes)?));
        merged.map_err(|cause| {
            cause.downcast().unwrap_or_else(|cause| StoreError::from_io(spill.file.path(), cause))
        })?;
        Ok(whole)
    }
}

impl Drop for OutputWriter {
    fn drop(&mut self) {
        self.catalog.lock().open_outputs.remove(self.ticket);
    }
}
