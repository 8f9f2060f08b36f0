//! Buffers for bodies. Large ones are reused, because faulting pages in costs more than filling them.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

/// The allocator reuses anything smaller well enough.
const POOLED_FROM: usize = 16 << 10;
/// The most that a buffer may exceed its contents by, so that a stored block is counted fairly.
const SLACK: usize = 256;
const SEARCH_DEPTH: usize = 64;

/// Free buffers, oldest first.
pub(super) struct BufferPool {
    capacity: usize,
    shelf: Mutex<Shelf>,
}

#[derive(Default)]
struct Shelf {
    buffers: VecDeque<Vec<u8>>,
    bytes: usize,
    /// False from a trim until the next demand, so that an idle node does not collect buffers.
    in_use: bool,
}

impl BufferPool {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, shelf: Mutex::default() })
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
    pub fn take(self: &Arc<Self>, size: usize, may_reuse: bool) -> io::Result<Buffer> {
        let pool = (size >= POOLED_FROM).then(|| Arc::clone(self));
        let capacity = if pool.is_some() { size.next_multiple_of(SLACK) } else { size };
        let mut bytes = if pool.is_some() && may_reuse { self.reuse(capacity) } else { Vec::new() };
        // This reserves addresses. Pages are committed as `Buffer::spare` reaches them.
        bytes.try_reserve_exact(capacity - bytes.len()).map_err(|_| io::ErrorKind::OutOfMemory)?;
        Ok(Buffer { bytes, filled: 0, size, pool })
    }

    fn reuse(&self, capacity: usize) -> Vec<u8> {
        let mut shelf = self.shelf.lock();
        shelf.in_use = true;
        let recent = shelf.buffers.iter().enumerate().rev().take(SEARCH_DEPTH);
        let mut fitting =
            recent.filter(|(_, b)| (capacity..=capacity.saturating_mul(2)).contains(&b.capacity()));
        let position = fitting.next().map(|(at, _)| at);
        let mut bytes = position.and_then(|at| shelf.buffers.remove(at)).unwrap_or_default();
        shelf.bytes -= bytes.capacity();
        drop(shelf);
        bytes.truncate(capacity);
        bytes.shrink_to(capacity);
        bytes
    }

    fn give_back(&self, bytes: Vec<u8>) {
        let mut displaced = Vec::new();
        let mut shelf = self.shelf.lock();
        if shelf.in_use && bytes.capacity() <= self.capacity {
            shelf.bytes += bytes.capacity();
            shelf.buffers.push_back(bytes);
            while shelf.bytes > self.capacity
                && let Some(oldest) = shelf.buffers.pop_front()
            {
                shelf.bytes -= oldest.capacity();
                displaced.push(oldest);
            }
        }
    }
}

/// A body of known size that is being filled.
pub(super) struct Buffer {
    /// Its length is how much has been touched, which may be more than is filled.
    bytes: Vec<u8>,
    filled: usize,
    size: usize,
    pool: Option<Arc<BufferPool>>,
}

impl Buffer {
    pub fn missing(&self) -> usize {
        self.size - self.filled
    }

    /// The memory that this buffer keeps resident.
    pub fn committed(&self) -> usize {
        self.bytes.len().max(self.size.min(4096))
    }

    /// Room for up to `wanted` more bytes. Fresh memory is touched only in step with what has come.
    pub fn spare(&mut self, wanted: usize) -> &mut [u8] {
        let end = self.filled + wanted.min(self.missing());
        self.touch(end.min(self.filled + self.filled.clamp(32 << 10, 1 << 20)));
        let end = end.min(self.bytes.len());
        &mut self.bytes[self.filled..end]
    }

    /// Counts `count` bytes of the [`spare`](Self::spare) room as filled.
    pub fn advance(&mut self, count: usize) {
        self.filled += count;
    }

    /// Appends as much of `data` as is missing, and leaves the rest in `data`.
    pub fn fill_from(&mut self, data: &mut &[u8]) {
        let (taken, rest) = data.split_at(data.len().min(self.missing()));
        self.touch(self.filled + taken.len());
        self.bytes[self.filled..][..taken.len()].copy_from_slice(taken);
        self.filled += taken.len();
        *data = rest;
    }

    pub fn fill_exactly(&mut self, reader: &mut impl io::Read) -> io::Result<()> {
        self.touch(self.size);
        reader.read_exact(&mut self.bytes[self.filled..self.size])?;
        self.filled = self.size;
        Ok(())
    }

    pub fn freeze(mut self) -> Bytes {
        if self.pool.is_some() {
            Bytes::from_owner(self)
        } else {
            std::mem::take(&mut self.bytes).into()
        }
    }

    fn touch(&mut self, len: usize) {
        if self.bytes.len() < len {
            self.bytes.resize(len, 0);
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes[..self.filled]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.take().filter(|_| self.missing() == 0) {
            pool.give_back(std::mem::take(&mut self.bytes));
        }
    }
}
