//! Reading our protocol out of packet captures, and writing a node's traffic as one.

mod census;
mod file;
mod pairing;
mod peer;
mod scan;
mod traffic;

pub use census::{Census, Node};
pub use pairing::Pairing;
pub use peer::Peer;
pub use scan::{Found, Input, Interrupt, Report, scan};
pub use traffic::{BodyReader, Content, Entry, Kept, Message, Nanos, Segment, Stash};
