//! What the loop and the disk threads both use.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use log::{Level, log};
use parking_lot::Mutex;

use super::ServiceConfig;
use super::outputs::Outputs;
use super::registry::Registry;
use crate::budget::Account;
use crate::buffer::BufferPool;
use crate::latency::Latency;
use crate::printable;
use crate::throttle::Throttle;

pub(super) struct Shared {
    pub config: ServiceConfig,
    pub registry: Registry,
    pub outputs: Outputs,
    /// Frames that are arriving, and the lists of the streams that are open.
    pub requests: Account,
    /// Blocks that have been read and not written. Free buffers are pooled in the room that is left.
    pub read_ahead: Account,
    pub pool: Arc<BufferPool>,
    pub stats: Mutex<ServiceStats>,
    warnings: Throttle,
}

/// What the service has done, and what it holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServiceStats {
    /// The blocks that were sent. A batch counts each of its reducers.
    pub blocks: u64,
    /// The chunks that they went in.
    pub chunks: u64,
    /// Their bytes.
    pub bytes: u64,
    /// The files that drivers have had deleted.
    pub files_removed: u64,
    /// The calls and the streams that were answered with a failure.
    pub failures: u64,
    /// The connections that were closed for bad bytes, a limit or a lack of resources.
    pub connections_dropped: u64,
    /// The connections that were accepted.
    pub connections_accepted: u64,
    /// Those of them that were encrypted.
    pub connections_encrypted: u64,
    /// From the opening of each stream until its last chunk was queued.
    pub fetch_latency: Latency,
    /// From each registration until it was on disk.
    pub register_latency: Latency,
    /// Now: open connections.
    pub connections: u64,
    /// Now: executors that it knows.
    pub registered_executors: u64,
    /// Now: the bytes of indexes in memory.
    pub index_bytes: u64,
    /// Now: the files that are kept open.
    pub open_files: u64,
    /// Now: the bytes of requests, and of blocks that wait to be written.
    pub buffered_bytes: u64,
}

impl Shared {
    pub fn new(config: ServiceConfig, registry: Registry) -> Self {
        let (read_ahead, outputs) = (Account::new(12 << 20), Outputs::new(config.index_cache));
        Self {
            config,
            registry,
            outputs,
            requests: Account::new(64 << 20),
            pool: BufferPool::new(read_ahead.clone()),
            read_ahead,
            stats: Mutex::default(),
            warnings: Throttle::default(),
        }
    }

    pub fn note_failure(&self, peer: SocketAddr, error: &str) {
        self.stats.lock().failures += 1;
        self.warn(format_args!("failing a request from {peer}: {}", printable(error)));
    }

    pub fn note_drop(&self, peer: SocketAddr, cause: &str) {
        self.stats.lock().connections_dropped += 1;
        self.warn(format_args!("closing the connection from {peer}: {}", printable(cause)));
    }

    fn warn(&self, text: fmt::Arguments<'_>) {
        log!(
            if self.warnings.lets_pass(Instant::now()) { Level::Warn } else { Level::Info },
            "{text}"
        );
    }
}
