//! A map task's output, which the stores keep as one block.

mod groups;
mod held;
mod runs;
mod writer;

pub(super) use groups::FileGroups;
pub(crate) use held::HeldOutput;
pub(crate) use writer::{Committed, OutputWriter};
