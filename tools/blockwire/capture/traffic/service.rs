//! The shuffle service's protocol, as messages. A whole fetch is one request, and its last chunk is the ack.

use std::net::SocketAddr;

use blockwire::wire::service::{Blocks, Call, Frame, Login, Malformed, Reply};
use blockwire::wire::{ChunkHeader, Envelope, RecordHead, RecordKind};
use blockwire::{BlockId, Dialect};
use foldhash::HashMap;
use smallvec::SmallVec;

use super::{Content, Entry, Message, Nanos};

const LARGEST_FRAME: usize = 8 << 20;
/// Past this many blocks and calls that await an answer, all are given up.
const MOST_AWAITED: usize = 1 << 19;
/// The length, the type, the id and the size of an RPC. Spark often sends them in a packet of their own.
const RPC_HEAD: usize = 21;

/// What has been asked on all connections, and not yet answered.
#[derive(Default)]
pub struct Calls {
    /// By the client's socket, and the id of the RPC or of the stream that it has opened.
    rpcs: HashMap<(SocketAddr, i64), Asked>,
    fetches: HashMap<(SocketAddr, i64), Asked>,
    awaited: usize,
    last_id: i32,
}

struct Asked {
    id: i32,
    blocks: Option<Blocks>,
    is_key_exchange: bool,
    got: SmallVec<[Entry; 1]>,
}

/// One direction of a connection.
pub struct ServiceStream {
    from: SocketAddr,
    to: SocketAddr,
    /// The start of a frame, and when it came.
    torn: (Vec<u8>, Nanos),
    /// The stream whose chunk is passing, and how much is left of that.
    chunk: (Option<i64>, u64),
    /// Spark's other RPCs have the same frames, so only a known call shows that this is the service's.
    pub is_confirmed: bool,
    pub is_encrypted: bool,
}

impl Calls {
    /// Whether `data`, on its way to `to`, begins with an RPC or with the answer to one that was seen.
    pub fn is_start(&self, data: &[u8], to: SocketAddr) -> bool {
        let Some(head) = data.first_chunk::<RPC_HEAD>() else { return false };
        let number = |at: std::ops::Range<usize>| {
            head[at].iter().fold(0_i64, |number, &byte| number << 8 | i64::from(byte))
        };
        number(0..8) == RPC_HEAD as i64 + number(17..21)
            && (head[8] == 3
                || matches!(head[8], 4 | 5) && self.rpcs.contains_key(&(to, number(9..17))))
    }

    fn ask(
        &mut self,
        key: (SocketAddr, i64),
        blocks: Option<Blocks>,
        is_key_exchange: bool,
    ) -> i32 {
        self.last_id = self.last_id % i32::MAX + 1;
        let asked = Asked { id: self.last_id, blocks, is_key_exchange, got: SmallVec::new() };
        if self.awaited > MOST_AWAITED {
            *self = Self { last_id: self.last_id, ..Self::default() };
        }
        self.awaited += 1 + asked.chunks();
        self.rpcs.insert(key, asked);
        self.last_id
    }
}

impl Asked {
    fn chunks(&self) -> usize {
        self.blocks.as_ref().map_or(0, |blocks| blocks.parts.len())
    }

    fn entry(&self, index: usize, kind: RecordKind, data_len: usize) -> Option<Entry> {
        let blocks = self.blocks.as_ref()?;
        let id = BlockId::new(blocks.name_of(*blocks.parts.get(index)?)).ok()?;
        Some(Entry {
            head: RecordHead { kind, id, data_len },
            offset: 0,
            crc32: 0,
            excerpt: Vec::new(),
        })
    }
}

impl ServiceStream {
    pub fn new(from: SocketAddr, to: SocketAddr) -> Self {
        Self {
            from,
            to,
            torn: (Vec::new(), 0),
            chunk: (None, 0),
            is_confirmed: false,
            is_encrypted: false,
        }
    }

    pub fn is_mid_frame(&self) -> bool {
        !self.torn.0.is_empty() || self.chunk.1 > 0
    }

