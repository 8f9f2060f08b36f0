//! What was asked, what came of it, and whether that outcome is one that the rules allow.

use bytes::Bytes;

use super::workload::Task;
use crate::net::NetError;

/// More than a request counts in the budget beside its bytes.
const OVERHEAD: usize = 1024;

#[derive(Default)]
pub struct Ledger(Vec<Row>);

struct Row {
    task: Task,
    to: usize,
    outcomes: Vec<Result<Bytes, NetError>>,
    /// Whether its node may still hold some of it. A refused request's last piece waits for a thread.
    may_be_held: bool,
    /// The most that its node may have held of all requests, while this one was open.
    peak_demand: usize,
    is_cancelled: bool,
}

impl Ledger {
    /// Returns the row's number.
    pub fn open(&mut self, task: Task, to: usize) -> usize {
        self.0.push(Row {
            task,
            to,
            outcomes: Vec::new(),
            may_be_held: true,
            peak_demand: 0,
            is_cancelled: false,
        });
        let held = self.0.iter().filter(|row| row.to == to && row.may_be_held);
        let demand = held.map(|row| row.task.request_len() + OVERHEAD).sum();
        for row in self.0.iter_mut().filter(|row| row.to == to && row.outcomes.is_empty()) {
            row.peak_demand = row.peak_demand.max(demand);
        }
        self.0.len() - 1
    }

    pub fn settle(&mut self, row: usize, outcome: Result<Bytes, NetError>) {
        self.0[row].may_be_held = outcome.is_err();
        self.0[row].outcomes.push(outcome);
    }

    pub fn note_cancelled(&mut self, row: usize) {
        self.0[row].is_cancelled = true;
    }

    /// `node` has no job left, so it holds nothing of the requests that are settled.
    pub fn note_rest(&mut self, node: usize) {
        for row in self.0.iter_mut().filter(|row| row.to == node) {
            row.may_be_held &= row.outcomes.is_empty() || row.is_cancelled;
        }
    }

    /// `is_spared` says whether nothing but `budget` may fail a request to that node.
    pub fn check(&self, budget: usize, is_spared: impl Fn(usize) -> Option<bool>) {
        for &Row { task, to, ref outcomes, peak_demand, is_cancelled, .. } in &self.0 {
            let [outcome] = &outcomes[..] else {
                panic!("{task:?} was settled {} times", outcomes.len())
            };
            let Some(is_spared) = is_spared(to) else { continue };
            match outcome {
                Ok(reply) => assert!(
                    !task.must_fail() && *reply == task.expected_reply(),
                    "wrong bytes answered {task:?}"
                ),
                Err(_) if !is_spared => {}
                Err(NetError::Cancelled) if is_cancelled => {}
                Err(NetError::Remote { .. }) if task.must_fail() => {}
                Err(NetError::Remote { text, .. })
                    if text.contains("over the limit")
                        && task.request_len() + OVERHEAD > budget => {}
                // Requests that wait for their peer to read may take half of the budget.
                Err(NetError::Busy { .. }) if peak_demand > budget / 2 => {}
                Err(error) => {
                    panic!("{task:?} failed, with {peak_demand} bytes asked of {budget}: {error}")
                }
            }
        }
    }
}
