//! Several nodes and a liar, with splits, delays, resets, cut links, crashes, paused consumers and cancelling.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::ledger::Ledger;
use super::liar::{LIAR, Liar};
use super::network::Network;
use super::node::{Node, address};
use super::workload::{Service, Task};
use crate::net::{CancelOnDrop, Encryption, NetConfig, NetStats};
use crate::wire::Dialect;
use crate::wire::sasl::Secret;

const NODES: usize = 3;
const STEPS: usize = 700;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Weather {
    /// No fault and no time passing: only the budget may keep a request from its answer.
    Calm,
    /// The same with no budget to speak of, and with a liar, who must harm nobody else.
    Lying,
    Stormy,
    /// Bits flip between nodes that all know the link.
    Corrupting,
    /// The same between nodes that know none, to show that the checks notice.
    CorruptingUnchecked,
}

struct Simulation {
    random: fastrand::Rng,
    weather: Weather,
    config: NetConfig,
    now: Instant,
    network: Network,
    nodes: Vec<Node>,
    /// The id after which each node began to count.
    last_ids: [i32; NODES],
    liar: Liar,
    service: Service,
    ledger: Arc<Mutex<Ledger>>,
    cancels: Vec<(usize, CancelOnDrop)>,
}

impl Simulation {
    fn run(seed: u64, weather: Weather) {
        let mut simulation = Self::new(seed, weather);
        for _ in 0..STEPS {
            simulation.step();
            simulation.audit();
        }
        simulation.settle();
        simulation.nodes.iter_mut().for_each(|node| node.is_engine_paused = false);
        simulation.settle();
        if weather == Weather::Calm {
            simulation.check_outcomes();
        }
        simulation.let_deadlines_pass();
        simulation.check_outcomes();
        for pipe in simulation.network.pipes() {
            pipe.borrow_mut().fail(ErrorKind::ConnectionReset);
        }
        simulation.let_deadlines_pass();
        simulation.check_nothing_is_left();
    }

