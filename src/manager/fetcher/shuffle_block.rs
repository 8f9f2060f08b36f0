//! One block of a map output, however large.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use bytes::{Buf, Bytes};
use foldhash::HashSet;
use parking_lot::Mutex;

use crate::block::BlockId;
use crate::buffer::aligned_at_any_size;
use crate::manager::{BlockClient, Error};
use crate::net::{CancelOnDrop, ConnectionManagerId, Promise};
use crate::wire::OutputSlice;

const PIECES_AHEAD: usize = 3;
/// Pieces start where the holder's checksums do.
const SMALLEST_PIECE: u64 = 256 << 10;
const LARGEST_PIECE: u64 = 4 << 20;

/// What one map task wrote for one reducer, as a [`Read`] or as pieces to await.
///
/// A block of up to a fifth of the bytes in flight has arrived, and is one piece. It shares the buffer
/// that it came in. A larger one is fetched as it is read, three pieces ahead. Each piece of 128 bytes or
/// more starts on a 64-byte boundary, in memory and in the block.
pub struct ShuffleBlock {
    /// Its shuffle.
    pub shuffle: u32,
    /// The map task.
    pub map: u32,
    /// The reducer.
    pub reducer: u32,
    /// Its size in bytes.
    pub size: u64,
    unread: Bytes,
    pieces: Option<Box<Pieces>>,
}

type Delivered = Option<(ConnectionManagerId, Bytes)>;

/// What the streamed blocks of one fetch share.
pub(super) struct Streaming {
    client: BlockClient,
    step: u64,
    deadline: Option<Instant>,
    /// The nodes that have not delivered a piece. Later blocks ask the master first, and do not each wait for them.
    suspects: Mutex<HashSet<ConnectionManagerId>>,
}

pub(super) struct Pieces {
    streaming: Arc<Streaming>,
    client: BlockClient,
    /// Dropping it ends the requests that are out. It is gone once the deadline has passed.
    cancel: Arc<Mutex<Option<CancelOnDrop>>>,
    /// The last node that has delivered.
    holder: ConnectionManagerId,
    slice: OutputSlice,
    name: BlockId,
    /// What has not been asked for.
    unasked: std::ops::Range<u64>,
    open: VecDeque<(u64, Promise<Delivered, Error>)>,
    failure: Option<Error>,
}

impl Streaming {
    pub fn new(client: BlockClient, largest_piece: u64, deadline: Option<Duration>) -> Arc<Self> {
        let step =
            largest_piece.clamp(SMALLEST_PIECE, LARGEST_PIECE) / SMALLEST_PIECE * SMALLEST_PIECE;
        let deadline = deadline.and_then(|time| Instant::now().checked_add(time));
        Arc::new(Self {
            client: client.for_follow_ups(),
            step,
            deadline,
            suspects: Mutex::default(),
        })
    }
}

impl Pieces {
    pub fn new(
        streaming: Arc<Streaming>,
        holder: ConnectionManagerId,
        slice: &OutputSlice,
        reducer: u32,
        size: u64,
    ) -> Self {
        let (client, cancel) = streaming.client.clone().cancellable();
        let cancel = Arc::new(Mutex::new(Some(cancel)));
        if let Some(deadline) = streaming.deadline {
            let weak = Arc::downgrade(&cancel);
            client.sender().after(deadline.saturating_duration_since(Instant::now()), move || {
                drop(weak.upgrade().and_then(|cancel| cancel.lock().take()));
            });
        }
        let name = BlockId::of_attempt(slice.shuffle, slice.map, reducer, slice.digest);
        Self {
            streaming,
            client,
            cancel,
            holder,
            slice: slice.clone(),
            name,
            unasked: 0..size,
            open: VecDeque::new(),
            failure: None,
        }
    }

    /// Fails if an earlier piece has.
    fn ask_ahead(&mut self) -> Result<(), Error> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let is_suspect =
            self.client.lookup().is_some() && self.streaming.suspects.lock().contains(&self.holder);
        let first = (!is_suspect).then_some(self.holder);
        while self.open.len() < PIECES_AHEAD && !self.unasked.is_empty() {
            let range =
                self.unasked.start..self.unasked.end.min(self.unasked.start + self.streaming.step);
            self.unasked.start = range.end;
            let output = BlockId::map_output(self.slice.shuffle, self.slice.map);
            self.open.push_back((
                range.end - range.start,
                self.client.get_piece_async(first, output, self.name.clone(), range),
            ));
        }
        Ok(())
    }

    fn take(&mut self, len: u64, outcome: Result<Delivered, Error>) -> Result<Bytes, Error> {
        let cause = match outcome {
            Ok(Some((holder, bytes))) if bytes.len() as u64 == len => {
                let suspects = &mut self.streaming.suspects.lock();
                suspects.insert(mem::replace(&mut self.holder, holder));
                suspects.remove(&holder);
                return Ok(aligned_at_any_size(bytes));
            }
            _ if self.cancel.lock().is_none() => Error::Deadline { id: self.name.clone() },
            Ok(_) => Error::NotFound { id: self.name.clone(), lost_holder: None },
            Err(cause) => cause,
        };
        self.streaming.suspects.lock().insert(self.holder);
        Err(self
            .failure
            .insert(cause.losing(self.holder, self.slice.shuffle, vec![self.slice.map]))
            .clone())
    }
}

impl ShuffleBlock {
    pub(super) fn whole(slice: &OutputSlice, reducer: u32, bytes: Bytes) -> Self {
        Self {
            shuffle: slice.shuffle,
            map: slice.map,
            reducer,
            size: bytes.len() as u64,
            unread: bytes,
            pieces: None,
        }
    }

    pub(super) fn in_pieces(slice: &OutputSlice, reducer: u32, size: u64, pieces: Pieces) -> Self {
        Self { size, pieces: Some(Box::new(pieces)), ..Self::whole(slice, reducer, Bytes::new()) }
    }

    /// The next piece, or `None` at the end of the block.
    pub async fn next_piece(&mut self) -> Result<Option<Bytes>, Error> {
        std::future::poll_fn(|context| self.poll_piece(context)).await
    }

    fn poll_piece(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Error>> {
        let Some(pieces) = self.pieces.as_mut().filter(|_| self.unread.is_empty()) else {
            return Poll::Ready(Ok(
                Some(mem::take(&mut self.unread)).filter(|piece| !piece.is_empty())
            ));
        };
        pieces.ask_ahead()?;
        let Some((len, promise)) = pieces.open.front_mut() else { return Poll::Ready(Ok(None)) };
        let (len, outcome) = (*len, ready!(Pin::new(promise).poll(context)));
        pieces.open.pop_front();
        Poll::Ready(pieces.take(len, outcome).map(Some))
    }
}

/// A failure is an [`Error`] inside the `io::Error`, and every later read fails too.
impl BufRead for ShuffleBlock {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if let Some(pieces) = self.pieces.as_mut().filter(|_| self.unread.is_empty()) {
            pieces.ask_ahead().map_err(io::Error::other)?;
            if let Some((len, promise)) = pieces.open.pop_front() {
                self.unread = pieces.take(len, promise.wait()).map_err(io::Error::other)?;
            }
        }
        Ok(&self.unread)
    }

    fn consume(&mut self, count: usize) {
        self.unread.advance(count);
    }
}

impl Read for ShuffleBlock {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

impl fmt::Debug for ShuffleBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let id = BlockId::shuffle(self.shuffle, self.map, self.reducer);
        f.debug_struct("ShuffleBlock")
            .field("id", &id)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
