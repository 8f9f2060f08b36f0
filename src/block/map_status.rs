//! What a scheduler keeps of a map task's output.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::BlockId;

/// A committed map output: where it is, and which bytes it has. Its size does not grow with the
/// reducers, so a scheduler can pass all of a shuffle's to each of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MapStatus {
    /// The shuffle.
    pub shuffle: u32,
    /// The map task.
    pub map: u32,
    /// How many blocks it has.
    pub reducers: u32,
    /// About how many bytes they come to.
    pub size: u64,
    /// Two attempts have the same digest if they wrote the same bytes.
    pub digest: u64,
    /// A node that holds it. An offline manager has no address.
    pub node: Option<SocketAddr>,
    /// It has taken the place of a lost output that had other bytes. Reducers that have read that
    /// one may have to run again.
    pub is_replacement: bool,
    /// False if there is a master and it could not be asked. Another attempt may then still win.
    pub is_accepted: bool,
}

impl MapStatus {
    /// The name under which it is stored, copied and removed as a whole.
    pub fn id(&self) -> BlockId {
        BlockId::map_output(self.shuffle, self.map)
    }
}
