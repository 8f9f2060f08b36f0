//! Several endpoints on a virtual clock, with splits, delays, resets, cut links and crashes.
//!
//! `SIMULATION_SEEDS=0..100000 cargo test --release --lib simulation` runs other seeds.

mod network;
mod workload;

use std::cell::RefCell;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use crossbeam_channel::Receiver;
use parking_lot::Mutex;

use self::network::{Network, SharedPipe, SimSockets, SimStream, State};
use self::workload::{Service, Task, Way};
use super::{Endpoint, Threads, Usage};
use crate::net::command::{Command, Shared};
use crate::net::workers::{Job, Workers};
use crate::net::{MessageSender, NetConfig, NetError};
use crate::wire::sasl::Secret;
use crate::wire::{Dialect, MessageIds};

const NODES: usize = 3;
const STEPS: usize = 600;

#[derive(Clone, Copy, PartialEq)]
enum Weather {
    /// No fault and no time passing: every request must get its proper answer.
    Calm,
    Stormy,
    /// Breaks TCP's promise, to show that the checks notice.
    Corrupting,
}

struct Node {
    endpoint: Endpoint<SimSockets>,
    commands: Receiver<Command>,
    jobs: [Receiver<Job>; 2],
    sender: MessageSender,
}

type Outcomes = Arc<Mutex<Vec<(Task, Vec<Result<Bytes, NetError>>)>>>;

struct Simulation {
    random: fastrand::Rng,
    weather: Weather,
    config: NetConfig,
    now: Instant,
    network: Rc<RefCell<Network>>,
    nodes: Vec<Node>,
    service: Service,
    outcomes: Outcomes,
}

fn address(node: usize) -> SocketAddr {
    ([192, 0, 2, node as u8], 7337).into()
}

impl Simulation {
    fn run(seed: u64, weather: Weather) {
        let mut simulation = Self::new(seed, weather);
        (0..STEPS).for_each(|_| simulation.step());
        simulation.settle();
        if weather != Weather::Calm {
            simulation.let_deadlines_pass();
        }
        simulation.check_outcomes();
        simulation
            .pipes()
            .iter()
            .for_each(|pipe| pipe.borrow_mut().fail(ErrorKind::ConnectionReset));
        simulation.let_deadlines_pass();
        simulation.check_nothing_is_left();
    }

