//! `blockwire get`

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::slice;

use anyhow::{Context, Result};
use blockwire::master::BlockManagerMaster;
use blockwire::{BlockClient, BlockId};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::options::{Dial, Target};
use crate::progress::wait_showing;

/// Fetch a block from a node, or from wherever the master says it is
#[derive(clap::Args, Debug)]
#[command(after_help = "Example:\n  blockwire get rdd_1_0 -o part-0.bin")]
pub struct Args {
    /// The block's name
    block: BlockId,

    /// The file to write, which a failure leaves untouched [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    #[command(flatten)]
    target: Target,

    #[command(flatten)]
    dial: Dial,
}

pub fn run(Args { block, output, target, dial }: Args) -> Result<ExitCode> {
    let (connections, master) = target.connect(&dial)?;
    let client = BlockClient::new(connections.sender());
    let (get, place) = match master {
        Some(master) => {
            let locations = master.locations(slice::from_ref(&block))?.into_iter().flatten();
            (
                client.get_from_any(locations.map(|location| location.node).collect(), &block),
                "any node".to_owned(),
            )
        }
        None => (client.get_async(target.node, &block), target.node.to_string()),
    };
    let bytes = wait_showing(get, None, || connections.stats().bytes_received)?;
    let bytes = bytes.with_context(|| format!("block {block} not found on {place}"))?;

    match output.filter(|path| path != Path::new("-")) {
        Some(path) => {
            replace_file(&path, &bytes).with_context(|| format!("cannot write {path:?}"))?
        }
        None => io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Writes beside the file and renames, so that it never holds part of a block.
fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let existing = fs::metadata(path).ok();
    if existing.as_ref().is_some_and(|found| !found.is_file()) {
        return fs::write(path, bytes);
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    // A signal waits until the partial file has been removed.
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let mut builder = tempfile::Builder::new();
    let mut partial = builder
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(path.parent().unwrap_or(&path))?;
    existing.map_or(Ok(()), |found| partial.as_file().set_permissions(found.permissions()))?;
    for piece in bytes.chunks(8 << 20) {
        if signals.pending().next().is_some() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        partial.write_all(piece)?;
    }
    Ok(partial.persist(&path).map(drop)?)
}
