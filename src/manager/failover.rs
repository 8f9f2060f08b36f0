//! Trying a block's holders in turn.

use std::collections::VecDeque;

use super::Error;
use crate::block::BlockId;
use crate::net::{ConnectionManagerId, NetError};

pub(super) struct Failover {
    untried: VecDeque<ConnectionManagerId>,
    /// Of the holders that could not say whether they have the block.
    failures: Vec<Error>,
}

impl Failover {
    pub fn new(holders: Vec<ConnectionManagerId>) -> Self {
        Self { untried: holders.into(), failures: Vec::new() }
    }

    pub fn next_holder(&mut self) -> Option<ConnectionManagerId> {
        self.untried.pop_front()
    }

    pub fn has_more(&self) -> bool {
        !self.untried.is_empty()
    }

    /// Notes that a holder has not delivered: it has failed, or with `None`, it lacks the block.
    /// Gives back a failure of our own, which no other holder could mend.
    pub fn note_miss(&mut self, failure: Option<Error>) -> Result<(), Error> {
        match failure {
            Some(
                own @ Error::Net(
                    NetError::Shutdown
                    | NetError::Cancelled
                    | NetError::QueueFull
                    | NetError::Sink(_),
                ),
            ) => Err(own),
            other => {
                self.failures.extend(other);
                Ok(())
            }
        }
    }

    /// What it means that no holder has delivered. `Ok` means that nobody has the block.
    pub fn conclude(self, id: &BlockId) -> Result<(), Error> {
        if self.failures.is_empty() {
            return Ok(());
        }
        Err(Error::Unreachable { id: id.clone(), failures: self.failures })
    }
}
