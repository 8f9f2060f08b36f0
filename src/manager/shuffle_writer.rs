//! Writing and committing one map task's output.

use std::sync::Arc;
use std::time::Instant;
use std::{fmt, io, thread};

use bytes::Bytes;
use parking_lot::Mutex;

use super::Error;
use super::member::Member;
use super::node::Node;
use crate::block::{LevelError, MapStatus, Outline, StorageLevel, Verdict};
use crate::cluster::{Purpose, Task};
use crate::master::{ASK_AGAIN_AFTER, PATIENCE_FOR_NODES};
use crate::net::Promise;
use crate::store::{Committed, HeldOutput, OutputWriter, Prior, StoreError};

/// Writes one map task's output, which has a block for each reducer and is kept as one file.
///
/// Records may come in any order, and a writer holds 16 MiB of them at most. Those that come in
/// the order of their reducers are written only once, however many there are.
///
/// Nothing is visible before the commit, and dropping the writer aborts it. Of all attempts of a task in a
/// cluster, the first to commit wins. A later one succeeds if it has the same bytes, and otherwise fails with
/// [`StoreError::OtherAttempt`], which has the winner's status.
///
/// ```
/// use blockwire::{BlockId, BlockManager};
///
/// let manager = BlockManager::offline(Default::default())?;
/// let mut writer = manager.shuffle_writer(0, 7, 2);
/// writer.write(1, b"for reducer 1")?;
/// assert_eq!(writer.commit()?, [0, 13]);
/// assert_eq!(manager.get(&BlockId::shuffle(0, 7, 1))?.unwrap(), "for reducer 1");
/// # Ok::<(), blockwire::Error>(())
/// ```
pub struct ShuffleWriter {
    node: Arc<Node>,
    shuffle: u32,
    map: u32,
    level: StorageLevel,
    output: Mutex<OutputWriter>,
}

/// Appends to one reducer's block.
#[derive(Debug)]
pub struct ReducerWriter<'a>(&'a ShuffleWriter, u32);

impl ShuffleWriter {
    pub(super) fn new(node: Arc<Node>, shuffle: u32, map: u32, reducers: u32) -> Self {
        let output = Mutex::new(node.store.output_writer(shuffle, map, reducers));
        Self { node, shuffle, map, level: StorageLevel::DISK_ONLY, output }
    }

    /// The same writer, whose output is to be on this many nodes.
    pub fn with_replication(self, replication: u8) -> Result<Self, LevelError> {
        Ok(Self { level: self.level.with_replication(replication)?, ..self })
    }

    /// Appends `bytes` to the block for `reducer`.
    pub fn write(&mut self, reducer: u32, bytes: &[u8]) -> Result<(), StoreError> {
        self.output.get_mut().write(reducer, bytes)
    }

    /// Writes each reducer's bytes on another thread, and gives the writer back.
    pub fn write_async(mut self, records: Vec<(u32, Bytes)>) -> Promise<Self, Error> {
        Arc::clone(&self.node).in_background(move || {
            records.iter().try_for_each(|(reducer, bytes)| self.write(*reducer, bytes))?;
            Ok(self)
        })
    }

    /// An [`io::Write`] for the block of `reducer`. Any number of them may be open at once.
    pub fn reducer(&self, reducer: u32) -> ReducerWriter<'_> {
        ReducerWriter(self, reducer)
    }

    /// Makes every block readable, the empty ones too, and returns their sizes by reducer.
    pub fn commit(self) -> Result<Vec<u64>, StoreError> {
        Ok(self.finish()?.1.sizes().collect())
    }

    /// [`commit`](Self::commit) on another thread. The promise is of the status that reducers need.
    pub fn commit_async(self) -> Promise<MapStatus, Error> {
        Arc::clone(&self.node).in_background(|| Ok(self.finish()?.0))
    }

    /// Discards what was written. The same as dropping the writer.
    pub fn abort(self) {}

    fn finish(self) -> Result<(MapStatus, Outline), StoreError> {
        let Self { node, shuffle, map, level, output } = self;
        let Committed { prior, output } = output
            .into_inner()
            .commit(level)
            .inspect_err(|cause| node.activity.note_refusal(cause))?;
        let verdict = match &node.member {
            Some(member) if prior != Prior::OtherBytes => wait_for_verdict(member, &output),
            _ => output.verdict(),
        };
        let (outline, address) = (output.outline(), node.address().map(|address| address.addr()));
        let status = MapStatus {
            node: address,
            is_accepted: verdict != Verdict::Open,
            ..outline.status(shuffle, map)
        };
        match verdict {
            Verdict::LostTo(winner) => return Err(StoreError::OtherAttempt { winner }),
            Verdict::Removed => return Err(StoreError::ShuffleRemoved { id: status.id() }),
            _ if prior == Prior::OtherBytes => {
                return Err(StoreError::OtherAttempt { winner: status });
            }
            _ => {}
        }
        let (id, factor) = (status.id(), level.replication());
        if factor > 1
            && let Some(held) = node.store.raise_replication(&id, factor)
        {
            let task = Task::of(&id, &held);
            let elsewhere = node
                .member
                .as_ref()
                .and_then(|member| member.replicator.copy(task, Purpose::TopUp, None).wait().ok());
            node.activity.note_copies(&id, elsewhere.unwrap_or(0).saturating_add(1), factor);
        }
        Ok((status, outline))
    }
}

/// It stays open if the master is away.
fn wait_for_verdict(member: &Member, output: &HeldOutput) -> Verdict {
    let (began, mut report) = (Instant::now(), member.reporter.reported());
    while report.wait().unwrap_or(false)
        && output.verdict() == Verdict::Open
        && began.elapsed() < PATIENCE_FOR_NODES
    {
        thread::sleep(ASK_AGAIN_AFTER);
        report = member.reporter.heartbeat_now();
    }
    output.verdict()
}

impl io::Write for ReducerWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.output.lock().write(self.1, bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for ShuffleWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShuffleWriter")
            .field("shuffle", &self.shuffle)
            .field("map", &self.map)
            .finish_non_exhaustive()
    }
}