    pub fn read(
        &mut self,
        data: &[u8],
        time: Nanos,
        calls: &mut Calls,
        found: &mut Vec<Message>,
    ) -> Result<(), Malformed> {
        let (mut torn, mut started) = std::mem::take(&mut self.torn);
        let mut rest = data;
        if torn.is_empty() {
            started = time;
        } else {
            torn.extend(data);
            rest = &torn;
        }
        while !self.is_encrypted {
            let passing =
                rest.split_off(..self.chunk.1.min(rest.len() as u64) as usize).unwrap_or_default();
            found.extend(
                self.pass_data(passing, calls)
                    .map(|(asked, content)| self.answer(asked, content, time, calls)),
            );
            let Some((frame, len)) = Frame::decode(rest, LARGEST_FRAME)? else { break };
            self.chunk = (None, frame.data_len());
            if let Frame::Rpc { id, body } = frame {
                found.push(self.request(id, body, [started, time], calls)?);
            } else {
                found.extend(
                    self.settle(frame, calls)
                        .map(|(asked, content)| self.answer(asked, content, time, calls)),
                );
            }
            (rest, started) = (&rest[len..], time);
        }
        self.torn = (if rest.len() == torn.len() { torn } else { rest.to_vec() }, started);
        Ok(())
    }

    /// Returns whether the gap lies within a chunk, so that the next frame can still be found. Its fetch is lost.
    pub fn pass_gap(&mut self, count: u64, calls: &mut Calls) -> bool {
        let lost = self.chunk.0.take().and_then(|stream| calls.fetches.remove(&(self.to, stream)));
        calls.awaited = calls.awaited.saturating_sub(lost.map_or(0, |asked| 1 + asked.chunks()));
        self.chunk.1.checked_sub(count).map(|left| self.chunk.1 = left).is_some()
    }

    fn request(
        &mut self,
        rpc: i64,
        body: &[u8],
        times: [Nanos; 2],
        calls: &mut Calls,
    ) -> Result<Message, Malformed> {
        let (login, call) = (Login::decode(body), Call::decode(body));
        self.is_encrypted = matches!(login, Some(Login::KeyExchange { .. }));
        self.is_confirmed |=
            login.is_some() || call.as_ref().is_ok_and(|call| call.app().is_some());
        let (blocks, text) = match (login, call) {
            _ if !self.is_confirmed => {
                return Err(Malformed::CallType(body.first().copied().unwrap_or_default()));
            }
            (Some(Login::Sasl { app, .. }), _) => (None, format!("login of {app}")),
            (Some(Login::KeyExchange { app, .. }), _) => (None, format!("key exchange of {app}")),
            (_, Ok(Call::Fetch { blocks, .. }))
                if (1..MOST_AWAITED).contains(&blocks.parts.len()) =>
            {
                (Some(blocks), String::new())
            }
            (_, Ok(call)) => (None, describe(&call)),
            (_, Err(cause)) => (None, format!("malformed call: {cause}")),
        };
        let id = calls.ask((self.from, rpc), blocks, self.is_encrypted);
        let asked = &calls.rpcs[&(self.from, rpc)];
        let gets = (0..asked.chunks())
            .filter_map(|index| asked.entry(index, RecordKind::Get, 0))
            .collect();
        let content =
            if asked.blocks.is_some() { Content::Records(gets) } else { Content::Call(text) };
        Ok(self.message(Envelope::request(id), content, body.len(), times))
    }

