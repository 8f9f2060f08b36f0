//! One client's connection. It does no I/O, and says which work the disk threads should do.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::batch::{Batch, Cursor};
use super::executor::Fault;
use super::layer::Layer;
use super::login::Standing;
use super::shared::Shared;
use super::stream::Stream;
use crate::budget::Permit;
use crate::buffer::SendQueue;
use crate::reactor::{self, later};
use crate::wire::service::{Blocks, Call, Frame, Login, Part, Reply};

const LARGEST_FRAME: usize = 8 << 20;
const LARGEST_LOGIN: usize = 8 << 10;
const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
/// Senders that pause in large frames would hold all the memory for requests. This is within Spark's retries.
const LARGE_FRAME_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_STREAMS: usize = 4096;
/// With this many frames and runs of chunks to answer, no more is read.
const MOST_DUE: usize = 8192;
const STREAM_OVERHEAD: usize = 512;
/// An error may quote the request.
const LONGEST_ERROR: usize = 2000;

pub(super) struct Session {
    shared: Arc<Shared>,
    pub peer: SocketAddr,
    standing: Standing,
    /// What has come and has not been parsed.
    input: (Vec<u8>, Permit),
    out: SendQueue,
    streams: HashMap<i64, Stream>,
    next_stream: i64,
    /// Answers keep the order of their requests, which is all that matches them to stream requests.
    due: VecDeque<Due>,
    work: Vec<Work>,
    /// How much of it has been handed out and is not done.
    working: usize,
    stage: Stage,
    is_encrypted: bool,
    opened: Instant,
    moved_at: Instant,
    /// Since when the frame in `input` has been awaited.
    frame_began: Instant,
}

enum Stage {
    Serving,
    /// Later frames wait for the answer to this call, which may register what they fetch.
    InCall,
    /// What is queued goes out first, in the clear.
    Encrypting(Box<dyn Layer>),
    Closing,
}

enum Due {
    Chunks { stream: i64, count: usize, as_streams: bool },
    Frame(Vec<u8>, #[allow(dead_code, reason = "it is only dropped")] Permit),
}

pub(super) enum Work {
    Read(i64, Box<Cursor>),
    Call(i64, Vec<u8>, Permit),
}

pub(super) enum Done {
    Read(i64, Box<Cursor>, Batch),
    Call(i64, Result<Vec<u8>, Fault>),
}

/// What the connection needs once all has been written.
pub(super) enum Change {
    Encrypt(Box<dyn Layer>),
    Close,
}

/// Every method that can fail gives the reason to close the connection.
impl Session {
    pub fn new(shared: Arc<Shared>, peer: SocketAddr, now: Instant) -> Self {
        let (out, streams, due, work, working) = Default::default();
        let (standing, input, is_encrypted) = (
            Standing::new(&shared.config),
            (Vec::new(), shared.requests.take(0)),
            shared.config.tls.is_some(),
        );
        Self {
            shared,
            peer,
            standing,
            input,
            out,
            streams,
            next_stream: fastrand::i64(0..i64::MAX / 2),
            due,
            work,
            working,
            stage: Stage::Serving,
            is_encrypted,
            opened: now,
            moved_at: now,
            frame_began: now,
        }
    }

    pub fn handle_bytes(&mut self, bytes: &[u8], now: Instant) -> Result<(), String> {
        self.moved_at = now;
        let mut input = std::mem::take(&mut self.input.0);
        let is_continued = !input.is_empty();
        input.extend(if is_continued { bytes } else { &[] });
        let mut rest = if is_continued { &input[..] } else { bytes };
        while reactor::Session::wants_to_read(self) {
            let limit = if self.standing.is_admitted() { LARGEST_FRAME } else { LARGEST_LOGIN };
            let hint = if self.is_encrypted {
                ": do both sides have the same spark.network.crypto settings?"
            } else {
                ""
            };
            let Some((frame, len)) =
                Frame::decode(rest, limit).map_err(|cause| format!("{cause}{hint}"))?
            else {
                break;
            };
            self.handle_frame(frame, now)?;
            rest = &rest[len..];
        }
        if !is_continued || rest.len() < input.len() {
            self.frame_began = now;
        }
        self.input.0 =
            if is_continued && rest.len() == input.len() { input } else { rest.to_vec() };
        self.input.1.resize(self.input.0.capacity());
        if self.shared.requests.is_full()
            && (self.input.0.len() > LARGEST_LOGIN || self.due.len() > 16)
        {
            return Err("too much memory is taken by requests".into());
        }
        let was_paused = self.due.len() >= MOST_DUE;
        self.answer(now)?;
        if was_paused && self.due.len() < MOST_DUE { self.handle_bytes(&[], now) } else { Ok(()) }
    }

