//! `blockwire get`

use std::fs::{self, File, Permissions};
use std::io::{self, Seek, Write};
use std::ops::RangeInclusive;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use blockwire::{BlockClient, BlockId};
use tempfile::NamedTempFile;

use crate::files::{scratch_file, standard_output};
use crate::interrupt::Interrupt;
use crate::options::{Dial, Target};
use crate::progress::wait_showing;
use crate::size::parse_size;

/// Fetch a block from a node, or from wherever the master says it is
#[derive(clap::Args, Debug)]
#[command(after_help = "Example:\n  blockwire get rdd_1_0 -o part-0.bin")]
pub struct Args {
    /// The block's name
    block: BlockId,

    /// The file to write, which a failure leaves untouched [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Only these bytes, counted from 0 and with both ends included. Without END, up to the last
    #[arg(long, value_name = "START-END", default_value = "0-", hide_default_value = true, value_parser = parse_range)]
    range: RangeInclusive<u64>,

    #[command(flatten)]
    target: Target,

    #[command(flatten)]
    dial: Dial,
}

pub fn run(Args { block, output, range, target, dial }: Args) -> Result<ExitCode> {
    let (connections, node, master) = target.connect(&dial)?;
    let client = BlockClient::new(connections.sender());
    let received = || connections.stats().bytes_received;
    let (client, holders, place) = match master {
        Some(master) => (client.with_master(master), Vec::new(), "any node".to_owned()),
        None => (client, vec![node], node.to_string()),
    };
    let not_found = || format!("block {block} not found on {place}");

    let path = output.filter(|path| path != Path::new("-"));
    if let Some(path) =
        path.as_ref().filter(|path| !fs::metadata(path).is_ok_and(|found| !found.is_file()))
    {
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let interrupt = Interrupt::catch()?;
        let get =
            client.try_get_streamed_async(holders, &block, range, move || Replacement::of(&path));
        // A signal ends the wait, and dropping the connections then removes the partial file.
        let whole = wait_showing(get, None, || Ok(interrupt.check().map(|()| received())?))?;
        return Ok(whole.with_context(not_found)?.persist().map(|()| ExitCode::SUCCESS)?);
    }
    // A pipe cannot take back part of a block, so nothing is written before all of it has come.
    let get = client.try_get_streamed_async(holders, &block, range, || Ok(scratch_file()));
    let mut whole = wait_showing(get, None, || Ok(received()))?.with_context(not_found)?;
    whole.rewind()?;
    match path {
        Some(path) => File::create(&path)
            .and_then(|mut file| io::copy(&mut whole, &mut file))
            .with_context(|| format!("cannot write {path:?}"))?,
        None => io::copy(&mut whole, &mut standard_output()?)?,
    };
    Ok(ExitCode::SUCCESS)
}

fn parse_range(text: &str) -> Result<RangeInclusive<u64>> {
    let (start, end) = text.split_once('-').context("use START-END, such as 0-1023")?;
    let size = |text| parse_size(text).map_err(anyhow::Error::msg);
    let range = size(start)?..=if end.is_empty() { u64::MAX } else { size(end)? };
    ensure!(!range.is_empty(), "END lies before START");
    Ok(range)
}

/// A file that is written beside its path and then renamed, so that the path never holds part of a block.
struct Replacement {
    path: PathBuf,
    partial: NamedTempFile,
}

impl Replacement {
    fn of(path: &Path) -> io::Result<Self> {
        let create = || {
            let mut builder = tempfile::Builder::new();
            builder.permissions(Permissions::from_mode(0o666));
            let partial = builder.tempfile_in(path.parent().unwrap_or(path))?;
            if let Ok(old) = fs::metadata(path) {
                partial.as_file().set_permissions(old.permissions())?;
            }
            Ok(Self { path: path.into(), partial })
        };
        create().map_err(|cause| explain(path, cause))
    }

    fn persist(self) -> io::Result<()> {
        self.partial
            .persist(&self.path)
            .map(drop)
            .map_err(|failed| explain(&self.path, failed.error))
    }
}

impl Write for Replacement {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.partial.write(bytes).map_err(|cause| explain(&self.path, cause))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Names the file that the user asked for, where `cause` would name the temporary one.
fn explain(path: &Path, cause: io::Error) -> io::Error {
    io::Error::other(format!("{path:?}: {}", cause.kind()))
}
