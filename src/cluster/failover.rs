//! Trying a block's holders in turn, and asking the master for more.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use crate::master::{ASK_AGAIN_AFTER, PATIENCE_FOR_NODES};
use crate::net::ConnectionManagerId;

/// A silent holder that the master still lists is asked again. It gets twice as long each time
/// after this many, since it may be a slow node that knows no pings.
const ROUNDS_BEFORE_DOUBLING: u32 = 5;

pub(crate) struct Failover<E> {
    untried: VecDeque<ConnectionManagerId>,
    misses: Vec<(ConnectionManagerId, Miss<E>)>,
    master: Master<E>,
    silence_limit: Duration,
    rounds: u32,
    /// How much longer silent holders may be waited for in all.
    patience: Duration,
    /// That of the holder that was asked last.
    last_limit: Option<Duration>,
    waited_for_nodes: Duration,
}

/// Why a holder has not delivered.
pub(crate) enum Miss<E> {
    Absent,
    Silent(E),
    Failed(E),
}

enum Master<E> {
    /// There is none, or it has failed.
    None(Option<E>),
    ToAsk {
        pause: Duration,
    },
    Asked {
        lists_any: bool,
    },
}

pub(crate) enum Step<E> {
    /// With a limit there is a way on, so the holder gets no longer to be silent.
    Ask { holder: ConnectionManagerId, silence_limit: Option<Duration>, has_others: bool },
    /// Ask the master after `pause`. It must be asked whether it is complete, too, unless this is the first time.
    Locate { pause: Duration, is_first: bool },
    /// With no failures, nobody has the block. `lost_holder` is one that failed, if the master now lists none.
    GiveUp { failures: Vec<E>, lost_holder: Option<ConnectionManagerId> },
}

impl<E> Failover<E> {
    pub fn new(
        holders: Vec<ConnectionManagerId>,
        has_master: bool,
        silence_limit: Duration,
        patience: Duration,
    ) -> Self {
        let master =
            if has_master { Master::ToAsk { pause: Duration::ZERO } } else { Master::None(None) };
        Self {
            untried: holders.into(),
            misses: Vec::new(),
            master,
            silence_limit,
            rounds: 0,
            patience,
            last_limit: has_master.then_some(silence_limit),
            waited_for_nodes: Duration::ZERO,
        }
    }

    pub fn poll_step(&mut self) -> Step<E> {
        let has_master = !matches!(self.master, Master::None(_));
        if let Some(holder) = self.untried.pop_front() {
            let has_others = !self.untried.is_empty();
            let limit = self
                .silence_limit
                .saturating_mul(1 << self.rounds.saturating_sub(ROUNDS_BEFORE_DOUBLING).min(16));
            let has_way_on = has_others || has_master || self.silent().next().is_some();
            self.last_limit = has_way_on.then_some(limit);
            return Step::Ask { holder, silence_limit: self.last_limit, has_others };
        }
        // With nobody to ask for more, each that was left for another's sake gets one try with no limit.
        if let Some(holder) = { self.silent().next() }.filter(|_| !has_master) {
            self.last_limit = None;
            return Step::Ask { holder, silence_limit: None, has_others: false };
        }
        if let Master::ToAsk { pause } = self.master {
            return Step::Locate { pause, is_first: self.misses.is_empty() };
        }
        let (mut failures, mut failed_holder) = (Vec::new(), None);
        for (holder, miss) in self.misses.drain(..) {
            if let Miss::Silent(cause) | Miss::Failed(cause) = miss {
                failures.push(cause);
                failed_holder = Some(holder);
            }
        }
        let mut lost_holder = None;
        match mem::replace(&mut self.master, Master::None(None)) {
            Master::None(cause) => failures.extend(cause),
            Master::Asked { lists_any: false } => lost_holder = failed_holder,
            _ => {}
        }
        Step::GiveUp { failures, lost_holder }
    }

    pub fn handle_miss(&mut self, holder: ConnectionManagerId, miss: Miss<E>) {
        self.misses.retain(|(earlier, _)| *earlier != holder);
        let miss = match (miss, self.last_limit) {
            (Miss::Silent(cause), Some(limit)) if limit < self.patience => {
                self.patience -= limit;
                Miss::Silent(cause)
            }
            (Miss::Silent(cause), _) => Miss::Failed(cause),
            (other, _) => other,
        };
        self.misses.push((holder, miss));
        if let Master::Asked { .. } = self.master {
            self.master = Master::ToAsk { pause: Duration::ZERO };
        }
    }

    /// Returns false if the master has been incomplete for too long, which then counts as its failure.
    pub fn handle_listing(&mut self, holders: &[ConnectionManagerId], is_complete: bool) -> bool {
        let miss_of =
            |holder| self.misses.iter().find(|(missed, _)| *missed == holder).map(|(_, miss)| miss);
        self.untried.extend(holders.iter().filter(|&&holder| miss_of(holder).is_none()));
        let silent = Vec::from_iter(self.silent().filter(|holder| holders.contains(holder)));
        self.untried.extend(silent);
        if self.untried.is_empty() && !is_complete {
            self.master = Master::ToAsk { pause: ASK_AGAIN_AFTER };
            self.waited_for_nodes += ASK_AGAIN_AFTER;
            return self.waited_for_nodes < PATIENCE_FOR_NODES;
        }
        self.master = Master::Asked { lists_any: !holders.is_empty() };
        self.rounds += 1;
        true
    }

    /// Nobody can say now that the block is nowhere, so `cause` is among the failures.
    pub fn handle_master_failure(&mut self, cause: E) {
        self.master = Master::None(Some(cause));
    }

    fn silent(&self) -> impl Iterator<Item = ConnectionManagerId> {
        self.misses
            .iter()
            .filter(|(_, miss)| matches!(miss, Miss::Silent(_)))
            .map(|(holder, _)| *holder)
    }
}