    /// What `frame` ends, and how.
    fn settle(&mut self, frame: Frame<'_>, calls: &mut Calls) -> Option<(Asked, Content)> {
        self.is_confirmed = true;
        let (stream, outcome) = match frame {
            Frame::RpcFailure { id, error } => {
                return Some((calls.rpcs.remove(&(self.to, id))?, Content::Error(error.into())));
            }
            Frame::RpcResponse { id, body } => {
                let asked = calls.rpcs.remove(&(self.to, id))?;
                self.is_encrypted = asked.is_key_exchange;
                let text = match Reply::decode(body) {
                    Ok(Reply::Stream { id, .. }) if asked.blocks.is_some() => {
                        return calls.fetches.insert((self.to, id), asked).and(None);
                    }
                    Ok(Reply::Removed(count)) => format!("removed {count} files"),
                    Ok(Reply::Cause(cause)) => format!(
                        "cause: {}",
                        ["disk", "network", "unknown", "none", "unknown algorithm"]
                            .get(usize::from(cause))
                            .unwrap_or(&"unknown")
                    ),
                    _ => "ok".to_owned(),
                };
                return Some((asked, Content::Call(text)));
            }
            Frame::Chunk { stream, index, len } => (stream, Ok((index, len))),
            Frame::Stream { name, len } => {
                Frame::chunk_named(name).map(|(stream, index)| (stream, Ok((index, len))))?
            }
            Frame::ChunkFailure { stream, error, .. } => (stream, Err(error)),
            Frame::StreamFailure { name, error } => (Frame::chunk_named(name)?.0, Err(error)),
            _ => return None,
        };
        match outcome {
            Ok((index, len)) => {
                let asked = calls
                    .fetches
                    .get_mut(&(self.to, stream))
                    .filter(|asked| asked.got.len() == index as usize)?;
                asked.got.push(asked.entry(index as usize, RecordKind::Got, len as usize)?);
                self.chunk.0 = Some(stream);
                None
            }
            Err(error) => {
                Some((calls.fetches.remove(&(self.to, stream))?, Content::Error(error.into())))
            }
        }
    }

    /// Returns the fetch that `data` completes.
    fn pass_data(&mut self, data: &[u8], calls: &mut Calls) -> Option<(Asked, Content)> {
        self.chunk.1 -= data.len() as u64;
        let key = (self.to, self.chunk.0?);
        let asked = calls.fetches.get_mut(&key)?;
        asked.got.last_mut()?.add_to_checksum(data);
        self.chunk
            .0
            .take_if(|_| self.chunk.1 == 0)
            .filter(|_| asked.got.len() == asked.chunks())?;
        let mut asked = calls.fetches.remove(&key)?;
        let got = std::mem::take(&mut asked.got);
        Some((asked, Content::Records(got)))
    }

    fn answer(&self, asked: Asked, content: Content, time: Nanos, calls: &mut Calls) -> Message {
        calls.awaited = calls.awaited.saturating_sub(1 + asked.chunks());
        let envelope =
            Envelope { error: matches!(content, Content::Error(_)), ..Envelope::ack(0, asked.id) };
        let size = content.gots().chain(&asked.got).map(|entry| entry.head.data_len).sum();
        self.message(envelope, content, size, [time; 2])
    }

    fn message(
        &self,
        envelope: Envelope,
        content: Content,
        total_size: usize,
        [started, finished]: [Nanos; 2],
    ) -> Message {
        let header = ChunkHeader {
            dialect: Dialect::default(),
            envelope,
            total_size,
            chunk_size: 0,
            sender: self.from,
        };
        Message {
            number: 0,
            header,
            source: self.from.ip(),
            receiver: self.to,
            started: started.min(finished),
            finished,
            content,
            offers_tls: false,
            is_of_service: true,
            body: None,
        }
    }
}

fn describe(call: &Call<'_>) -> String {
    match call {
        Call::Fetch { blocks, .. } => format!("fetch of {} blocks", blocks.parts.len()),
        Call::Register(registration) => {
            format!("register executor {} of {}", registration.executor, registration.app)
        }
        Call::Remove { executor, names, .. } => {
            format!("remove {} files of executor {executor}", names.len())
        }
        Call::LocalDirs { executors, .. } => {
            format!("directories of {} executors", executors.len())
        }
        Call::Diagnose { shuffle, part, .. } => {
            format!("diagnose shuffle_{shuffle}_{}_{}", part.map, part.start)
        }
        Call::Unsupported(kind) => format!("call of type {kind}"),
    }
}
