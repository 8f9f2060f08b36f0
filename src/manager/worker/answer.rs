//! An ack that waits for its message's Puts. No worker waits: whoever completes the last one answers.

use super::allowance::Share;
use crate::block::{BlockId, StorageLevel};
use crate::manager::{Error, PutReport};
use crate::net::{Body, Promise, Responder};
use crate::store::Prior;
use crate::wire::{PutResult, Record, encode_records};

/// A put that is stored here, and may still be on its way to replicas and the master.
pub(super) struct StartedPut {
    pub id: BlockId,
    pub level: StorageLevel,
    pub report: Promise<PutReport, Error>,
}

pub(super) struct Answer {
    /// Present if the message had Gets.
    gots: Option<Body>,
    puts: std::vec::IntoIter<StartedPut>,
    results: Result<Vec<Record>, Error>,
    responder: Responder,
    _share: Option<Share>,
}

impl Answer {
    pub fn new(
        gots: Option<Body>,
        puts: Vec<StartedPut>,
        responder: Responder,
        share: Option<Share>,
    ) -> Self {
        Self { gots, puts: puts.into_iter(), results: Ok(Vec::new()), responder, _share: share }
    }

    pub fn send_once_complete(mut self) {
        // Settled ones are taken in a loop, so that a long batch does not nest calls.
        while let Some(StartedPut { id, level, report }) = self.puts.next() {
            if !report.is_settled() {
                return report
                    .then(move |report| self.with(id, level, report).send_once_complete());
            }
            self = self.with(id, level, report.wait());
        }
        // Spark reads the ack of a Get, and would not know a result record.
        let body = self
            .results
            .map(|results| self.gots.unwrap_or_else(|| encode_records(&results).into()));
        self.responder.answer(body.map_err(Into::into));
    }

    fn with(mut self, id: BlockId, level: StorageLevel, report: Result<PutReport, Error>) -> Self {
        match (report, &mut self.results) {
            (Ok(PutReport { prior, copies, .. }), Ok(results))
                if prior == Prior::OtherBytes || copies < level.replication() =>
            {
                results.push(
                    PutResult { id, other_bytes_held: prior == Prior::OtherBytes, copies }
                        .to_record(),
                );
            }
            (Err(cause), Ok(_)) => self.results = Err(cause),
            _ => {}
        }
        self
    }
}