    fn new(seed: u64, weather: Weather) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let secret = random.bool().then(|| Secret::new("s3cret").unwrap());
        let dialect = if random.u8(..4) == 0 && weather < Weather::Corrupting {
            Dialect::V1_0
        } else {
            Dialect::V1_1
        };
        let mut config = NetConfig { secret, dialect, workers: 1, ..NetConfig::default() };
        if random.u8(..4) > 0
            || weather == Weather::CorruptingUnchecked
            || cfg!(not(feature = "tls"))
        {
            config.encryption = Encryption::Never;
        }
        // Dialect 1.0 can refuse a request only by failing those beside it.
        let may_refuse =
            weather == Weather::Stormy || (weather == Weather::Calm && dialect.has_error_acks());
        if may_refuse && random.bool() {
            config.limits.transit_bytes = Some(random.usize(700_000..3_000_000) >> random.u8(..4));
            config.limits.queued_replies = random.usize(1..8);
        }
        let network = Network::new(4096 << random.u8(..9));
        let (nodes, liar, service, ledger, cancels) = Default::default();
        // The first processes' ids wrap soon.
        let (now, last_ids) = (Instant::now(), [i32::MAX - 9, -9, 1000]);
        let mut simulation = Self {
            random,
            weather,
            config,
            now,
            network,
            nodes,
            last_ids,
            liar,
            service,
            ledger,
            cancels,
        };
        simulation.nodes = (0..NODES).map(|node| simulation.start(node)).collect();
        simulation
    }

    fn start(&mut self, node: usize) -> Node {
        let mut config = NetConfig { listen: address(node), ..self.config.clone() };
        if self.weather == Weather::Stormy && self.random.u8(..10) == 0 {
            config.dialect = Dialect::V1_0;
        }
        config.knows_links = match self.weather {
            Weather::Corrupting => true,
            Weather::CorruptingUnchecked => false,
            _ => self.random.u8(..4) > 0 || config.encryption != Encryption::Never,
        };
        Node::start(config, &self.network, self.last_ids[node], self.service.clone(), self.now)
    }

    fn step(&mut self) {
        let node = self.random.usize(..NODES);
        let pipe = self.random.choice(self.network.pipes());
        let mut pipe = pipe.as_ref().map(|pipe| pipe.borrow_mut());
        let is_stormy = self.weather == Weather::Stormy;
        let has_liar = is_stormy || self.weather == Weather::Lying;
        match (self.random.u16(..1000), &mut pipe) {
            (0..300, Some(pipe)) => {
                pipe.deliver(self.random.usize(..=1 << 20) >> self.random.u8(..20));
            }
            (300..303, Some(pipe)) if is_stormy => pipe.fail(ErrorKind::ConnectionReset),
            (303..307, Some(pipe)) if is_stormy => pipe.is_cut_off ^= true,
            (300..330, Some(pipe)) if self.weather >= Weather::Corrupting => {
                pipe.flip_a_bit(&mut self.random);
            }
            (action, _) => {
                drop(pipe);
                self.act(action, node, is_stormy, has_liar);
            }
        }
    }

    fn act(&mut self, action: u16, node: usize, is_stormy: bool, has_liar: bool) {
        match action {
            330..400 => {
                let to = self.random.usize(..NODES);
                self.send(node, to);
            }
            400..410 if has_liar => self.send(node, LIAR),
            410..470 if has_liar => self.liar.lie(&self.network, &self.last_ids, &mut self.random),
            470..475 => _ = self.liar.read(&self.network),
            475..660 => _ = self.nodes[node].run_job(self.random.usize(..3)),
            660..680 => self.answer_postponed(1),
            680..700 if is_stormy => {
                self.now +=
                    Duration::from_millis(self.random.u64(..100_000) >> self.random.u8(..20));
            }
            700..702 if is_stormy => {
                self.last_ids[node] = self.random.i32(..);
                let restarted = self.start(node);
                let crashed = std::mem::replace(&mut self.nodes[node], restarted);
                crashed.stop();
            }
            702..712 if !self.cancels.is_empty() => {
                let (row, _cancel) =
                    self.cancels.swap_remove(self.random.usize(..self.cancels.len()));
                self.ledger.lock().note_cancelled(row);
            }
            712..716 => self.nodes[node].is_engine_paused ^= true,
            _ => _ = self.nodes[node].turn(&self.network, self.now),
        }
    }

    fn send(&mut self, from: usize, to: usize) {
        let variety = match (self.weather, self.config.dialect) {
            (Weather::Stormy, _) => 10,
            (_, Dialect::V1_1) => 9,
            (_, Dialect::V1_0) => 6,
        };
        let (task, ledger) = (Task::draw(&mut self.random, variety), Arc::clone(&self.ledger));
        let row = ledger.lock().open(task, to);
        let note = move |outcome| ledger.lock().settle(row, outcome);
        let ((sender, cancel), to) =
            (self.nodes[from].sender.clone().cancellable(), address(to).into());
        self.cancels.push((row, cancel));
        if self.random.u8(..3) == 0 {
            let written = sender.send_message_into(to, task.request(), Vec::new());
            written.then(move |written| note(written.map(Bytes::from)));
        } else {
            sender.send_message_reliably(to, task.request()).then(note);
        }
    }

    fn answer_postponed(&mut self, most: usize) {
        let mut postponed = self.service.postponed.lock();
        for _ in 0..most.min(postponed.len()) {
            let position = self.random.usize(..postponed.len());
            let (responder, reply) = postponed.swap_remove(position);
            responder.reply(reply);
        }
    }

    fn audit(&self) {
        for (number, node) in self.nodes.iter().enumerate() {
            node.audit(self.service.postponed.lock().is_empty());
            if node.is_at_rest() {
                self.ledger.lock().note_rest(number);
            }
        }
    }

    /// Runs everything that can run without time passing.
    fn settle(&mut self) {
        for _ in 0..100_000 {
            let mut has_moved = !self.service.postponed.lock().is_empty();
            self.answer_postponed(usize::MAX);
            has_moved |= self.network.deliver_all() | self.liar.read(&self.network);
            for node in &mut self.nodes {
                has_moved |= node.run_jobs() | node.turn(&self.network, self.now);
            }
            self.audit();
            if !has_moved {
                return;
            }
        }
        panic!("the nodes never come to rest");
    }

    fn let_deadlines_pass(&mut self) {
        for _ in 0..10_000 {
            self.settle();
            let deadlines = self.nodes.iter_mut().filter_map(|node| node.reactor.next_deadline());
            let Some(next) = deadlines.min() else { return };
            self.now = self.now.max(next);
        }
        panic!("an idle node keeps waking up");
    }

    fn check_outcomes(&self) {
        assert_eq!(self.service.wrong_requests.load(Relaxed), 0, "wrong bytes reached a handler");
        let is_spared = matches!(self.weather, Weather::Calm | Weather::Lying);
        let budget = self.config.limits.transit_bytes.unwrap_or(usize::MAX);
        self.ledger.lock().check(budget, |to| (to != LIAR).then_some(is_spared));
    }

    fn check_nothing_is_left(&self) {
        for node in &self.nodes {
            let NetStats { peers, pending_requests, transit_bytes, pooled_bytes, .. } =
                node.reactor.protocol.stats();
            let budget = node.sender.budget();
            let rows =
                [&budget.replies, &budget.read_ahead, &budget.connections].map(|row| row.used());
            assert_eq!(
                ([peers, pending_requests, transit_bytes, pooled_bytes], rows),
                ([0; 4], [0; 3])
            );
            assert!(node.sender.shared.gate.is_empty());
        }
    }
}

