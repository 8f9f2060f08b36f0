//! Buffers for bodies. Large ones are reused, because faulting pages in costs more than filling them.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use parking_lot::Mutex;

use super::aligned::{ALIGNED_FROM, ALIGNMENT, slack_before};
use super::pages;
use crate::budget::Account;

/// The allocator reuses anything smaller well enough.
const POOLED_FROM: usize = 16 << 10;
/// The most that a buffer may exceed its contents by, so that a stored block is counted fairly.
const SLACK: usize = 256;
/// A buffer gets huge pages once this much has really come, so a header alone commits none.
const HUGE_PAGES_FROM: usize = 1 << 20;
/// Smaller buffers share the allocator's heap, which the advice would cut into many mappings.
const OWN_MAPPING_FROM: usize = 8 << 20;
const SEARCH_DEPTH: usize = 64;
const LARGEST_POOL: usize = 256 << 20;

/// Free buffers, oldest first.
pub(crate) struct BufferPool {
    /// The pool keeps no more than the room that this has left.
    host: Account,
    shelf: Mutex<Shelf>,
}

#[derive(Default)]
struct Shelf {
    buffers: VecDeque<Memory>,
    bytes: usize,
    /// False from a trim until the next demand, so that an idle node does not collect buffers.
    in_use: bool,
}

/// Its length is how much has been touched.
#[derive(Default)]
struct Memory(Vec<u8>);

impl Drop for Memory {
    fn drop(&mut self) {
        if self.0.capacity() >= POOLED_FROM {
            pages::release(&mut self.0);
        }
    }
}

impl BufferPool {
    pub fn new(host: Account) -> Arc<Self> {
        Arc::new(Self { host, shelf: Mutex::default() })
    }

    pub fn bytes(&self) -> usize {
        self.shelf.lock().bytes
    }

    /// Frees every buffer, and those that come back before the next is taken.
    pub fn trim(&self) {
        let _freed_after_unlocking = std::mem::take(&mut *self.shelf.lock());
    }

    /// A buffer for `size` bytes. One that is reused is resident in full, so `may_reuse` says
    /// whether the caller can afford that before the bytes have come.
    pub fn take(self: &Arc<Self>, size: usize, may_reuse: bool) -> Buffer {
        let pool = (size >= POOLED_FROM).then(|| Arc::clone(self));
        let memory = if pool.is_some() && may_reuse {
            self.reuse(capacity_for(size))
        } else {
            Memory::default()
        };
        Buffer { memory, start: 0, filled: 0, size, pool }
    }

    /// A buffer whose byte at `offset` will be aligned. All its addresses are reserved at once.
    pub fn take_aligned(self: &Arc<Self>, size: usize, offset: usize) -> Buffer {
        if size < ALIGNED_FROM {
            return self.take(size, true);
        }
        let mut buffer = self.take(size + ALIGNMENT, true);
        let bytes = &mut buffer.memory.0;
        let _ = bytes.try_reserve_exact(capacity_for(buffer.size) - bytes.len());
        let start = slack_before(bytes, offset);
        buffer.touch(start);
        (buffer.start, buffer.filled, buffer.size) = (start, start, start + size);
        buffer
    }

    fn reuse(&self, capacity: usize) -> Memory {
        let mut shelf = self.shelf.lock();
        shelf.in_use = true;
        let recent = || {
            shelf
                .buffers
                .iter()
                .map(|memory| memory.0.capacity())
                .enumerate()
                .rev()
                .take(SEARCH_DEPTH)
        };
        // Cutting a larger one down loses its other pages, so that comes second.
        let larger = || {
            recent()
                .filter(|&(_, held)| held > capacity && held / 2 <= capacity)
                .min_by_key(|&(_, held)| held)
        };
        let position =
            recent().find(|&(_, held)| held == capacity).or_else(larger).map(|(at, _)| at);
        let mut memory = position.and_then(|at| shelf.buffers.remove(at)).unwrap_or_default();
        shelf.bytes -= memory.0.capacity();
        drop(shelf);
        if let Some(excess) = memory.0.get_mut(capacity..) {
            pages::release(excess);
        }
        memory.0.truncate(capacity);
        memory.0.shrink_to(capacity);
        memory
    }

