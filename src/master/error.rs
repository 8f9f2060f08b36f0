//! What can go wrong with a master.

use std::sync::Arc;
use std::{error, fmt};

use super::Location;
use crate::net::{ConnectionManagerId, NetError};
use crate::wire::control::ControlError;

/// Why the master gave no answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum MasterError {
    /// It could not be reached, or refused.
    Net(NetError),
    /// Something else listens at its address.
    #[non_exhaustive]
    NotAMaster { peer: ConnectionManagerId, cause: ControlError },
    /// It cannot say yet that a block is nowhere, since it has just started or a node is still
    /// listing its blocks. `known` has what it can say of each block that was asked about.
    #[non_exhaustive]
    Incomplete { known: Vec<Vec<Location>> },
    /// A failure of an engine's own master.
    Other(Arc<dyn error::Error + Send + Sync>),
}

impl fmt::Display for MasterError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Net(cause) => write!(f, "cannot ask the master: {cause}"),
            Self::NotAMaster { peer, cause } => {
                write!(f, "{peer} does not answer as a blockwire master: {cause}")
            }
            Self::Incomplete { .. } => write!(f, "the master has not heard from all its nodes yet"),
            Self::Other(cause) => write!(f, "the master failed: {cause}"),
        }
    }
}

// A derived source would be the `Arc`, which callers could not downcast.
impl error::Error for MasterError {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        match self {
            Self::Net(cause) => Some(cause),
            Self::NotAMaster { cause, .. } => Some(cause),
            Self::Incomplete { .. } => None,
            Self::Other(cause) => Some(&**cause),
        }
    }
}
