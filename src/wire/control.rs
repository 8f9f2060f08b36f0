//! Control messages, an extension: JSON in one record that Spark ignores.
//!
//! ```
//! use blockwire::wire::control;
//!
//! let body = control::encode(&serde_json::json!({ "op": "status" }));
//! assert_eq!(control::decode::<serde_json::Value>(body)?["op"], "status");
//! # Ok::<(), control::ControlError>(())
//! ```

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Record, RecordKind, decode_records, encode_records};
use crate::block::BlockId;
use crate::printable;

/// The record's type.
pub const KIND: RecordKind = RecordKind::Other(17);
/// Spark skips an unknown record only if it has a name that Spark knows.
const NAME: &str = "test_blockwire";

/// Why a body is not the control message that was expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ControlError {
    /// It is something else, such as Spark's empty ack.
    #[error("this is not a control message")]
    Absent,
    /// Its JSON does not fit.
    #[error("malformed or unknown control message: {}", printable(&.0[..(.0).floor_char_boundary(300)]))]
    Json(String),
}

/// The body that carries `message`.
///
/// # Panics
/// If `message` has no JSON form, as a map with keys that are not text has none.
pub fn encode(message: &impl Serialize) -> Bytes {
    let data = serde_json::to_vec(message).expect("a control message has a JSON form").into();
    encode_records([&Record {
        kind: KIND,
        id: BlockId::new(NAME).expect("the name is not empty"),
        data,
    }])
}

/// The message in `body`.
pub fn decode<T: DeserializeOwned>(body: Bytes) -> Result<T, ControlError> {
    let record = decode_records(body)
        .flatten()
        .next()
        .filter(|record| record.kind == KIND)
        .ok_or(ControlError::Absent)?;
    serde_json::from_slice(&record.data).map_err(|cause| ControlError::Json(cause.to_string()))
}
