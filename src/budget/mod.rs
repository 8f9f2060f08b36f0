//! Every byte that peers can make a node hold, in one table.

mod account;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub(crate) use self::account::{Account, Permit};

const MIB: usize = 1 << 20;
/// Code, stacks and read buffers.
const PROGRAM: usize = 12 * MIB;

/// What a block costs beside its bytes and its name, in memory and again for a file: its entries in
/// the tables with their slack, and the allocator's headers.
pub(crate) const BLOCK_OVERHEAD: usize = 400;

/// With `M` bytes for blocks, the rows add up to less than [`Budget::bound`].
#[derive(Debug)]
pub(crate) struct Budget {
    /// `M`. The memory store counts these itself, since it evicts to keep within them.
    pub blocks: usize,
    /// Requests that are arriving or unanswered. Free buffers are pooled in the room that is left.
    pub requests: Account,
    /// How far past the limit of `requests` a peer's first few small ones may go.
    pub request_reserve: usize,
    /// Acks that wait to be written, apart from bytes that another row counts.
    pub replies: Account,
    /// What has been read from files for peers, and not written yet.
    pub read_ahead: Account,
    /// The index of blocks in files. Its excess comes out of `blocks`.
    pub file_index: Account,
    /// The state of connections, and the send buffers that they keep between writes.
    pub connections: Account,
    /// Freed memory that the allocator keeps resident. Its excess comes out of `blocks`.
    pub heap_slack: usize,

    /// Part of `requests`: following unfinished messages, even those that are being discarded.
    pub partial_messages: Account,
    /// Part of `requests`: what answering takes beside a request, such as the list of a batch's blocks.
    pub answering: Account,
    /// Puts that wait for their replicas. They leave room in `requests` for the replicas that
    /// peers send here, or two nodes would wait for each other.
    pub replicating: Account,
    /// The number of pipes that hold pages of `read_ahead`. Linux shrinks all of a user's new pipes
    /// once the others come to 64 MiB.
    pub pipes: Account,
    /// One peer's share of the requests that wait, and of the acks that do.
    pub per_peer: usize,
    /// A larger put goes into the store as it arrives, rather than be held whole.
    pub largest_held_put: usize,

    shortages: AtomicUsize,
}

impl Budget {
    /// `blocks` is `None` where there is no store. `transit` replaces the limit of `requests`.
    pub fn new(blocks: Option<usize>, transit: Option<usize>) -> Arc<Self> {
        // With no store to take it in pieces, the largest message must fit whole.
        let transit = transit.unwrap_or(blocks.map_or(2049 * MIB, |blocks| blocks / 8 + 20 * MIB));
        let requests = Account::new(transit);
        let beside_blocks = |share, base| blocks.map_or(usize::MAX, |blocks| blocks / share + base);
        Arc::new(Self {
            blocks: blocks.unwrap_or(0),
            request_reserve: MIB,
            replies: Account::new(transit / 4),
            read_ahead: Account::new(transit / 4),
            file_index: Account::new(beside_blocks(64, 8 * MIB)),
            connections: Account::new(beside_blocks(128, 8 * MIB)),
            heap_slack: beside_blocks(32, 4 * MIB),
            partial_messages: requests.subaccount(transit / 8),
            answering: requests.subaccount(transit / 2),
            replicating: Account::new(transit / 2),
            pipes: Account::new(16),
            per_peer: transit / 4,
            largest_held_put: transit / 3,
            requests,
            shortages: 0.into(),
        })
    }

    /// The most blocks for which a process stays within `bound`: 1.25 times them, and 64 MiB.
    pub fn blocks_within(bound: u64) -> u64 {
        bound.saturating_sub(64 << 20) / 5 * 4
    }

    /// The inverse of [`blocks_within`](Self::blocks_within).
    pub fn bound(blocks: u64) -> u64 {
        blocks.saturating_add(blocks / 4).saturating_add(64 << 20)
    }

    /// The resident memory that is explained by all but blocks and pooled buffers.
    pub fn used_beside_blocks(&self) -> usize {
        let rows = [&self.requests, &self.replies, &self.read_ahead, &self.connections];
        PROGRAM + self.file_index.used() + rows.map(Account::used).iter().sum::<usize>()
    }

    /// Whether the index of files has taken all that peers may have it take from the blocks.
    pub fn is_file_index_full(&self) -> bool {
        self.file_index.excess() > self.blocks / 2
    }

    /// Says that some work lacks memory. Peers that hold some and stand still then lose it.
    pub fn note_shortage(&self) {
        self.shortages.fetch_add(1, Relaxed);
    }

    /// A number that changes with each [shortage](Self::note_shortage).
    pub fn shortages(&self) -> usize {
        self.shortages.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rows_add_up_to_no_more_than_the_bound() {
        for blocks in [0, 1, 16 * MIB, 1 << 30, 1 << 40] {
            let budget = Budget::new(Some(blocks), None);
            let Budget { requests, replies, read_ahead, file_index, connections, .. } = &*budget;
            let rows = [requests, replies, read_ahead, file_index, connections].map(Account::limit);
            let others = blocks + budget.request_reserve + budget.heap_slack + PROGRAM;
            assert!((rows.iter().sum::<usize>() + others) as u64 <= Budget::bound(blocks as u64));
        }
    }

    #[test]
    fn a_permit_counts_in_its_account_and_the_parent_until_it_is_dropped() {
        let parent = Account::new(100);
        let child = parent.subaccount(10);
        let lone = child.try_take(50).unwrap().attach_to("bytes".into()).slice(1..);
        assert!(child.try_take(1).is_none());
        assert_eq!((child.excess(), parent.room()), (40, 50));
        drop(lone);
        assert_eq!((child.used(), parent.used()), (0, 0));
    }
}
