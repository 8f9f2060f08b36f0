//! Starting and stopping the service.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use log::error;

use super::registry::Registry;
use super::server::{Command, Server};
use super::shared::Shared;
use super::{ServiceConfig, ServiceError, ServiceStats};
use crate::reactor::{EventLoop, Mailbox};
use crate::threads::{Pool, SHUTDOWN_PATIENCE};
use crate::wire::tls::public_server;

/// Serves the shuffle files of Spark's executors until it is dropped.
pub struct ShuffleService {
    shared: Arc<Shared>,
    mailbox: Arc<Mailbox<Command>>,
    disk: Pool,
    loop_thread: Option<JoinHandle<()>>,
}

impl ShuffleService {
    /// Reads the registrations that an earlier service has left, and listens.
    pub fn start(mut config: ServiceConfig) -> Result<Self, ServiceError> {
        let addr = config.listen;
        if config.local_dirs.is_empty() {
            return Err(ServiceError::NoLocalDirs);
        } else if !addr.ip().to_canonical().is_loopback()
            && config.secret.is_none()
            && !config.insecure
        {
            return Err(ServiceError::Exposed { addr });
        }
        let tls = config.tls.as_ref().map(|(chain, key)| public_server(chain, key)).transpose()?;
        let (registry, cannot_listen) =
            (Registry::open(&config.local_dirs)?, |cause| ServiceError::Listen { addr, cause });
        let event_loop = EventLoop::listen(addr).map_err(cannot_listen)?;
        config.listen = event_loop.local_addr().map_err(cannot_listen)?;

        let threads = thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 8));
        let (shared, mailbox, disk) = (
            Arc::new(Shared::new(config, registry)),
            event_loop.mailbox(),
            Pool::new("blockwire-disk", threads..=64, None),
        );
        let parts = (Arc::clone(&shared), Arc::clone(&mailbox), disk.clone());
        let run = move || {
            let outcome = event_loop.run(parts.0.config.idle_timeout, Duration::ZERO, |dialler| {
                Server::new(parts.0, dialler, parts.1, parts.2, tls)
            });
            outcome
                .unwrap_or_else(|cause| error!("the event loop cannot poll, and stops: {cause}"));
        };
        let loop_thread = thread::Builder::new()
            .name("blockwire-loop".to_owned())
            .spawn(run)
            .map_err(cannot_listen)?;
        Ok(Self { shared, mailbox, disk, loop_thread: Some(loop_thread) })
    }

    /// The address that it listens at.
    pub fn local_addr(&self) -> SocketAddr {
        self.shared.config.listen
    }

    /// Its figures. This waits for the event loop.
    pub fn stats(&self) -> ServiceStats {
        let (sender, answered) = crossbeam_channel::bounded(0);
        self.mailbox.send(Command::Ping(sender));
        let _ = answered.recv();
        let Shared { registry, outputs, requests, read_ahead, stats, .. } = &*self.shared;
        let figures = *stats.lock();
        let (index_bytes, open_files) = outputs.usage();
        ServiceStats {
            registered_executors: registry.len() as u64,
            index_bytes: index_bytes as u64,
            open_files: open_files as u64,
            buffered_bytes: (requests.used() + read_ahead.used()) as u64,
            ..figures
        }
    }
}

impl Drop for ShuffleService {
    fn drop(&mut self) {
        self.mailbox.send(Command::Stop);
        self.loop_thread.take().map(JoinHandle::join);
        self.disk.finish(Instant::now() + SHUTDOWN_PATIENCE);
    }
}

impl fmt::Debug for ShuffleService {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShuffleService").field("listen", &self.local_addr()).finish_non_exhaustive()
    }
}