    pub fn handle_done(&mut self, done: Done, now: Instant) -> Result<(), String> {
        self.working -= 1;
        match done {
            Done::Read(id, cursor, batch) => self
                .streams
                .get_mut(&id)
                .map(|stream| stream.handle_batch(cursor, batch))
                .unwrap_or_default(),
            Done::Call(_, Err(Fault::Passing(cause))) => return Err(cause),
            Done::Call(id, outcome) => {
                (self.stage, self.frame_began) = (Stage::Serving, now);
                self.reply(
                    id,
                    outcome.map_err(|(Fault::Lasting(error) | Fault::Passing(error))| error),
                );
            }
        }
        self.handle_bytes(&[], now)
    }

    pub fn handle_sent(&mut self, now: Instant) -> Result<(), String> {
        if self.out.is_empty() {
            self.out = SendQueue::default();
        }
        self.handle_bytes(&[], now)
    }

    pub fn poll_work(&mut self) -> Option<Work> {
        self.work.pop().inspect(|_| self.working += 1)
    }

    pub fn poll_change(&mut self) -> Option<Change> {
        let is_written = self.out.is_empty() && self.due.is_empty();
        match std::mem::replace(&mut self.stage, Stage::Serving) {
            Stage::Encrypting(layer) if is_written => Some(Change::Encrypt(layer)),
            Stage::Closing if is_written => Some(Change::Close),
            stage => {
                self.stage = stage;
                None
            }
        }
    }

    fn handle_frame(&mut self, frame: Frame<'_>, now: Instant) -> Result<(), String> {
        match frame {
            Frame::Rpc { id, body } => return self.handle_rpc(id, body, now),
            _ if !self.standing.is_admitted() => {
                return Err("it has sent a request before its login".into());
            }
            Frame::ChunkRequest { stream, index } => {
                if let Err(error) = &self.ask(stream, index, false) {
                    self.queue(Frame::ChunkFailure { stream, index, error });
                }
            }
            Frame::StreamRequest { name } => {
                let name = &name[..name.floor_char_boundary(LONGEST_ERROR)];
                let chunk = Frame::chunk_named(name).ok_or_else(|| "Unknown stream ID.".to_owned());
                if let Err(error) = &chunk.and_then(|(stream, index)| self.ask(stream, index, true))
                {
                    self.queue(Frame::StreamFailure { name, error });
                }
            }
            Frame::OneWay { .. } => {}
            Frame::MergedMeta { id, is_answer: false } => {
                self.reply(id, Err("Cannot handle shuffle block merge".into()));
            }
            Frame::Upload { id, .. } => {
                self.reply(id, Err("Cannot handle shuffle block merge".into()));
                self.stage = Stage::Closing;
            }
            _ => return Err("it has sent an answer".into()),
        }
        Ok(())
    }

    fn handle_rpc(&mut self, id: i64, body: &[u8], now: Instant) -> Result<(), String> {
        if let Some(login) = Login::decode(body) {
            let (answer, layer) = self
                .standing
                .step(login, body, &self.shared.config)
                .map_or_else(|error| (Err(error), None), |(answer, layer)| (Ok(answer), layer));
            self.is_encrypted |= layer.is_some();
            self.stage = layer.map_or(
                if answer.is_ok() { Stage::Serving } else { Stage::Closing },
                Stage::Encrypting,
            );
            self.reply(id, answer);
            return Ok(());
        }
        let call = self
            .standing
            .authorise(None)
            .and_then(|()| Call::decode(body).map_err(|cause| cause.to_string()));
        match call.and_then(|call| self.standing.authorise(call.app()).map(|()| call)) {
            Err(error) => self.reply(id, Err(error)),
            Ok(Call::Fetch { app, executor, blocks }) => {
                let handle = self.open(app, executor, blocks, now)?;
                self.reply(id, Ok(handle.encode()));
            }
            Ok(_) => {
                self.stage = Stage::InCall;
                self.work.push(Work::Call(
                    id,
                    body.to_vec(),
                    self.shared.requests.take(body.len()),
                ));
            }
        }
        Ok(())
    }

