//! What can go wrong with a block.

use crate::block::{BlockId, EmptyBlockName, LevelError};
use crate::master::MasterError;
use crate::net::{ConnectionManagerId, NetError};
use crate::store::StoreError;
use crate::wire::RecordError;
use crate::wire::control::ControlError;
use crate::wire::sasl::SecretError;

/// Why a block operation failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Error {
    /// This node's own stores failed.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// A peer could not be reached, or answered with an error.
    #[error(transparent)]
    Net(#[from] NetError),
    /// The master gave no answer.
    #[error(transparent)]
    Master(#[from] MasterError),
    /// A level was invalid.
    #[error(transparent)]
    Level(#[from] LevelError),
    /// A name was empty.
    #[error(transparent)]
    Name(#[from] EmptyBlockName),
    /// A secret was unusable.
    #[error(transparent)]
    Secret(#[from] SecretError),
    /// Nobody has the block. Calls that can say so with `None` do that instead.
    /// `lost_holder` had it, until the master dropped that node.
    #[error("block {id} not found{}", lost_holder.map(|node| format!(": its holder {node} is lost")).unwrap_or_default())]
    #[non_exhaustive]
    NotFound { id: BlockId, lost_holder: Option<ConnectionManagerId> },
    /// These map outputs could not be had from `node`, nor from any other. Run their tasks again.
    #[error("the outputs of maps {maps:?} of shuffle {shuffle} are lost at {node}: {cause}")]
    #[non_exhaustive]
    OutputsLost {
        node: ConnectionManagerId,
        shuffle: u32,
        maps: Vec<u32>,
        #[source]
        cause: Box<Error>,
    },
    /// The block had not arrived by the fetch's [`deadline`](super::FetchConfig::deadline).
    #[error("block {id} has not arrived by the deadline")]
    #[non_exhaustive]
    Deadline { id: BlockId },
    /// The block may well exist, but none of the nodes that hold it delivered it.
    #[error("cannot get block {id} from the nodes that hold it: {}", join(.failures))]
    #[non_exhaustive]
    Unreachable { id: BlockId, failures: Vec<Error> },
    /// Work that was given to another thread has panicked there.
    #[error("it panicked: {message}")]
    #[non_exhaustive]
    Panicked { message: String },
    /// A peer's ack is not a block message.
    #[error("{peer} sent a bad reply: {cause}")]
    #[non_exhaustive]
    BadReply {
        peer: ConnectionManagerId,
        #[source]
        cause: RecordError,
    },
    /// A peer does not know blockwire's control messages. Spark has none.
    #[error("{peer} does not answer as a blockwire node: {cause}")]
    #[non_exhaustive]
    NotANode {
        peer: ConnectionManagerId,
        #[source]
        cause: ControlError,
    },
}

impl Error {
    /// What this failure to fetch `maps` means. One of our own loses nothing, and only the master can say that no copy is left.
    pub(super) fn losing(self, node: ConnectionManagerId, shuffle: u32, maps: Vec<u32>) -> Self {
        match self {
            Self::Deadline { .. } | Self::Net(NetError::Shutdown | NetError::Cancelled) => self,
            Self::Master(_) => self,
            Self::Unreachable { ref failures, .. }
                if matches!(failures.last(), Some(Self::Master(_))) =>
            {
                self
            }
            cause => Self::OutputsLost { node, shuffle, maps, cause: Box::new(cause) },
        }
    }

    /// Whether the same call may succeed later.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Net(cause) | Self::Master(MasterError::Net(cause)) => cause.is_retryable(),
            Self::Unreachable { failures, .. } => failures.iter().any(Self::is_retryable),
            Self::Store(StoreError::Busy { .. } | StoreError::QuotaBusy { .. }) => true,
            Self::Master(MasterError::Incomplete { .. }) | Self::Deadline { .. } => true,
            _ => false,
        }
    }
}

fn join(failures: &[Error]) -> String {
    failures.iter().map(Error::to_string).collect::<Vec<_>>().join("; ")
}
