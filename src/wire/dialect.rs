//! The two forms of the chunk header.

use std::fmt;
use std::str::FromStr;

use crate::printable;

/// Which Spark releases a connection's headers are laid out for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dialect {
    /// Spark 1.0: a 44-byte header with no error flag.
    V1_0,
    /// Spark 1.1 to 1.5: a 45-byte header.
    #[default]
    V1_1,
}

/// Text that names no [`Dialect`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown dialect \"{}\": use 1.0 for Spark 1.0, or 1.1 for Spark 1.1 to 1.5", printable(.0))]
pub struct UnknownDialect(String);

impl Dialect {
    /// Whether an ack can say that its request failed.
    pub const fn has_error_acks(self) -> bool {
        !matches!(self, Self::V1_0)
    }
}

impl FromStr for Dialect {
    type Err = UnknownDialect;

    fn from_str(text: &str) -> Result<Self, UnknownDialect> {
        match text {
            "1.0" => Ok(Self::V1_0),
            "1.1" => Ok(Self::V1_1),
            _ => Err(UnknownDialect(text.to_owned())),
        }
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::V1_0 => "1.0",
            Self::V1_1 => "1.1",
        })
    }
}
