//! Virtual time, and the hosts that things happen on.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// The master, and then each node.
pub type Party = usize;
pub const MASTER: Party = 0;

type Event<W> = Box<dyn FnOnce(&mut W)>;

pub struct Clock<W> {
    pub start: Instant,
    pub now: Instant,
    pub random: fastrand::Rng,
    pub parties: Vec<Process>,
    events: BTreeMap<(Instant, u64), Event<W>>,
    scheduled: u64,
}

#[derive(Clone, Copy)]
pub struct Process {
    pub incarnation: u32,
    pub is_running: bool,
    pub paused_until: Instant,
    pub cut_off_until: Instant,
    pub started_at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    Refused,
    Silent,
}

/// Sends the answer to a call.
pub type Reply<W, T> = Box<dyn FnOnce(&mut W, T)>;

impl Process {
    /// Whether it has been running, unpaused and reachable ever since `time`.
    pub fn is_well_since(&self, time: Instant) -> bool {
        self.is_running && self.started_at.max(self.paused_until).max(self.cut_off_until) <= time
    }
}

impl<W> Clock<W> {
    pub fn new(seed: u64, parties: usize) -> Self {
        // Far enough from the machine's start for any duration to be taken from it.
        let now = Instant::now() + Duration::from_secs(3600);
        let process = Process {
            incarnation: 0,
            is_running: false,
            paused_until: now,
            cut_off_until: now,
            started_at: now,
        };
        Self {
            start: now,
            now,
            random: fastrand::Rng::with_seed(seed),
            parties: vec![process; parties],
            events: BTreeMap::new(),
            scheduled: 0,
        }
    }

    pub fn time_up_to(&mut self, most: Duration) -> Duration {
        Duration::from_micros(self.random.u64(..=most.as_micros() as u64))
    }

    pub fn schedule(&mut self, at: Instant, event: impl FnOnce(&mut W) + 'static) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), Box::new(event));
    }

    /// The next event up to `end`. With none, the time is then `end`.
    pub fn next_event(&mut self, end: Instant) -> Option<Event<W>> {
        let next = self
            .events
            .first_entry()
            .filter(|next| next.key().0 <= end)
            .map(|next| next.remove_entry());
        self.now = next.as_ref().map_or(end, |((at, _), _)| *at);
        next.map(|(_, event)| event)
    }

    fn latency(&mut self) -> Duration {
        let most = if self.random.u8(..20) == 0 { 100_000 } else { 2000 };
        Duration::from_micros(self.random.u64(50..most))
    }
}

pub trait Network: Sized + 'static {
    fn clock(&mut self) -> &mut Clock<Self>;

    /// Runs `event` in the process that `party` is now, once that is not paused.
    fn after(&mut self, party: Party, delay: Duration, event: impl FnOnce(&mut Self) + 'static) {
        let clock = self.clock();
        let incarnation = clock.parties[party].incarnation;
        clock.schedule(clock.now + delay, move |world| {
            run_in(world, party, incarnation, Box::new(event));
        });
    }

    /// A request, which takes `transfer` to send and so may be silent for `limit` after that. A request
    /// that was given up on may still arrive.
    fn call<T: 'static>(
        &mut self,
        (from, to): (Party, Party),
        [transfer, limit]: [Duration; 2],
        serve: impl FnOnce(&mut Self, Reply<Self, T>) + 'static,
        done: impl FnOnce(&mut Self, Result<T, Failure>) + 'static,
    ) {
        let done = Rc::new(Cell::new(Some(done)));
        let settle = move |world: &mut Self, outcome| {
            done.take().into_iter().zip([outcome]).for_each(|(done, outcome)| done(world, outcome));
        };
        let (time_out, parties) = (settle.clone(), self.clock().parties.clone());
        if !parties[to].is_running {
            return self.after(from, Duration::from_millis(1), move |world| {
                settle(world, Err(Failure::Refused));
            });
        }
        self.after(from, transfer + limit, move |world| time_out(world, Err(Failure::Silent)));
        let (caller, callee) = (parties[from].incarnation, parties[to].incarnation);
        let reply: Reply<Self, T> = Box::new(move |world, answer| {
            carry(
                world,
                (to, from),
                caller,
                Duration::ZERO,
                Box::new(move |world| settle(world, Ok(answer))),
            );
        });
        carry(self, (from, to), callee, transfer, Box::new(move |world| serve(world, reply)));
    }
}

/// A message that meets a partition is lost, or arrives when that has healed.
fn carry<W: Network>(
    world: &mut W,
    (from, to): (Party, Party),
    incarnation: u32,
    transfer: Duration,
    arrive: Event<W>,
) {
    let clock = world.clock();
    let healed_at = clock.parties[from].cut_off_until.max(clock.parties[to].cut_off_until);
    let leaves_at = if from == to { clock.now } else { clock.now.max(healed_at) };
    if leaves_at == clock.now || clock.random.bool() {
        let at = leaves_at + transfer + clock.latency();
        clock.schedule(at, move |world| run_in(world, to, incarnation, arrive));
    }
}

fn run_in<W: Network>(world: &mut W, party: Party, incarnation: u32, event: Event<W>) {
    let clock = world.clock();
    let process = clock.parties[party];
    if process.is_running && process.incarnation == incarnation {
        if process.paused_until <= clock.now {
            return event(world);
        }
        // What has waited comes in no order.
        let at = process.paused_until + clock.time_up_to(Duration::from_millis(1));
        clock.schedule(at, move |world| run_in(world, party, incarnation, event));
    }
}
