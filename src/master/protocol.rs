//! The control messages that a master answers.

use std::borrow::Cow;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::BlockReport;
use crate::block::{BlockId, BlockSelector};
use crate::net::ConnectionManagerId;
use crate::wire::{control, decode_records};

/// The blocks in one call. Longer lists are split.
pub(crate) const BLOCKS_PER_CALL: usize = 2048;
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

/// The second record of each call, except from the first release.
#[derive(Serialize, Deserialize)]
pub(super) struct Introduction {
    /// The id of a node that advertises an address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// Only when it registers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<ConnectionManagerId>,
}

/// The second record of an answer that is all that the master can say so far.
pub(super) const INCOMPLETE: &str = "incomplete";

/// What follows the call or the answer in `body`.
pub(super) fn second_message<T: DeserializeOwned>(body: &Bytes) -> Option<T> {
    let second = decode_records(body.clone())
        .flatten()
        .nth(1)
        .filter(|record| record.kind == control::KIND)?;
    serde_json::from_slice(&second.data).ok()
}

/// What the master asks at an advertised address. A node answers whether the id is its own.
#[derive(Serialize)]
#[serde(tag = "op", rename = "identify")]
pub(super) struct Greeting<'a> {
    pub id: &'a str,
}
