//! `SELECT key, count(*), sum(value) GROUP BY key` over Arrow batches, in several processes.
//!
//!     cargo run --release --manifest-path examples/group_by/Cargo.toml
//!
//! Half of all rows have one key, one map task runs twice at once, and a worker is killed midway.
//! It fails unless the result equals that of a single process.

mod driver;
mod table;
mod worker;

use anyhow::Result;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match std::env::args().nth(1) {
        Some(master) => worker::run(&master).await,
        None => driver::run().await,
    }
}
