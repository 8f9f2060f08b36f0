//! The index of a map output, which also ends its bytes so that a copy needs nothing else.
//!
//! After the blocks come an end offset for each reducer, the checksums, the number of reducers and a
//! mark. Each block has a checksum for each [`SPAN`] of its own, so it is read like a block in a file of its own.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use bytes::BufMut;
use md5::{Digest, Md5};
use parking_lot::{Mutex, MutexGuard};

use crate::block::{MOST_REDUCERS, Outline, Verdict};

/// The bytes under one checksum: few enough to be checked while they are still in the CPU's cache.
pub(in crate::store) const SPAN: usize = 256 << 10;
const MARK: [u8; 4] = *b"BWO1";

pub(in crate::store) struct MapOutput {
    state: Mutex<OutputState>,
    sums: Box<[u32]>,
    /// Kept open while there is room among the store's descriptors.
    pub(super) file: Mutex<Option<Arc<File>>>,
}

pub(in crate::store) struct OutputState {
    pub outline: Outline,
    pub verdict: Verdict,
}

/// Follows the bytes of an output, which come in the order of their reducers.
#[derive(Default)]
pub(in crate::store) struct IndexBuilder {
    /// Of the reducers before the current one.
    ends: Vec<u64>,
    len: u64,
    sums: Vec<u32>,
    span: crc32fast::Hasher,
}

/// Where a block's checksums start. No block has more spans than the next one's place leaves room for.
fn first_sum(reducer: usize, start: u64) -> usize {
    reducer + (start / SPAN as u64) as usize
}

impl IndexBuilder {
    pub fn reducer(&self) -> u32 {
        self.ends.len() as u32
    }

    pub fn extend(&mut self, reducer: u32, mut bytes: &[u8]) {
        self.skip_to(reducer);
        while !bytes.is_empty() {
            let room = SPAN - self.begun_of_span();
            let now = bytes.split_off(..bytes.len().min(room)).unwrap_or_default();
            self.span.update(now);
            self.len += now.len() as u64;
            if now.len() == room {
                self.end_span();
            }
        }
    }

    /// Of the reducers so far.
    pub fn sizes(&self) -> Vec<u64> {
        let starts = [0].iter().chain(&self.ends);
        starts.zip(self.ends.iter().chain([&self.len])).map(|(start, end)| end - start).collect()
    }

    /// Returns the bytes that end the output, too.
    pub fn finish(mut self, reducers: u32) -> (Vec<u8>, MapOutput) {
        self.skip_to(reducers);
        let trailer = encode(self.ends.iter().copied(), &self.sums);
        let output = MapOutput::new(&self.ends, self.sums, Md5::new_with_prefix(&trailer));
        (trailer, output)
    }

    fn skip_to(&mut self, reducer: u32) {
        while self.reducer() < reducer {
            if self.begun_of_span() > 0 {
                self.end_span();
            }
            self.ends.push(self.len);
            self.sums.resize(first_sum(self.ends.len(), self.len), 0);
        }
    }

    fn begun_of_span(&self) -> usize {
        ((self.len - self.ends.last().unwrap_or(&0)) % SPAN as u64) as usize
    }

    fn end_span(&mut self) {
        self.sums.push(self.span.clone().finalize());
        self.span.reset();
    }
}

impl MapOutput {
    fn new(ends: &[u64], sums: Vec<u32>, trailer: Md5) -> Self {
        let digest = bytes::Buf::get_u64(&mut &trailer.finalize()[..]);
        let state =
            Mutex::new(OutputState { outline: Outline::new(digest, ends), verdict: Verdict::Open });
        Self { state, sums: sums.into(), file: Mutex::default() }
    }

    /// From the end of a copy of `len` bytes. `None` if those are no map output.
    pub(super) fn read(mut file: File, len: u64) -> io::Result<Option<Self>> {
        let Some(tail_at) = len.checked_sub(8) else { return Ok(None) };
        file.seek(SeekFrom::Start(tail_at))?;
        let (reducers, mark) = (u32::from_be_bytes(read_array(&mut file)?), read_array(&mut file)?);
        // The blocks, and a checksum for each whole span of them, are what the reducers leave.
        let rest = tail_at
            .checked_sub(12 * u64::from(reducers))
            .filter(|_| mark == MARK && reducers <= MOST_REDUCERS);
        let Some(total) = rest.map(|rest| rest - rest / (SPAN as u64 + 4) * 4) else {
            return Ok(None);
        };
        file.seek(SeekFrom::Start(total))?;
        let mut file = BufReader::new(file);
        let ends = (0..reducers)
            .map(|_| read_array(&mut file).map(u64::from_be_bytes))
            .collect::<io::Result<Vec<_>>>()?;
        let sums = first_sum(ends.len(), total);
        if !ends.is_sorted()
            || *ends.last().unwrap_or(&0) != total
            || total + 8 * u64::from(reducers) + 4 * sums as u64 != tail_at
        {
            return Ok(None);
        }
        let sums = (0..sums)
            .map(|_| read_array(&mut file).map(u32::from_be_bytes))
            .collect::<io::Result<Vec<_>>>()?;
        let trailer = Md5::new_with_prefix(encode(ends.iter().copied(), &sums));
        Ok(Some(Self::new(&ends, sums, trailer)))
    }

    pub fn open_file(&self) -> Option<Arc<File>> {
        self.file.lock().clone()
    }

    pub fn state(&self) -> MutexGuard<'_, OutputState> {
        self.state.lock()
    }

    /// The checksums of the block of `reducer`, which lies at `range`.
    pub(super) fn sums_of(&self, reducer: u32, range: &Range<u64>) -> &[u32] {
        &self.sums[first_sum(reducer as usize, range.start)..]
            [..(range.end - range.start).div_ceil(SPAN as u64) as usize]
    }

    pub(super) fn trailer(&self) -> Vec<u8> {
        let outline = &self.state().outline;
        encode((0..outline.reducers()).map(|reducer| outline.start_of(reducer + 1)), &self.sums)
    }

    pub(super) fn weight(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.sums) + self.state().outline.weight()
    }
}

fn encode(ends: impl ExactSizeIterator<Item = u64>, sums: &[u32]) -> Vec<u8> {
    let (reducers, mut trailer) =
        (ends.len(), Vec::with_capacity(8 * ends.len() + 4 * sums.len() + 8));
    ends.for_each(|end| trailer.put_u64(end));
    for &sum in sums.iter() {
        trailer.put_u32(sum);
    }
    trailer.put_u32(reducers as u32);
    trailer.extend(MARK);
    trailer
}

fn read_array<const N: usize>(source: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes).map(|()| bytes)
}
