//! Reading a block where it lies. No byte of a file is handed out unchecked, except with its checksum.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use log::warn;
use rustix::io::Errno;

use super::catalog::{Catalog, Origin};
use super::disk::{DiskStore, Extent, SPAN, StoredFile};
use super::index::Index;
use super::memory::Slot;
use super::{Content, StoreError};
use crate::block::{BlockId, StorageLevel};
use crate::buffer::{PagePipe, Pages, fill_aligned, open_if_cached, read_if_cached};

/// For less, reading and checking costs less than a pipe.
const UNREAD_FROM: usize = 128 << 10;

/// A block, where it was found. Nothing has been read from a file yet.
pub(crate) enum Found {
    Memory(Content),
    File(BlockReader),
}

impl Found {
    /// `None` if the name has no block yet. A peer gets a value's file if it has one, which needs no encoding.
    pub(super) fn of(
        catalog: &Arc<Catalog>,
        index: &mut Index,
        id: &BlockId,
        origin: Origin,
    ) -> Result<Option<Self>, StoreError> {
        let Some(entry) = index.get(id) else { return Ok(Self::in_output(catalog, index, id)) };
        let is_usable =
            |slot| origin == Origin::Caller || matches!(index.memory.peek(slot), Content::Bytes(_));
        match (entry.slot(), entry.file()) {
            (Some(slot), file) if file.is_none() || is_usable(slot) => {
                Ok(Some(Self::in_memory(index, slot, origin)))
            }
            (_, file) => {
                let read = |file| BlockReader::new(catalog, id, entry.level, Arc::clone(file));
                file.map(|file| read(file).map(Self::File)).transpose()
            }
        }
    }

    /// For a value, that is its own estimate.
    pub fn size(&self) -> u64 {
        match self {
            Self::Memory(content) => content.size(),
            Self::File(reader) => reader.len(),
        }
    }

    pub fn is_value(&self) -> bool {
        matches!(self, Self::Memory(Content::Value { .. }))
    }

    pub(super) fn in_output(catalog: &Arc<Catalog>, index: &Index, id: &BlockId) -> Option<Self> {
        let (output, file, extent) = index.part(id)?;
        Some(Self::File(BlockReader::of_part(
            catalog,
            output,
            Some(id.clone()),
            Arc::clone(file),
            extent,
        )))
    }

    pub(super) fn in_memory(index: &mut Index, slot: Slot, origin: Origin) -> Self {
        Self::Memory(index.memory.share(slot, origin == Origin::Peer))
    }
}

/// It opens the file at the first read, so a queued reader holds no descriptor.
pub(crate) struct BlockReader {
    catalog: Arc<Catalog>,
    tier: Arc<DiskStore>,
    id: BlockId,
    /// The name that was asked for, if that is a block in the map output `id`.
    part: Option<BlockId>,
    level: StorageLevel,
    stored: Arc<StoredFile>,
    extent: Extent,
    file: Option<Arc<File>>,
    /// The start of the next span, and how much of that to leave out.
    position: u64,
    skipped: usize,
    /// The rest of a span that did not fit the caller's buffer.
    leftover: Bytes,
    is_gone: bool,
}

impl BlockReader {
    pub(super) fn new(
        catalog: &Arc<Catalog>,
        id: &BlockId,
        level: StorageLevel,
        stored: Arc<StoredFile>,
    ) -> Result<Self, StoreError> {
        let (tier, extent) = (Arc::clone(catalog.tier(level)?), stored.whole());
        Ok(Self { tier, level, ..Self::of_part(catalog, id.clone(), None, stored, extent) })
    }

    pub(super) fn of_part(
        catalog: &Arc<Catalog>,
        id: BlockId,
        part: Option<BlockId>,
        stored: Arc<StoredFile>,
        extent: Extent,
    ) -> Self {
        let (catalog, tier, level) =
            (Arc::clone(catalog), Arc::clone(catalog.disk()), StorageLevel::DISK_ONLY);
        Self {
            catalog,
            tier,
            id,
            part,
            level,
            stored,
            extent,
            file: None,
            position: 0,
            skipped: 0,
            leftover: Bytes::new(),
            is_gone: false,
        }
    }

    /// Another reader of the same file, from the start.
    pub fn reopened(&self) -> Self {
        let again = Self::of_part(
            &self.catalog,
            self.id.clone(),
            self.part.clone(),
            Arc::clone(&self.stored),
            self.extent.clone(),
        );
        Self { tier: Arc::clone(&self.tier), level: self.level, ..again }
    }

    pub fn len(&self) -> u64 {
        self.extent.range.end - self.extent.range.start
    }

    /// Has [`read_into`](Self::read_into) start at `offset`, which is within the block.
    pub fn starting_at(self, offset: u64) -> Self {
        let skipped = offset % SPAN as u64;
        Self { position: offset - skipped, skipped: skipped as usize, ..self }
    }

    pub fn level(&self) -> StorageLevel {
        self.level
    }

    /// After [`StoreError::Lost`]: whether that is a plain miss, because the block was removed
    /// meanwhile or has vanished from off-heap.
    pub fn is_gone(&self) -> bool {
        self.is_gone
    }

    /// Whether it is gone because a later put has taken its name.
    pub fn was_replaced(&self) -> bool {
        self.is_gone && self.catalog.lock().get(&self.id).is_some()
    }

    /// Checks that the file is there, without keeping it open.
    pub(super) fn open(&mut self) -> Result<(), StoreError> {
        self.open_file().map(drop).map_err(|cause| self.fail(cause))
    }

    pub fn read_all(&mut self) -> Result<Bytes, StoreError> {
        fill_aligned(self.len() as usize, 0, |bytes| self.read_whole(bytes))
    }

