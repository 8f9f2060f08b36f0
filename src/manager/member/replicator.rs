//! Makes the requests that the [`Copier`] asks for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use log::{debug, warn};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::reporter::Reporter;
use crate::block::{BlockId, BlockSelector, Verdict};
use crate::cluster::{Action, Copier, JobId, Purpose, Recollection, Sent, Task};
use crate::manager::activity::{Activity, Operation};
use crate::manager::lookup::Lookup;
use crate::manager::{BlockClient, Error, PutReceipt};
use crate::master::BlockManagerMaster;
use crate::net::{
    Body, ConnectionManagerId, FileReader, MessageSender, NetError, Promise, Resolver,
};
use crate::store::{BlockReader, BlockStore, Found, StoreError};
use crate::threads::{Pool, catch_panic};

/// A copy is read and checked here, so that damage is never blamed on its receiver.
impl FileReader for BlockReader {}

pub(in crate::manager) struct Replicator {
    pub(super) copier: Mutex<Copier<Payload>>,
    pub(super) master: Arc<dyn BlockManagerMaster>,
    pub(super) store: BlockStore,
    pub(super) sender: MessageSender,
    pub(super) reporter: Arc<Reporter>,
    pub(super) recollection: Arc<Recollection>,
    pub(super) lookup: Arc<Lookup>,
    pub(super) activity: Activity,
    /// Where the master is asked for its nodes.
    pub(super) thread: Pool,
    pub(super) timeout: Duration,
}

#[derive(Default)]
pub(super) struct Payload {
    /// The bytes of a new put, which the store may not have yet. Others are read from the store.
    bytes: Option<Bytes>,
    /// Stands in for the block's stamp until it has one.
    heard_at_start: Option<u64>,
    waiters: SmallVec<[Resolver<u8, Error>; 1]>,
    /// Dropping them lets removals of the block end.
    removals: Vec<Arc<Resolver<(), Error>>>,
}

/// Gives the block's bytes afresh for each attempt.
type Source = Box<dyn Fn() -> Body + Send>;

impl Replicator {
    pub(super) fn new_copier() -> Mutex<Copier<Payload>> {
        Mutex::new(Copier::new(fastrand::u64(..)))
    }

    /// The promise is of the number of other nodes that hold the block.
    pub fn copy(
        self: &Arc<Self>,
        task: Task,
        purpose: Purpose,
        bytes: Option<Bytes>,
    ) -> Promise<u8, Error> {
        let ((resolver, promise), heard) = (self.sender.promise(), self.recollection.heard());
        self.drive(|copier| {
            copier.begin(task, purpose, Instant::now(), |payload| {
                payload.bytes = payload.bytes.take().or(bytes);
                payload.heard_at_start = payload.heard_at_start.max(heard);
                payload.waiters.push(resolver);
            });
        });
        promise
    }

    /// The promise ends once the copies of `blocks` that are on their way have landed, and its
    /// result means nothing. They are not taken back, since a peer may have had the block before.
    pub fn stop_replicating(&self, blocks: &BlockSelector) -> Promise<(), Error> {
        let (resolver, promise) = self.sender.promise();
        let done = Arc::new(resolver);
        self.copier.lock().cancel(blocks, |payload| payload.removals.push(Arc::clone(&done)));
        promise
    }

    pub fn backlog(&self) -> usize {
        self.copier.lock().backlog()
    }

    pub(super) fn repair(self: &Arc<Self>, ids: Vec<BlockId>) {
        if !ids.is_empty() && !self.store.is_leaving() {
            self.drive(|copier| copier.repair(ids));
        }
    }

