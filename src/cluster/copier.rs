//! Bringing blocks up to their factor: for a put, as a repair, or to hand them over.
//!
//! A block has one job however many ask for its copies, so it is never sent to a peer twice at once.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use slab::Slab;
use smallvec::SmallVec;

use super::Holdings;
use super::peers::Peers;
use crate::block::{BlockId, BlockSelector, StorageLevel};
use crate::master::Location;
use crate::net::ConnectionManagerId;
use crate::store::Description;

/// Repair shares the network and the peers' memory with the engine's own work.
const MOST_REPAIRS: usize = 64;
const MOST_REPAIR_BYTES: u64 = 16 << 20;
/// The list of peers is fetched again after this long if it is in use, and after ten times as long if not.
const PEER_LIST_LIFETIME: Duration = Duration::from_secs(1);
/// A put is answered after this many silent peers. Repair makes up for them.
const MOST_SILENCES: u8 = 2;
/// A leaving node gives a peer no further block while it has this much on its way, so a slow one gets few.
const FULL_LOAD: u64 = 1 << 20;

type Nodes = SmallVec<[ConnectionManagerId; 2]>;
pub(crate) type JobId = usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Purpose {
    NewPut,
    /// The nodes that hold a block of its name are sent it first, and count if the bytes agree.
    RepeatedPut,
    /// A repair or a hand-over. The copies that the master lists count.
    TopUp,
}

#[derive(Clone, Debug)]
pub(crate) struct Task {
    pub id: BlockId,
    pub generation: u64,
    pub level: StorageLevel,
    pub size: u64,
}

impl Task {
    pub fn of(id: &BlockId, held: &Description) -> Self {
        Self {
            id: id.clone(),
            generation: held.generation,
            level: held.level,
            size: held.status.size(),
        }
    }
}

/// `P` is whatever the driver keeps with a job.
pub(crate) enum Action<P> {
    /// With `after_report`, wait for the master first: the block's stamp was too early for the peer.
    Send {
        job: JobId,
        peer: ConnectionManagerId,
        after_report: bool,
    },
    Locate(Vec<(JobId, BlockId)>),
    ListPeers,
    /// `elsewhere` is the number of other nodes that hold the block.
    Finish {
        payload: P,
        elsewhere: u8,
    },
}

/// What came of sending a copy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sent {
    Copied,
    OtherBytes,
    /// The peer knows of a removal that is later than the copy's stamp.
    Stale,
    /// The peer has no room for this block, or has failed to store it.
    Refused,
    /// The peer is silent or busy, and may take the block later.
    Silent,
    /// The peer is leaving, or is not there any more.
    Gone,
    /// Our own copy has been removed, or is damaged.
    Unreadable,
}

pub(crate) struct Copier<P> {
    peers: Peers,
    listing: Listing,
    jobs: Slab<Job<P>>,
    job_of: HashMap<(BlockId, u64), JobId>,
    to_locate: Vec<(JobId, BlockId)>,
    due_repairs: BTreeSet<BlockId>,
    /// How many repairs have jobs, and their bytes.
    repairing: (usize, u64),
    /// The bytes on their way to each peer.
    loads: HashMap<ConnectionManagerId, u64>,
    leaving: Option<Leaving>,
    actions: VecDeque<Action<P>>,
}

/// What a node that hands its blocks over knows of its peers.
#[derive(Default)]
struct Leaving {
    /// Those that have answered just now. Only their copies count.
    confirmed: Vec<ConnectionManagerId>,
    /// Those that are not worth asking again.
    gone: BTreeSet<ConnectionManagerId>,
    /// The jobs that wait until a peer has less on its way.
    held_back: VecDeque<JobId>,
}

/// The master's list of nodes, as something to wait for.
#[derive(Default)]
struct Listing {
    asked_at: Option<Instant>,
    has_failed: bool,
    /// Present while the master is being asked: the jobs that wait for that answer.
    out: Option<Vec<JobId>>,
    next: Vec<JobId>,
}

