//! What every part of one loop shares.

use std::cell::{RefCell, RefMut};
use std::collections::HashMap;
use std::sync::Arc;

use foldhash::fast::FixedState;

use super::encryption::Encryptor;
use super::route::Route;
use super::{NetConfig, NetStats};
use crate::budget::{Account, Budget};
use crate::buffer::BufferPool;
use crate::wire::{MessageIds, sasl};

/// What a queued message costs beyond its body.
pub(super) const MESSAGE_OVERHEAD: usize = 256;

/// A fixed hasher keeps simulations repeatable. The limits keep these maps too small to attack.
pub(super) type Map<K, V> = HashMap<K, V, FixedState>;

/// Has the loop look again at a peer, from any thread.
pub(super) type Nudge = Arc<dyn Fn(Route) + Send + Sync>;

pub(super) struct Context {
    pub config: NetConfig,
    pub encryptor: Arc<Encryptor>,
    pub budget: Arc<Budget>,
    /// The part of the budget's `requests` that is whole, or queued for a spool. Unlike unfinished
    /// requests, it drains without more being read.
    pub held: Account,
    pub pool: Arc<BufferPool>,
    pub nudge: Nudge,
    /// Starts every nonce of ours, so that we know one when it comes back.
    pub nonce_prefix: String,
    ids: RefCell<MessageIds>,
    counters: RefCell<NetStats>,
}

impl Context {
    pub fn new(
        config: NetConfig,
        encryptor: Arc<Encryptor>,
        budget: Arc<Budget>,
        pool: Arc<BufferPool>,
        ids: MessageIds,
        nudge: Nudge,
    ) -> Self {
        let held = budget.requests.subaccount(budget.requests.limit());
        let nonce_prefix = sasl::fresh_nonce()[..12].to_owned();
        let (ids, counters) = (ids.into(), RefCell::default());
        Self { config, encryptor, budget, held, pool, nudge, nonce_prefix, ids, counters }
    }

    pub fn next_id(&self) -> i32 {
        self.ids.borrow_mut().issue()
    }

    pub fn counters(&self) -> RefMut<'_, NetStats> {
        self.counters.borrow_mut()
    }

    /// One peer's work that may wait here before we stop reading from it.
    pub fn backlog_per_peer(&self) -> usize {
        self.budget.per_peer.min(8 << 20)
    }
}
