//! How other threads reach the loop.

use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, unbounded};

use super::doorbell::Doorbell;

/// It is unbounded, so whoever sends commands bounds their number.
pub(crate) struct Mailbox<C> {
    commands: Sender<C>,
    doorbell: Doorbell,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl<C> Mailbox<C> {
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> (Arc<Self>, Receiver<C>) {
        let (commands, receiver) = unbounded();
        (Arc::new(Self { commands, doorbell: Doorbell::default(), wake: Box::new(wake) }), receiver)
    }

    /// Once the loop has ended, the command is dropped.
    pub fn send(&self, command: C) {
        if self.commands.send(command).is_ok() {
            self.doorbell.ring(&self.wake);
        }
    }

    pub(super) fn sleep_if_empty<T>(&self, sleep: impl FnOnce() -> T) -> Option<T> {
        self.doorbell.sleep_unless(|| !self.commands.is_empty(), sleep)
    }
}
