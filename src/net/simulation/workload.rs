//! Requests that say how they are to be answered, so that every byte can be checked.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use bytes::{Buf, BufMut, Bytes};
use parking_lot::Mutex;

use crate::net::{Body, FileReader, Handler, Refusal, Request, Responder, Spool};

/// Over two of the link's least windows.
const LARGEST: usize = 4_500_000;
/// Every byte of a body that the liar sends.
pub const LIE: u8 = 0xff;

static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
    let mut bytes = vec![0; LARGEST + (1 << 16)];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    bytes.into()
});

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    OnLoop,
    OnWorker,
    Later,
    Streamed,
    FromFile,
    Spooled,
    Refused,
    ReplyBreaks,
    SpoolBreaks,
    RequestBreaks,
}

/// The ways that succeed come first.
const WAYS: [Way; 10] = {
    use Way::*;
    [
        OnLoop,
        OnWorker,
        Later,
        Streamed,
        FromFile,
        Spooled,
        Refused,
        ReplyBreaks,
        SpoolBreaks,
        RequestBreaks,
    ]
};

#[derive(Clone, Copy, Debug)]
pub struct Task {
    way: Way,
    tag: u16,
    request_size: u32,
    reply_size: u32,
}

impl Task {
    /// `variety` is how many of [`WAYS`] to draw from.
    pub fn draw(random: &mut fastrand::Rng, variety: usize) -> Self {
        let (way, tag) = (WAYS[random.usize(..variety)], random.u16(..));
        let mut size = |may_be_large| match random.u8(..100) {
            0..10 => 0,
            10..85 => random.u32(..2000),
            85..98 => random.u32(..80_000),
            _ => random.u32(..if may_be_large { LARGEST as u32 } else { 600_000 }),
        };
        let request_size =
            size(matches!(way, Way::Spooled | Way::SpoolBreaks | Way::RequestBreaks));
        Self {
            way,
            tag,
            request_size,
            reply_size: size(matches!(way, Way::Streamed | Way::FromFile | Way::ReplyBreaks)),
        }
    }

    pub fn request(self) -> Body {
        let mut head = vec![self.way as u8];
        head.put_u16(self.tag);
        head.put_u32(self.request_size);
        head.put_u32(self.reply_size);
        let mut body = Body::from(head);
        let payload = self.noise(self.request_size);
        body.append(match self.way {
            Way::Streamed => streamed(payload, 0),
            Way::RequestBreaks => streamed(payload, 1),
            _ => payload.into(),
        });
        body
    }

    pub fn request_len(self) -> usize {
        11 + self.request_size as usize
    }

    pub fn must_fail(self) -> bool {
        self.way as u8 >= Way::Refused as u8
    }

    pub fn expected_reply(self) -> Bytes {
        self.noise(self.reply_size)
    }

    fn noise(self, size: u32) -> Bytes {
        NOISE.slice(usize::from(self.tag)..).slice(..size as usize)
    }

    fn read(body: &mut &[u8]) -> Option<Self> {
        let way = *WAYS.get(usize::from(body.try_get_u8().ok()?))?;
        let tag = body.try_get_u16().ok()?;
        Some(Self {
            way,
            tag,
            request_size: body.try_get_u32().ok()?,
            reply_size: body.try_get_u32().ok()?,
        })
    }
}

/// A body whose reader ends `short_by` bytes early.
fn streamed(bytes: Bytes, short_by: u64) -> Body {
    let len = bytes.len() as u64 + short_by;
    Body::from_reader(bytes.reader().take(len), len)
}

impl FileReader for bytes::buf::Reader<Bytes> {}

#[derive(Clone, Default)]
pub struct Service {
    pub postponed: Arc<Mutex<Vec<(Responder, Bytes)>>>,
    /// Counted, because a handler's panic would only become an error ack.
    pub wrong_requests: Arc<AtomicUsize>,
}

impl Service {
    fn check(&self, mut body: &[u8]) -> Option<Task> {
        if body.iter().all(|&byte| byte == LIE) {
            return None;
        }
        let task = Task::read(&mut body)
            .filter(|task| task.way != Way::RequestBreaks && body == task.noise(task.request_size));
        self.wrong_requests.fetch_add(task.is_none().into(), Relaxed);
        task
    }

    fn serve(&self, body: &[u8], responder: Responder) {
        let Some(task) = self.check(body) else { return };
        match task.way {
            Way::Later => self.postponed.lock().push((responder, task.expected_reply())),
            Way::Streamed => responder.reply(streamed(task.expected_reply(), 0)),
            Way::FromFile => {
                responder
                    .reply(Body::from_file(task.expected_reply().reader(), task.reply_size.into()));
            }
            Way::ReplyBreaks => responder.reply(streamed(task.expected_reply(), 1)),
            Way::Refused | Way::SpoolBreaks => responder.answer(Err("refused".into())),
            _ => responder.reply(task.expected_reply()),
        }
    }
}

impl Handler for Service {
    fn handle(&self, request: Request, responder: Responder) {
        self.serve(&request.body, responder);
    }

    fn answer_on_loop(&self, request: &Request) -> Option<Result<Body, Refusal>> {
        Task::read(&mut &request.body[..]).filter(|task| task.way == Way::OnLoop)?;
        Some(Ok(self.check(&request.body)?.expected_reply().into()))
    }

    fn spool(&self, mut start: &[u8], size: usize) -> Result<Option<Box<dyn Spool>>, Refusal> {
        let breaks_at = Task::read(&mut start)
            .filter(|task| task.way == Way::SpoolBreaks)
            .map_or(size, |task| usize::from(task.tag) * 16);
        Ok(Some(Box::new(Collector { service: self.clone(), body: Vec::new(), breaks_at })))
    }
}

struct Collector {
    service: Service,
    body: Vec<u8>,
    breaks_at: usize,
}

impl Write for Collector {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.body.len() > self.breaks_at {
            Err(io::ErrorKind::StorageFull.into())
        } else {
            self.body.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Spool for Collector {
    fn finish(self: Box<Self>, responder: Responder) {
        self.service.serve(&self.body, responder);
    }
}
