//! Keeping the engine's code off the library's own threads.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};

type Delegate = Box<dyn Fn(Box<dyn FnOnce() + Send>)>;

thread_local! {
    /// Set on the library's own threads: what passes the engine's code on to another.
    static DELEGATE: RefCell<Option<Delegate>> = const { RefCell::new(None) };
    static IS_LOOP: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn become_library_thread(delegate: impl Fn(Box<dyn FnOnce() + Send>) + 'static) {
    DELEGATE.set(Some(Box::new(delegate)));
}

pub(crate) fn become_loop_thread(delegate: impl Fn(Box<dyn FnOnce() + Send>) + 'static) {
    become_library_thread(delegate);
    IS_LOOP.set(true);
}

pub(crate) fn is_loop_thread() -> bool {
    IS_LOOP.get()
}

/// Runs `code` here if this thread is the engine's, and otherwise on one that is.
pub(crate) fn run_engine_code(code: impl FnOnce() + Send + 'static) {
    if DELEGATE.try_with(|delegate| delegate.borrow().is_some()).unwrap_or(false) {
        DELEGATE.with_borrow(|delegate| delegate.as_ref().map(|run| run(Box::new(code))));
    } else {
        code();
    }
}

/// The error is the panic's message, which the panic hook has reported already.
pub(crate) fn catch_panic<T>(code: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(code)).map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        text.or(payload.downcast_ref().copied()).unwrap_or("no message").to_owned()
    })
}

/// A value of the engine's. Its `Drop` may block or panic, so it never runs on a thread of ours.
pub(crate) struct EngineValue<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> EngineValue<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub fn into_inner(mut self) -> T {
        self.0.take().expect("it is taken only once")
    }

    pub fn get(&self) -> &T {
        self.0.as_ref().expect("it is taken only once")
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("it is taken only once")
    }
}

impl<T: Send + 'static> Drop for EngineValue<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            run_engine_code(|| drop(value));
        }
    }
}

/// `code` as a callback that a thread of ours may call or drop.
pub(crate) fn as_engine_code<A: Send + 'static>(
    code: impl FnOnce(A) + Send + 'static,
) -> impl FnOnce(A) + Send + 'static {
    let code = EngineValue::new(code);
    move |argument| run_engine_code(move || code.into_inner()(argument))
}
