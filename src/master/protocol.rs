//! The control messages that a master answers.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::BlockReport;
use crate::block::{BlockId, BlockSelector};
use crate::net::ConnectionManagerId;

/// The blocks in one call. Longer lists are split.
pub(super) const BLOCKS_PER_CALL: usize = 2048;
/// Room for that many of the longest names, with every character escaped.
pub(super) const LARGEST_CALL: usize = 16 << 20;

/// A call names no node. The master takes the address that it came from, or one at which it has
/// found the caller, so that nobody can register a third host for the cluster to dial.
#[derive(Serialize, Deserialize)]
#[serde(tag = "op", content = "blocks", rename_all = "snake_case")]
pub(super) enum Call<'a> {
    Register,
    Unregister,
    Report(Cow<'a, [BlockReport]>),
    Locations(Cow<'a, [BlockId]>),
    Holders(Cow<'a, BlockSelector>),
    Nodes,
}

/// The second record of each call from a node that advertises an address.
#[derive(Serialize, Deserialize)]
pub(super) struct Introduction {
    pub id: String,
    /// Only when it registers.
    #[serde(default)]
    pub addresses: Vec<ConnectionManagerId>,
}

/// What the master asks at an advertised address. A node answers whether the id is its own.
#[derive(Serialize)]
#[serde(tag = "op", rename = "identify")]
pub(super) struct Greeting<'a> {
    pub id: &'a str,
}