struct Job<P> {
    task: Task,
    payload: P,
    /// By the master's word.
    listed: Nodes,
    counts_listed: bool,
    /// Those that have taken the block, and those that are being sent it.
    confirmed: Nodes,
    sending: Nodes,
    failed: Nodes,
    found_stale: Nodes,
    silences: u8,
    is_repair: bool,
    /// For the master, or for a peer to have less on its way.
    is_waiting: bool,
    has_fresh_peers: bool,
    is_cancelled: bool,
}

impl<P> Job<P> {
    fn holders(&self) -> Nodes {
        let listed = self.listed.iter().filter(|_| self.counts_listed);
        let mut holders =
            Nodes::from_iter(listed.chain(&self.confirmed).chain(&self.sending).copied());
        holders.sort();
        holders.dedup();
        holders
    }
}

impl<P: Default> Copier<P> {
    pub fn new(seed: u64) -> Self {
        let (listing, jobs, job_of, to_locate, due_repairs, repairing, actions) =
            Default::default();
        Self {
            peers: Peers::new(seed),
            listing,
            jobs,
            job_of,
            to_locate,
            due_repairs,
            repairing,
            leaving: None,
            loads: HashMap::default(),
            actions,
        }
    }

    /// The blocks that are being copied, or wait for their repair.
    pub fn backlog(&self) -> usize {
        self.jobs.len() + self.due_repairs.len()
    }

    pub fn peers(&self) -> &[ConnectionManagerId] {
        self.peers.all()
    }

    pub fn job(&self, job: JobId) -> (&Task, &P) {
        (&self.jobs[job].task, &self.jobs[job].payload)
    }

    /// Starts a job, or joins the one that the block has. `prepare` is given its payload.
    pub fn begin(
        &mut self,
        task: Task,
        purpose: Purpose,
        now: Instant,
        prepare: impl FnOnce(&mut P),
    ) {
        let key = self.open(task, purpose);
        prepare(&mut self.jobs[key].payload);
        self.refresh_peers_after(PEER_LIST_LIFETIME, now);
        self.advance(key);
    }

    pub fn repair(&mut self, ids: Vec<BlockId>) {
        self.due_repairs.extend(ids);
    }

    /// From here on, this node's own copies do not count.
    pub fn begin_leaving(&mut self, confirmed: Vec<ConnectionManagerId>) {
        self.leaving.get_or_insert_default().confirmed = confirmed;
        self.due_repairs.clear();
    }

    /// Keeps a list of peers at hand, for a node that must leave while the master is away.
    pub fn handle_heartbeat(&mut self, now: Instant) {
        self.refresh_peers_after(PEER_LIST_LIFETIME * 10, now);
    }

    pub fn handle_new_peers(&mut self, now: Instant) {
        self.listing.asked_at = None;
        self.refresh_peers_after(Duration::ZERO, now);
    }

    /// The jobs of `blocks` end once the copies that are on their way have landed.
    pub fn cancel(&mut self, blocks: &BlockSelector, mut note: impl FnMut(&mut P)) {
        for (_, job) in self.jobs.iter_mut().filter(|(_, job)| blocks.matches(&job.task.id)) {
            job.is_cancelled = true;
            note(&mut job.payload);
        }
    }

    /// `others` leaves this node out. It is `None` if the master could not say.
    pub fn handle_located(&mut self, key: JobId, others: Option<&[Location]>) {
        let job = &mut self.jobs[key];
        job.listed = others
            .into_iter()
            .flatten()
            .filter(|holder| {
                !holder.is_leaving
                    && self
                        .leaving
                        .as_ref()
                        .is_none_or(|leaving| leaving.confirmed.contains(&holder.node))
            })
            .map(|holder| holder.node)
            .collect();
        // The master orders a repair again. A put or a hand-over cannot wait for that.
        job.is_cancelled |=
            others.is_none() && job.is_repair && job.counts_listed && self.leaving.is_none();
        job.is_waiting = false;
        self.advance(key);
    }

