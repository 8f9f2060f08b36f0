//! Peak resident memory of a node with a 64 MiB budget. The bound is 144 MiB.

use anyhow::{Result, ensure};
use blockwire::StorageLevel;

use crate::rig::*;

pub fn run() -> Result<()> {
    for (size, depth) in
        [(8 * KIB, 16), (64 * KIB, 16), (MIB, 8), (10 * MIB, 8), (40 * MIB, 4), (640 * MIB, 1)]
    {
        report(&format!("640 MiB in blocks of {} KiB", size / KIB), |rig| {
            put_and_read_back(rig, &vec![size; 640 * MIB / size], depth)
        })?;
    }
    report("two million tiny memory-only blocks", |rig| put_tiny(rig, 2_000_000))?;

    let mut random = fastrand::Rng::with_seed(1);
    let mixed: Vec<_> = (0..3000).map(|_| random.usize(..16 * MIB) >> random.u8(..20)).collect();
    report("mixed sizes up to 16 MiB", |rig| put_and_read_back(rig, &mixed, 16))?;
    report("tiny blocks, then mixed sizes", |rig| {
        put_tiny(rig, 500_000).and_then(|()| put_and_read_back(rig, &mixed, 16))
    })
}

fn report(what: &str, work: impl FnOnce(&Rig) -> Result<()>) -> Result<()> {
    let rig = Rig::new(&["--memory", "64m"])?;
    let seconds = seconds(|| work(&rig))?;
    println!("{what}: peak {:.0} MiB, in {seconds:.1} s", rig.server.usage().peak_resident_mib()?);
    Ok(())
}

fn put_tiny(rig: &Rig, count: usize) -> Result<()> {
    pipeline(
        1_000_000..1_000_000 + count,
        256,
        |n| rig.client.put_async(rig.node, &name(n), "tiny", MEMORY),
        |_, _| Ok(()),
    )
}

fn put_and_read_back(rig: &Rig, sizes: &[usize], depth: usize) -> Result<()> {
    let mut noise = vec![0; sizes.iter().max().unwrap_or(&0) + sizes.len()];
    fastrand::fill(&mut noise);
    let noise = blockwire::Bytes::from(noise);
    let block = |n: usize| noise.slice(n..n + sizes[n]);
    let put =
        |n| rig.client.put_async(rig.node, &name(n), block(n), StorageLevel::MEMORY_AND_DISK_SER);
    pipeline(0..sizes.len(), depth, put, |_, _| Ok(()))?;
    pipeline(
        0..sizes.len(),
        depth,
        |n| rig.client.get_async(rig.node, &name(n)),
        |n, got| {
            ensure!(got == Some(block(n)), "block {n} is wrong");
            Ok(())
        },
    )
}
