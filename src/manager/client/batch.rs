//! Getting many blocks from one node, with one result for each whatever the node does.

use bytes::Bytes;
use foldhash::HashMap;

use super::get::absent_or_failed;
use super::retry::Exchange;
use crate::block::BlockId;
use crate::buffer::{aligned, copy_aligned};
use crate::manager::Error;
use crate::manager::protocol::got_head_len;
use crate::net::{AckUse, Body, ConnectionManagerId, NetError, Resolver};
use crate::wire::{Absence, Filler, Record, RecordHead, RecordKind, decode_records};

/// Few enough that reading one reply does not hold the loop up.
const BLOCKS_PER_REQUEST: usize = 2048;

/// One result for each block asked for, in the same order. `None` is a block that the node lacks.
type BatchResults = Vec<Result<Option<Bytes>, Error>>;

/// One request is out at a time: in dialect 1.0, a failure ends those beside it too.
pub(super) struct BatchGet {
    ids: Vec<BlockId>,
    results: BatchResults,
    /// Positions in `ids` that are still to be asked for. The last group is the one that is out.
    groups: Vec<Vec<usize>>,
    resolver: Resolver<BatchResults, Error>,
}

impl BatchGet {
    pub fn new(ids: Vec<BlockId>, resolver: Resolver<BatchResults, Error>) -> Self {
        let positions: Vec<_> = (0..ids.len()).collect();
        let groups = positions.chunks(BLOCKS_PER_REQUEST).rev().map(<[_]>::to_vec).collect();
        Self { results: vec![Ok(None); ids.len()], ids, groups, resolver }
    }

    fn read_reply(&mut self, peer: ConnectionManagerId, group: &[usize], reply: Bytes) {
        // Keeping a small block must not keep the whole reply.
        let own = |data: Bytes| {
            if data.len() < Filler::FOR_BLOCKS_FROM {
                copy_aligned(&data, 0)
            } else {
                aligned(data)
            }
        };
        // Gots nearly always come in the order of their Gets, and then need no map.
        let mut unmatched = group.iter().copied().peekable();
        let mut others = HashMap::default();
        for record in decode_records(reply) {
            match record {
                Ok(Record { kind: RecordKind::Got, id, data }) => {
                    match unmatched.next_if(|&at| self.ids[at] == id) {
                        Some(at) => self.results[at] = Ok(Some(own(data))),
                        None => _ = others.insert(id, data),
                    }
                }
                Ok(_) => {}
                Err(cause) => {
                    for &at in group {
                        self.results[at] = Err(Error::BadReply { peer, cause: cause.clone() });
                    }
                    return;
                }
            }
        }
        unmatched.for_each(|at| self.results[at] = Ok(others.get(&self.ids[at]).cloned().map(own)));
    }

    /// Settles the blocks that an error ack names, and returns the others.
    fn read_error(
        &mut self,
        peer: ConnectionManagerId,
        mut group: Vec<usize>,
        text: &str,
    ) -> Vec<usize> {
        // With a backslash, a name may be the escaped form of another.
        let absences = text.lines().filter_map(|line| Some((Absence::parse(line)?.name, line)));
        let lines: HashMap<_, _> = absences.filter(|(name, _)| !name.contains('\\')).collect();
        group.retain(|&at| {
            let Some(&line) = lines.get(self.ids[at].name()) else { return true };
            self.results[at] = absent_or_failed(NetError::Remote { peer, text: line.to_owned() });
            false
        });
        group
    }

    fn has_no_answer_yet(&self, out: &[usize]) -> bool {
        self.groups.iter().map(Vec::len).sum::<usize>() + out.len() == self.ids.len()
    }

    /// Halving finds the blocks that fail in few rounds, even if the node names one at a time or none.
    fn ask_again_in_halves(&mut self, mut group: Vec<usize>) {
        let second = group.split_off(group.len() / 2);
        self.groups.extend([second, group].into_iter().filter(|half| !half.is_empty()));
    }
}

impl Exchange for BatchGet {
    fn request(&mut self) -> Result<(Body, AckUse), NetError> {
        let mut body = Vec::new();
        for &at in self.groups.last().into_iter().flatten() {
            RecordHead { kind: RecordKind::Get, id: self.ids[at].clone(), data_len: 0 }
                .encode(&mut body);
        }
        // The answer to a single Get has no filler.
        let aligned_at = match self.groups.last().map(Vec::as_slice) {
            Some(&[only]) => got_head_len(&self.ids[only]),
            _ => 0,
        };
        Ok((body.into(), AckUse::Held { aligned_at }))
    }

    fn finish(mut self, peer: ConnectionManagerId, ack: Result<Bytes, NetError>) -> Option<Self> {
        let group = self.groups.pop().unwrap_or_default();
        // In dialect 1.0, one missing shuffle block costs the whole reply.
        let has_shuffle = || group.iter().any(|&at| self.ids[at].shuffle_id().is_some());
        match ack {
            Ok(reply) if reply.is_empty() && group.len() > 1 && has_shuffle() => {
                self.ask_again_in_halves(group);
            }
            Ok(reply) => self.read_reply(peer, &group, reply),
            Err(NetError::Remote { text, .. }) if group.len() > 1 => {
                let rest = self.read_error(peer, group, &text);
                self.ask_again_in_halves(rest);
            }
            Err(NetError::TooLarge { .. }) if group.len() > 1 => self.ask_again_in_halves(group),
            Err(NetError::ConnectionLost { dialect, .. })
                if !dialect.has_error_acks() && group.len() > 1 =>
            {
                self.ask_again_in_halves(group);
            }
            Err(error) if is_about_the_block(&error) => {
                self.results[group[0]] = absent_or_failed(error);
            }
            Err(error) if self.has_no_answer_yet(&group) => {
                self.resolver.settle(Err(error.into()));
                return None;
            }
            Err(error) => {
                let unanswered = self.groups.drain(..).flatten().chain(group);
                unanswered.for_each(|at| self.results[at] = Err(error.clone().into()));
            }
        }
        if !self.groups.is_empty() {
            return Some(self);
        }
        self.resolver.settle(Ok(self.results));
        None
    }
}

fn is_about_the_block(error: &NetError) -> bool {
    match error {
        NetError::ConnectionLost { dialect, .. } => !dialect.has_error_acks(),
        other => matches!(other, NetError::Remote { .. } | NetError::TooLarge { .. }),
    }
}
