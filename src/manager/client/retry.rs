//! Sending a request again. Every block request is safe to repeat, since the first write wins.

use std::io::Write;
use std::time::Duration;

use bytes::Bytes;

use super::BlockClient;
use crate::net::{Body, ConnectionManagerId, NetError};

/// A request, and what to make of its ack. Both methods may run on the loop.
pub(super) trait Exchange: Sized + Send + 'static {
    fn request(&self) -> Body;

    /// Where this attempt's ack is to be written, if it is not to be held.
    fn sink(&mut self) -> Option<Box<dyn Write + Send>> {
        None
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
    waited_while_busy: Duration,
}

impl Tries {
    /// How long to wait before the next try, if there is to be one. A timeout has waited enough.
    fn after(&mut self, error: &NetError, patience: Patience) -> Option<Duration> {
        match error {
            NetError::Connect { cause, .. } if cause.kind() == std::io::ErrorKind::TimedOut => None,
            NetError::Connect { .. } | NetError::ConnectionLost { .. }
                if self.reconnects < patience.reconnects =>
            {
                self.reconnects += 1;
                Some(Duration::from_millis(100) * u32::from(self.reconnects).pow(2))
            }
            NetError::Busy { .. } if self.waited_while_busy < patience.while_busy => {
                // Random, so that requests that were refused together do not come back together.
                let longest = self
                    .waited_while_busy
                    .clamp(Duration::from_millis(10), Duration::from_millis(500));
                let delay = longest.mul_f32(0.5 + fastrand::f32() / 2.0);
                self.waited_while_busy += delay;
                Some(delay)
            }
            _ => None,
        }
    }
}

impl BlockClient {
    pub(super) fn run(&self, peer: ConnectionManagerId, exchange: impl Exchange) {
        self.attempt(peer, exchange, Tries::default());
    }

    fn attempt(&self, peer: ConnectionManagerId, mut exchange: impl Exchange, mut tries: Tries) {
        let patience = self.patience;
        let timeout = self.sender.ack_timeout();
        self.sender.send_then(peer, exchange.request(), exchange.sink(), move |ack, sender| {
            let client = || Self {
                sender: sender.clone().with_ack_timeout(timeout).for_follow_ups(),
                patience,
            };
            if let Some(delay) = ack.as_ref().err().and_then(|error| tries.after(error, patience)) {
                let client = client();
                sender.after(delay, move || client.attempt(peer, exchange, tries));
            } else if let Some(exchange) = exchange.finish(peer, ack) {
                client().run(peer, exchange);
            }
        });
    }
}
