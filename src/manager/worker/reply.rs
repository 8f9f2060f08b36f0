//! The answer to a message's Gets.

use std::fmt::Write;
use std::io::{self, Read};
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;

use crate::block::BlockId;
use crate::budget::{Account, Permit};
use crate::buffer::{COPY_BELOW, Pages};
use crate::manager::outputs::{self, Stretch};
use crate::manager::protocol::{record_body, within};
use crate::net::{Body, FileReader, Limits, NetError, Refusal, Request};
use crate::store::{BlockReader, BlockStore, Content, Found, Origin, StoreError};
use crate::wire::{Absence, BUSY, Dialect, Filler, GetOutputs, RecordHead, RecordKind};

/// A client asks again for the blocks that an error does not name.
const LONGEST_ERROR: usize = 256 << 10;
/// What one reply may hold. Its further blocks are looked up as the peer takes them.
pub(super) const MOST_HELD: usize = 2 << 20;
/// The same for the large blocks in memory that it keeps from being evicted.
const MOST_LENT: usize = 8 << 20;
/// A smaller block in a file is read by whoever makes the reply, and not as the peer takes it.
const READ_AT_ONCE_BELOW: u64 = 128 << 10;
const DEFERRED_AT_A_TIME: usize = 64;
/// What a block that is not copied takes in a reply: its parts, and its loan or its reader.
const RECORD_OVERHEAD: usize = 512;

pub(super) const WHOLE: Range<u64> = 0..u64::MAX;

/// The answer to a message that is one Get. A value is encoded here.
pub(super) fn sole(
    id: &BlockId,
    range: &Range<u64>,
    found: Result<Option<Found>, StoreError>,
    dialect: Dialect,
) -> Result<Body, Refusal> {
    let cause = match found {
        Ok(Some(found)) => return Ok(record_body(RecordKind::Got, id, data_of(id, found, range)?)),
        Ok(None) => None,
        Err(error) => Some(cause_of_loss(error)?),
    };
    if fails_the_request(id, dialect) {
        Err(absence(id, cause.as_deref()).into())
    } else {
        Ok(Body::default())
    }
}

/// The answer to a request for the blocks of map outputs. `permit` is for as much as it may hold.
pub(super) fn of_outputs(
    store: &BlockStore,
    request: &GetOutputs,
    id: &BlockId,
    mut permit: Permit,
) -> Result<Body, Refusal> {
    let stretches = outputs::answer(store, request, READ_AT_ONCE_BELOW, permit.bytes())?;
    let weight = |stretch: &Stretch| {
        RECORD_OVERHEAD + if let Stretch::Read(bytes) = stretch { bytes.len() } else { 0 }
    };
    permit.resize(stretches.iter().map(weight).sum());
    let (mut data, permit) = (Body::default(), Arc::new(permit));
    for stretch in stretches {
        data.append(match stretch {
            Stretch::Read(bytes) => {
                Body::from(Bytes::from_owner(Counted(bytes, Arc::clone(&permit)))).counted()
            }
            Stretch::Unread(reader) => data_of(id, Found::File(reader), &WHOLE)?,
        });
    }
    Ok(record_body(RecordKind::Got, id, data))
}

struct Counted(Bytes, #[allow(dead_code, reason = "it is only dropped")] Arc<Permit>);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// The answer to the Gets in a message of several records.
pub(super) struct BatchReply<'a> {
    store: &'a BlockStore,
    dialect: Dialect,
    gots: Gots,
    /// The blocks that follow `gots`, with their sizes, and the permit for all such lists.
    deferred: Vec<(BlockId, usize)>,
    deferring: Arc<Permit>,
    /// A line for each block that fails the request.
    absences: String,
    /// So that a value named many times is encoded once.
    encoded: HashMap<BlockId, Bytes>,
}

impl<'a> BatchReply<'a> {
    /// What the list of deferred blocks may come to.
    pub fn cost_of(id: &BlockId) -> usize {
        size_of::<(BlockId, usize)>() + id.name().len()
    }

    pub fn new(store: &'a BlockStore, request: &Request, deferring: Permit) -> Self {
        let layout = Layout { position: 0, has_fillers: request.is_on_link };
        let (gots, dialect) = (Gots::new(deferring.account().clone(), layout), request.dialect);
        let (deferred, absences, encoded) = Default::default();
        Self { store, dialect, gots, deferred, deferring: Arc::new(deferring), absences, encoded }
    }

    pub fn has_failed(&self) -> bool {
        !self.absences.is_empty()
    }

