//! Threads for the work that the loop must not do.

use std::cell::{Cell, RefCell};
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
    /// Set on a thread that must not run the engine's callbacks: who runs them instead.
    static DEPUTIES: RefCell<Option<Workers>> = const { RefCell::new(None) };
    static IS_LOOP: Cell<bool> = const { Cell::new(false) };
}

/// Until this is dropped, callbacks of the promises that this thread settles run on other threads.
pub(crate) struct Delegation(());

impl Delegation {
    pub fn to(workers: Workers) -> Self {
        DEPUTIES.set(Some(workers));
        Self(())
    }
}

impl Drop for Delegation {
    fn drop(&mut self) {
        DEPUTIES.set(None);
    }
}

pub(super) fn mark_as_loop_thread() {
    IS_LOOP.set(true);
}

pub(super) fn is_loop_thread() -> bool {
    IS_LOOP.get()
}

/// Runs `callback` here, unless this thread has delegated that.
pub(super) fn run_callback(callback: impl FnOnce() + Send + 'static) {
    match DEPUTIES.try_with(|deputies| deputies.borrow().clone()) {
        Ok(Some(deputies)) => deputies.run(callback),
        _ => callback(),
    }
}
