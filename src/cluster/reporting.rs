//! Telling the master what this node holds.
//!
//! A round is the calls that bring the master up to date. One call is out at a time, and it gives
//! each block's status at the time of sending, so no change can overtake another.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use super::{Cleanup, Holdings, Recollection};
use crate::block::{BlockId, Verdict};
use crate::master::{BLOCKS_PER_CALL, BlockReport, Born, Fact, NoticeBody, Order, Standing};
use crate::store::Birth;

/// While the master is away, more changes than this are not kept. Registering afresh catches up.
const MOST_CHANGES_KEPT: usize = 100_000;
/// A call takes no further map output once it has the sizes of this many blocks.
const REDUCERS_PER_CALL: u32 = 1 << 17;

/// The blocks whose status has changed, each with whether that was by damage.
pub(crate) type Changes = HashMap<BlockId, bool>;

pub(crate) enum Call {
    Register,
    Report(Vec<BlockReport>),
}

/// What an answer leaves to be done.
#[derive(Default)]
pub(crate) struct Duties {
    pub cleanup: Cleanup,
    pub repairs: Vec<BlockId>,
    pub has_new_peers: bool,
}

pub(crate) struct Reporting {
    node_id: String,
    started_at: Instant,
    recollection: Arc<Recollection>,
    registration: Option<Registration>,
    backlog: BTreeMap<BlockId, bool>,
    /// The blocks of the report that is out, and the birth of each that waits for its stamp.
    out: Vec<(BlockId, bool)>,
    unstamped: Vec<(BlockId, Instant, Born)>,
    /// Its map outputs, with their births and their reducers.
    outputs: BTreeMap<BlockId, (Birth, u32)>,
    /// The outputs on which the master has given no verdict yet. They go with each heartbeat.
    undecided: Vec<BlockId>,
    /// Lets the master pass over a report that was given up on, and arrives after a later one.
    serial: u64,
    is_leaving: bool,
    is_copying: bool,
    is_call_due: bool,
    has_failed: bool,
    registrations_in_round: u8,
}

#[derive(Default)]
struct Registration {
    introduction: VecDeque<Fact>,
    /// The next page of blocks to list, until all have been.
    page: Option<usize>,
    /// How far the master's log of removals has been read.
    position: u64,
    last_joined: u64,
    told: Option<Standing>,
    is_introduced: bool,
    has_had_news: bool,
    /// The map outputs that a master with no news has been told of block by block, and their reducers.
    spelt_out: HashMap<BlockId, u32>,
}

impl Reporting {
    pub fn new(node_id: &str, recollection: Arc<Recollection>, started_at: Instant) -> Self {
        let (backlog, out, unstamped, is_leaving, is_copying, is_call_due, has_failed) =
            Default::default();
        let (node_id, registration) = (node_id.into(), None);
        Self {
            node_id,
            started_at,
            recollection,
            registration,
            backlog,
            out,
            unstamped,
            serial: 0,
            outputs: BTreeMap::new(),
            undecided: Vec::new(),
            is_leaving,
            is_copying,
            is_call_due,
            has_failed,
            registrations_in_round: 0,
        }
    }

    pub fn is_registered(&self) -> bool {
        self.registration.is_some()
    }

    /// Once a round has ended: whether the master lists this node and all its blocks.
    pub fn is_listed(&self) -> bool {
        self.is_registered() && !self.has_failed
    }

    pub fn set_standing(&mut self, is_leaving: bool, is_copying: bool) {
        (self.is_leaving, self.is_copying) = (is_leaving, is_copying);
    }

    /// Without changes, it makes a call only as a heartbeat, or if the master is in doubt.
    pub fn begin_round(
        &mut self,
        changes: impl IntoIterator<Item = (BlockId, bool)>,
        is_heartbeat: bool,
    ) {
        add_changes(&mut self.backlog, changes);
        if is_heartbeat {
            add_changes(&mut self.backlog, self.undecided.drain(..).map(|id| (id, false)));
        }
        self.is_call_due = is_heartbeat || !self.backlog.is_empty() || !self.is_listed();
        self.registrations_in_round = 0;
    }

