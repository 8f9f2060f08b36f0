//! Reading our protocol out of packet captures, and writing a node's traffic as one.

mod census;
mod file;
mod input;
mod pairing;
mod peer;
mod recorder;
mod scan;
mod traffic;

pub use census::{Census, Node};
pub use input::{Input, Rereadable};
pub use pairing::Pairing;
pub use peer::Peer;
pub use recorder::Recorder;
pub use scan::{Found, scan};
pub use traffic::{BodyReader, Content, Entry, Kept, Message, Nanos, Segment, Stash};