    /// First finds out which peers answer, since the master goes on listing one that has just died.
    pub(super) fn begin_leaving(&self, patience: Duration) {
        let client = BlockClient::new(self.sender.clone()).with_retries(0, Duration::ZERO);
        let (deadline, nodes) = (
            Instant::now() + patience.min(self.sender.config().failover_timeout),
            self.copier.lock().peers().to_vec(),
        );
        let probes =
            Vec::from_iter(nodes.into_iter().map(|node| (node, client.status_async(node))));
        let is_alive = |probe: Promise<_, _>| {
            matches!(
                probe.wait_timeout(deadline.saturating_duration_since(Instant::now())),
                Ok(Ok(_) | Err(Error::Net(NetError::Busy { .. })))
            )
        };
        let confirmed = probes
            .into_iter()
            .filter_map(|(node, probe)| is_alive(probe).then_some(node))
            .collect();
        self.copier.lock().begin_leaving(confirmed);
    }

    pub(super) fn note_new_peers(self: &Arc<Self>) {
        self.drive(|copier| copier.handle_new_peers(Instant::now()));
    }

    pub(super) fn note_heartbeat(self: &Arc<Self>) {
        self.drive(|copier| copier.handle_heartbeat(Instant::now()));
    }

    /// Gives the copier an input, and carries out what it then wants, outside its lock.
    fn drive<T>(self: &Arc<Self>, input: impl FnOnce(&mut Copier<Payload>) -> T) -> T {
        let mut copier = self.copier.lock();
        let result = input(&mut copier);
        let actions =
            SmallVec::<[_; 2]>::from_iter(std::iter::from_fn(|| copier.poll_action(&self.store)));
        drop(copier);
        for action in actions {
            let this = Arc::clone(self);
            match action {
                Action::Send { job, peer, after_report: false } => this.send(job, peer),
                Action::Send { job, peer, .. } => {
                    self.reporter.heartbeat_now().then(move |_| this.send_again(job, peer));
                }
                Action::Locate(blocks) => this.locate(blocks),
                Action::ListPeers => self.thread.run(move || this.list_peers()),
                Action::Finish { payload, elsewhere } => {
                    for waiter in payload.waiters {
                        waiter.settle(Ok(elsewhere));
                    }
                }
            }
        }
        result
    }

    fn list_peers(self: Arc<Self>) {
        let ask = || {
            catch_panic(|| self.master.nodes())
                .ok()?
                .inspect_err(|cause| debug!("keeping the old list of peers: {cause}"))
                .ok()
        };
        let nodes = if self.reporter.is_master_silent() { None } else { ask() };
        let (own, is_whole) = (self.reporter.id(), !self.reporter.has_just_rejoined());
        self.drive(|copier| copier.handle_peers(own, nodes.as_deref(), is_whole, Instant::now()));
    }

    fn locate(self: Arc<Self>, blocks: Vec<(JobId, BlockId)>) {
        let (jobs, ids): (Vec<_>, Vec<_>) = blocks.into_iter().unzip();
        let thread = self.thread.clone();
        if self.reporter.is_master_silent() {
            return thread.run(move || {
                self.drive(|copier| jobs.iter().for_each(|&job| copier.handle_located(job, None)));
            });
        }
        self.lookup.locate(ids, false, Duration::ZERO).then(move |listing| {
            let (own, mut holders) =
                (self.reporter.id(), listing.map(|listing| listing.holders).ok());
            for holders in holders.iter_mut().flatten() {
                holders.retain(|holder| holder.node != own);
            }
            self.drive(|copier| {
                for (position, job) in jobs.into_iter().enumerate() {
                    copier.handle_located(
                        job,
                        holders.as_ref().map(|holders| &holders[position][..]),
                    );
                }
            });
        });
    }

    fn send(self: Arc<Self>, job: JobId, peer: ConnectionManagerId) {
        let (task, bytes, heard_at_start) = {
            let copier = self.copier.lock();
            let (task, payload) = copier.job(job);
            (task.clone(), payload.bytes.clone(), payload.heard_at_start)
        };
        if let Some(bytes) = bytes {
            return self.send_from(
                Box::new(move || bytes.clone().into()),
                &task,
                heard_at_start,
                job,
                peer,
            );
        }
        // Encoding a value is no work for the thread that settled a promise.
        self.sender.threads().handlers.clone().run(move || match self.source_of(&task) {
            Some(source) => self.send_from(source, &task, heard_at_start, job, peer),
            None => {
                _ = self.drive(|copier| {
                    copier.handle_sent(job, peer, Sent::Unreadable, Instant::now())
                });
            }
        });
    }