    fn new(seed: u64, weather: Weather) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let secret = Secret::new("s3cret").ok().filter(|_| random.bool());
        let dialect = if random.u8(..4) == 0 { Dialect::V1_0 } else { Dialect::V1_1 };
        let mut config = NetConfig { secret, dialect, workers: 1, ..NetConfig::default() };
        // Dialect 1.0 can refuse a request only by failing those beside it.
        if random.bool() && (config.dialect.has_error_acks() || weather != Weather::Calm) {
            config.limits.transit_bytes = Some(random.usize(700_000..3_000_000) >> random.u8(..4));
            config.limits.queued_replies = random.usize(1..8);
        }
        let network = Rc::new(RefCell::new(Network::default()));
        network.borrow_mut().pipe_capacity = 4096 << random.u8(..9);
        let now = Instant::now();
        let nodes = Vec::new();
        let service = Service::default();
        let outcomes = Outcomes::default();
        let mut simulation =
            Self { random, weather, config, now, network, nodes, service, outcomes };
        simulation.nodes = (0..NODES).map(|node| simulation.start(node)).collect();
        simulation
    }

    fn start(&mut self, node: usize) -> Node {
        let mut config = NetConfig { listen: address(node), ..self.config.clone() };
        if self.weather != Weather::Calm && self.random.u8(..10) == 0 {
            config.dialect = Dialect::V1_0;
        }
        let (shared, commands) = Shared::new(config, || {});
        let (workers, worker_jobs) = Workers::queue();
        let (io, io_jobs) = Workers::queue();
        // The first processes' ids wrap soon. Those of a restarted one are random, as they really are.
        let last_id =
            if self.nodes.is_empty() { [i32::MAX - 9, -9][node % 2] } else { self.random.i32(..) };
        let sockets = SimSockets(Rc::clone(&self.network));
        let threads = Threads { workers, io };
        let mut endpoint = Endpoint::new(
            sockets,
            Arc::clone(&shared),
            threads,
            MessageIds::after(last_id),
            self.now,
        );
        endpoint.handle_command(Command::SetHandler(Arc::new(self.service.clone())));
        Node {
            endpoint,
            commands,
            jobs: [worker_jobs, io_jobs],
            sender: MessageSender::new(shared).non_blocking(),
        }
    }

    fn step(&mut self) {
        let node = self.random.usize(..NODES);
        let pipe = self.random.choice(self.pipes());
        let is_stormy = self.weather == Weather::Stormy;
        let pipe = pipe.as_ref();
        match (self.random.u16(..1000), pipe) {
            (0..80, _) => self.send(node),
            (80..400, Some(pipe)) => {
                let most = self.random.usize(..=1 << 20) >> self.random.u8(..20);
                self.advance_pipe(pipe, most);
            }
            (400..550, _) => self.nodes[node].jobs[self.random.usize(..2)]
                .try_iter()
                .take(1)
                .for_each(|job| job()),
            (550..570, _) => self.answer_postponed(1),
            (570..590, _) if is_stormy => {
                self.now +=
                    Duration::from_millis(self.random.u64(..100_000) >> self.random.u8(..20));
            }
            (590..593, Some(pipe)) if is_stormy => {
                pipe.borrow_mut().fail(ErrorKind::ConnectionReset);
            }
            (593..597, Some(pipe)) if is_stormy => pipe.borrow_mut().is_cut_off ^= true,
            (597..599, _) if is_stormy => self.crash(node),
            (590..620, Some(pipe)) if self.weather == Weather::Corrupting => {
                pipe.borrow_mut().flip_last_bit();
            }
            _ => drop(self.turn(node)),
        }
    }

    fn pipes(&self) -> Vec<SharedPipe> {
        let pipes = &mut self.network.borrow_mut().pipes;
        pipes.retain(|pipe| {
            Rc::strong_count(pipe) > 1
                || pipe.borrow().state == State::Connecting && !pipe.borrow().dialler.is_closed
        });
        pipes.clone()
    }

    fn send(&mut self, from: usize) {
        let variety = match (self.weather, self.config.dialect) {
            (Weather::Stormy, _) => 9,
            (_, Dialect::V1_1) => 8,
            (_, Dialect::V1_0) => 5,
        };
        let task = Task::draw(&mut self.random, variety);
        let outcomes = Arc::clone(&self.outcomes);
        let number = outcomes.lock().len();
        outcomes.lock().push((task, Vec::new()));
        let sender = &self.nodes[from].sender;
        let to = address(self.random.usize(..NODES)).into();
        let note = move |outcome| outcomes.lock()[number].1.push(outcome);
        if self.random.u8(..3) == 0 {
            sender
                .send_message_into(to, task.request(), Vec::new())
                .then(move |written| note(written.map(Bytes::from)));
        } else {
            sender.send_message_reliably(to, task.request()).then(note);
        }
    }

    /// Returns whether anything moved.
    fn advance_pipe(&mut self, pipe: &SharedPipe, most: usize) -> bool {
        let state = pipe.borrow().state;
        let is_cut_off = pipe.borrow().is_cut_off;
        let to = pipe.borrow().link.to;
        if state != State::Connecting || is_cut_off {
            return pipe.borrow_mut().deliver(most);
        }
        pipe.borrow_mut().establish();
        let listener = &mut self.nodes
            [(0..NODES).find(|&node| address(node) == to).expect("only nodes are dialled")]
        .endpoint;
        listener.set_time(self.now);
        listener.handle_accepted(SimStream { pipe: Rc::clone(pipe), is_dialler: false });
        true
    }

    /// Like the real loop, it does nothing unless an event, a command or a deadline wakes it.
    fn turn(&mut self, node: usize) -> bool {
        let pipes = self.pipes();
        let Node { endpoint, commands, .. } = &mut self.nodes[node];
        let mut events = Vec::new();
        for pipe in &pipes {
            let pipe = &mut *pipe.borrow_mut();
            for (end, ip) in
                [(&mut pipe.dialler, pipe.link.from.ip()), (&mut pipe.listener, pipe.link.to.ip())]
            {
                events.extend(
                    end.key
                        .filter(|_| ip == address(node).ip())
                        .and_then(|key| Some((key, end.event.take()?))),
                );
            }
        }
        let is_due = endpoint.next_deadline().is_some_and(|deadline| deadline <= self.now);
        if events.is_empty() && commands.is_empty() && !endpoint.has_work() && !is_due {
            return false;
        }
        endpoint.set_time(self.now);
        for (key, readiness) in events {
            endpoint.handle_event(key, readiness);
        }
        commands.try_iter().for_each(|command| endpoint.handle_command(command));
        endpoint.work();
        true
    }

    fn answer_postponed(&mut self, most: usize) {
        let mut postponed = self.service.postponed.lock();
        for _ in 0..most.min(postponed.len()) {
            let position = self.random.usize(..postponed.len());
            let (responder, reply) = postponed.swap_remove(position);
            responder.reply(reply);
        }
    }

    fn crash(&mut self, node: usize) {
        self.nodes[node] = self.start(node);
    }

    /// Runs everything that can run without time passing.
    fn settle(&mut self) {
        for _ in 0..100_000 {
            let mut has_moved = !self.service.postponed.lock().is_empty();
            self.answer_postponed(usize::MAX);
            for pipe in self.pipes() {
                has_moved |= self.advance_pipe(&pipe, usize::MAX);
            }
            for node in 0..NODES {
                has_moved |= self.nodes[node]
                    .jobs
                    .iter()
                    .flat_map(Receiver::try_iter)
                    .map(|job| job())
                    .count()
                    > 0;
                has_moved |= self.turn(node);
            }
            if !has_moved {
                return;
            }
        }
        panic!("the nodes never come to rest");
    }

    fn let_deadlines_pass(&mut self) {
        for _ in 0..10_000 {
            self.settle();
            let Some(next) =
                self.nodes.iter().filter_map(|node| node.endpoint.next_deadline()).min()
            else {
                return;
            };
            self.now = self.now.max(next);
        }
        panic!("an idle node keeps waking up");
    }

    fn check_outcomes(&self) {
        assert_eq!(self.service.wrong_requests.load(Relaxed), 0, "wrong bytes reached a handler");
        for (task, outcomes) in self.outcomes.lock().iter() {
            let must_fail = matches!(
                task.way,
                Way::Refused | Way::ReplyBreaks | Way::SpoolBreaks | Way::RequestBreaks
            );
            match &outcomes[..] {
                [Ok(reply)] => assert!(
                    !must_fail && *reply == task.expected_reply(),
                    "wrong bytes answered {task:?}"
                ),
                [Err(_)] if self.weather != Weather::Calm => {}
                [Err(NetError::Remote { .. })] if must_fail => {}
                [Err(NetError::Busy { .. } | NetError::Remote { .. })]
                    if self.config.limits.transit_bytes.is_some() => {}
                [Err(error)] => panic!("{task:?} failed in calm weather: {error}"),
                _ => panic!("{task:?} was settled {} times", outcomes.len()),
            }
        }
    }

    fn check_nothing_is_left(&self) {
        for Node { endpoint, .. } in &self.nodes {
            let tables = [
                endpoint.sending.len(),
                endpoint.receiving.len(),
                endpoint.peers.len(),
                endpoint.pending.len(),
            ];
            assert_eq!((tables, endpoint.spools.len(), endpoint.pool.bytes()), ([0; 4], 0, 0));
            assert_eq!(endpoint.usage, Usage::default());
            assert!(endpoint.shared.gate.is_empty());
        }
    }
}

