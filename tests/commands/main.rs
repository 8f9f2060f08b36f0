//! The `blockwire` binary, as an operator runs it.

#![cfg(feature = "cli")]

#[path = "../support/mod.rs"]
mod support;

mod cluster;
mod documents;
mod memory;
mod monitoring;
mod serve;
mod shuffle_service;
mod transfer;
