//! A block that its consumer pulls.

use std::io::{self, Read, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::{fmt, mem};

use bytes::{Buf, Bytes};
use crc32fast::Hasher;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::block::BlockId;
use crate::manager::Error;
use crate::net::{CancelOnDrop, NetError};

/// The bytes of one block, as a [`Read`] or as a `Stream` of pieces.
///
/// From a blockwire node, at most 8 MiB are sent ahead of the consumer, which may pause for any time
/// and holds up no other request. Dropping the stream stops the transfer. If a holder fails midway,
/// the next carries on, once the bytes that were given out are known to be its bytes too.
///
/// ```
/// # use blockwire::{BlockId, BlockManager, StorageLevel};
/// # let node = BlockManager::start(Default::default())?;
/// let id = BlockId::new("greeting")?;
/// node.put(&id, "hello", StorageLevel::DISK_ONLY)?;
/// assert_eq!(std::io::read_to_string(node.client().stream(vec![node.id()], &id, ..))?, "hello");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct BlockStream {
    channel: Arc<Channel>,
    /// The rest of a piece that did not fit the reader's buffer.
    unread: Bytes,
    _cancel: CancelOnDrop,
}

#[derive(Default)]
pub(super) struct Channel {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    piece: Option<Bytes>,
    /// The length and the checksum of all pieces so far.
    given: (usize, Hasher),
    /// Only the latest attempt may write.
    attempt: usize,
    end: Option<Result<(), Error>>,
    waker: Option<Waker>,
}

/// Takes one attempt's bytes, of which earlier attempts may have given the first.
pub(super) struct AttemptWriter {
    channel: Arc<Channel>,
    attempt: usize,
    repeated: (usize, Hasher),
}

impl Channel {
    /// Waits while the consumer is pausing, so that no retry is spent on that time.
    pub fn begin_attempt(self: &Arc<Self>) -> AttemptWriter {
        let mut state = self.state.lock();
        state.attempt += 1;
        self.changed.notify_all();
        self.changed.wait_while(&mut state, |state| state.piece.is_some() && state.end.is_none());
        AttemptWriter {
            channel: Arc::clone(self),
            attempt: state.attempt,
            repeated: Default::default(),
        }
    }

    pub fn end(&self, id: BlockId, outcome: Result<Option<AttemptWriter>, Error>) {
        let mut state = self.state.lock();
        state.end = Some(match outcome {
            Ok(Some(writer)) if writer.repeated.0 < state.given.0 => {
                Err(NetError::Sink(other_bytes().into()).into())
            }
            Ok(Some(_)) => Ok(()),
            Ok(None) => Err(Error::NotFound { id, lost_holder: None }),
            Err(error) => Err(error),
        });
        self.wake_consumer(state);
    }

    fn wake_consumer(&self, mut state: MutexGuard<'_, State>) {
        let waker = state.waker.take();
        drop(state);
        self.changed.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Write for AttemptWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_stale = |state: &State| state.attempt != self.attempt || state.end.is_some();
        let mut state = self.channel.state.lock();
        self.channel
            .changed
            .wait_while(&mut state, |state| state.piece.is_some() && !is_stale(state));
        if is_stale(&state) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let (seen, checksum) = &mut self.repeated;
        let is_new = *seen == state.given.0;
        let bytes = if is_new { bytes } else { &bytes[..bytes.len().min(state.given.0 - *seen)] };
        *seen += bytes.len();
        checksum.update(bytes);
        if is_new {
            state.given = self.repeated.clone();
            state.piece = Some(Bytes::copy_from_slice(bytes));
            self.channel.wake_consumer(state);
        } else if *seen == state.given.0
            && checksum.clone().finalize() != state.given.1.clone().finalize()
        {
            return Err(other_bytes());
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn other_bytes() -> io::Error {
    io::Error::other("a holder failed midway, and the next has other bytes under the block's name")
}

impl BlockStream {
    pub(super) fn new(channel: Arc<Channel>, cancel: CancelOnDrop) -> Self {
        Self { channel, unread: Bytes::new(), _cancel: cancel }
    }

    /// The next piece, for code that has no `StreamExt` at hand.
    pub async fn next_piece(&mut self) -> Option<Result<Bytes, Error>> {
        std::future::poll_fn(|context| futures_core::Stream::poll_next(Pin::new(self), context))
            .await
    }
}

impl futures_core::Stream for BlockStream {
    type Item = Result<Bytes, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if !self.unread.is_empty() {
            return Poll::Ready(Some(Ok(mem::take(&mut self.unread))));
        }
        let mut state = self.channel.state.lock();
        if let Some(piece) = state.piece.take() {
            self.channel.changed.notify_all();
            return Poll::Ready(Some(Ok(piece)));
        }
        if let Some(end) = &mut state.end {
            return Poll::Ready(mem::replace(end, Ok(())).err().map(Err));
        }
        state.waker = Some(context.waker().clone());
        Poll::Pending
    }
}

/// A failure is an [`Error`] inside the `io::Error`, and every later read fails too.
impl Read for BlockStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            let mut state = self.channel.state.lock();
            self.channel
                .changed
                .wait_while(&mut state, |state| state.piece.is_none() && state.end.is_none());
            match (state.piece.take(), &state.end) {
                (Some(piece), _) => self.unread = piece,
                (None, Some(Err(missing @ Error::NotFound { .. }))) => {
                    return Err(io::Error::new(io::ErrorKind::NotFound, missing.clone()));
                }
                (None, Some(Err(error))) => return Err(io::Error::other(error.clone())),
                (None, _) => {}
            }
            self.channel.changed.notify_all();
        }
        let count = buffer.len().min(self.unread.len());
        self.unread.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}

impl Drop for BlockStream {
    fn drop(&mut self) {
        self.channel.state.lock().end = Some(Ok(()));
        self.channel.changed.notify_all();
    }
}

impl fmt::Debug for BlockStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockStream").finish_non_exhaustive()
    }
}
