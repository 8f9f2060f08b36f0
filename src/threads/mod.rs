//! The threads beside the event loop, and which work runs on which.

mod pool;
mod role;
mod spin;

use std::time::{Duration, Instant};

pub(crate) use self::pool::{Job, Pool};
pub(crate) use self::role::{
    EngineValue, as_engine_code, become_loop_thread, catch_panic, is_loop_thread, run_engine_code,
};
pub(crate) use self::spin::spin;

/// How long shutdown waits for threads that are busy. The engine's code may block them for ever.
pub(crate) const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(2);

/// Three kinds of work that never share a thread, so that none can hold up another.
#[derive(Clone)]
pub(crate) struct Threads {
    /// Reads of our own files. They wait for nothing but a disk.
    pub disk: Pool,
    /// Request handlers and their spools.
    pub handlers: Pool,
    /// The engine's callbacks, readers and writers.
    pub engine: Pool,
}

impl Threads {
    /// `most_handlers` bounds the stacks that peers can make us hold.
    pub fn new(workers: usize, most_handlers: usize) -> Self {
        let workers = workers.max(1);
        let engine = Pool::new("blockwire-user", workers..=usize::MAX, None);
        Self {
            disk: Pool::new("blockwire-disk", 2..=16, Some(&engine)),
            handlers: Pool::new("blockwire-work", workers..=most_handlers, Some(&engine)),
            engine,
        }
    }

    /// The engine's pool goes last, since the others hand callbacks to it.
    pub fn finish(&self, deadline: Instant) {
        for pool in [&self.disk, &self.handlers, &self.engine] {
            pool.finish(deadline);
        }
    }
}
