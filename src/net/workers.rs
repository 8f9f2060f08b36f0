//! Threads for the work that the loop must not do.

use std::cell::RefCell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, Sender, unbounded};

pub(crate) type Job = Box<dyn FnOnce() + Send>;

/// A queue of jobs. Its threads finish what is queued and end once every handle is gone.
/// Whoever queues jobs bounds their number.
#[derive(Clone)]
pub(crate) struct Workers(Sender<Job>);

impl Workers {
    /// A queue with no threads yet, and its other end.
    pub fn queue() -> (Self, Receiver<Job>) {
        let (sender, receiver) = unbounded();
        (Self(sender), receiver)
    }

    pub fn start(name: &str, count: usize) -> io::Result<(Self, Vec<JoinHandle<()>>)> {
        let (workers, jobs) = Self::queue();
        let start_one = |_| {
            let jobs = jobs.clone();
            // The panic hook has reported a panic, and what the job owned answers for it when dropped.
            let work =
                move || jobs.iter().for_each(|job| drop(catch_unwind(AssertUnwindSafe(job))));
            thread::Builder::new().name(name.to_owned()).spawn(work)
        };
        Ok((workers, (0..count.max(1)).map(start_one).collect::<io::Result<_>>()?))
    }

    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        // The threads outlive every handle, so this cannot fail.
        let _ = self.0.send(Box::new(job));
    }

    /// Waits for `threads` to end, but never for the calling thread.
    pub fn join(threads: impl IntoIterator<Item = JoinHandle<()>>) {
        for thread in threads.into_iter().filter(|t| t.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }
}

thread_local! {
    /// Set on an event loop's thread.
    static LOOP_WORKERS: RefCell<Option<Workers>> = const { RefCell::new(None) };
}

/// Marks this thread as an event loop until it is dropped.
pub(super) struct LoopThread(());

impl LoopThread {
    pub fn enter(workers: Workers) -> Self {
        LOOP_WORKERS.set(Some(workers));
        Self(())
    }
}

impl Drop for LoopThread {
    fn drop(&mut self) {
        LOOP_WORKERS.set(None);
    }
}

pub(crate) fn is_loop_thread() -> bool {
    LOOP_WORKERS.try_with(|workers| workers.borrow().is_some()).unwrap_or(false)
}

/// Runs `job` here, unless this is a loop's thread: then on that loop's workers.
pub(super) fn run_off_loop(job: impl FnOnce() + Send + 'static) {
    if is_loop_thread() {
        LOOP_WORKERS.with_borrow(|workers| workers.as_ref().map(|workers| workers.run(job)));
    } else {
        job();
    }
}