fn run_seeds(weather: Weather) {
    let range = std::env::var("SIMULATION_SEEDS").unwrap_or_else(|_| "0..600".to_owned());
    let (first, end) = range.split_once("..").expect("SIMULATION_SEEDS is FIRST..END");
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let outcome = std::panic::catch_unwind(|| Simulation::run(seed, weather));
        assert!(outcome.is_ok(), "seed {seed} failed");
    }
}

#[test]
fn without_faults_every_request_gets_its_answer_and_no_timer_is_needed() {
    run_seeds(Weather::Calm);
}

#[test]
fn under_faults_every_promise_settles_once_and_nothing_leaks() {
    run_seeds(Weather::Stormy);
}

#[test]
#[should_panic(expected = "wrong bytes")]
fn the_checks_notice_a_network_that_flips_bits() {
    (0..20).for_each(|seed| Simulation::run(seed, Weather::Corrupting));
}

#[test]
fn one_reset_between_two_busy_nodes_does_not_echo_back_and_forth() {
    for seed in 0..20 {
        let mut simulation = Simulation::new(seed, Weather::Calm);
        let mut dialled = Vec::new();
        for round in 0..100 {
            // Requests are out in every direction whenever a deadline falls due.
            (0..3 * NODES).for_each(|send| simulation.send(send % NODES));
            for node in 0..NODES {
                simulation.turn(node);
            }
            if round == 10 {
                simulation
                    .pipes()
                    .iter()
                    .take(2)
                    .for_each(|pipe| pipe.borrow_mut().fail(ErrorKind::ConnectionReset));
            }
            simulation.settle();
            simulation.now += Duration::from_millis(100);
            dialled.push(
                simulation
                    .nodes
                    .iter()
                    .map(|node| node.endpoint.stats.connections_dialled)
                    .sum::<u64>(),
            );
        }
        assert!(dialled[9] < dialled[20] && dialled[20] == dialled[99], "seed {seed}: {dialled:?}");
    }
}
