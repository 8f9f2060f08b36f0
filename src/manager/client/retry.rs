//! Sending a request again. Every block request is safe to repeat, since the first write wins.

use std::time::Duration;

use bytes::Bytes;

use super::BlockClient;
use crate::net::{Body, ConnectionManagerId, NetError};

/// A request, and what to make of its ack. Both methods may run on the loop.
pub(super) trait Exchange: Send + 'static {
    fn request(&self) -> Body;

    fn finish(self, client: BlockClient, peer: ConnectionManagerId, ack: Result<Bytes, NetError>);
}

#[derive(Clone, Copy, Default)]
struct Tries {
    reconnects: u8,
    waited_while_busy: Duration,
}

impl Tries {
    /// How long to wait before the next try, if there is to be one. A timeout has waited enough.
    fn after(&mut self, error: &NetError, client: &BlockClient) -> Option<Duration> {
        match error {
            NetError::Connect { cause, .. } if cause.kind() == std::io::ErrorKind::TimedOut => None,
            NetError::Connect { .. } | NetError::ConnectionLost { .. }
                if self.reconnects < client.reconnects =>
            {
                self.reconnects += 1;
                Some(Duration::from_millis(100) * u32::from(self.reconnects).pow(2))
            }
            NetError::Busy { .. } if self.waited_while_busy < client.busy_patience => {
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

    fn attempt(&self, peer: ConnectionManagerId, exchange: impl Exchange, mut tries: Tries) {
        let client = self.clone().for_follow_ups();
        self.sender.send_then(peer, exchange.request(), move |ack| {
            match ack.as_ref().err().and_then(|error| tries.after(error, &client)) {
                Some(delay) => client
                    .sender
                    .clone()
                    .after(delay, move || client.attempt(peer, exchange, tries)),
                None => exchange.finish(client, peer, ack),
            }
        });
    }
}