    fn send_again(self: Arc<Self>, job: JobId, peer: ConnectionManagerId) {
        let task = self.copier.lock().job(job).0.clone();
        if self.store.birth_of(&task.id, task.generation).is_some() {
            self.send(job, peer);
        } else {
            self.drive(|copier| copier.handle_sent(job, peer, Sent::Unreadable, Instant::now()));
        }
    }

    fn source_of(&self, task: &Task) -> Option<Source> {
        let unreadable = |cause: &StoreError| warn!("cannot replicate block {}: {cause}", task.id);
        // A copy would carry a stamp, and so pass for one that the master has accepted.
        if self.store.output(&task.id).is_some_and(|output| output.verdict() == Verdict::Open) {
            return None;
        }
        let source: Source = match self.store.peek(&task.id).inspect_err(unreadable).ok()?? {
            Found::File(reader) => {
                Box::new(move || Body::from_file(reader.reopened(), reader.len()))
            }
            Found::Memory(content) => {
                let bytes = content.into_bytes(&task.id).inspect_err(unreadable).ok()?;
                Box::new(move || bytes.clone().into())
            }
        };
        self.store.birth_of(&task.id, task.generation).map(|_| source)
    }

    fn send_from(
        self: Arc<Self>,
        source: Source,
        task: &Task,
        heard_at_start: Option<u64>,
        job: JobId,
        peer: ConnectionManagerId,
    ) {
        let replica = self.recollection.vouch(
            || self.store.birth_of(&task.id, task.generation),
            heard_at_start,
            task.level.replication(),
        );
        let limit = if self.store.is_leaving() {
            self.timeout.min(self.sender.config().failover_timeout)
        } else {
            self.timeout
        };
        // One new connection gets past a firewall that has forgotten the last.
        let client = BlockClient::new(self.sender.clone().with_silence_limit(Some(limit)))
            .with_retries(1, limit / 2);
        let (id, timer) = (task.id.clone(), self.activity.time(Operation::Replicate));
        client.put_own_async(peer, &task.id, source, task.level.unreplicated(), replica).then(
            move |receipt| {
                drop(timer);
                let sent = outcome_of(&receipt);
                let is_news =
                    self.drive(|copier| copier.handle_sent(job, peer, sent, Instant::now()));
                match receipt {
                    Err(cause) if is_news => warn!("cannot replicate block {id}: {cause}"),
                    Ok(_) if sent == Sent::OtherBytes => warn!(
                        "cannot replicate block {id}: {peer} holds other bytes under its name"
                    ),
                    _ => {}
                }
            },
        );
    }
}

fn outcome_of(receipt: &Result<PutReceipt, Error>) -> Sent {
    let says = |text: &str, error: StoreError| text.contains(&error.to_string());
    match receipt {
        Ok(receipt) if receipt.other_bytes_held => Sent::OtherBytes,
        Ok(_) => Sent::Copied,
        Err(Error::Net(cause)) => match cause {
            NetError::Body(_) | NetError::Shutdown => Sent::Unreadable,
            NetError::Remote { text, .. } if says(text, StoreError::RemovedCopy) => Sent::Stale,
            NetError::Remote { text, .. } if says(text, StoreError::Leaving) => Sent::Gone,
            NetError::Busy { .. } | NetError::Timeout { .. } => Sent::Silent,
            silence if silence.is_silence() => Sent::Silent,
            NetError::Connect { .. } | NetError::Login { .. } => Sent::Gone,
            _ => Sent::Refused,
        },
        Err(_) => Sent::Refused,
    }
}
