//! A node's part in a cluster, as state machines with no threads and no I/O. The time is passed in.
//!
//! `manager` drives them over the network, and the simulation on a virtual clock. The master's
//! own state machine is its directory.

mod copier;
mod failover;
mod holdings;
mod peers;
mod recollection;
mod reporting;
#[cfg(test)]
mod simulation;

pub(crate) use copier::{Action, Copier, JobId, Purpose, Sent, Task};
pub(crate) use failover::{Failover, Miss, Step};
pub(crate) use holdings::Holdings;
pub(crate) use recollection::{Cleanup, Recollection};
pub(crate) use reporting::{Call, Changes, Reporting};
