//! Blocks in files. The off-heap tier is a second [`DiskStore`].

mod disk_store;
mod file;
mod layout;
mod map_output;
mod scratch;
mod space;
mod writer;

pub(super) use disk_store::DiskStore;
pub use disk_store::FileSegment;
pub(super) use file::{Extent, SharedFile, StoredFile};
pub(super) use map_output::{IndexBuilder, MapOutput, SPAN};
pub(super) use writer::FileWriter;
