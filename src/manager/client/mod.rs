//! Asking other nodes for blocks.

mod batch;
mod block_client;
mod control;
mod get;
mod get_outputs;
mod get_streamed;
mod part;
mod put;
mod removal;
mod retry;
mod stream;

pub use block_client::BlockClient;
pub use put::PutReceipt;
pub use stream::BlockStream;
