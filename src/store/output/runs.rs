//! Putting records in the order of their reducers, in bounded memory.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::BufMut;

/// What a writer holds before it spills, and again while it merges.
pub(super) const BUFFER: usize = 16 << 20;
/// In a spill, a reducer and a length come before each reducer's bytes.
const HEAD: usize = 12;

/// Records in the order in which they came.
#[derive(Default)]
pub(super) struct Records {
    bytes: Vec<u8>,
    /// A reducer, and where its bytes start and end. Neighbours for one reducer are joined.
    extents: Vec<[u32; 3]>,
}

impl Records {
    pub fn weight(&self) -> usize {
        self.bytes.len() + 2 * size_of_val(&self.extents[..])
    }

    pub fn push(&mut self, reducer: u32, bytes: &[u8]) {
        let start = self.bytes.len() as u32;
        self.bytes.extend_from_slice(bytes);
        match self.extents.last_mut() {
            Some([last, _, end]) if *last == reducer => *end = self.bytes.len() as u32,
            _ => self.extents.push([reducer, start, self.bytes.len() as u32]),
        }
    }

    /// Passes them on by reducer, and each reducer's in their order, with the size of all that it has.
    pub fn drain<E>(
        &mut self,
        reducers: u32,
        mut take: impl FnMut(u32, u64, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        // A counting sort, in which `places` is where each reducer's next extent goes.
        let mut places = vec![0_u32; reducers as usize + 1];
        self.extents.iter().for_each(|&[reducer, ..]| places[reducer as usize + 1] += 1);
        (1..places.len()).for_each(|at| places[at] += places[at - 1]);
        let mut sorted = vec![[0; 3]; self.extents.len()];
        for extent @ [reducer, ..] in self.extents.drain(..) {
            sorted[places[reducer as usize] as usize] = extent;
            places[reducer as usize] += 1;
        }
        for extents in sorted.chunk_by(|a, b| a[0] == b[0]) {
            let size = extents.iter().map(|[_, start, end]| u64::from(end - start)).sum();
            for &[reducer, start, end] in extents {
                take(reducer, size, &self.bytes[start as usize..end as usize])?;
            }
        }
        self.bytes.clear();
        Ok(())
    }
}

pub(super) fn encode_head(reducer: u32, size: u64) -> [u8; HEAD] {
    let mut head = [0; HEAD];
    let mut room = &mut head[..];
    room.put_u32(reducer);
    room.put_u64(size);
    head
}

/// Reads a part of a file that is sorted by reducer, and checks it at its end.
pub(super) struct Run<'a> {
    file: &'a File,
    unread: Range<u64>,
    buffer: Vec<u8>,
    buffered: Range<usize>,
    checksum: (crc32fast::Hasher, u32),
    /// The reducers and sizes of a run that has no heads in it.
    heads: Option<Box<dyn Iterator<Item = (u32, u64)> + 'a>>,
}

impl<'a> Run<'a> {
    /// It is one of `runs`, which share the memory.
    pub fn new(file: &'a File, range: Range<u64>, checksum: u32, runs: usize) -> Self {
        let buffer = vec![0; (BUFFER / runs).clamp(4 << 10, 256 << 10)];
        Self {
            file,
            unread: range,
            buffer,
            buffered: 0..0,
            checksum: (Default::default(), checksum),
            heads: None,
        }
    }

    pub fn with_heads(self, heads: impl Iterator<Item = (u32, u64)> + 'a) -> Self {
        Self { heads: Some(Box::new(heads)), ..self }
    }

    fn next_head(&mut self) -> io::Result<Option<(u32, u64)>> {
        if self.unread.is_empty() && self.buffered.is_empty() {
            return if self.checksum.0.clone().finalize() == self.checksum.1 {
                Ok(None)
            } else {
                Err(damage())
            };
        } else if let Some(heads) = &mut self.heads {
            return heads.next().map(Some).ok_or_else(damage);
        }
        let (mut head, mut filled) = ([0; HEAD], 0);
        while filled < HEAD {
            let bytes = self.next_bytes((HEAD - filled) as u64)?;
            head[filled..][..bytes.len()].copy_from_slice(bytes);
            filled += bytes.len();
        }
        let mut head = &head[..];
        Ok(Some((bytes::Buf::get_u32(&mut head), bytes::Buf::get_u64(&mut head))))
    }

    fn next_bytes(&mut self, most: u64) -> io::Result<&[u8]> {
        if self.buffered.is_empty() {
            let len = (self.unread.end - self.unread.start).min(self.buffer.len() as u64) as usize;
            if len == 0 {
                return Err(damage());
            }
            self.file.read_exact_at(&mut self.buffer[..len], self.unread.start)?;
            self.checksum.0.update(&self.buffer[..len]);
            (self.unread.start, self.buffered) = (self.unread.start + len as u64, 0..len);
        }
        let (start, len) = (self.buffered.start, most.min(self.buffered.len() as u64) as usize);
        self.buffered.start += len;
        Ok(&self.buffer[start..][..len])
    }
}

/// Passes on the bytes of `runs` by reducer, and each reducer's in the order of the runs.
pub(super) fn merge(
    runs: &mut [Run<'_>],
    reducers: u32,
    mut take: impl FnMut(u32, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut next = BinaryHeap::new();
    for (number, run) in runs.iter_mut().enumerate() {
        next.extend(run.next_head()?.map(|(reducer, size)| Reverse((reducer, number, size))));
    }
    while let Some(Reverse((reducer, number, mut left))) = next.pop() {
        while left > 0 && reducer < reducers {
            let bytes = runs[number].next_bytes(left)?;
            left -= bytes.len() as u64;
            take(reducer, bytes)?;
        }
        match runs[number].next_head()? {
            Some((later, size)) if reducer < later && later < reducers => {
                next.push(Reverse((later, number, size)));
            }
            None if reducer < reducers => {}
            _ => return Err(damage()),
        }
    }
    Ok(())
}

fn damage() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "records that were spilled to it are damaged")
}
