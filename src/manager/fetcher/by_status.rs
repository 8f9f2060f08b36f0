//! Fetching a range of reducers from map outputs.
//!
//! Nobody has the blocks' sizes beforehand. So a request says how much may come, and the node lists
//! what does not fit, which is then asked for at its real size.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::fetch::{Cargo, Deliveries, Fetch, Queues};
use super::schedule::{FetchConfig, Request, Schedule, Wanted};
use super::shuffle_block::{Pieces, ShuffleBlock, Streaming};
use crate::block::{BlockId, MapStatus};
use crate::buffer::aligned_at_any_size;
use crate::manager::node::Node;
use crate::manager::{BlockClient, Error, outputs};
use crate::master::Location;
use crate::net::{ConnectionManagerId, Promise};
use crate::wire::{GetOutputs, Offered, OutputSlice};

/// What a block takes beyond its bytes: its entry in the answer, its padding, and its place in the queue.
const OVERHEAD: u64 = 160;
/// Smaller requests let a node read the next while it sends the last.
const LARGEST_REQUEST: u64 = 2 << 20;

/// Yields each block that is not empty, in the order of arrival. It is an iterator, and
/// [`next_block`](Self::next_block) suits asynchronous code. Dropping it stops its transfers.
///
/// What a node cannot deliver comes from another copy of the same bytes. Failing that, there is one
/// [`Error::OutputsLost`] for that node, and the other blocks still come.
///
/// ```
/// # use blockwire::BlockManager;
/// let (mapper, reducer) = (BlockManager::start(Default::default())?, BlockManager::start(Default::default())?);
/// let mut writer = mapper.shuffle_writer(0, 0, 4);
/// writer.write(2, b"for reducer 2")?;
/// let status = writer.commit_async().wait()?;
///
/// for block in reducer.fetch_outputs(&[status], 2..4, Default::default()) {
///     assert_eq!(std::io::read_to_string(block?)?, "for reducer 2");
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct ShuffleFetcher(Arc<Fetch<ByStatus>>);

struct ByStatus {
    streaming: Arc<Streaming>,
    /// A block that takes more is streamed.
    largest_whole: u64,
    /// By the node in their statuses, and their shuffle.
    sources: BTreeMap<(ConnectionManagerId, u32), Source>,
    /// This node as the cluster knows it, and where it listens.
    own: [ConnectionManagerId; 2],
}

#[derive(Default)]
struct Source {
    open: usize,
    lost_maps: BTreeSet<u32>,
    first_failure: Option<Error>,
}

struct Want {
    slice: OutputSlice,
    source: ConnectionManagerId,
}

impl ShuffleFetcher {
    pub(in crate::manager) fn start(
        node: Arc<Node>,
        client: BlockClient,
        own: [ConnectionManagerId; 2],
        outputs: &[MapStatus],
        reducers: Range<u32>,
        config: FetchConfig,
    ) -> Self {
        let mut queues = Queues::new(Schedule::new(config, LARGEST_REQUEST), &client);
        let largest_whole = (config.bytes_in_flight / 5).max(64 << 10);
        let mut cargo = ByStatus {
            streaming: Streaming::new(client.clone(), largest_whole, config.deadline),
            largest_whole,
            sources: BTreeMap::new(),
            own,
        };
        for &MapStatus { shuffle, map, digest, size, reducers: count, node, .. } in outputs {
            let (source, end) = (node.map_or(own[0], Into::into), reducers.end.min(count));
            // With a margin, since what is left out costs a round trip.
            let charge = ((size / u64::from(count.max(1))).saturating_mul(5) / 4 + OVERHEAD)
                .min(cargo.largest_whole);
            let step = (cargo.largest_run() / charge).max(1) as u32;
            for start in (reducers.start..end).step_by(step as usize) {
                let slice = OutputSlice {
                    shuffle,
                    map,
                    digest,
                    reducers: start..end.min(start.saturating_add(step)),
                };
                cargo.want(
                    source,
                    charge * slice.reducers.len() as u64,
                    Want { slice, source },
                    &mut queues,
                );
            }
        }
        Self(Fetch::start(node, client, cargo, queues, config.deadline))
    }

    /// The next block, to await.
    pub async fn next_block(&mut self) -> Option<Result<ShuffleBlock, Error>> {
        std::future::poll_fn(|context| self.0.poll_next(context)).await
    }
}

impl Iterator for ShuffleFetcher {
    type Item = Result<ShuffleBlock, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next()
    }
}

