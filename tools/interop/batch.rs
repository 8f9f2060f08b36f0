//! The library's client against a node, in the way that the command line cannot use it: all the
//! files of a directory put at once as blocks, then fetched in one batch with a name that is absent.
//!
//!     interop-batch ADDR DIALECT DIRECTORY

use std::{env, fs};

use anyhow::{Result, bail, ensure};
use blockwire::{BlockClient, BlockId, Bytes, ConnectionManager, NetConfig, Secret, StorageLevel};

fn main() -> Result<()> {
    let [_, node, dialect, directory] = &env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: interop-batch ADDR DIALECT DIRECTORY");
    };
    let node = node.parse()?;
    let mut config = NetConfig::default();
    config.dialect = dialect.parse()?;
    config.secret = env::var("BLOCKWIRE_SECRET").ok().map(Secret::new).transpose()?;
    let connections = ConnectionManager::start(config)?;
    // A retry would hide a lost connection.
    let client = BlockClient::new(connections.sender()).with_retries(0, Default::default());

    let mut ids = vec![BlockId::new("test_absent")?];
    let mut expected = vec![None];
    let mut puts = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let id = BlockId::new(entry.file_name().to_string_lossy())?;
        let data = Bytes::from(fs::read(entry.path())?);
        puts.push(client.put_async(node, &id, data.clone(), StorageLevel::MEMORY_AND_DISK_SER));
        ids.push(id);
        expected.push(Some(data));
    }
    puts.into_iter().try_for_each(|put| put.wait().map(drop))?;

    let fetched = client.get_many(node, &ids)?.into_iter().collect::<Result<Vec<_>, _>>()?;
    ensure!(fetched == expected, "the batch came back changed");
    Ok(())
}
