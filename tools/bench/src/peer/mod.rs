//! What the peers that are written in Rust share.

mod args;
mod blocks;
mod connection;
mod meter;

pub use args::{Args, knob, port};
pub use blocks::{block, check, name};
pub use connection::{Connection, pipeline};
pub use meter::Meter;