    /// `nodes` is `None` if the master could not say.
    pub fn handle_peers(
        &mut self,
        own: ConnectionManagerId,
        nodes: Option<&[ConnectionManagerId]>,
        is_whole: bool,
        now: Instant,
    ) {
        self.peers.update(own, nodes.unwrap_or_default(), is_whole, now);
        (self.listing.asked_at, self.listing.has_failed) = (Some(now), nodes.is_none());
        for key in self.listing.out.take().unwrap_or_default() {
            (self.jobs[key].is_waiting, self.jobs[key].has_fresh_peers) = (false, true);
            self.advance(key);
        }
    }

    /// Returns whether it is the first failure of `peer` in a while, and so worth a line in the log.
    pub fn handle_sent(
        &mut self,
        key: JobId,
        peer: ConnectionManagerId,
        sent: Sent,
        now: Instant,
    ) -> bool {
        let job = &mut self.jobs[key];
        if sent == Sent::Stale && !job.found_stale.contains(&peer) && !job.is_cancelled {
            job.found_stale.push(peer);
            self.actions.push_back(Action::Send { job: key, peer, after_report: true });
            return false;
        }
        job.sending.retain(|sending| *sending != peer);
        if let Entry::Occupied(mut load) = self.loads.entry(peer) {
            *load.get_mut() = load.get().saturating_sub(job.task.size);
            if *load.get() == 0 {
                load.remove();
            }
        }
        match (sent, &mut self.leaving) {
            (Sent::Copied, _) => job.confirmed.push(peer),
            (Sent::Unreadable, _) => job.is_cancelled = true,
            // One peer may refuse it for a floor of its own. If more do, it has been removed.
            (Sent::Stale, _) if job.found_stale.len() > 2 => job.is_cancelled = true,
            // A node that leaves has nothing better to do than wait, as long as the master lists the peer.
            (Sent::Silent, Some(_)) if !self.listing.has_failed => job.has_fresh_peers = false,
            (Sent::Silent | Sent::Gone, Some(leaving)) => _ = leaving.gone.insert(peer),
            _ => {
                job.silences = job.silences.saturating_add((sent == Sent::Silent).into());
                job.failed.push(peer);
            }
        }
        let is_news = matches!(sent, Sent::Refused | Sent::Silent | Sent::Gone)
            && self.peers.distrust(peer, now);
        self.refresh_peers_after(PEER_LIST_LIFETIME, now);
        self.advance(key);
        let held_back = self.leaving.as_mut().map(|leaving| mem::take(&mut leaving.held_back));
        for key in held_back.into_iter().flatten() {
            self.jobs[key].is_waiting = false;
            self.advance(key);
        }
        is_news
    }

    pub fn poll_action(&mut self, holdings: &impl Holdings) -> Option<Action<P>> {
        self.begin_repairs(holdings);
        if self.listing.out.is_none() && !self.listing.next.is_empty() {
            self.listing.out = Some(mem::take(&mut self.listing.next));
            return Some(Action::ListPeers);
        }
        let to_locate =
            || (!self.to_locate.is_empty()).then(|| Action::Locate(mem::take(&mut self.to_locate)));
        self.actions.pop_front().or_else(to_locate)
    }

    fn begin_repairs(&mut self, holdings: &impl Holdings) {
        while self.repairing.0 < MOST_REPAIRS
            && self.repairing.1 < MOST_REPAIR_BYTES
            && let Some(id) = self.due_repairs.pop_first()
        {
            let Some(held) = holdings.description(&id) else { continue };
            if !self.job_of.contains_key(&(id.clone(), held.generation)) {
                let key = self.open(Task::of(&id, &held), Purpose::TopUp);
                self.jobs[key].is_repair = true;
                self.repairing = (self.repairing.0 + 1, self.repairing.1 + held.status.size());
            }
        }
    }

