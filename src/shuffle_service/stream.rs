//! One fetch: its chunks as they come from the disk threads, and go to the client in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::batch::{Batch, Cursor};
use super::executor::Fault;
use super::shared::ServiceStats;
use crate::budget::Permit;
use crate::buffer::{FileRange, SendQueue};
use crate::wire::service::{Blocks, Frame};

pub(super) struct Stream {
    id: i64,
    blocks: Arc<Blocks>,
    /// `None` while a disk thread has it.
    cursor: Option<Box<Cursor>>,
    batches: VecDeque<Batch>,
    /// How many chunks have been asked for, and how many answered.
    asked: usize,
    answered: usize,
    /// A client fails every chunk after one that has failed.
    failure: Option<String>,
    opened: Instant,
    _list: Permit,
}

impl Stream {
    pub fn new(id: i64, cursor: Cursor, list: Permit, now: Instant) -> Self {
        let (blocks, cursor) = (Arc::clone(&cursor.blocks), Some(Box::new(cursor)));
        Self {
            id,
            blocks,
            cursor,
            batches: VecDeque::new(),
            asked: 0,
            answered: 0,
            failure: None,
            opened: now,
            _list: list,
        }
    }

    pub fn ask(&mut self, index: i32) -> Result<(), String> {
        if self.asked == self.blocks.parts.len() {
            return Err("Unknown stream ID.".into());
        } else if usize::try_from(index) != Ok(self.asked) {
            return Err(format!(
                "Received out-of-order chunk index {index} (expected {})",
                self.asked
            ));
        }
        self.asked += 1;
        Ok(())
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    pub fn is_done(&self) -> bool {
        self.answered == self.blocks.parts.len()
    }

    /// The cursor, if fewer than `batches` are at hand and there is more to read.
    pub fn poll_cursor(&mut self, batches: usize) -> Option<Box<Cursor>> {
        self.cursor.take_if(|cursor| {
            self.batches.len() < batches && !cursor.is_at_end() && self.failure.is_none()
        })
    }

    /// Frees what has been read ahead, if none of it has been asked for.
    pub fn drop_unasked(&mut self) {
        if let Some(cursor) = self.cursor.as_mut().filter(|_| self.asked == self.answered) {
            cursor.rewind(self.answered);
            self.batches = VecDeque::new();
        }
    }

    pub fn handle_batch(&mut self, cursor: Box<Cursor>, batch: Batch) {
        self.cursor = Some(cursor);
        self.batches.push_back(batch);
    }

    /// Queues up to `count` chunks, as far as they have been read and `out` has room. With `as_streams`
    /// they answer stream requests. Returns how many are whole, or why the connection must close.
    pub fn answer(
        &mut self,
        count: usize,
        as_streams: bool,
        out: &mut SendQueue,
        stats: &mut ServiceStats,
        now: Instant,
    ) -> Result<usize, String> {
        let before = self.answered;
        while self.answered < before + count && !out.is_full() {
            if let Some(error) = &self.failure {
                let (stream, index) = (self.id, self.answered as i32);
                let name = &format!("{stream}_{index}");
                out.push_with(|out| {
                    if as_streams {
                        Frame::StreamFailure { name, error }
                    } else {
                        Frame::ChunkFailure { stream, index, error }
                    }
                    .encode(out);
                });
                self.answered += 1;
            } else if self.batches.is_empty() {
                break;
            } else {
                self.send_run(before + count, as_streams, out, stats)?;
            }
        }
        if self.is_done() {
            stats.fetch_latency.record(now.saturating_duration_since(self.opened));
        }
        Ok(self.answered - before)
    }

    /// Queues pieces of the first batch whose bytes lie side by side, up to the chunk `end`.
    fn send_run(
        &mut self,
        end: usize,
        as_streams: bool,
        out: &mut SendQueue,
        stats: &mut ServiceStats,
    ) -> Result<(), String> {
        let Batch { bytes, pieces } = &mut self.batches[0];
        let (mut run, mut unread) = (pieces[0].read.start..pieces[0].read.start, None);
        while self.answered < end
            && unread.is_none()
            && let Some(piece) = pieces.pop_front()
        {
            let fault = match piece.size {
                Some(size) if size > Frame::LARGEST_CHUNK && !as_streams => Some(Fault::Lasting("a block of 2 GiB can only be streamed: lower spark.network.maxRemoteBlockSizeFetchToMem".into())),
                _ => piece.fault.map(|fault| *fault),
            };
            match (fault, piece.size) {
                (Some(Fault::Lasting(error)), Some(_)) => {
                    self.failure = Some(error);
                    pieces.clear();
                    break;
                }
                (Some(Fault::Lasting(cause) | Fault::Passing(cause)), _) => return Err(cause),
                (None, Some(len)) => {
                    let part = self.blocks.parts[self.answered];
                    stats.blocks += u64::from(part.end.abs_diff(part.start));
                    (stats.chunks, stats.bytes) = (stats.chunks + 1, stats.bytes + len);
                    if as_streams {
                        out.push_with(|out| {
                            Frame::Stream { name: &format!("{}_{}", self.id, self.answered), len }
                                .encode(out);
                        });
                        run.start += Frame::CHUNK_HEAD;
                    }
                }
                (None, None) => {}
            }
            (run.end, unread) = (
                piece.read.end,
                piece.unread.map(|(file, range)| FileRange::new(file, range, piece.loan)),
            );
            self.answered += usize::from(piece.ends_chunk);
            if as_streams {
                break;
            }
        }
        if !run.is_empty() {
            out.push(bytes.slice(run));
        }
        if let Some(file) = unread {
            out.push_file(file);
        }
        if pieces.is_empty() {
            self.batches.pop_front();
        }
        Ok(())
    }
}
