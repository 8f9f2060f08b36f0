//! A queue of jobs whose threads start on demand, and grow in number while most are blocked.

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, unbounded};
use log::warn;
use parking_lot::{Condvar, Mutex};

use super::role::{become_library_thread, catch_panic, is_loop_thread};

/// While jobs wait, a thread that has ended none for this long counts as blocked.
const BLOCKED_AFTER: Duration = Duration::from_millis(20);
/// Jobs that do end may be computing, and then more threads do not help them.
const MOST_FOR_SLOW_JOBS: usize = 512;
const RETIRE_AFTER: Duration = Duration::from_secs(10);

pub(crate) type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    static OWN_POOL: Cell<*const Queue> = const { Cell::new(std::ptr::null()) };
}

/// Whoever queues jobs bounds their number.
#[derive(Clone)]
pub(crate) struct Pool(Arc<Queue>);

struct Queue {
    name: &'static str,
    /// How many threads run jobs that keep ending, and how many there may ever be.
    size: RangeInclusive<usize>,
    /// Where this pool's threads send the engine's code.
    engine: Option<Pool>,
    /// `None` tells one thread to retire.
    jobs: (Sender<Option<Job>>, Receiver<Option<Job>>),
    queued: AtomicUsize,
    ended: AtomicUsize,
    threads: AtomicUsize,
    is_watched: AtomicBool,
    is_finishing: AtomicBool,
    /// Held while threads are counted in or out.
    roster: Mutex<()>,
    roster_changed: Condvar,
}

impl Pool {
    pub fn new(name: &'static str, size: RangeInclusive<usize>, engine: Option<&Self>) -> Self {
        Self(Arc::new(Queue {
            name,
            size,
            engine: engine.cloned(),
            jobs: unbounded(),
            queued: 0.into(),
            ended: 0.into(),
            threads: 0.into(),
            is_watched: false.into(),
            is_finishing: false.into(),
            roster: Mutex::default(),
            roster_changed: Condvar::new(),
        }))
    }

    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        self.0.queued.fetch_add(1, SeqCst);
        let _ = self.0.jobs.0.send(Some(Box::new(job)));
        self.0.add_thread_if_needed();
    }

    pub fn most_threads(&self) -> usize {
        *self.0.size.end()
    }

    /// Waits until the jobs are done and the threads have ended, but never for the calling thread,
    /// and never on an event loop.
    pub fn finish(&self, deadline: Instant) {
        let queue = &self.0;
        let mut roster = queue.roster.lock();
        queue.is_finishing.store(true, SeqCst);
        let _ = queue.jobs.0.send(None);
        if is_loop_thread() {
            return;
        }
        let own = usize::from(OWN_POOL.get() == Arc::as_ptr(queue));
        let is_busy = |_: &mut ()| queue.threads.load(SeqCst) > own || queue.waiting() > 0;
        if queue.roster_changed.wait_while_until(&mut roster, is_busy, deadline).timed_out() {
            warn!("shutting down without waiting for a blocked thread named {}", queue.name);
        }
    }

    /// For a pool of no threads, whose owner runs the jobs.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn take_job(&self) -> Option<Job> {
        self.0.jobs.1.try_recv().ok().flatten()
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn is_empty(&self) -> bool {
        self.0.jobs.1.is_empty()
    }
}

impl Queue {
    /// The jobs that no thread is free for.
    fn waiting(&self) -> usize {
        let ended = self.ended.load(SeqCst);
        self.queued.load(SeqCst).wrapping_sub(ended).saturating_sub(self.threads.load(SeqCst))
    }

    fn add_thread_if_needed(self: &Arc<Self>) {
        let threads = self.threads.load(SeqCst);
        if self.waiting() == 0 {
        } else if threads < *self.size.start() {
            self.add_threads(1, *self.size.start());
        } else if threads < *self.size.end() && !self.is_watched.swap(true, SeqCst) {
            self.is_watched.fetch_and(self.spawn(Self::watch), SeqCst);
        }
    }

    fn add_threads(self: &Arc<Self>, count: usize, most: usize) {
        let _roster = self.roster.lock();
        for _ in 0..count.min(most.saturating_sub(self.threads.load(SeqCst))) {
            self.threads.fetch_add(self.spawn(Self::work).into(), SeqCst);
        }
    }

    fn spawn(self: &Arc<Self>, main: fn(&Arc<Self>)) -> bool {
        let queue = Arc::clone(self);
        let thread = thread::Builder::new().name(self.name.to_owned()).spawn(move || main(&queue));
        thread.inspect_err(|cause| warn!("cannot start a thread: {cause}")).is_ok()
    }

    /// Doubles the threads each time that most are blocked, for as long as jobs wait.
    fn watch(self: &Arc<Self>) {
        while self.waiting() > 0 {
            let before = self.ended.load(SeqCst);
            thread::sleep(BLOCKED_AFTER);
            let (ended, threads) = (self.ended.load(SeqCst) - before, self.threads.load(SeqCst));
            let most = match ended {
                0 => *self.size.end(),
                _ if ended < threads / 2 => MOST_FOR_SLOW_JOBS.min(*self.size.end()),
                _ => continue,
            };
            self.add_threads(self.waiting().min(threads.max(1)), most);
        }
        self.is_watched.store(false, SeqCst);
        self.add_thread_if_needed();
    }

    fn work(self: &Arc<Self>) {
        OWN_POOL.set(Arc::as_ptr(self));
        if let Some(engine) = self.engine.clone() {
            become_library_thread(move |code| engine.run(code));
        }
        while let Some(job) = self.next_job() {
            // What the job owned answers for its panic when dropped.
            let _ = catch_panic(job);
            self.ended.fetch_add(1, SeqCst);
        }
        let roster = self.roster.lock();
        self.threads.fetch_sub(1, SeqCst);
        self.roster_changed.notify_all();
        drop(roster);
        // This thread may have taken the wake-up that was meant for one that sleeps.
        if self.is_finishing.load(SeqCst) {
            let _ = self.jobs.0.send(None);
        }
        // A job that was queued just now has counted on this thread.
        self.add_thread_if_needed();
    }

    fn next_job(&self) -> Option<Job> {
        let jobs = &self.jobs.1;
        if self.is_finishing.load(SeqCst) {
            return jobs.try_iter().flatten().next();
        }
        jobs.try_recv().or_else(|_| jobs.recv_timeout(RETIRE_AFTER)).ok().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finishing_wakes_every_sleeping_thread_whatever_was_queued_last() {
        for _ in 0..100 {
            let (pool, all) =
                (Pool::new("test", 4..=4, None), Arc::new(std::sync::Barrier::new(5)));
            for all in [(); 4].map(|()| Arc::clone(&all)) {
                pool.run(move || _ = all.wait());
            }
            all.wait();
            pool.run(|| {});
            pool.finish(Instant::now() + RETIRE_AFTER / 2);
            assert_eq!(pool.0.threads.load(SeqCst), 0);
        }
    }
}