    /// `None` ends the round. Each call needs its `handle_*` before the next.
    pub fn poll_call(&mut self, holdings: &impl Holdings, now: Instant) -> Option<Call> {
        if !mem::take(&mut self.is_call_due) {
            return None;
        }
        let Some(registration) = &mut self.registration else {
            // A master that keeps forgetting this node is left alone until the next round.
            self.registrations_in_round += 1;
            return (self.registrations_in_round <= 2).then_some(Call::Register);
        };
        let facts = registration.introduction.len().min(BLOCKS_PER_CALL - 1);
        let mut reports =
            Vec::from_iter(registration.introduction.drain(..facts).map(BlockReport::of));
        // After a failure a heartbeat goes first, so that each put does not encode the backlog in vain.
        let room = if self.has_failed { 0 } else { BLOCKS_PER_CALL - 1 - facts };
        while self.backlog.len() < room
            && let Some(number) = registration.page
        {
            let page = holdings.page(number);
            registration.page = page.is_some().then_some(number + 1);
            add_changes(&mut self.backlog, page.into_iter().flatten().map(|id| (id, false)));
        }
        let (mut outlines, mut reducers) = (HashMap::default(), 0);
        while self.out.len() < room
            && reducers < REDUCERS_PER_CALL
            && let Some((id, is_lost)) = self.backlog.pop_first()
        {
            if let Some(outline) = id.is_map_output().then(|| holdings.outline(&id)).flatten() {
                reducers += outline.reducers();
                outlines.insert(id.clone(), Box::new(outline));
            }
            self.out.push((id, is_lost));
        }

        let is_through = registration.page.is_none() && self.backlog.is_empty();
        let told = registration.told.unwrap_or_default();
        let standing = Standing {
            position: registration.position,
            // The master goes on judging blocks by the floor until it has seen them all.
            floor: if is_through && self.out.is_empty() {
                self.recollection.floor()
            } else {
                told.floor
            },
            has_listed_all: told.has_listed_all || is_through,
            is_leaving: self.is_leaving,
            is_copying: self.is_copying,
        };
        let is_understood = registration.has_had_news || facts > 0;
        if is_understood
            && (registration.told.replace(standing) != Some(standing) || self.has_failed)
        {
            reports.push(BlockReport::of(Fact::Standing(standing)));
        }
        for (id, is_lost) in &self.out {
            let Some(held) = holdings.description(id) else {
                reports.push(BlockReport::gone(id.clone(), *is_lost));
                let blocks = id.blocks_of_output(registration.spelt_out.remove(id).unwrap_or(0));
                add_changes(&mut self.backlog, blocks.map(|block| (block, *is_lost)));
                continue;
            };
            let mut report = BlockReport::new(id.clone(), held.status, held.level.replication());
            if let Some(outline) = outlines.remove(id) {
                self.outputs.insert(id.clone(), (held.birth, outline.reducers()));
                report.outline = is_understood.then_some(outline);
            }
            report.born = is_understood.then(|| match held.birth {
                Birth::Stamped(stamp) => Born::At(stamp),
                Birth::Here(at) => {
                    let born = Born::Ago(now.saturating_duration_since(at).as_micros() as u64);
                    self.unstamped.extend(report.outline.is_none().then(|| (id.clone(), at, born)));
                    born
                }
            });
            reports.push(report);
        }
        self.serial += 1;
        if let Some(first) = reports.first_mut() {
            first.serial = is_understood.then_some(self.serial);
        }
        Some(Call::Report(reports))
    }

    pub fn handle_registered(&mut self, now: Instant) {
        let introduction =
            self.recollection.introduction(&self.node_id, now - self.started_at).into();
        self.registration =
            Some(Registration { introduction, page: Some(0), ..Registration::default() });
        (self.backlog, self.has_failed, self.is_call_due) = (BTreeMap::new(), false, true);
    }

    pub fn handle_answer(
        &mut self,
        answer: Option<Vec<Order>>,
        holdings: &impl Holdings,
    ) -> Duties {
        let (mut duties, mut news) = (Duties::default(), None);
        let (is_known, had_orders) =
            (answer.is_some(), answer.as_ref().is_some_and(|orders| !orders.is_empty()));
        for order in answer.into_iter().flatten() {
            match order {
                Order::Remember { id, replication } => holdings.raise_factor(&id, replication),
                Order::Repair { id, replication } => {
                    holdings.raise_factor(&id, replication);
                    duties.repairs.push(id);
                }
                Order::Notice(notice) => {
                    if let NoticeBody::News(body) = *notice.body {
                        news = Some(body);
                    }
                }
            }
        }
        let (was_heartbeat, unstamped) =
            (mem::take(&mut self.out).is_empty(), mem::take(&mut self.unstamped));
        let mut outputs = mem::take(&mut self.outputs);
        self.has_failed = false; // With no more news, a registration that was given up on has arrived late and replaced this one.
        self.registration
            .take_if(|registration| !is_known || registration.has_had_news && news.is_none());
        let Some(registration) = &mut self.registration else {
            self.is_call_due = true;
            return duties;
        };
        registration.is_introduced = registration.introduction.is_empty();
        self.is_call_due = !self.backlog.is_empty() || registration.page.is_some();
        if let Some(mut news) = news {
            for (id, at, born) in unstamped {
                holdings.set_stamp(&id, at, born.stamp(news.now));
            }
            for (id, verdict) in mem::take(&mut news.verdicts) {
                match outputs.remove(&id) {
                    Some(_) if verdict == Verdict::Open => self.undecided.push(id),
                    Some((birth, _)) => {
                        holdings.pass_verdict(&id, birth, verdict);
                        // A map output counts from its acceptance, so that it is later than the one that it replaces.
                        if let Birth::Here(at) = birth {
                            holdings.set_stamp(&id, at, news.now);
                        }
                    }
                    None => {}
                }
            }
            (registration.position, registration.has_had_news) = (news.position, true);
            self.is_call_due |= news.has_more;
            duties.has_new_peers =
                mem::replace(&mut registration.last_joined, news.last_joined) != news.last_joined;
            duties.cleanup = self.recollection.learn(news, !self.is_call_due);
        } else {
            for (id, (birth, reducers)) in outputs {
                holdings.pass_verdict(&id, birth, Verdict::Accepted { is_replacement: false });
                add_changes(
                    &mut self.backlog,
                    id.blocks_of_output(reducers).map(|block| (block, false)),
                );
                registration.spelt_out.insert(id, reducers);
                self.is_call_due = true;
            }
            // A master that gives no news does not say whether more orders are waiting.
            self.is_call_due |= had_orders && was_heartbeat;
        }
        duties
    }

    /// Ends the round.
    pub fn handle_failure(&mut self) {
        self.has_failed = true;
        self.unstamped.clear();
        self.outputs.clear();
        add_changes(&mut self.backlog, self.out.drain(..));
        // The call may have had a part of the introduction.
        self.registration.take_if(|registration| !registration.is_introduced);
        if self.backlog.len() > MOST_CHANGES_KEPT || self.registration.is_none() {
            (self.backlog, self.registration) = (BTreeMap::new(), None);
        }
    }
}

fn add_changes(
    backlog: &mut BTreeMap<BlockId, bool>,
    changes: impl IntoIterator<Item = (BlockId, bool)>,
) {
    for (id, is_lost) in changes {
        *backlog.entry(id).or_default() |= is_lost;
    }
}