impl fmt::Debug for ShuffleFetcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShuffleFetcher").finish_non_exhaustive()
    }
}

impl ByStatus {
    fn largest_run(&self) -> u64 {
        self.largest_whole.min(LARGEST_REQUEST)
    }

    fn want(
        &mut self,
        peer: ConnectionManagerId,
        charge: u64,
        want: Want,
        queues: &mut Queues<Self>,
    ) {
        self.sources.entry((want.source, want.slice.shuffle)).or_default().open += 1;
        queues.want(
            peer,
            Wanted::new(BlockId::map_output(want.slice.shuffle, want.slice.map), charge, want),
        );
    }

    fn take_blocks(
        &mut self,
        Want { slice, source }: &Want,
        peer: ConnectionManagerId,
        blocks: Vec<Offered<Bytes>>,
        queues: &mut Queues<Self>,
    ) {
        // Neighbours that were left out, and their charge.
        let mut runs = Vec::<(Range<u32>, u64)>::new();
        for (reducer, block) in slice.reducers.clone().zip(blocks) {
            match block {
                Offered::Sent(bytes) if bytes.is_empty() => {}
                Offered::Sent(bytes) => {
                    let charge = bytes.len() as u64 + OVERHEAD;
                    queues.hand_over(Ok(ShuffleBlock::whole(slice, reducer, bytes)), charge);
                }
                Offered::LeftOut(size) if size > self.largest_whole => {
                    let holder = if peer == self.own[0] { self.own[1] } else { peer };
                    let pieces =
                        Pieces::new(Arc::clone(&self.streaming), holder, slice, reducer, size);
                    queues.hand_over(
                        Ok(ShuffleBlock::in_pieces(slice, reducer, size, pieces)),
                        OVERHEAD,
                    );
                }
                Offered::LeftOut(size) => match runs.last_mut() {
                    Some((run, charge))
                        if run.end == reducer && *charge + size <= self.largest_run() =>
                    {
                        (run.end, *charge) = (reducer + 1, *charge + size + OVERHEAD);
                    }
                    _ => runs.push((reducer..reducer + 1, size + OVERHEAD)),
                },
            }
        }
        for (reducers, charge) in runs {
            self.want(
                peer,
                charge,
                Want { slice: OutputSlice { reducers, ..*slice }, source: *source },
                queues,
            );
        }
    }
}

impl Cargo for ByStatus {
    type Want = Want;
    type Delivery = Vec<Offered<Bytes>>;
    type Item = Result<ShuffleBlock, Error>;

    fn ask(
        client: &BlockClient,
        peer: ConnectionManagerId,
        request: &Request<Want>,
    ) -> Promise<Deliveries<Self>, Error> {
        client.get_outputs_async(peer, on_the_wire(request))
    }

    fn read(
        node: Arc<Node>,
        request: &Request<Want>,
    ) -> impl FnOnce() -> Result<Deliveries<Self>, Error> + Send + 'static {
        let request = on_the_wire(request);
        move || {
            let data = aligned_at_any_size(outputs::read_whole(&node.store, &request)?);
            Ok(request
                .decode_answer(&data)
                .expect("it is this node's own answer")
                .into_iter()
                .map(Ok)
                .collect())
        }
    }

    fn accepts(want: &mut Want, holder: &Location) -> bool {
        holder.output.is_none_or(|output| output.digest() == want.slice.digest)
    }

    fn conclude(
        &mut self,
        Wanted { want, .. }: Wanted<Want>,
        outcome: Result<(ConnectionManagerId, Self::Delivery), Error>,
        queues: &mut Queues<Self>,
    ) {
        let failure =
            outcome.map(|(peer, blocks)| self.take_blocks(&want, peer, blocks, queues)).err();
        let (node, shuffle) = (want.source, want.slice.shuffle);
        let source = self.sources.entry((node, shuffle)).or_default();
        source.open -= 1;
        source.lost_maps.extend(failure.is_some().then_some(want.slice.map));
        source.first_failure = source.first_failure.take().or(failure);
        if source.open == 0
            && let Some(cause) = source.first_failure.take()
        {
            queues.hand_over(
                Err(cause.losing(node, shuffle, source.lost_maps.iter().copied().collect())),
                0,
            );
        }
    }
}

fn on_the_wire(request: &Request<Want>) -> GetOutputs {
    GetOutputs {
        most_bytes: request.charge,
        slices: request.blocks.iter().map(|wanted| wanted.want.slice.clone()).collect(),
    }
}
