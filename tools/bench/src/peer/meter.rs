//! Counting and timing the requests of a run.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use super::{Args, knob};

/// Closed-loop meter. Warm-up lasts WARMUP seconds and at least two passes over the working set.
pub struct Meter {
    args: Args,
    warm_until: Instant,
    warm_ops: usize,
    start: Option<Instant>,
    elapsed: Option<Duration>,
    window: Duration,
    nanoseconds: Histogram<u64>,
}

impl Meter {
    pub fn new(args: &Args) -> Meter {
        Meter {
            args: args.clone(),
            warm_until: Instant::now() + Duration::from_secs_f64(knob("WARMUP", 1.0)),
            warm_ops: 0,
            start: None,
            elapsed: None,
            window: Duration::from_secs_f64(args.seconds),
            nanoseconds: Histogram::new_with_max(u64::MAX >> 20, 2).unwrap(),
        }
    }

    /// Records one completion; false once the run is over.
    pub fn record(&mut self, issued: Instant, now: Instant) -> bool {
        if self.elapsed.is_some() {
            return false;
        }
        let Some(start) = self.start else {
            self.warm_ops += 1;
            if now >= self.warm_until && self.warm_ops >= 2 * self.args.blocks {
                self.start = Some(now);
            }
            return true;
        };
        self.nanoseconds.saturating_record((now - issued).as_nanos() as u64);
        if now - start >= self.window {
            self.elapsed = Some(now - start);
        }
        self.elapsed.is_none()
    }

    fn quantile_us(&self, quantile: f64) -> f64 {
        self.nanoseconds.value_at_quantile(quantile) as f64 / 1e3
    }

    pub fn print(&self, peer: &str) {
        let args = &self.args;
        let rate = self.nanoseconds.len() as f64 / self.elapsed.unwrap().as_secs_f64();
        println!(
            "{peer} {} {} {} {rate:.1} {:.1} {:.1} {:.1}",
            args.op,
            args.size,
            args.depth,
            rate * args.size as f64 / 1e6,
            self.quantile_us(0.5),
            self.quantile_us(0.99)
        );
    }
}
