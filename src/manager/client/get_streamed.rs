//! Getting one block into a writer.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

use super::get::absent_or_failed;
use super::part::Part;
use super::retry::{Exchange, open_stream};
use crate::block::BlockId;
use crate::manager::Error;
use crate::net::{AckUse, Body, ConnectionManagerId, Lent, NetError, Resolver};
use crate::wire::{RecordError, RecordHead, RecordKind};

pub(super) struct StreamedGet<W, F> {
    pub id: BlockId,
    pub part: Part,
    pub open: Arc<F>,
    /// The writer of the attempt that is out.
    pub writer: Option<Lent<GotWriter<W>>>,
    pub furthest: Furthest,
    pub resolver: Resolver<Option<W>, Error>,
}

/// The most bytes that any attempt has written, and the same at the last look.
#[derive(Default)]
pub(super) struct Furthest(Arc<AtomicUsize>, usize);

/// Passes on the data of the Got that an ack begins with.
pub(super) struct GotWriter<W> {
    id: BlockId,
    part: Part,
    inner: W,
    /// The length of the data.
    len: usize,
    /// How much of the data is to come. `None` until the head has been read, or if it is no such Got.
    left: Option<Result<usize, RecordError>>,
    has_begun: bool,
    furthest: Arc<AtomicUsize>,
}

impl<W: Write + Send + 'static, F: Fn() -> io::Result<W> + Send + Sync + 'static> Exchange
    for StreamedGet<W, F>
{
    fn request(&mut self) -> Result<(Body, AckUse), NetError> {
        let inner = open_stream(&*self.open).map_err(NetError::Sink)?;
        let (lent, sink) = Lent::new(GotWriter {
            id: self.id.clone(),
            part: self.part.clone(),
            inner,
            len: 0,
            left: None,
            has_begun: false,
            furthest: Arc::clone(&self.furthest.0),
        });
        self.writer = Some(lent);
        Ok((self.part.request(&self.id), sink))
    }

    fn has_engine_code(&self) -> bool {
        true
    }

    fn poll_progress(&mut self) -> bool {
        let now = self.furthest.0.load(Relaxed);
        std::mem::replace(&mut self.furthest.1, now) < now
    }

    fn finish(self, peer: ConnectionManagerId, ack: Result<Bytes, NetError>) -> Option<Self> {
        if let Some(part) = self.part.instead_after(ack.as_ref().err()) {
            return Some(Self { part, writer: None, ..self });
        }
        let take = |GotWriter { inner, left, .. }| match left {
            None => Ok(None),
            Some(Ok(0)) => Ok(Some(inner)),
            Some(other) => {
                Err(Error::BadReply { peer, cause: other.err().unwrap_or(RecordError::Truncated) })
            }
        };
        let result = match ack {
            Ok(_) => self.writer.map(Lent::take_back).map_or(Ok(None), take),
            Err(error) => absent_or_failed(error),
        };
        self.resolver.settle(result);
        None
    }
}

impl<W: Write> Write for GotWriter<W> {
    /// The first write is a whole piece of the ack, so it holds the head.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut data = bytes;
        if !std::mem::replace(&mut self.has_begun, true) {
            let size_if_ours = |head: RecordHead| {
                (head.kind == RecordKind::Got && head.id == self.id).then_some(head.data_len)
            };
            self.left = RecordHead::decode(&mut data).map(size_if_ours).transpose();
            self.len = self.left.clone().and_then(Result::ok).unwrap_or(0);
        }
        if let Some(Ok(left)) = &mut self.left {
            let data = &data[..data.len().min(*left)];
            let (wanted, done) = (self.part.wanted_of(self.len), self.len - *left);
            let here = |offset: usize| offset.saturating_sub(done).min(data.len());
            self.inner.write_all(&data[here(wanted.start)..here(wanted.end)])?;
            *left -= data.len();
            self.furthest.fetch_max(self.len - *left, Relaxed);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
