//! From TCP segments to whole messages. Nothing here refers to the rest of the tool, so the fuzz
//! target includes this directory as it is.
//!
//! ```text
//! Connections -> Direction: Reassembler -> Stream (-> Hunt, after a loss) -> BodyReader -> Message
//!                                        -> ServiceStream -> Message
//! ```

mod body;
mod connections;
mod direction;
mod hunt;
mod loss;
mod message;
mod reassembler;
mod service;
mod stash;
mod stream;

pub use body::BodyReader;
pub use connections::{Connections, Segment};
pub use loss::Losses;
pub use message::{Content, Entry, Message};
pub use stash::{Kept, Stash};

/// Nanoseconds since 1970, or between two such times.
pub type Nanos = u64;
