//! Writing the pieces of a large message to a sink, in order and off the loop.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};

use crate::threads::{Pool, catch_panic};

type End<W> = Box<dyn FnOnce(io::Result<Box<W>>) + Send>;

/// The sink is touched and dropped only on the pool. Dropping the spooler cancels its writes.
pub(super) struct Spooler<W: Write + Send + ?Sized + 'static>(Option<Arc<Inner<W>>>);

struct Inner<W: ?Sized> {
    pool: Pool,
    state: Mutex<State<W>>,
}

struct State<W: ?Sized> {
    /// `None` while a job has the sink, and once its failure has been reported.
    sink: Option<io::Result<Box<W>>>,
    pieces: VecDeque<Bytes>,
    queued_bytes: usize,
    /// Takes the sink once the pieces are written.
    end: Option<End<W>>,
}

impl<W: Write + Send + ?Sized + 'static> Spooler<W> {
    pub fn new(pool: Pool, sink: Box<W>) -> Self {
        let state =
            State { sink: Some(Ok(sink)), pieces: VecDeque::new(), queued_bytes: 0, end: None };
        Self(Some(Arc::new(Inner { pool, state: Mutex::new(state) })))
    }

    /// Apart from the piece that is being written.
    pub fn queued_bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |inner| inner.state.lock().queued_bytes)
    }

    /// Fails if an earlier write has, and then the spooler is of no more use.
    pub fn push(&self, piece: Bytes) -> io::Result<()> {
        let Some(inner) = &self.0 else { return Ok(()) };
        let mut state = inner.state.lock();
        state.sink.take_if(|sink| sink.is_err()).transpose()?;
        state.queued_bytes += piece.len();
        state.pieces.push_back(piece);
        inner.advance(state);
        Ok(())
    }

    /// Writes the `last` piece. Then `end` gets the sink or its failure, on the pool.
    pub fn finish(mut self, last: Bytes, end: impl FnOnce(io::Result<Box<W>>) + Send + 'static) {
        let Some(inner) = self.0.take() else { return };
        let mut state = inner.state.lock();
        state.queued_bytes += last.len();
        state.pieces.push_back(last);
        state.end = Some(Box::new(end));
        inner.advance(state);
    }
}

impl<W: Write + Send + ?Sized + 'static> Drop for Spooler<W> {
    fn drop(&mut self) {
        let Some(inner) = self.0.take() else { return };
        let mut state = inner.state.lock();
        state.pieces.clear();
        state.end = Some(Box::new(drop));
        inner.advance(state);
    }
}

impl<W: Write + Send + ?Sized + 'static> Inner<W> {
    /// Starts the next job, unless one is running. Each writes one piece, so that sinks take turns.
    fn advance(self: &Arc<Self>, mut state: MutexGuard<'_, State<W>>) {
        let Some(sink) = state.sink.take() else { return };
        match (sink, state.pieces.pop_front()) {
            (Ok(mut sink), Some(piece)) => {
                state.queued_bytes -= piece.len();
                let inner = Arc::clone(self);
                self.pool.run(move || {
                    let written = catch_panic(move || sink.write_all(&piece).map(|()| sink));
                    let mut state = inner.state.lock();
                    state.sink = Some(written.unwrap_or_else(|message| {
                        Err(io::Error::other(format!("its writer panicked: {message}")))
                    }));
                    inner.advance(state);
                });
            }
            (sink, _) => {
                state.pieces.clear();
                state.queued_bytes = 0;
                match state.end.take() {
                    Some(end) => self.pool.run(move || end(sink)),
                    None => state.sink = Some(sink),
                }
            }
        }
    }
}
