//! One node whose loop and threads the simulation runs by hand.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::Receiver;

use super::network::Network;
use crate::budget::Budget;
use crate::buffer::BufferPool;
use crate::net::command::{Command, Shared};
use crate::net::encryption::Encryptor;
use crate::net::endpoint::Endpoint;
use crate::net::pairing::CONNECTION_OVERHEAD;
use crate::net::session::PARTIAL_MESSAGE_OVERHEAD;
use crate::net::{Handler, MessageSender, NetConfig};
use crate::reactor::{Mailbox, Protocol, Reactor};
use crate::threads::{EngineValue, Pool, Threads};
use crate::wire::MessageIds;

pub struct Node {
    pub reactor: Reactor<Endpoint>,
    pub sender: MessageSender,
    /// Its readers, writers and callbacks stand still.
    pub is_engine_paused: bool,
    commands: Receiver<Command>,
    pools: [Pool; 3],
}

pub fn address(node: usize) -> SocketAddr {
    ([192, 0, 2, node as u8], 7337).into()
}

impl Node {
    pub fn start(
        config: NetConfig,
        network: &Network,
        last_id: i32,
        handler: impl Handler,
        now: Instant,
    ) -> Self {
        let pools = [(); 3].map(|()| Pool::new("simulated", 0..=0, None));
        let [disk, handlers, engine] = pools.clone();
        let (mailbox, commands) = Mailbox::new(|| {});
        let budget = Budget::new(None, config.limits.transit_bytes);
        let pool = BufferPool::new(budget.requests.clone());
        let encryptor = Encryptor::new(config.encryption, config.secret.as_ref(), None).unwrap();
        let shared = Shared::new(
            config,
            encryptor,
            budget,
            pool,
            Threads { disk, handlers, engine },
            mailbox,
        );
        let ids = MessageIds::after(last_id);
        let mut endpoint = Endpoint::new(Arc::clone(&shared), network.dialler(), ids, now);
        endpoint.handle_command(Command::SetHandler(EngineValue::new(Arc::new(handler))));
        let sender = MessageSender::new(shared).non_blocking();
        Self { reactor: Reactor::new(endpoint), sender, is_engine_paused: false, commands, pools }
    }

    /// Like the real loop, it does nothing unless an event, a command or a deadline wakes it.
    pub fn turn(&mut self, network: &Network, now: Instant) -> bool {
        let Self { reactor, commands, .. } = self;
        let (events, accepted) = network.news_for(self.sender.config().listen.ip());
        let is_due = reactor.next_deadline().is_some_and(|deadline| deadline <= now);
        if events.is_empty()
            && accepted.is_empty()
            && commands.is_empty()
            && !reactor.has_work()
            && !is_due
        {
            return false;
        }
        reactor.set_time(now);
        for (key, readiness) in events {
            reactor.handle_readiness(key, readiness);
        }
        for stream in accepted {
            reactor.protocol.handle_accepted(Box::new(stream));
        }
        commands.try_iter().for_each(|command| reactor.protocol.handle_command(command));
        reactor.turn();
        true
    }

    /// Returns whether that pool had a job.
    pub fn run_job(&self, pool: usize) -> bool {
        !(pool == 2 && self.is_engine_paused)
            && self.pools[pool].take_job().map(|job| job()).is_some()
    }

    /// Runs every job, and returns whether there was any.
    pub fn run_jobs(&self) -> bool {
        (0..3).map(|pool| (0..).take_while(|_| self.run_job(pool)).count()).sum::<usize>() > 0
    }

    /// Ends its loop. Its threads finish their jobs, as they would.
    pub fn stop(self) {
        drop((self.reactor, self.commands));
        while let Some(job) = self.pools.iter().find_map(Pool::take_job) {
            job();
        }
    }

    /// Whether all of its state is on the loop, where it can be audited.
    pub fn is_at_rest(&self) -> bool {
        self.commands.is_empty() && self.pools.iter().all(Pool::is_empty)
    }

    /// Checks the permits against the state that they stand for, and against their limits.
    /// `is_answered` says that no handler has kept a responder.
    pub fn audit(&self, is_answered: bool) {
        let (context, peers, server) = self.reactor.protocol.parts();
        let Budget { requests, partial_messages, replies, read_ahead, connections, .. } =
            &*context.budget;
        let (receiving, sending) = (|| peers.all_receiving(), || peers.all_sending());
        let followed: usize =
            receiving().map(|(_, c)| c.unfinished() * PARTIAL_MESSAGE_OVERHEAD).sum();
        let arriving: usize = receiving().map(|(_, c)| c.audit()).sum();
        assert_eq!(partial_messages.used(), followed);
        assert_eq!(requests.used(), followed + arriving + context.held.used());
        assert_eq!(replies.used(), sending().map(|(_, c)| c.queued_acks().weight).sum::<usize>());
        let kept: usize = sending().map(|(_, c)| c.audit()).sum();
        let plain = (peers.counts()[1] + peers.counts()[2]) * CONNECTION_OVERHEAD + kept;
        // What TLS holds is inside the transports, and is seen to be gone when they are.
        assert!(
            connections.used() == plain
                || (connections.used() > plain && context.encryptor.is_possible())
        );
        // A piece is taken, or handed to a spool, as long as its row is not full before.
        assert!(read_ahead.excess() <= 1 << 20, "{read_ahead:?}");
        assert!(requests.excess() <= context.budget.request_reserve + (1 << 20), "{requests:?}");
        if is_answered && self.is_at_rest() {
            assert_eq!(context.held.used(), server.admission.audit());
            assert!(read_ahead.used() == 0 || sending().any(|(_, c)| !c.is_empty()));
        }
    }
}

/// The requests that a node's handler gets from `stream`, read `read_size` bytes at a time.
/// `None` if the node closes the connection.
#[cfg(feature = "fuzzing")]
pub fn requests_in(stream: &[u8], read_size: usize) -> Option<Vec<bytes::Bytes>> {
    use std::io::Write;

    let (requests, received) = crossbeam_channel::unbounded();
    let handler = crate::net::handler::Callback(move |request: crate::net::Request| {
        Ok(requests.send(request.body)?)
    });
    let (network, now) = (Network::new(usize::MAX), Instant::now());
    let mut node = Node::start(
        NetConfig { listen: address(0), ..NetConfig::default() },
        &network,
        1,
        handler,
        now,
    );
    let mut peer = network.dial(address(1).ip(), address(0));
    for bytes in stream.chunks(read_size) {
        network.deliver_all();
        peer.write_all(bytes).ok()?;
        while network.deliver_all() | node.turn(&network, now) | node.run_jobs() {
            node.audit(true);
        }
    }
    (node.reactor.protocol.stats().connections_rejected == 0).then(|| received.try_iter().collect())
}
