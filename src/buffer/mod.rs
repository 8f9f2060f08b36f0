//! Memory for bytes on their way in and out.

mod aligned;
mod file_range;
mod page_cache;
mod pages;
mod part;
mod pool;
mod send_queue;

pub(crate) use self::aligned::{
    ALIGNMENT, aligned, aligned_at_any_size, copy_aligned, fill_aligned,
};
pub(crate) use self::file_range::FileRange;
pub(crate) use self::page_cache::{open_if_cached, read_if_cached};
pub(crate) use self::part::{PagePipe, Pages, Part};
pub(crate) use pool::{Buffer, BufferPool};
pub(crate) use send_queue::{COPY_BELOW, SendQueue};
