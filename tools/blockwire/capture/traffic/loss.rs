//! What the capture lacks of our connections, and why.

use std::fmt;
use std::net::SocketAddr;

const MAX_CONNECTIONS_NAMED: usize = 20;
const MAX_IDS_NAMED: usize = 8;

/// What one connection lacks.
#[derive(Debug, Default, PartialEq)]
pub struct Loss {
    pub joined_late: bool,
    /// Bytes that were sent in packets which the capture does not have.
    pub missing: u64,
    pub gaps: u64,
    /// Bytes that the snap length cut off.
    pub snapped: u64,
    /// Bytes that were captured, but lie before the next header that can be trusted.
    pub skipped: u64,
    /// What was wrong with the first malformed header.
    pub malformed: Option<String>,
    pub ends_mid_message: bool,
    /// Present if the rest is encrypted: what to say about that.
    pub encryption: Option<&'static str>,
    incomplete: u64,
    incomplete_ids: Vec<i32>,
}

/// The losses of a whole capture.
#[derive(Debug, Default)]
pub struct Losses {
    /// How many connections carried our protocol, whole or not.
    pub connections: u64,
    /// Whether the snap length cut any of them.
    pub snapped: bool,
    named: Vec<(SocketAddr, SocketAddr, Loss)>,
    unnamed: u64,
}

impl Loss {
    pub fn count_incomplete(&mut self, id: i32) {
        self.incomplete += 1;
        if self.incomplete_ids.len() < MAX_IDS_NAMED {
            self.incomplete_ids.push(id);
        }
    }
}

impl Losses {
    pub(super) fn add(&mut self, from: SocketAddr, to: SocketAddr, loss: Loss) {
        self.connections += 1;
        self.snapped |= loss.snapped > 0;
        if loss == Loss::default() {
            return;
        }
        if self.named.len() < MAX_CONNECTIONS_NAMED {
            self.named.push((from, to, loss));
        } else {
            self.unnamed += 1;
        }
    }

    /// One line for each connection that lacks something.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let rest = format!("{} more connections are incomplete", self.unnamed);
        let named = self.named.iter().map(|(from, to, loss)| format!("{from} > {to}: {loss}"));
        named.chain((self.unnamed > 0).then_some(rest))
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { missing, gaps, snapped, skipped, incomplete, .. } = self;
        let mut ids: Vec<_> = self.incomplete_ids.iter().map(|id| format!("#{id}")).collect();
        ids.extend((*incomplete > ids.len() as u64).then(|| "...".to_owned()));
        let clauses = [
            self.encryption.map(|advice| format!("it is encrypted{advice}")),
            self.joined_late.then(|| "the capture starts mid-stream".to_owned()),
            (*gaps > 0).then(|| {
                format!("packets are missing from the capture ({missing} bytes, gaps: {gaps})")
            }),
            (*snapped > 0).then(|| format!("the snap length cut off {snapped} bytes")),
            self.malformed.clone(),
            self.ends_mid_message.then(|| "the stream ends inside a message".to_owned()),
            (*skipped > 0).then(|| format!("skipped {skipped} bytes in search of a header")),
            (*incomplete > 0)
                .then(|| format!("incomplete messages skipped: {incomplete} ({})", ids.join(" "))),
        ];
        f.write_str(&clauses.into_iter().flatten().collect::<Vec<_>>().join("; "))
    }
}