fn run_seeds(weather: Weather) {
    for seed in crate::simulation_seeds(0..300) {
        let outcome = std::panic::catch_unwind(|| Simulation::run(seed, weather));
        assert!(outcome.is_ok(), "seed {seed} failed");
    }
}

#[test]
fn without_faults_every_request_gets_its_answer_and_no_timer_is_needed() {
    run_seeds(Weather::Calm);
}

#[test]
fn a_peer_that_lies_keeps_no_other_request_from_its_answer() {
    run_seeds(Weather::Lying);
}

#[test]
fn under_faults_every_promise_settles_once_and_nothing_leaks() {
    run_seeds(Weather::Stormy);
}

#[test]
fn no_flipped_bit_gets_through_a_link() {
    run_seeds(Weather::Corrupting);
}

#[test]
#[should_panic(expected = "wrong bytes")]
fn the_checks_notice_a_flipped_bit_that_gets_through() {
    (0..20).for_each(|seed| Simulation::run(seed, Weather::CorruptingUnchecked));
}

#[test]
fn one_reset_between_two_busy_nodes_does_not_echo_back_and_forth() {
    for seed in 0..20 {
        let mut simulation = Simulation::new(seed, Weather::Calm);
        let mut dialled = Vec::new();
        for round in 0..100 {
            // Requests are out in every direction whenever a deadline falls due.
            (0..NODES * NODES).for_each(|pair| simulation.send(pair % NODES, pair / NODES));
            for node in &mut simulation.nodes {
                node.turn(&simulation.network, simulation.now);
            }
            for pipe in simulation.network.pipes().iter().take(if round == 10 { 2 } else { 0 }) {
                pipe.borrow_mut().fail(ErrorKind::ConnectionReset);
            }
            simulation.settle();
            simulation.now += Duration::from_millis(100);
            let stats = simulation.nodes.iter().map(|node| node.reactor.protocol.stats());
            dialled.push(stats.map(|stats| stats.connections_dialled).sum::<u64>());
        }
        assert!(dialled[9] < dialled[20] && dialled[20] == dialled[99], "seed {seed}: {dialled:?}");
    }
}
