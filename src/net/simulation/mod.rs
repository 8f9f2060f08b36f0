//! The real reactor and protocol, on pipes and a virtual clock.
//!
//! `SIMULATION_SEEDS=0..100000 cargo test --release --lib simulation` runs other seeds.

#[cfg(test)]
mod cluster;
#[cfg(test)]
mod ledger;
#[cfg(test)]
mod liar;
#[cfg_attr(not(test), allow(dead_code, reason = "the fuzzer uses a part"))]
mod network;
#[cfg_attr(not(test), allow(dead_code, reason = "the fuzzer uses a part"))]
mod node;
#[cfg(test)]
mod workload;

#[cfg(feature = "fuzzing")]
pub use node::requests_in;
