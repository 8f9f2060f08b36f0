//! Answering requests.

use std::{fmt, io, thread};

use bytes::Bytes;

use super::{Body, ConnectionManagerId};
use crate::threads::catch_panic;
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
    pub(crate) is_on_link: bool,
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

    pub(crate) fn text(&self) -> &str {
        &self.0
    }
}

impl<E: fmt::Display> From<E> for Refusal {
    fn from(cause: E) -> Self {
        Self(cause.to_string())
    }
}

/// Runs a handler's code, and turns its panic into a refusal.
pub(super) fn guarded<T>(code: impl FnOnce() -> Result<T, Refusal>) -> Result<T, Refusal> {
    catch_panic(code)
        .unwrap_or_else(|message| Err(Refusal(format!("the handler panicked: {message}"))))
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
    /// Handles a request on a handler thread. It may block, or keep `responder` and answer later.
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

/// Takes the whole body of a large request as it arrives, on the handler threads.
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

/// Where a responder's word goes.
pub(super) trait Asker: Send + Sync {
    fn answer(self: Box<Self>, answer: Result<Body, Refusal>);

    fn say_working(&self, is_working: bool);
}

/// The right to answer one request, from any thread. Dropping it sends an error ack.
pub struct Responder(Option<Box<dyn Asker>>);

impl Responder {
    pub(super) fn new(asker: impl Asker + 'static) -> Self {
        Self(Some(Box::new(asker)))
    }

    /// While it is working, the request does not time out at a peer on a link. So that work must
    /// have a bound of its own.
    pub(crate) fn set_working(&self, is_working: bool) {
        self.0.iter().for_each(|asker| asker.say_working(is_working));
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
        if let Some(asker) = self.0.take() {
            asker.answer(answer);
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if self.0.is_some() {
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
        f.debug_struct("Responder").finish_non_exhaustive()
    }
}
