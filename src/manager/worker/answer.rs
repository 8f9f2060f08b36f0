//! An ack that waits for its message's Puts. Whoever completes the last one answers.

use std::collections::VecDeque;

use crate::block::{BlockId, StorageLevel};
use crate::budget::Permit;
use crate::manager::{Error, PutReport};
use crate::net::{Body, Promise, Refusal, Responder};
use crate::store::{Prior, StoreError};
use crate::wire::{PutResult, Record, encode_records};

/// How many puts of one message may be on their way to replicas and the master at once.
const OPEN_PUTS: usize = 256;
/// What each of them takes meanwhile.
const OPEN_PUT_OVERHEAD: usize = 768;

#[derive(Default)]
pub(super) struct Answer {
    /// The puts that are stored here, and may still be on their way.
    open: VecDeque<(BlockId, StorageLevel, Promise<PutReport, Error>)>,
    results: Vec<Record>,
    failure: Option<Error>,
    _permits: [Option<Permit>; 2],
}

impl Answer {
    /// What the answer to that many puts takes while it waits for other nodes.
    pub fn cost_of(puts: usize) -> usize {
        puts.min(OPEN_PUTS) * OPEN_PUT_OVERHEAD
    }

    pub fn holding(permits: [Option<Permit>; 2]) -> Self {
        Self { _permits: permits, ..Self::default() }
    }

    /// Blocks while too many of its puts are open.
    pub fn add(&mut self, id: BlockId, level: StorageLevel, report: Promise<PutReport, Error>) {
        self.open.push_back((id, level, report));
        self.take_reports(OPEN_PUTS);
    }

    /// `gots` is present if the message had Gets.
    pub fn send_once_complete(mut self, gots: Option<Body>, responder: Responder) {
        self.take_reports(usize::MAX);
        if let Some((id, level, report)) = self.open.pop_front() {
            if level.replication() > 1 {
                responder.set_working(true);
            }
            return report.then(move |report| {
                self.note(id, level, report);
                self.send_once_complete(gots, responder);
            });
        }
        // Spark reads the ack of a Get, and would not know a result record.
        let body = gots.unwrap_or_else(|| encode_records(&self.results).into());
        responder.answer(self.failure.map_or(Ok(body), |cause| Err(cause.into())));
    }

    /// Takes those that are settled, and waits for others until only `most_open` are left.
    fn take_reports(&mut self, most_open: usize) {
        loop {
            let must_wait = self.open.len() > most_open;
            let next = self.open.pop_front_if(|(_, _, report)| must_wait || report.is_settled());
            let Some((id, level, report)) = next else { return };
            self.note(id, level, report.wait());
        }
    }

    fn note(&mut self, id: BlockId, level: StorageLevel, report: Result<PutReport, Error>) {
        match report {
            Ok(PutReport { prior, copies, .. }) => {
                let other_bytes_held = prior == Prior::OtherBytes;
                if other_bytes_held || copies < level.replication() {
                    self.results.push(PutResult { id, other_bytes_held, copies }.to_record());
                }
            }
            Err(cause) => {
                self.failure.get_or_insert(cause);
            }
        }
    }
}

/// The text of the error ack for a put that the store did not take.
pub(super) fn refusal_text(error: &StoreError) -> String {
    let is_busy = matches!(error, StoreError::Busy { .. } | StoreError::QuotaBusy { .. });
    let prefix = if is_busy { crate::wire::BUSY } else { "" };
    format!("{prefix}{error}")
}

pub(super) fn refusal(error: StoreError) -> Refusal {
    refusal_text(&error).into()
}