    fn open(&mut self, task: Task, purpose: Purpose) -> JobId {
        let name = (task.id.clone(), task.generation);
        if let Some(&key) = self.job_of.get(&name).filter(|&&key| !self.jobs[key].is_cancelled) {
            let job = &mut self.jobs[key];
            job.counts_listed &= purpose == Purpose::TopUp;
            if task.level.replication() > job.task.level.replication() {
                job.task.level = task.level;
            }
            return key;
        }
        let (payload, listed, confirmed, sending, failed, found_stale) = Default::default();
        let (counts_listed, is_waiting) = (purpose == Purpose::TopUp, purpose != Purpose::NewPut);
        let key = self.jobs.insert(Job {
            task,
            payload,
            listed,
            counts_listed,
            confirmed,
            sending,
            failed,
            found_stale,
            silences: 0,
            is_repair: false,
            is_waiting,
            has_fresh_peers: false,
            is_cancelled: false,
        });
        self.to_locate.extend(is_waiting.then(|| (key, name.0.clone())));
        self.job_of.insert(name, key);
        key
    }

    /// Sends to as many peers as copies are lacking, or ends the job if nothing more can be done.
    fn advance(&mut self, key: JobId) {
        let job = &mut self.jobs[key];
        if job.is_waiting {
            return;
        }
        let wanted =
            usize::from(job.task.level.replication()) - usize::from(self.leaving.is_none());
        let may_go_on =
            !job.is_cancelled && (job.silences < MOST_SILENCES || self.leaving.is_some());
        let mut holders = job.holders();
        while may_go_on && holders.len() < wanted {
            let is_barred = |peer| {
                job.failed.contains(&peer)
                    || self.leaving.as_ref().is_some_and(|leaving| leaving.gone.contains(&peer))
            };
            let to_compare = job
                .listed
                .iter()
                .copied()
                .find(|&peer| !holders.contains(&peer) && !is_barred(peer));
            let is_loaded = |peer| {
                self.leaving.is_some()
                    && self.loads.get(&peer).is_some_and(|&load| load >= FULL_LOAD)
            };
            let Some(peer) = to_compare
                .or_else(|| self.peers.choose(&holders, |peer| is_barred(peer) || is_loaded(peer)))
            else {
                if self.peers.choose(&holders, is_barred).is_some()
                    && let Some(leaving) = &mut self.leaving
                {
                    job.is_waiting = true;
                    leaving.held_back.push_back(key);
                } else if !job.has_fresh_peers {
                    job.is_waiting = true;
                    self.listing.next.push(key);
                }
                break;
            };
            holders.push(peer);
            job.sending.push(peer);
            *self.loads.entry(peer).or_default() += job.task.size;
            self.actions.push_back(Action::Send { job: key, peer, after_report: false });
        }
        if job.sending.is_empty() && !job.is_waiting {
            let Job { task, payload, is_repair, .. } = self.jobs.remove(key);
            let name = (task.id, task.generation);
            if self.job_of.get(&name) == Some(&key) {
                self.job_of.remove(&name);
            }
            if is_repair {
                self.repairing = (self.repairing.0 - 1, self.repairing.1 - task.size);
            }
            self.actions.push_back(Action::Finish {
                payload,
                elsewhere: holders.len().min(u8::MAX.into()) as u8,
            });
        }
    }

    /// Nobody waits for the answer.
    fn refresh_peers_after(&mut self, lifetime: Duration, now: Instant) {
        if self.listing.out.is_none()
            && self
                .listing
                .asked_at
                .is_none_or(|asked| now.saturating_duration_since(asked) > lifetime)
        {
            self.listing.out = Some(Vec::new());
            self.actions.push_back(Action::ListPeers);
        }
    }
}
