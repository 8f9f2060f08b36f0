//! The one thread that polls the sockets and drives a [`Reactor`].

use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use log::{debug, error};
use mio::{Events, Poll, Registry, Token, Waker};

use super::listener::Listener;
use super::mailbox::Mailbox;
use super::tcp::Tcp;
use super::transport::{Dialler, Key, Readiness};
use super::turns::{Protocol, Reactor};
use crate::threads::spin;

const WAKER: Token = Token(0);
const LISTENER: Token = Token(1);

// Bounds on one turn, so that no source of work starves the others.
const ACCEPTS_PER_TURN: usize = 256;
const COMMANDS_PER_TURN: Range<usize> = 32..1024;

pub(crate) struct EventLoop<C> {
    poll: Poll,
    registry: Arc<Registry>,
    events: Events,
    listener: Listener,
    mailbox: Arc<Mailbox<C>>,
    commands: Receiver<C>,
}

impl<C> EventLoop<C> {
    pub fn listen(addr: SocketAddr) -> io::Result<Self> {
        let poll = Poll::new()?;
        let registry = Arc::new(poll.registry().try_clone()?);
        let listener = Listener::bind(addr, &registry, LISTENER)?;
        let waker = Waker::new(&registry, WAKER)?;
        let (mailbox, commands) = Mailbox::new(move || {
            waker.wake().unwrap_or_else(|cause| error!("cannot wake the event loop: {cause}"));
        });
        let events = Events::with_capacity(1024);
        Ok(Self { poll, registry, events, listener, mailbox, commands })
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    pub fn mailbox(&self) -> Arc<Mailbox<C>> {
        Arc::clone(&self.mailbox)
    }

    /// Runs the protocol that `start` makes until it is finished. It polls for `spin_for` before
    /// each sleep. The kernel gives up a host that has been silent for `dead_after`.
    pub fn run<P: Protocol<Command = C>>(
        mut self,
        dead_after: Duration,
        spin_for: Duration,
        start: impl FnOnce(Dialler) -> P,
    ) -> io::Result<()> {
        let tcp = Rc::new(Tcp::new(Arc::clone(&self.registry), dead_after));
        let dialler = Rc::clone(&tcp);
        let mut reactor = Reactor::new(start(Box::new(move |from, to| dialler.dial(from, to))));
        while !reactor.protocol.is_finished() {
            match self.wait(&mut reactor, spin_for) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => self.turn(&mut reactor, &tcp),
            }
        }
        Ok(())
    }

    fn wait(&mut self, reactor: &mut Reactor<impl Protocol>, spin_for: Duration) -> io::Result<()> {
        let Self { poll, events, commands, .. } = self;
        events.clear();
        if reactor.has_work() || !commands.is_empty() {
            return poll.poll(events, Some(Duration::ZERO));
        }
        let has_news = || {
            !commands.is_empty()
                || poll.poll(events, Some(Duration::ZERO)).is_err()
                || !events.is_empty()
        };
        if spin(spin_for, has_news) {
            return Ok(());
        }
        let deadline = reactor.next_deadline().into_iter().chain(self.listener.due()).min();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        self.mailbox.sleep_if_empty(|| poll.poll(events, timeout)).unwrap_or(Ok(()))
    }

    fn turn(&mut self, reactor: &mut Reactor<impl Protocol<Command = C>>, tcp: &Tcp) {
        let now = Instant::now();
        reactor.set_time(now);
        for event in &self.events {
            match event.token() {
                WAKER => {}
                LISTENER => self.listener.on_event(now),
                Token(key) => {
                    let closed = event.is_read_closed() || event.is_error();
                    let readiness = Readiness { readable: event.is_readable(), closed };
                    reactor.handle_readiness(Key(key), readiness);
                }
            }
        }
        let accepted = std::iter::from_fn(|| self.listener.accept(now));
        for (stream, remote) in accepted.take(ACCEPTS_PER_TURN) {
            match tcp.accepted(stream, remote) {
                Ok(transport) => reactor.protocol.handle_accepted(transport),
                Err(error) => debug!("dropping the connection from {remote}: {error}"),
            }
        }
        // Half of a burst goes ahead, so that the peer works on it while we prepare the rest.
        let count = (self.commands.len() / 2).clamp(COMMANDS_PER_TURN.start, COMMANDS_PER_TURN.end);
        for command in self.commands.try_iter().take(count) {
            reactor.protocol.handle_command(command);
        }
        reactor.turn();
    }
}
