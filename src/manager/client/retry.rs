//! Sending a request again. Every block request is safe to repeat, since the first write wins.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::net::{AckUse, Body, ConnectionManagerId, MessageSender, NetError};
use crate::threads::{as_engine_code, catch_panic, run_engine_code};
use crate::wire::FrameError;

/// A request, and what to make of its ack.
pub(super) trait Exchange: Sized + Send + 'static {
    /// Called for each attempt.
    fn request(&mut self) -> Result<(Body, AckUse), NetError>;

    /// If not, its methods may run on the loop.
    fn has_engine_code(&self) -> bool {
        false
    }

    /// Whether the last attempt got further than any before, which earns the next ones a fresh patience.
    fn poll_progress(&mut self) -> bool {
        false
    }

    /// Returns itself if it has another request to make.
    fn finish(self, peer: ConnectionManagerId, ack: Result<Bytes, NetError>) -> Option<Self>;
}

/// How much retrying a request gets.
#[derive(Clone, Copy, Debug)]
pub(super) struct Patience {
    pub reconnects: u8,
    pub while_busy: Duration,
}

#[derive(Clone, Copy, Default)]
struct Tries {
    reconnects: u8,
    first_refused: Option<Instant>,
}

impl Tries {
    /// How long to wait before the next try, if there is to be one. A timeout has waited enough.
    fn after(&mut self, error: &NetError, patience: Patience) -> Option<Duration> {
        match error {
            NetError::Connect { cause, .. } if cause.kind() == io::ErrorKind::TimedOut => None,
            // One new connection gets past a firewall that has forgotten the last.
            silence if silence.is_silence() && self.reconnects > 0 => None,
            // Asking again is what has the holder check its copy.
            NetError::ConnectionLost { cause, .. }
                if self.reconnects == 0 && FrameError::is_damage(cause) =>
            {
                self.reconnects += 1;
                Some(Duration::ZERO)
            }
            NetError::Connect { .. } | NetError::ConnectionLost { .. }
                if self.reconnects < patience.reconnects =>
            {
                self.reconnects += 1;
                Some(Duration::from_millis(100) * u32::from(self.reconnects).pow(2))
            }
            NetError::Busy { .. } => {
                let waited = self.first_refused.get_or_insert_with(Instant::now).elapsed();
                // Random, so that requests that were refused together do not come back together.
                let longest = waited.clamp(Duration::from_millis(10), Duration::from_millis(500));
                (waited < patience.while_busy).then(|| longest.mul_f32(0.5 + fastrand::f32() / 2.0))
            }
            _ => None,
        }
    }
}

/// An exchange with a peer, from its first try to its last.
pub(super) struct Retrying<X> {
    exchange: X,
    peer: ConnectionManagerId,
    patience: Patience,
    tries: Tries,
}

impl<X: Exchange> Retrying<X> {
    pub fn begin(
        exchange: X,
        peer: ConnectionManagerId,
        patience: Patience,
        sender: &MessageSender,
    ) {
        let retrying = Self { exchange, peer, patience, tries: Tries::default() };
        if retrying.exchange.has_engine_code() {
            let sender = sender.clone();
            run_engine_code(move || retrying.attempt(&sender));
        } else {
            retrying.attempt(sender);
        }
    }

    fn attempt(mut self, sender: &MessageSender) {
        let peer = self.peer;
        match self.exchange.request() {
            Err(error) => self.conclude(Err(error), &|| sender.clone()),
            Ok((body, ack_use)) if self.exchange.has_engine_code() => {
                let conclude = as_engine_code(|(ack, sender): (_, MessageSender)| {
                    self.conclude(ack, &|| sender.clone());
                });
                sender.send_then(peer, body, ack_use, |ack, sender| conclude((ack, sender())));
            }
            Ok((body, ack_use)) => {
                sender.send_then(peer, body, ack_use, |ack, sender| self.conclude(ack, sender));
            }
        }
    }

    fn conclude(mut self, ack: Result<Bytes, NetError>, sender: &dyn Fn() -> MessageSender) {
        if ack.is_err() && self.exchange.poll_progress() {
            self.tries = Tries::default();
        }
        let Some(delay) =
            ack.as_ref().err().and_then(|error| self.tries.after(error, self.patience))
        else {
            if let Some(exchange) = self.exchange.finish(self.peer, ack) {
                Self::begin(exchange, self.peer, self.patience, &sender());
            }
            return;
        };
        let (later, has_engine_code) = (sender(), self.exchange.has_engine_code());
        let attempt = move |()| self.attempt(&later);
        if has_engine_code {
            let attempt = as_engine_code(attempt);
            sender().after(delay, || attempt(()));
        } else {
            sender().after(delay, || attempt(()));
        }
    }
}

/// Calls a closure of the engine's that opens a stream. Its panic fails only this exchange.
pub(super) fn open_stream<T>(open: impl FnOnce() -> io::Result<T>) -> Result<T, Arc<io::Error>> {
    let panicked = |message| Err(io::Error::other(format!("opening it panicked: {message}")));
    catch_panic(open).unwrap_or_else(panicked).map_err(Arc::new)
}
