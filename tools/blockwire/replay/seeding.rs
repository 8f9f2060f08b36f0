//! Giving the target the blocks that the recorded node returned without having been sent them.

use std::collections::VecDeque;
use std::fs::File;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use blockwire::BlockId;
use blockwire::wire::RecordHead;
use foldhash::{HashMap, HashSet};

use super::payload::Payload;
use super::recording::{Bodies, Recording, Step};
use super::request::Request;
use super::target::{Reply, Target, Ticket};
use crate::capture::{Content, Kept, Message};

const SEEDS_IN_FLIGHT: usize = 256;
/// Smaller blocks add up to too little to be worth remembering.
const LARGE_BLOCK: usize = 32 << 10;

#[derive(Default)]
pub struct Seeds {
    /// How many were put before the replay.
    pub early: u64,
    /// How many the node was seen to lack at first, so that they are put only when it had them.
    pub late: u64,
    pub refused: u64,
    in_flight: VecDeque<Ticket>,
    /// The late ones, by the number of the request that first found them.
    postponed: HashMap<u64, Vec<(RecordHead, Range<usize>)>>,
    spool: Option<(Arc<File>, usize)>,
    large_blocks: HashMap<BlockId, usize>,
    known_whole: Names,
}

/// What the recorded node is known to hold and to lack, so far.
#[derive(Default)]
struct Knowledge {
    held: Names,
    lacked: Names,
}

/// A capture can name ten million blocks, so only their hashes are kept, and in many tables that
/// grow one at a time.
#[derive(Default)]
struct Names(HashMap<u8, HashSet<u64>>);

impl Seeds {
    pub fn plant(recording: &Recording, target: &mut Target) -> Result<Self> {
        let mut seeds = Self::default();
        let mut known = Knowledge::default();
        recording.read(Bodies::Acks, |step, _| match step {
            Step::Request(request, _) if request.is_block_request() => {
                request.content.puts().for_each(|put| _ = known.held.insert(&put.head.id));
                Ok(())
            }
            Step::Answered { request, .. } if request.block_asked_in_part().is_some() => Ok(()),
            Step::Answered { request, ack, body: Some(body) } if request.is_block_request() => {
                seeds.take_from(request, ack, *body, &mut known, target)?;
                known.learn_of_lacks(&request.content, &ack.content);
                Ok(())
            }
            _ => Ok(()),
        })?;
        seeds.settle(0, target)?;
        seeds.known_whole = known.held;
        Ok(seeds)
    }

    /// Puts the late blocks that `request` is the first to find.
    pub fn plant_for(&mut self, request: &Message, target: &mut Target) -> Result<()> {
        if let (Some(blocks), Some((file, _))) =
            (self.postponed.remove(&request.number), self.spool.clone())
        {
            for (got, range) in blocks {
                self.send(Request::seed(&got, Payload::in_file(file.clone(), range)), target)?;
            }
        }
        self.settle(0, target)
    }

    /// Whether `request` asks for a range of a block that the capture never shows whole.
    pub fn cannot_answer(&self, request: &Message) -> bool {
        request.block_asked_in_part().is_some_and(|id| !self.known_whole.contains(id))
    }

    /// About how many bytes the reply to `request` will have.
    pub fn reply_size(&self, request: &Message) -> usize {
        let size = |id| self.large_blocks.get(id).copied().unwrap_or(LARGE_BLOCK / 2);
        request.content.gets().map(|get| size(&get.head.id)).sum()
    }

    fn take_from(
        &mut self,
        request: &Message,
        ack: &Message,
        mut body: Kept,
        known: &mut Knowledge,
        target: &mut Target,
    ) -> Result<()> {
        let mut early = Vec::new();
        for got in ack.content.gots() {
            let RecordHead { id, data_len, .. } = &got.head;
            if *data_len >= LARGE_BLOCK {
                self.large_blocks.insert(id.clone(), *data_len);
            }
            if !known.held.insert(id) {
                continue;
            }
            if known.lacked.contains(id) {
                let range = self
                    .set_aside(&mut body, got.data())
                    .context("cannot keep a block for later")?;
                self.postponed.entry(request.number).or_default().push((got.head.clone(), range));
                self.late += 1;
            } else {
                early.push(got);
            }
        }
        let payload = Payload::of(body, ack.header.total_size)?;
        self.early += early.len() as u64;
        early
            .iter()
            .try_for_each(|got| self.send(Request::seed(&got.head, payload.at(got.data())), target))
    }

    fn set_aside(&mut self, body: &mut Kept, data: Range<usize>) -> Result<Range<usize>> {
        let (file, len) = match &mut self.spool {
            Some(spool) => spool,
            none => none.insert((Arc::new(tempfile::tempfile()?), 0)),
        };
        *len += data.len();
        body.copy_to(data.clone(), file)?;
        Ok(*len - data.len()..*len)
    }

    fn send(&mut self, seed: Request, target: &mut Target) -> Result<()> {
        self.in_flight.push_back(target.send(seed, 0)?);
        self.settle(SEEDS_IN_FLIGHT, target)
    }

    fn settle(&mut self, leave: usize, target: &mut Target) -> Result<()> {
        for ticket in self.in_flight.drain(..self.in_flight.len().saturating_sub(leave)) {
            let is_stored = matches!(target.reply(ticket)?, Reply::Ack(Content::Records(_)));
            self.refused += u64::from(!is_stored);
        }
        Ok(())
    }
}

impl Knowledge {
    fn learn_of_lacks(&mut self, request: &Content, ack: &Content) {
        if let Content::Error(_) = ack {
            for put in request.puts() {
                self.held.remove(&put.head.id);
                self.lacked.insert(&put.head.id);
            }
        }
        for id in request.gets().map(|get| &get.head.id) {
            // Spark names only the first missing block, so any that was not returned may be one.
            if !self.held.contains(id) {
                self.lacked.insert(id);
            }
        }
    }
}

impl Names {
    fn insert(&mut self, id: &BlockId) -> bool {
        let hash = hash(id);
        self.0.entry(hash as u8).or_default().insert(hash)
    }

    fn contains(&self, id: &BlockId) -> bool {
        let hash = hash(id);
        self.0.get(&(hash as u8)).is_some_and(|table| table.contains(&hash))
    }

    fn remove(&mut self, id: &BlockId) {
        let hash = hash(id);
        self.0.entry(hash as u8).or_default().remove(&hash);
    }
}

fn hash(id: &BlockId) -> u64 {
    foldhash::quality::FixedState::default().hash_one(id)
}
