//! Choosing which messages to show.

use blockwire::BlockId;

use crate::capture::{Message, Peer};

#[derive(clap::Args, Debug)]
pub struct Filter {
    /// Only messages from or to this IP:PORT, IP or PORT (may be repeated)
    #[arg(long = "peer", value_name = "PEER")]
    peers: Vec<Peer>,

    /// Only requests that name this block, and their acks. A final * matches any ending (may be
    /// repeated)
    #[arg(long = "block", value_name = "NAME")]
    blocks: Vec<String>,
}

impl Filter {
    pub fn is_set(&self) -> bool {
        !self.peers.is_empty() || !self.blocks.is_empty()
    }

    pub fn selects(&self, message: &Message) -> bool {
        let involves = |peer: &Peer| {
            [message.header.sender, message.origin(), message.receiver]
                .into_iter()
                .any(|address| peer.matches(address))
        };
        (self.peers.is_empty() || self.peers.iter().any(involves))
            && (self.blocks.is_empty()
                || message.content.entries().iter().any(|entry| self.wants(&entry.head.id)))
    }

    pub fn wants(&self, id: &BlockId) -> bool {
        let matches = |pattern: &String| match pattern.strip_suffix('*') {
            Some(prefix) => id.name().starts_with(prefix),
            None => id.name() == pattern,
        };
        self.blocks.is_empty() || self.blocks.iter().any(matches)
    }
}