    fn open(
        &mut self,
        app: &str,
        executor: &str,
        blocks: Blocks,
        now: Instant,
    ) -> Result<Reply<'static>, String> {
        let weight = STREAM_OVERHEAD
            + app.len()
            + executor.len()
            + blocks.parts.capacity() * size_of::<Part>();
        let list = self
            .shared
            .requests
            .try_take(weight)
            .filter(|_| self.streams.len() < MOST_STREAMS)
            .ok_or("too many streams are open, or their lists take too much memory")?;
        let (id, chunks) = (self.next_stream, blocks.parts.len() as i32);
        self.next_stream += 1;
        if chunks > 0 {
            let mut stream = Stream::new(
                id,
                Cursor::new(
                    id,
                    app,
                    executor,
                    blocks.into(),
                    !self.is_encrypted && cfg!(target_os = "linux"),
                ),
                list,
                now,
            );
            // What is read before it is asked for leaves half of the memory to what is.
            let may_read_ahead =
                !self.shared.read_ahead.is_half_full() && self.working + self.work.len() < 4;
            self.work.extend(
                stream.poll_cursor(may_read_ahead.into()).map(|cursor| Work::Read(id, cursor)),
            );
            self.streams.insert(id, stream);
        }
        Ok(Reply::Stream { id, chunks })
    }

    fn ask(&mut self, id: i64, index: i32, as_stream: bool) -> Result<(), String> {
        self.streams.get_mut(&id).ok_or("Unknown stream ID.")?.ask(index)?;
        match self.due.back_mut() {
            Some(Due::Chunks { stream, count, as_streams })
                if (*stream, *as_streams) == (id, as_stream) =>
            {
                *count += 1;
            }
            _ => self.due.push_back(Due::Chunks { stream: id, count: 1, as_streams: as_stream }),
        }
        Ok(())
    }

    /// Queues the answers that are due, as far as their blocks have been read.
    fn answer(&mut self, now: Instant) -> Result<(), String> {
        while let Some(due) = self.due.front_mut() {
            match due {
                Due::Frame(..) if self.out.is_full() => break,
                Due::Frame(frame, _) => self.out.push(std::mem::take(frame).into()),
                Due::Chunks { stream: id, count, as_streams } => {
                    let stream = self
                        .streams
                        .get_mut(id)
                        .expect("a stream stays until its last chunk is answered");
                    let had_failed = stream.failure().is_some();
                    *count -= stream.answer(
                        *count,
                        *as_streams,
                        &mut self.out,
                        &mut self.shared.stats.lock(),
                        now,
                    )?;
                    if let Some(error) = stream.failure().filter(|_| !had_failed) {
                        self.shared.note_failure(self.peer, error);
                    }
                    let batches = if self.shared.read_ahead.is_half_full() {
                        stream.drop_unasked();
                        (*count > 0 && self.out.is_empty()).into()
                    } else {
                        2
                    };
                    self.work
                        .extend(stream.poll_cursor(batches).map(|cursor| Work::Read(*id, cursor)));
                    if stream.is_done() {
                        self.streams.remove(id);
                    } else if *count > 0 {
                        break;
                    }
                }
            }
            self.due.pop_front();
        }
        Ok(())
    }

    fn reply(&mut self, id: i64, answer: Result<Vec<u8>, String>) {
        match &answer {
            Ok(body) => self.queue(Frame::RpcResponse { id, body }),
            Err(error) => self.queue(Frame::RpcFailure {
                id,
                error: &error[..error.floor_char_boundary(LONGEST_ERROR)],
            }),
        }
    }

    fn queue(&mut self, frame: Frame<'_>) {
        if let Frame::RpcFailure { error, .. }
        | Frame::ChunkFailure { error, .. }
        | Frame::StreamFailure { error, .. } = frame
        {
            self.shared.note_failure(self.peer, error);
        }
        let mut encoded = Vec::new();
        frame.encode(&mut encoded);
        let permit = self.shared.requests.take(encoded.len() + size_of::<Due>());
        self.due.push_back(Due::Frame(encoded, permit));
    }
}

impl reactor::Session for Session {
    fn wants_to_read(&self) -> bool {
        matches!(self.stage, Stage::Serving) && self.due.len() < MOST_DUE
    }

    fn wants_to_write(&self) -> bool {
        !self.out.is_empty()
    }

    fn poll_read_room(&mut self) -> (&mut [u8], usize) {
        (&mut [], usize::MAX)
    }

    fn poll_transmit(&mut self) -> Option<&mut SendQueue> {
        Some(&mut self.out).filter(|out| !out.is_empty())
    }

    /// A slow disk is no fault of the client's.
    fn poll_deadline(&self) -> Option<Instant> {
        let login = (!self.standing.is_admitted()).then(|| self.opened + LOGIN_TIMEOUT);
        let is_in_large_frame = self.input.0.len() > LARGEST_LOGIN && self.wants_to_read();
        login
            .or(is_in_large_frame.then(|| self.frame_began + LARGE_FRAME_TIMEOUT))
            .or((self.working == 0).then(|| later(self.moved_at, self.shared.config.idle_timeout)))
    }
}