    /// Frees the oldest buffers, until the pool fits in the room that it has now.
    pub fn shrink_to_fit(&self) {
        let mut freed_after_unlocking = Vec::new();
        let mut shelf = self.shelf.lock();
        while shelf.bytes > self.capacity()
            && let Some(oldest) = shelf.buffers.pop_front()
        {
            shelf.bytes -= oldest.0.capacity();
            freed_after_unlocking.push(oldest);
        }
    }

    fn capacity(&self) -> usize {
        self.host.room().min(LARGEST_POOL)
    }

    fn give_back(&self, memory: Memory) {
        let mut shelf = self.shelf.lock();
        if shelf.in_use && memory.0.capacity() <= self.capacity() {
            shelf.bytes += memory.0.capacity();
            shelf.buffers.push_back(memory);
            drop(shelf);
            self.shrink_to_fit();
        }
    }
}

fn capacity_for(size: usize) -> usize {
    if size < POOLED_FROM { size } else { size.next_multiple_of(SLACK) }
}

/// A body of known size that is being filled.
pub(crate) struct Buffer {
    memory: Memory,
    /// Where the body starts in `memory`, and how far it has come and will come.
    start: usize,
    filled: usize,
    size: usize,
    pool: Option<Arc<BufferPool>>,
}

impl Buffer {
    pub fn size(&self) -> usize {
        self.size - self.start
    }

    pub fn missing(&self) -> usize {
        self.size - self.filled
    }

    /// The memory that this buffer keeps resident.
    pub fn committed(&self) -> usize {
        self.memory.0.len().max(self.memory.0.capacity().min(POOLED_FROM))
    }

    /// Room for up to `wanted` more bytes. Fresh memory is touched only in step with what has come.
    pub fn spare(&mut self, wanted: usize) -> &mut [u8] {
        let end = self.filled + wanted.min(self.missing());
        self.touch(end.min(self.filled + self.filled.clamp(32 << 10, 1 << 20)));
        let end = end.min(self.memory.0.len());
        &mut self.memory.0[self.filled..end]
    }

    /// Counts `count` bytes of the [`spare`](Self::spare) room as filled.
    pub fn advance(&mut self, count: usize) {
        self.filled += count;
    }

    /// Appends as much of `data` as is missing, and leaves the rest in `data`.
    pub fn fill_from(&mut self, data: &mut &[u8]) {
        let (taken, rest) = data.split_at(data.len().min(self.missing()));
        let end = self.filled + taken.len();
        self.reserve(end);
        let touched = &mut self.memory.0[self.filled..];
        let (over_old, fresh) = taken.split_at(taken.len().min(touched.len()));
        touched[..over_old.len()].copy_from_slice(over_old);
        self.memory.0.extend_from_slice(fresh);
        self.filled = end;
        *data = rest;
    }

    /// Has `read` fill all the rest, `step` bytes at a time.
    pub fn fill_with<E>(
        mut self,
        step: usize,
        mut read: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<Bytes, E> {
        while self.missing() > 0 {
            let end = self.filled + self.missing().min(step);
            self.touch(end);
            read(&mut self.memory.0[self.filled..end])?;
            self.filled = end;
        }
        Ok(self.freeze())
    }

    pub fn freeze(mut self) -> Bytes {
        if self.pool.is_some() {
            Bytes::from_owner(self)
        } else {
            let mut bytes = Bytes::from(std::mem::take(&mut self.memory.0));
            bytes.advance(self.start);
            bytes
        }
    }

    fn touch(&mut self, len: usize) {
        self.reserve(len);
        if self.memory.0.len() < len {
            self.memory.0.resize(len, 0);
        }
    }

    fn reserve(&mut self, len: usize) {
        let bytes = &mut self.memory.0;
        let capacity = capacity_for(self.size);
        if bytes.capacity() < len {
            // Once a body is plainly coming, all its addresses are reserved so that it never moves.
            // Should that fail, it grows like any vector.
            let wanted = if len < POOLED_FROM { capacity.min(2 * len) } else { capacity };
            let _ = bytes.try_reserve_exact(wanted - bytes.len());
        }
        if bytes.len() < HUGE_PAGES_FROM && len >= HUGE_PAGES_FROM && self.size >= OWN_MAPPING_FROM
        {
            pages::prefer_huge(bytes);
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.memory.0[self.start..self.filled]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.take()
            && self.missing() == 0
        {
            pool.give_back(std::mem::take(&mut self.memory));
        }
    }
}
