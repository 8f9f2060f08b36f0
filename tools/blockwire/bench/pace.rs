//! A closed loop: each answer lets the next request go.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use blockwire::{Error, Promise};
use crossbeam_channel::{Sender, unbounded};
use hdrhistogram::Histogram;
use parking_lot::Mutex;

#[derive(Clone, Copy)]
pub struct Pace {
    pub depth: usize,
    /// The warm-up is this many requests, and a third of the measured time up to a second.
    pub warm_up_requests: usize,
    pub seconds: Duration,
    /// Whether a thread waits for the oldest promise. Otherwise each callback sends the next request.
    pub waits: bool,
}

#[derive(Clone)]
pub struct Measurement {
    pub elapsed: Duration,
    pub nanoseconds: Histogram<u64>,
}

struct Loop<I, C> {
    pace: Pace,
    issue: I,
    check: C,
    began: Instant,
    progress: Mutex<Progress>,
}

struct Progress {
    issued: usize,
    measuring_since: Option<Instant>,
    measurement: Measurement,
}

/// A request in flight.
#[derive(Clone, Copy)]
struct Slot {
    number: usize,
    issued_at: Instant,
}

impl Pace {
    pub fn time<T: 'static>(
        self,
        issue: impl Fn(usize) -> Promise<T, Error> + Send + Sync + 'static,
        check: impl Fn(usize, T) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Measurement> {
        let measurement = Measurement { elapsed: Duration::ZERO, nanoseconds: Histogram::new(3)? };
        let progress =
            Mutex::new(Progress { issued: self.depth, measuring_since: None, measurement });
        let closed = Arc::new(Loop { pace: self, issue, check, began: Instant::now(), progress });
        let slots = (0..self.depth).map(|number| Slot { number, issued_at: closed.began });
        if self.waits { closed.wait_in_turn(slots) } else { closed.chain_callbacks(slots) }?;
        Ok(closed.progress.lock().measurement.clone())
    }
}

impl<T: 'static, I, C> Loop<I, C>
where
    I: Fn(usize) -> Promise<T, Error> + Send + Sync + 'static,
    C: Fn(usize, T) -> Result<()> + Send + Sync + 'static,
{
    fn wait_in_turn(&self, slots: impl Iterator<Item = Slot>) -> Result<()> {
        let issue = |slot: Slot| (slot, (self.issue)(slot.number));
        let mut open: VecDeque<_> = slots.map(issue).collect();
        while let Some((slot, promise)) = open.pop_front() {
            open.extend(self.complete(slot, promise.wait())?.map(issue));
        }
        Ok(())
    }

    fn chain_callbacks(self: &Arc<Self>, slots: impl Iterator<Item = Slot>) -> Result<()> {
        let (ended, ends) = unbounded();
        slots.for_each(|slot| Arc::clone(self).chain(slot, ended.clone()));
        drop(ended);
        ends.iter().collect()
    }

    fn chain(self: Arc<Self>, slot: Slot, ended: Sender<Result<()>>) {
        (self.issue)(slot.number).on_complete_inline(move |outcome| {
            match self.complete(slot, outcome) {
                Ok(Some(next)) => self.chain(next, ended),
                last => drop(ended.send(last.map(drop))),
            }
        });
    }

    /// Returns the next request, unless the time is up.
    fn complete(&self, slot: Slot, outcome: Result<T, Error>) -> Result<Option<Slot>> {
        (self.check)(slot.number, outcome?)?;
        let now = Instant::now();
        let mut progress = self.progress.lock();
        let Pace { warm_up_requests, seconds, .. } = self.pace;
        if progress.measurement.elapsed >= seconds {
            return Ok(None);
        } else if let Some(since) = progress.measuring_since {
            progress.measurement.nanoseconds.record((now - slot.issued_at).as_nanos() as u64)?;
            progress.measurement.elapsed = now - since;
        } else if slot.number >= warm_up_requests
            && now - self.began >= (seconds / 3).min(Duration::from_secs(1))
        {
            progress.measuring_since = Some(now);
        }
        progress.issued += 1;
        Ok(Some(Slot { number: progress.issued - 1, issued_at: now }))
    }
}
