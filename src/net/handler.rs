//! Answering requests.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{fmt, io, thread};

use bytes::Bytes;

use super::command::{Command, Shared};
use super::{Body, ConnectionManagerId};
use crate::wire::{BUSY, Dialect};

/// A message that expects an ack.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The node that the ack will go to.
    pub sender: ConnectionManagerId,
    /// The dialect of that ack.
    pub dialect: Dialect,
    /// What the sender sent.
    pub body: Bytes,
    /// Whether large acks to the sender are still draining. [`Handler::answer_on_loop`] should then
    /// give only a small answer, which passes them. It is asked again when there is room.
    pub is_crowded: bool,
}

/// Why a request failed, as the text of its error ack. Anything displayable converts into one,
/// so `?` works in a handler.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal(pub(super) String);

impl Refusal {
    /// Tells the sender that the request did not run, and may be sent again.
    pub fn busy(cause: impl fmt::Display) -> Self {
        Self(format!("{BUSY}{cause}"))
    }

    fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        let text = payload
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(payload.downcast_ref().copied());
        Self(format!("the handler panicked: {}", text.unwrap_or("no message")))
    }
}

impl<E: fmt::Display> From<E> for Refusal {
    fn from(cause: E) -> Self {
        Self(cause.to_string())
    }
}

/// Runs a handler's code, and turns its panic into a refusal.
pub(super) fn guarded<T>(code: impl FnOnce() -> Result<T, Refusal>) -> Result<T, Refusal> {
    catch_unwind(AssertUnwindSafe(code)).unwrap_or_else(|payload| Err(Refusal::from_panic(payload)))
}

/// The same for a reader or a writer.
pub(super) fn guarded_io<T>(code: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    catch_unwind(AssertUnwindSafe(code))
        .unwrap_or_else(|_| Err(io::Error::other("its reader or writer panicked")))
}

/// The full form of a receive callback, which can answer later, answer on the loop, or stream.
///
/// ```
/// use blockwire::net::{Handler, Request, Responder};
///
/// struct AnswersFromAnotherThread;
///
/// impl Handler for AnswersFromAnotherThread {
///     fn handle(&self, request: Request, responder: Responder) {
///         std::thread::spawn(move || responder.reply(request.body));
///     }
/// }
///
/// let manager = blockwire::ConnectionManager::start(Default::default())?;
/// manager.set_handler(AnswersFromAnotherThread);
/// assert_eq!(manager.send_message_reliably_sync(manager.id(), "echo")?, "echo");
/// # Ok::<(), blockwire::NetError>(())
/// ```
pub trait Handler: Send + Sync + 'static {
    /// Handles a request on a worker. It may block, or keep `responder` and answer later.
    fn handle(&self, request: Request, responder: Responder);

    /// Answers on the event loop, which saves two thread switches. It must never block.
    /// `None`, the default, passes the request on to [`handle`](Self::handle).
    fn answer_on_loop(&self, _request: &Request) -> Option<Result<Body, Refusal>> {
        None
    }

    /// Offered the first 4 KiB of each request of more than 1 MiB, and its `size`. It may take the
    /// request as a stream, or refuse it unread. It runs on the event loop, so it must never block.
    fn spool(&self, _start: &[u8], _size: usize) -> Result<Option<Box<dyn Spool>>, Refusal> {
        Ok(None)
    }
}

/// Takes the whole body of a large request as it arrives, on a thread that may wait for a disk.
/// If the request is cut short or a write fails, it is dropped unfinished.
///
/// ```
/// use std::io::{self, Write};
/// use blockwire::net::{Body, Handler, Refusal, Request, Responder, Spool};
///
/// /// Answers with the size of a request, without ever holding a large one.
/// struct Measures;
/// struct Count(usize);
///
/// impl Handler for Measures {
///     fn handle(&self, request: Request, responder: Responder) {
///         responder.reply(request.body.len().to_string());
///     }
///     fn spool(&self, _start: &[u8], _size: usize) -> Result<Option<Box<dyn Spool>>, Refusal> {
///         Ok(Some(Box::new(Count(0))))
///     }
/// }
///
/// impl Write for Count {
///     fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
///         self.0 += bytes.len();
///         Ok(bytes.len())
///     }
///     fn flush(&mut self) -> io::Result<()> {
///         Ok(())
///     }
/// }
///
/// impl Spool for Count {
///     fn finish(self: Box<Self>, responder: Responder) {
///         responder.reply(format!("{} streamed", self.0));
///     }
/// }
///
/// let manager = blockwire::ConnectionManager::start(Default::default())?;
/// manager.set_handler(Measures);
/// let body = Body::from_reader(io::repeat(7), 5_000_000);
/// assert_eq!(manager.send_message_reliably_sync(manager.id(), body)?, "5000000 streamed");
/// # Ok::<(), blockwire::NetError>(())
/// ```
pub trait Spool: io::Write + Send {
    /// The last byte has been written.
    fn finish(self: Box<Self>, responder: Responder);
}

pub(super) struct Callback<F>(pub F);

impl<F, B> Handler for Callback<F>
where
    F: Fn(Request) -> Result<B, Refusal> + Send + Sync + 'static,
    B: Into<Body>,
{
    fn handle(&self, request: Request, responder: Responder) {
        responder.answer(guarded(|| self.0(request).map(Into::into)));
    }
}

/// Which request an answer belongs to.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    pub peer: ConnectionManagerId,
    pub request_id: i32,
    /// The peer's epoch when the request came. An answer from an earlier one is dropped.
    pub epoch: u64,
    /// What the request counts against the transit budget until it is answered.
    pub charge: usize,
}

/// The right to answer one request, from any thread. Dropping it sends an error ack.
pub struct Responder {
    shared: Arc<Shared>,
    ticket: Option<Ticket>,
}

impl Responder {
    pub(super) fn new(shared: Arc<Shared>, ticket: Ticket) -> Self {
        Self { shared, ticket: Some(ticket) }
    }

    /// Sends an ack.
    pub fn reply(self, body: impl Into<Body>) {
        self.answer(Ok(body.into()));
    }

    /// Sends an ack or an error ack.
    pub fn answer(mut self, answer: Result<Body, Refusal>) {
        self.send(answer);
    }

    fn send(&mut self, answer: Result<Body, Refusal>) {
        if let Some(ticket) = self.ticket.take() {
            self.shared.command(Command::Answer(ticket, answer));
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if self.ticket.is_some() {
            let cause = if thread::panicking() {
                "the handler panicked"
            } else {
                "the handler dropped the request"
            };
            self.send(Err(cause.into()));
        }
    }
}

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Responder").field(&self.ticket).finish()
    }
}