    /// May wait for the disk.
    pub fn add(&mut self, id: &BlockId) -> Result<(), Refusal> {
        let is_scarce = self.gots.account.is_half_full();
        let holds_it =
            !(is_scarce || self.has_failed()) && self.deferred.is_empty() && self.gots.has_room();
        let cause = match self.store.find(id, if holds_it { Origin::Peer } else { Origin::Caller })
        {
            Ok(Some(_)) if self.has_failed() => return Ok(()),
            // Only its encoding has a size, and the threads that read deferred blocks run no engine's code.
            Ok(Some(Found::Memory(value @ Content::Value { .. }))) => {
                let bytes =
                    self.encoded.get(id).cloned().map_or_else(|| value.into_bytes(id), Ok)?;
                self.append_deferred();
                self.gots
                    .append(id, self.encoded.entry(id.clone()).or_insert(bytes).clone().into());
                return Ok(());
            }
            Ok(Some(found)) if holds_it => match self.gots.add(id, found) {
                Ok(()) => return Ok(()),
                Err(error) => Some(cause_of_loss(error)?),
            },
            Ok(Some(found)) => {
                self.deferred.push((id.clone(), found.size() as usize));
                return Ok(());
            }
            Ok(None) => None,
            Err(error) => Some(cause_of_loss(error)?),
        };
        let has_room = self.absences.len() < if is_scarce { 1 } else { LONGEST_ERROR };
        if has_room && fails_the_request(id, self.dialect) {
            let _ = write!(self.absences, "{}", absence(id, cause.as_deref()));
        }
        Ok(())
    }

    pub fn into_body(mut self) -> Result<Body, Refusal> {
        self.append_deferred();
        if self.has_failed() { Err(self.absences.into()) } else { Ok(self.gots.finish()) }
    }

    fn append_deferred(&mut self) {
        let mut layout = self.gots.layout;
        for (id, size) in &self.deferred {
            self.gots.layout.place(&got_head(id, *size));
        }
        let len = self.gots.layout.position - layout.position;
        let mut blocks = mem::take(&mut self.deferred).into_iter();
        let (store, permit) = (self.store.clone(), Arc::clone(&self.deferring));
        let next = move || {
            let _counts_the_list = &permit;
            let mut gots = Gots::new(Account::unlimited(), layout);
            for (id, size) in blocks.by_ref().take(DEFERRED_AT_A_TIME) {
                match store.peek(&id)? {
                    Some(found) if found.size() == size as u64 && !found.is_value() => {
                        gots.add(&id, found).map_err(|error| match cause_of_loss(error) {
                            Ok(cause) => io::Error::other(absence(&id, Some(&cause))),
                            Err(error) => error.into(),
                        })?;
                    }
                    Some(_) => return Err(replaced(&id)),
                    None => return Err(io::Error::other(absence(&id, None))),
                }
                if !gots.has_room() {
                    break;
                }
            }
            layout = gots.layout;
            Ok(gots.finish())
        };
        self.gots.flush();
        self.gots.body.append(Body::deferred(next, len as u64));
    }
}

/// Where the next record goes in its message.
#[derive(Clone, Copy)]
struct Layout {
    position: usize,
    has_fillers: bool,
}

impl Layout {
    /// Moves past `got`, and returns what must go before it.
    fn place(&mut self, got: &RecordHead) -> Option<Filler> {
        let filler = self.has_fillers.then(|| Filler::before(got, self.position));
        self.position += filler.map_or(0, Filler::len) + got.encoded_len() + got.data_len;
        filler
    }
}

/// Got records, whose memory counts in an account.
struct Gots {
    account: Account,
    layout: Layout,
    body: Body,
    /// Records that follow `body`. Copying a small block costs less than queueing it.
    gathered: Vec<u8>,
    held: usize,
    lent: usize,
}

impl Gots {
    fn new(account: Account, layout: Layout) -> Self {
        Self { account, layout, body: Body::default(), gathered: Vec::new(), held: 0, lent: 0 }
    }

    fn has_room(&self) -> bool {
        self.held < MOST_HELD && self.lent < MOST_LENT
    }

    fn add(&mut self, id: &BlockId, found: Found) -> Result<(), StoreError> {
        match found {
            Found::Memory(Content::Bytes(bytes)) if bytes.len() < COPY_BELOW => {
                self.held += self.gather_head(id, bytes.len()) + bytes.len();
                self.gathered.extend_from_slice(&bytes);
                if self.gathered.len() >= 60 << 10 {
                    self.flush();
                }
            }
            Found::File(mut reader) if reader.len() < READ_AT_ONCE_BELOW => {
                let before = (self.gathered.len(), self.layout);
                let start = before.0 + self.gather_head(id, reader.len() as usize);
                self.gathered.resize(start + reader.len() as usize, 0);
                if let Err(cause) = reader.read_whole(&mut self.gathered[start..]) {
                    self.gathered.truncate(before.0);
                    self.layout = before.1;
                    return Err(cause);
                }
                self.held += self.gathered.len() - before.0;
                if self.gathered.len() >= 60 << 10 {
                    self.flush();
                }
            }
            other => {
                self.lent += if let Found::Memory(_) = other { other.size() as usize } else { 0 };
                self.append(id, data_of(id, other, &WHOLE)?.counted());
            }
        }
        Ok(())
    }

