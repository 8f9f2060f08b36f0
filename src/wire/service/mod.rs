//! The protocol of the external shuffle service of Spark 3.5 and 4.
//!
//! ```
//! use blockwire::wire::service::Frame;
//!
//! let mut bytes = Vec::new();
//! Frame::ChunkRequest { stream: 7, index: 0 }.encode(&mut bytes);
//! assert_eq!(Frame::decode(&bytes, 1024)?, Some((Frame::ChunkRequest { stream: 7, index: 0 }, 21)));
//! # Ok::<(), blockwire::wire::service::Malformed>(())
//! ```

mod call;
mod fields;
mod frame;

pub use call::{Blocks, Call, Login, Part, Registration, Reply};
pub use fields::Malformed;
#[cfg(feature = "shuffle-service")]
pub(crate) use fields::put_bytes;
pub use frame::Frame;
