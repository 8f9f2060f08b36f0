//! Promises as futures, under tokio. Any executor will do, since blockwire runs its own threads.
//!
//!     cargo run --example futures

use blockwire::{BlockId, BlockManager, Config, Error, FetchConfig, StorageLevel};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let here = BlockManager::start(Config::default())?;
    let there = BlockManager::start(Config::default())?;
    let client = here.client();
    let level = StorageLevel::MEMORY_AND_DISK_SER;
    let (first, second) = (BlockId::rdd(0, 0), BlockId::rdd(0, 1));

    tokio::try_join!(
        client.put_async(there.id(), &first, "to be", level),
        client.put_async(there.id(), &second, "or not", level),
    )?;

    let mut fetcher = here
        .fetch([(there.id(), first, 5), (there.id(), second, 6)], FetchConfig::default())
        .into_stream();
    while let Some((id, bytes)) = fetcher.next_block().await {
        println!("{id}: {}", String::from_utf8_lossy(&bytes?));
    }
    Ok(())
}
