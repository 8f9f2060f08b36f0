//! The codec: bytes to messages and back, with no sockets, threads or clocks.
//!
//! Engines do not need this module. It is for tools that read or write the protocol themselves,
//! as `protocol.md` specifies it.
//!
//! ```
//! use blockwire::BlockId;
//! use blockwire::wire::{Dialect, Envelope, Inbox, Outbox, Record, decode_records, encode_records};
//!
//! let get = Record::get(BlockId::rdd(1, 0));
//! let mut outbox = Outbox::new(Dialect::V1_1, "127.0.0.1:7337".parse()?);
//! outbox.push(Envelope::request(2), [encode_records([&get])]);
//! let mut stream = Vec::new();
//! while outbox.write_to(&mut stream)? > 0 {}
//!
//! let message = Inbox::new().receive(&mut &stream[..])?.expect("the message is whole");
//! assert_eq!(decode_records(message.body).collect::<Result<Vec<_>, _>>()?, [get]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod control;
mod deframer;
mod dialect;
mod header;
mod inbox;
pub mod link;
mod link_records;
mod outbox;
mod outcome;
mod outputs;
mod reassembler;
mod record;
pub mod sasl;
pub mod service;
pub mod tls;
mod utf16;

pub(crate) use deframer::{Checks, Position};
pub use deframer::{Deframer, Piece};
pub use dialect::{Dialect, UnknownDialect};
pub use header::{ChunkHeader, Envelope, FrameError, MAX_MESSAGE_SIZE, MessageIds};
pub use inbox::{Inbox, Message};
pub use link_records::{Filler, GetRange, Replica};
pub use outbox::Outbox;
pub(crate) use outbox::{Framing, Parts, QueuedAcks};
pub use outcome::{Absence, BUSY, PutResult};
pub use outputs::{GetOutputs, Offered, OutputSlice};
pub use reassembler::Reassembler;
pub use record::{Record, RecordError, RecordHead, RecordKind, decode_records, encode_records};
