//! `blockwire put`

use std::fs::File;
use std::io::{self, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use blockwire::{Address, BlockClient, BlockId, Body, Bytes, StorageLevel};
use tempfile::SpooledData;

use crate::files::{file_body, scratch_file, standard_input};
use crate::options::{DEFAULT_NODE, Dial};
use crate::progress::wait_showing;

/// Smaller files are read whole, which also suits those under /proc that misstate their size.
const STREAMED_FROM: u64 = 1 << 20;

/// Store a file or standard input as a block
#[derive(clap::Args, Debug)]
#[command(after_help = "Example:\n  blockwire put rdd_1_0 part-0.bin --level DISK_ONLY")]
pub struct Args {
    /// The block's name
    block: BlockId,

    /// The file to store [default: standard input]
    file: Option<PathBuf>,

    /// The node, as HOST:PORT
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_NODE)]
    node: Address,

    /// Where it may be kept; a suffix such as _2 asks for that many copies
    #[arg(long, default_value_t = StorageLevel::MEMORY_AND_DISK_SER)]
    level: StorageLevel,

    #[command(flatten)]
    dial: Dial,
}

pub fn run(Args { block, file, node, level, dial }: Args) -> Result<ExitCode> {
    let path = file.filter(|path| path != Path::new("-"));
    let name = path.as_ref().map_or("standard input".to_owned(), |path| format!("{path:?}"));
    let source = Source::open(path.as_deref()).with_context(|| format!("cannot read {name}"))?;

    let (connections, node) = dial.start(&node)?;
    let size = source.body().len();
    let put = BlockClient::new(connections.sender()).put_streamed_async(
        node,
        &block,
        move || source.body(),
        level,
    );
    let receipt = wait_showing(put, Some(size), || Ok(connections.stats().bytes_sent))?;
    if receipt.other_bytes_held {
        bail!(
            "{node} already holds other bytes under the name {block}, and keeps them: remove the block first, or use another name"
        );
    }
    if receipt.copies < level.replication() {
        bail!(
            "block {block} is stored, but with only {} of {} copies: too few other nodes took it, as the node's log explains",
            receipt.copies,
            level.replication()
        );
    }
    Ok(ExitCode::SUCCESS)
}

enum Source {
    Whole(Bytes),
    Streamed(Arc<File>, Range<u64>),
}

impl Source {
    fn open(path: Option<&Path>) -> io::Result<Self> {
        let mut file = path.map_or_else(standard_input, File::open)?;
        let metadata = file.metadata()?;
        if metadata.is_file() && metadata.len() >= STREAMED_FROM {
            let range = file.stream_position()?..metadata.len();
            return Ok(Self::Streamed(Arc::new(file), range));
        }
        let mut scratch = scratch_file();
        let len = io::copy(&mut file, &mut scratch)?;
        Ok(match scratch.into_inner() {
            SpooledData::InMemory(bytes) => Self::Whole(bytes.into_inner().into()),
            SpooledData::OnDisk(file) => Self::Streamed(Arc::new(file), 0..len),
        })
    }

    fn body(&self) -> Body {
        match self {
            Self::Whole(bytes) => bytes.clone().into(),
            Self::Streamed(file, range) => file_body(file, range.clone()),
        }
    }
}