    fn append(&mut self, id: &BlockId, data: Body) {
        self.held += self.gather_head(id, data.len() as usize) + RECORD_OVERHEAD;
        self.flush();
        self.body.append(data);
    }

    /// Returns its length.
    fn gather_head(&mut self, id: &BlockId, data_len: usize) -> usize {
        let before = self.gathered.len();
        let head = got_head(id, data_len);
        if let Some(filler) = self.layout.place(&head) {
            filler.encode(&mut self.gathered);
        }
        head.encode(&mut self.gathered);
        self.gathered.len() - before
    }

    fn flush(&mut self) {
        if !self.gathered.is_empty() {
            let permit = self.account.take(self.gathered.len() + RECORD_OVERHEAD);
            self.body.append(
                Body::from(permit.attach_to(Bytes::copy_from_slice(&self.gathered))).counted(),
            );
            self.gathered.clear();
        }
    }

    fn finish(mut self) -> Body {
        self.flush();
        self.body
    }
}

/// Refuses, before anything is read, a batch whose answer could not be sent.
pub(super) fn check_size(
    ids: impl Iterator<Item = BlockId>,
    store: &BlockStore,
    limits: &Limits,
) -> Result<(), NetError> {
    let size_of = |id| {
        Some(
            store
                .describe(&id)?
                .status
                .size()
                .saturating_add(got_head(&id, 0).encoded_len() as u64),
        )
    };
    let (size, limit) =
        (ids.filter_map(size_of).fold(0, u64::saturating_add), limits.largest_message(false));
    if size > limit as u64 { Err(NetError::TooLarge { size, limit }) } else { Ok(()) }
}

fn got_head(id: &BlockId, data_len: usize) -> RecordHead {
    RecordHead { kind: RecordKind::Got, id: id.clone(), data_len }
}

fn data_of(id: &BlockId, found: Found, range: &Range<u64>) -> Result<Body, StoreError> {
    let part_of = |bytes: Bytes| match within(range, bytes.len()) {
        part if part.len() == bytes.len() => Body::from(bytes),
        part => bytes.slice(part).into(),
    };
    Ok(match found {
        // The store counts a block of this size for as long as it is lent.
        Found::Memory(Content::Bytes(bytes)) if bytes.len() >= COPY_BELOW => {
            part_of(bytes).counted()
        }
        Found::Memory(content) => part_of(content.into_bytes(id)?),
        Found::File(reader) => {
            let part = within(range, reader.len() as usize);
            Body::from_file(LossAsAbsence(reader.starting_at(part.start as u64)), part.len() as u64)
        }
    })
}

/// Dialect 1.0 leaves a block out, but Spark's reducer would wait for a shuffle block for ever.
fn fails_the_request(id: &BlockId, dialect: Dialect) -> bool {
    dialect.has_error_acks() || id.shuffle_id().is_some()
}

fn cause_of_loss(error: StoreError) -> Result<String, StoreError> {
    if let StoreError::Lost { cause, .. } = error { Ok(cause.to_string()) } else { Err(error) }
}

fn absence(id: &BlockId, cause: Option<&str>) -> String {
    format!("{}\n", Absence { name: &id.to_string(), cause })
}

fn replaced(id: &BlockId) -> io::Error {
    io::Error::other(format!("{BUSY}block {id} was replaced while it was being read"))
}

/// Words a failure in the middle of a reply so that the client knows which block it is about.
struct LossAsAbsence(BlockReader);

impl FileReader for LossAsAbsence {
    fn next_pages(&mut self, most: usize) -> Vec<Pages> {
        self.0.next_pages(most)
    }
}

impl Read for LossAsAbsence {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_into(buffer).map_err(|error| match error {
            StoreError::Lost { id, .. } if self.0.was_replaced() => replaced(&id),
            StoreError::Lost { id, cause } => {
                let cause = (!self.0.is_gone()).then(|| cause.to_string());
                io::Error::other(absence(&id, cause.as_deref()).trim_end())
            }
            other => io::Error::other(other),
        })
    }
}
