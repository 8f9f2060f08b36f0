//! The service as a protocol of the reactor: it takes each event to its session, and that session's work to a disk thread.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;

use super::calls;
use super::executor::Fault;
use super::layer::Layered;
use super::session::{Change, Done, Session, Work};
use super::shared::Shared;
use crate::reactor::{Connections, Dialler, Event, Key, Mailbox, Protocol, Transport};
use crate::threads::Pool;
use crate::wire::service::Call;

const MOST_CONNECTIONS: u64 = 65_536;
/// More would fill the memory for reading ahead before the loop could write any of it.
const MOST_READS: usize = 20;
const SWEEP_EVERY: Duration = Duration::from_secs(2);
/// Executors are looked for in every fifth sweep.
const SWEEPS_PER_CENSUS: u64 = 5;

pub(super) enum Command {
    Done(Key, Done),
    /// Dropping the sender shows that the loop runs.
    Ping(Sender<()>),
    Stop,
}

pub(super) struct Server {
    shared: Arc<Shared>,
    connections: Connections<Session>,
    mailbox: Arc<Mailbox<Command>>,
    disk: Pool,
    /// How many reads the disk threads have, and those that wait their turn.
    reads: (usize, VecDeque<(Key, Work)>),
    tls: Option<Arc<rustls::ServerConfig>>,
    /// When the next sweep is due, and how many there have been. Each holds a clone of `sweeping` while it runs.
    sweeps: (Instant, u64),
    sweeping: Arc<()>,
    is_stopped: bool,
}

impl Server {
    pub fn new(
        shared: Arc<Shared>,
        dialler: Dialler,
        mailbox: Arc<Mailbox<Command>>,
        disk: Pool,
        tls: Option<Arc<rustls::ServerConfig>>,
    ) -> Self {
        let now = Instant::now();
        Self {
            shared,
            connections: Connections::new(dialler, None, now),
            mailbox,
            disk,
            reads: Default::default(),
            tls,
            sweeps: (now + SWEEP_EVERY, 0),
            sweeping: Arc::default(),
            is_stopped: false,
        }
    }

    /// Gives a session an input, and does what it then needs.
    fn drive(&mut self, key: Key, input: impl FnOnce(&mut Session, Instant) -> Result<(), String>) {
        let now = self.connections.now();
        let Some(session) = self.connections.get_mut(key) else { return };
        if let Err(cause) = input(session, now) {
            self.shared.note_drop(session.peer, &cause);
            return self.close(key);
        }
        let (work, change) =
            (Vec::from_iter(std::iter::from_fn(|| session.poll_work())), session.poll_change());
        for work in work {
            match work {
                Work::Read(..) => self.reads.1.push_back((key, work)),
                Work::Call(..) => self.start(key, work),
            }
        }
        match change {
            Some(Change::Encrypt(layer)) => {
                self.shared.stats.lock().connections_encrypted += 1;
                self.connections.wrap(key, |socket| Layered::around(socket, layer));
            }
            Some(Change::Close) => self.close(key),
            None => {}
        }
    }

    fn start(&self, key: Key, work: Work) {
        let (shared, mailbox, now) =
            (Arc::clone(&self.shared), Arc::clone(&self.mailbox), self.connections.now());
        self.disk.run(move || mailbox.send(Command::Done(key, run(work, &shared, now))));
    }

    fn close(&mut self, key: Key) {
        let was_open = self.connections.close(key).is_some();
        self.shared.stats.lock().connections -= u64::from(was_open);
    }
}

fn run(work: Work, shared: &Shared, came_at: Instant) -> Done {
    match work {
        Work::Read(stream, mut cursor) => {
            let batch = cursor.read_batch(shared);
            Done::Read(stream, cursor, batch)
        }
        Work::Call(id, body, _permit) => {
            let call = Call::decode(&body).map_err(|cause| Fault::Lasting(cause.to_string()));
            Done::Call(id, call.and_then(|call| calls::answer(shared, call, came_at)))
        }
    }
}

impl Protocol for Server {
    type Session = Session;
    type Command = Command;

    fn connections(&mut self) -> &mut Connections<Session> {
        &mut self.connections
    }

    fn handle_accepted(&mut self, mut transport: Box<dyn Transport>) {
        let peer = transport.link().from;
        if self.shared.stats.lock().connections >= MOST_CONNECTIONS {
            return self.shared.note_drop(peer, "too many connections are open");
        }
        if let Some(config) = &self.tls {
            let Ok(tls) = rustls::ServerConnection::new(Arc::clone(config)) else { return };
            transport = Layered::around(transport, Box::new(tls));
        }
        let session = Session::new(Arc::clone(&self.shared), peer, self.connections.now());
        if self.connections.accept(transport, session).is_ok() {
            let stats = &mut *self.shared.stats.lock();
            (stats.connections, stats.connections_accepted) =
                (stats.connections + 1, stats.connections_accepted + 1);
            stats.connections_encrypted += u64::from(self.tls.is_some());
        }
    }

    fn handle_event(&mut self, key: Key, event: Event<'_>) {
        match event {
            Event::Received { scratch, .. } => {
                self.drive(key, |session, now| session.handle_bytes(scratch, now));
            }
            Event::Sent { bytes: 1.., .. } => self.drive(key, Session::handle_sent),
            Event::Ended(cause)
                if matches!(cause.kind(), ErrorKind::InvalidData | ErrorKind::WriteZero) =>
            {
                self.drive(key, |_, _| Err(cause.to_string()));
            }
            Event::Ended(_) | Event::Deadline => self.close(key),
            Event::Sent { .. } | Event::Connected | Event::Secured => {}
        }
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Done(key, done) => {
                self.reads.0 -= usize::from(matches!(done, Done::Read(..)));
                self.drive(key, |session, now| session.handle_done(done, now));
            }
            Command::Ping(sender) => drop(sender),
            Command::Stop => self.is_stopped = true,
        }
    }

    fn poll(&mut self) {
        while self.reads.0 < MOST_READS
            && let Some((key, work)) = self.reads.1.pop_front()
        {
            self.reads.0 += 1;
            self.start(key, work);
        }
        let (now, (due, count)) = (self.connections.now(), self.sweeps);
        if due > now {
            return;
        }
        self.sweeps = (now + SWEEP_EVERY, count + 1);
        if Arc::strong_count(&self.sweeping) == 1 {
            let (shared, sweeping) = (Arc::clone(&self.shared), Arc::clone(&self.sweeping));
            self.disk.run(move || {
                shared.outputs.close_idle(now);
                if count % SWEEPS_PER_CENSUS == 0 {
                    shared.registry.forget_those_gone();
                    shared.pool.trim();
                }
                drop(sweeping);
            });
        }
    }

    fn poll_deadline(&self) -> Option<Instant> {
        Some(self.sweeps.0)
    }

    fn is_finished(&self) -> bool {
        self.is_stopped
    }
}
