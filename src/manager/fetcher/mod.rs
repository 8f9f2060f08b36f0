//! Fetching many blocks from many nodes within a memory bound: by name, or from map outputs.

mod by_name;
mod by_status;
mod fetch;
mod schedule;
mod shuffle_block;

pub(super) use self::by_name::Attempt;
pub use self::by_name::{FetchStream, Fetcher};
pub use self::by_status::ShuffleFetcher;
pub use self::schedule::FetchConfig;
pub use self::shuffle_block::ShuffleBlock;
