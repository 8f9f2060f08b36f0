//! Memory for bytes on their way in and out.

mod pages;
mod pool;
mod send_queue;

pub(crate) use pool::{Buffer, BufferPool};
pub(crate) use send_queue::{COPY_BELOW, SendQueue};
