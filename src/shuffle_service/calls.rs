//! The calls other than a fetch, which run on a disk thread.

use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::time::Instant;

use super::executor::{Fault, Files};
use super::outputs::{Segment, file_name};
use super::shared::Shared;
use crate::wire::service::{Call, Part, Reply};

type Extend = fn(u32, &[u8]) -> u32;

const DISK: u8 = 0;
const NETWORK: u8 = 1;
const UNKNOWN: u8 = 2;
const CHECKSUMS_AGREE: u8 = 3;
const UNKNOWN_ALGORITHM: u8 = 4;

/// Returns the body of the answer.
pub(super) fn answer(shared: &Shared, call: Call<'_>, came_at: Instant) -> Result<Vec<u8>, Fault> {
    let registry = &shared.registry;
    match call {
        Call::Register(registration) => {
            registry.register(registration)?;
            shared.stats.lock().register_latency.record(came_at.elapsed());
            Ok(Vec::new())
        }
        Call::Remove { app, executor, names } => {
            let executor = registry.get(app, executor)?;
            let mut files = executor.files();
            let count = names.into_iter().filter(|name| remove(shared, &mut files, name)).count();
            shared.stats.lock().files_removed += count as u64;
            Ok(Reply::Removed(count as i32).encode())
        }
        Call::LocalDirs { app, mut executors } => {
            executors.sort_unstable();
            executors.dedup();
            let executors = executors
                .into_iter()
                .map(|executor| registry.get(app, executor))
                .collect::<Result<Vec<_>, _>>()?;
            let dirs = executors.iter().map(|executor| {
                (
                    &*executor.registration.executor,
                    executor.registration.dirs.iter().map(String::as_str).collect(),
                )
            });
            Ok(Reply::LocalDirs(dirs.collect()).encode())
        }
        Call::Diagnose { app, executor, shuffle, part, checksum, algorithm } => {
            let executor = registry.get(app, executor)?;
            let mut files = executor.files();
            let block = shared.outputs.find(&mut files, Some(shuffle), part, came_at)?;
            let cause = match sums(&mut files, shuffle, part, block, algorithm) {
                Ok((written, found)) if written != found => DISK,
                Ok((written, _)) if written != checksum => NETWORK,
                Ok(_) => CHECKSUMS_AGREE,
                Err(cause) if cause.kind() == ErrorKind::Unsupported => UNKNOWN_ALGORITHM,
                Err(_) => UNKNOWN,
            };
            Ok(Reply::Cause(cause).encode())
        }
        Call::Unsupported(12..=15 | 19) => {
            Err(Fault::Lasting("Cannot handle shuffle block merge".into()))
        }
        Call::Unsupported(_) | Call::Fetch { .. } => {
            Err(Fault::Lasting("Unexpected message".into()))
        }
    }
}

/// Only a name that its numbers spell again is a block's.
fn remove(shared: &Shared, files: &mut Files<'_>, name: &str) -> bool {
    let numbers = || {
        let mut parts = name.split('_').skip(1);
        Some((parts.next()?.parse::<i32>().ok()?, parts.next()?.parse::<i64>().ok()?))
    };
    let Some((first, second)) = numbers() else { return false };
    let is_output = ["index", "data"].iter().any(|ending| name == file_name(first, second, ending));
    let is_removed =
        (is_output || name == format!("rdd_{first}_{second}")) && files.remove(name).is_ok();
    if is_output {
        shared.outputs.forget((files.executor.serial, first, second));
    }
    is_removed
}

/// The checksum that the map task has stored, and that of the block as it is now.
fn sums(
    files: &mut Files<'_>,
    shuffle: i32,
    part: Part,
    block: Segment,
    algorithm: &str,
) -> io::Result<(i64, i64)> {
    let (mut sum, extend): (u32, Extend) = match algorithm {
        "ADLER32" => (1, |sum, bytes| {
            let mut adler = adler2::Adler32::from_checksum(sum);
            adler.write_slice(bytes);
            adler.checksum()
        }),
        "CRC32" => (0, |sum, bytes| {
            let mut crc = crc32fast::Hasher::new_with_initial(sum);
            crc.update(bytes);
            crc.finalize()
        }),
        "CRC32C" => (0, crc32c::crc32c_append),
        _ => return Err(ErrorKind::Unsupported.into()),
    };
    let (mut written, mut buffer) = ([0; 8], vec![0; 64 << 10]);
    files
        .open(&file_name(shuffle, part.map, &format!("checksum.{algorithm}")))?
        .0
        .read_exact_at(&mut written, 8 * part.start as u64)?;
    if let Some((file, range)) = block {
        for start in range.clone().step_by(buffer.len()) {
            let len = (range.end - start).min(buffer.len() as u64) as usize;
            file.read_exact_at(&mut buffer[..len], start)?;
            sum = extend(sum, &buffer[..len]);
        }
    }
    Ok((i64::from_be_bytes(written), sum.into()))
}
