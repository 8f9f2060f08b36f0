//! The mailbox's wake-up, under the interleavings and orderings of memory that loom explores.

#[path = "../src/reactor/doorbell.rs"]
mod doorbell;

use std::sync::Arc;

use doorbell::Doorbell;
use loom::sync::atomic::{self, AtomicUsize, Ordering::Relaxed};
use loom::sync::{Condvar, Mutex};
use loom::thread;

/// The queue promises no ordering of its own, and a wake-up lasts until it is taken, as in `poll`.
#[derive(Default)]
struct Mailbox {
    mail: AtomicUsize,
    doorbell: Doorbell,
    is_woken: Mutex<bool>,
    woken: Condvar,
}

/// loom reports a deadlock if the loop can sleep for ever.
fn two_senders_and_a_loop(looks_again_before_sleeping: bool) {
    let mut model = loom::model::Builder::new();
    // With no bound it takes minutes.
    model.preemption_bound = Some(3);
    model.check(move || {
        let mailbox = Arc::new(Mailbox::default());
        for mailbox in [mailbox.clone(), mailbox.clone()] {
            thread::spawn(move || {
                mailbox.mail.fetch_add(1, Relaxed);
                mailbox.doorbell.ring(|| {
                    *mailbox.is_woken.lock().unwrap() = true;
                    mailbox.woken.notify_one();
                });
            });
        }
        let mut taken = 0;
        while taken < 2 {
            let has_mail = || looks_again_before_sleeping && mailbox.mail.load(Relaxed) > 0;
            mailbox.doorbell.sleep_unless(has_mail, || {
                let mut is_woken = mailbox.is_woken.lock().unwrap();
                while !std::mem::take(&mut *is_woken) {
                    is_woken = mailbox.woken.wait(is_woken).unwrap();
                }
            });
            taken += mailbox.mail.swap(0, Relaxed);
        }
    });
}

#[test]
fn no_command_is_left_with_a_sleeping_loop() {
    two_senders_and_a_loop(true);
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_model_notices_a_lost_wake_up() {
    two_senders_and_a_loop(false);
}
