//! The nodes that are listed under an address of their own choice.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;

use super::protocol::Greeting;
use crate::net::{ConnectionManagerId, MessageSender, Refusal};
use crate::wire::control;

/// Under a node's default timeout for the master, so that it hears why it was refused.
const GREETING_TIMEOUT: Duration = Duration::from_secs(3);
const MOST_ADDRESSES: usize = 8;
const LONGEST_ID: usize = 64;

/// Their addresses, by their ids.
#[derive(Default)]
pub(super) struct Advertised(Mutex<HashMap<String, ConnectionManagerId>>);

impl Advertised {
    pub fn address_of(&self, id: &str) -> Option<ConnectionManagerId> {
        self.0.lock().get(id).copied()
    }

    /// Finds the node `id` at one of its addresses, and forgets the nodes that are no longer `listed`.
    pub fn verify(
        &self,
        id: &str,
        addresses: &[ConnectionManagerId],
        sender: &MessageSender,
        listed: &[ConnectionManagerId],
    ) -> Result<ConnectionManagerId, Refusal> {
        if addresses.is_empty() || id.len() > LONGEST_ID {
            return Err("an introduction needs an address, and an id of up to 64 bytes".into());
        }
        let (sender, mut failures) =
            (sender.clone().with_ack_timeout(GREETING_TIMEOUT), Vec::new());
        let greeting = control::encode(&Greeting { id });
        let greet = |&address| (address, sender.send_message_reliably(address, greeting.clone()));
        for (address, answer) in Vec::from_iter(addresses.iter().take(MOST_ADDRESSES).map(greet)) {
            match answer.wait().map(control::decode) {
                Ok(Ok(true)) => {
                    let mut by_id = self.0.lock();
                    by_id.retain(|_, known| *known != address && listed.contains(known));
                    by_id.insert(id.into(), address);
                    return Ok(address);
                }
                Ok(_) => failures.push(format!("another node answers at {address}")),
                Err(cause) => failures.push(cause.to_string()),
            }
        }
        Err(format!(
            "the master does not find this node at its advertised address: {}",
            failures.join("; ")
        )
        .into())
    }
}