    /// The whole block, if it is one span that the kernel has at hand. Any trouble is left for a read that may wait.
    pub fn read_if_cached(&self) -> Option<Bytes> {
        let offset = self
            .stored
            .offset_of(&self.extent)
            .filter(|_| (1..=SPAN as u64).contains(&self.len()))?;
        let kept = self.stored.output().and_then(|output| output.open_file());
        let file = kept.or_else(|| {
            open_if_cached(&self.tier.segment(&self.id, &self.stored, &self.extent)?.path)
                .map(Arc::new)
        })?;
        let fill = |room: &mut [u8]| {
            let is_sound = read_if_cached(&file, room, offset)
                && self.stored.checksum_at(&self.extent, 0) == crc32fast::hash(room);
            is_sound.then_some(()).ok_or(())
        };
        self.catalog.pool.take(self.len() as usize, true).fill_with(SPAN, fill).ok()
    }

    /// `bytes` must have the block's length.
    pub fn read_whole(&mut self, bytes: &mut [u8]) -> Result<(), StoreError> {
        bytes.chunks_mut(SPAN).try_for_each(|span| self.read_span(span))
    }

    pub(super) fn next_span(&mut self) -> Result<Option<Bytes>, StoreError> {
        let mut span = vec![0; self.span_len()];
        if span.is_empty() {
            return Ok(None);
        }
        self.read_span(&mut span).map(|()| Some(span.into()))
    }

    /// Like [`Read::read`], with the error's type intact.
    pub fn read_into(&mut self, buffer: &mut [u8]) -> Result<usize, StoreError> {
        if self.leftover.is_empty() {
            match buffer.get_mut(..self.span_len()) {
                Some([]) => return Ok(0),
                Some(span) if self.skipped == 0 => {
                    return self.read_span(span).map(|()| span.len());
                }
                _ => self.leftover = self.next_span()?.unwrap_or_default(),
            }
            self.leftover.advance(std::mem::take(&mut self.skipped));
        }
        let count = buffer.len().min(self.leftover.len());
        self.leftover.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }

    /// Its next whole spans, up to `most` bytes, for a receiver that checks them. It may give none.
    pub fn next_pages(&mut self, most: usize) -> Vec<Pages> {
        let Some(start) = self.stored.offset_of(&self.extent) else { return Vec::new() };
        let (offset, rest) = (start + self.position, self.len() - self.position);
        // A pipe holds whole pages, so a span that starts inside one leaves no room for a fourth.
        let room = most
            .min(PagePipe::CAPACITY - if offset.is_multiple_of(SPAN as u64) { 0 } else { SPAN });
        let len = if rest <= room as u64 { rest as usize } else { room / SPAN * SPAN };
        if len < UNREAD_FROM || self.skipped > 0 || !self.leftover.is_empty() {
            return Vec::new();
        }
        self.file = self.file.take().or_else(|| self.open_file().ok());
        let fill = |(file, place)| PagePipe::fill(file, offset, len, place);
        let Some(pipe) =
            self.file.as_deref().zip(self.catalog.budget.pipes.try_take(1)).and_then(fill)
        else {
            return Vec::new();
        };
        let starts = (self.position..self.position + len as u64).step_by(SPAN);
        self.position += len as u64;
        let span = |start| Pages {
            pipe: Arc::clone(&pipe),
            len: SPAN.min((self.position - start) as usize),
            checksum: self.stored.checksum_at(&self.extent, start),
        };
        starts.map(span).collect()
    }

    fn open_file(&self) -> io::Result<Arc<File>> {
        self.tier.open(&self.id, &self.stored, &self.extent)
    }

    fn span_len(&self) -> usize {
        (self.len() - self.position).min(SPAN as u64) as usize
    }

    pub(super) fn read_span(&mut self, span: &mut [u8]) -> Result<(), StoreError> {
        let read = if self.stored.offset_of(&self.extent).is_some() {
            let opened = self.file.take().map_or_else(|| self.open_file(), Ok);
            opened.and_then(|file| {
                self.stored.read_span(&**self.file.insert(file), &self.extent, self.position, span)
            })
        } else {
            self.stored.read_scattered_span(self.position, span)
        };
        read.map(|()| self.position += span.len() as u64).map_err(|cause| self.fail(cause))
    }

    /// Only damage deregisters a block. Running out of descriptors, for one, says nothing about it.
    fn fail(&mut self, cause: io::Error) -> StoreError {
        use io::ErrorKind::{InvalidData, IsADirectory, NotADirectory, NotFound, UnexpectedEof};
        let is_damage = matches!(
            cause.kind(),
            NotFound | NotADirectory | IsADirectory | UnexpectedEof | InvalidData
        ) || Errno::from_io_error(&cause) == Some(Errno::IO);
        if self.tier.is_closed() {
            return StoreError::Closed;
        } else if !is_damage {
            let segment = self.tier.segment(&self.id, &self.stored, &self.extent);
            return StoreError::from_io(
                &segment.map_or_else(|| self.id.name().into(), |segment| segment.path),
                cause,
            );
        }
        let may_vanish = self.level.uses_off_heap() && cause.kind() == NotFound;
        self.is_gone = !self.catalog.lose_file(&self.id, self.level, &self.stored) || may_vanish;
        let cause = match cause.kind() {
            NotFound => io::Error::new(NotFound, "its file is missing"),
            UnexpectedEof => io::Error::new(UnexpectedEof, "its file is truncated"),
            _ => cause,
        };
        let error = StoreError::Lost {
            id: self.part.as_ref().unwrap_or(&self.id).clone(),
            cause: cause.into(),
        };
        if !self.is_gone {
            warn!("{error}");
        }
        error
    }
}

impl Read for BlockReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_into(buffer).map_err(Into::into)
    }
}
