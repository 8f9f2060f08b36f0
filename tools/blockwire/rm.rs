//! `blockwire rm`

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};
use blockwire::{BlockClient, BlockId, BlockSelector};

use crate::options::{Dial, Target};

/// Remove a block, or all those of an RDD, a broadcast, a shuffle or a prefix
#[derive(clap::Args, Debug)]
#[command(after_help = "Example:\n  blockwire rm --master 127.0.0.1:7338 --rdd 1")]
pub struct Args {
    #[command(flatten)]
    blocks: Blocks,

    #[command(flatten)]
    target: Target,

    #[command(flatten)]
    dial: Dial,
}

#[derive(clap::Args, Debug)]
#[group(required = true, multiple = false)]
struct Blocks {
    /// The block's name
    block: Option<BlockId>,

    /// Every partition of this RDD
    #[arg(long, value_name = "ID")]
    rdd: Option<u32>,

    /// Every piece of this broadcast
    #[arg(long, value_name = "ID")]
    broadcast: Option<u64>,

    /// Every output of this shuffle
    #[arg(long, value_name = "ID")]
    shuffle: Option<u32>,

    /// Every block whose name starts with this text, which may not be empty
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    prefix: Option<String>,
}

pub fn run(Args { blocks, target, dial }: Args) -> Result<ExitCode> {
    let selector = (blocks.block.map(BlockSelector::Block))
        .or(blocks.rdd.map(BlockSelector::Rdd))
        .or(blocks.broadcast.map(BlockSelector::Broadcast))
        .or(blocks.shuffle.map(BlockSelector::Shuffle))
        .or(blocks.prefix.map(BlockSelector::Prefix))
        .expect("clap requires one of them");
    let (connections, node, master) = target.connect(&dial)?;
    let client = BlockClient::new(connections.sender());
    let count = match master {
        Some(master) => client.remove_everywhere(&master, selector.clone())?,
        None => client.remove_async(node, selector.clone()).wait()?,
    };
    if let (0, BlockSelector::Block(block)) = (count, selector) {
        bail!("block {block} not found");
    }
    writeln!(io::stdout(), "removed {count} {}", if count == 1 { "copy" } else { "copies" })?;
    Ok(ExitCode::SUCCESS)
}
