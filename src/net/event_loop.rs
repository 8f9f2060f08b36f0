//! The one thread that polls the sockets and drives the [`Endpoint`].

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use log::{debug, error};
use mio::{Events, Interest, Poll, Token, Waker};

use super::NetConfig;
use super::command::{Command, Shared};
use super::endpoint::{Endpoint, Key, Readiness, Threads};
use super::listener::Listener;
use super::socket::TcpSockets;
use super::spin::spin;
use super::workers::{Delegation, Workers, mark_as_loop_thread};
use crate::wire::MessageIds;

const WAKER: Token = Token(usize::MAX);
const LISTENER: Token = Token(usize::MAX - 1);
const IO_THREADS: usize = 2;

// Bounds on one turn, so that no source of work starves the others.
const ACCEPTS_PER_TURN: usize = 256;
const COMMANDS_PER_TURN: std::ops::Range<usize> = 32..1024;

/// Returns the loop's handle and every thread, the loop's first.
pub(super) fn start(mut config: NetConfig) -> io::Result<(Arc<Shared>, Vec<JoinHandle<()>>)> {
    let mut listener = Listener::bind(config.listen)?;
    config.listen = listener.socket.local_addr()?;
    let poll = Poll::new()?;
    poll.registry().register(&mut listener.socket, LISTENER, Interest::READABLE)?;
    let sockets = TcpSockets::new(poll.registry().try_clone()?, &config);

    let waker = Waker::new(poll.registry(), WAKER)?;
    let wake =
        move || waker.wake().unwrap_or_else(|cause| error!("cannot wake the event loop: {cause}"));
    let (shared, commands) = Shared::new(config, wake);

    let (workers, worker_threads) = Workers::start("blockwire-work", shared.config.workers)?;
    let (io, io_threads) = Workers::start("blockwire-io", IO_THREADS)?;
    // A late ack for an earlier process on this port must not match one of our requests.
    let ids = MessageIds::after(fastrand::i32(1..1 << 30));
    let threads = Threads { workers: workers.clone(), io };
    let endpoint = Endpoint::new(sockets, Arc::clone(&shared), threads, ids, Instant::now());

    let events = Events::with_capacity(1024);
    let event_loop =
        EventLoop { poll, events, listener, commands, endpoint, shared: Arc::clone(&shared) };
    let loop_thread =
        thread::Builder::new().name("blockwire-loop".to_owned()).spawn(move || {
            mark_as_loop_thread();
            let _delegation = Delegation::to(workers);
            event_loop
                .run()
                .unwrap_or_else(|cause| error!("the event loop cannot poll, and stops: {cause}"));
        })?;
    Ok((shared, [loop_thread].into_iter().chain(worker_threads).chain(io_threads).collect()))
}

struct EventLoop {
    poll: Poll,
    events: Events,
    listener: Listener,
    commands: Receiver<Command>,
    endpoint: Endpoint<TcpSockets>,
    shared: Arc<Shared>,
}

impl EventLoop {
    fn run(mut self) -> io::Result<()> {
        while !self.endpoint.is_finished() {
            match self.wait() {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => self.turn(Instant::now()),
            }
        }
        Ok(())
    }

    fn wait(&mut self) -> io::Result<()> {
        let Self { poll, events, commands, .. } = self;
        events.clear();
        if self.endpoint.has_work() || !commands.is_empty() {
            return poll.poll(events, Some(Duration::ZERO));
        }
        let has_news = || {
            !commands.is_empty()
                || poll.poll(events, Some(Duration::ZERO)).is_err()
                || !events.is_empty()
        };
        if spin(self.shared.config.spin, has_news) {
            return Ok(());
        }
        let deadline = self.endpoint.next_deadline().into_iter().chain(self.listener.due()).min();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        self.shared.sleep_unless_commanded(|| poll.poll(events, timeout)).unwrap_or(Ok(()))
    }

    fn turn(&mut self, now: Instant) {
        self.endpoint.set_time(now);
        for event in &self.events {
            match event.token() {
                WAKER => {}
                LISTENER => self.listener.on_event(now),
                Token(key) => {
                    let closed = event.is_read_closed() || event.is_error();
                    self.endpoint.handle_event(
                        Key(key),
                        Readiness { readable: event.is_readable(), closed },
                    );
                }
            }
        }
        for (stream, remote) in
            std::iter::from_fn(|| self.listener.accept(now)).take(ACCEPTS_PER_TURN)
        {
            match self.endpoint.sockets().accepted(stream, remote) {
                Ok(socket) => self.endpoint.handle_accepted(socket),
                Err(error) => debug!("dropping the connection from {remote}: {error}"),
            }
        }
        // Half of a burst goes ahead, so that the peer works on it while we prepare the rest.
        let count = (self.commands.len() / 2).clamp(COMMANDS_PER_TURN.start, COMMANDS_PER_TURN.end);
        for command in self.commands.try_iter().take(count) {
            self.endpoint.handle_command(command);
        }
        self.endpoint.work();
    }
}
