//! Whole shuffles: beside a plain write, with ten million blocks, and with one block of 3 GiB.

use std::sync::Arc;
use std::{fs, io};

use anyhow::{Result, ensure};
use blockwire::master::MasterServer;
use blockwire::{
    BlockId, BlockManager, BlockSelector, Config, FetchConfig, LocalMaster, MapStatus, Master,
};
use blockwire_bench::process::Usage;

use crate::rig::{KIB, MIB, filled, seconds, side_by_side, timed};

pub fn whole() -> Result<()> {
    let master = MasterServer::start(Arc::new(LocalMaster::default()), Default::default())?;
    let start = || node(256 * MIB, Some(Master::Remote(master.id())));
    let (mapper, reducer, directory) = (start()?, start()?, tempfile::tempdir()?);
    for (maps, reducers, size) in [(200, 1000, KIB), (150, 700, 3000), (100, 1000, 8 * KIB)] {
        let bytes = filled(size * reducers as usize);
        let shuffle = |fetch: &dyn Fn(&[MapStatus], u32) -> Result<usize>| {
            seconds(|| {
                let outputs = write(&mapper, maps, reducers, size)?;
                let fetched: usize =
                    (0..reducers).map(|number| fetch(&outputs, number)).sum::<Result<_>>()?;
                ensure!(fetched == bytes.len() * maps as usize);
                Ok(reducer.remove(BlockSelector::Shuffle(0)).map(drop)?)
            })
        };
        let [plain, by_id, by_status] = side_by_side([
            &|| {
                let paths =
                    Vec::from_iter((0..maps).map(|map| directory.path().join(map.to_string())));
                let time =
                    seconds(|| Ok(paths.iter().try_for_each(|path| fs::write(path, &bytes))?));
                paths.iter().try_for_each(fs::remove_file)?;
                time
            },
            &|| {
                shuffle(&|_, number| {
                    let ids = Vec::from_iter((0..maps).map(|map| BlockId::shuffle(0, map, number)));
                    reducer
                        .fetch_by_id(&ids, FetchConfig::default())?
                        .map(|(_, block)| Ok(block?.len()))
                        .sum()
                })
            },
            &|| {
                shuffle(&|outputs, number| {
                    size_of(reducer.fetch_outputs(
                        outputs,
                        number..number + 1,
                        FetchConfig::default(),
                    ))
                })
            },
        ])?;
        println!(
            "{maps} x {reducers} x {size} bytes: a plain write takes {plain:.3} s, a shuffle by id {:.1} times that, and by status {:.1}",
            by_id / plain,
            by_status / plain
        );
    }
    Ok(())
}

/// Its peak is that of the whole process, so it is best run alone.
pub fn scale() -> Result<()> {
    let (mapper, reducer) = (
        node(256 * MIB, Some(Master::InProcess(Arc::new(LocalMaster::default()))))?,
        node(64 * MIB, None)?,
    );
    let peak = || Usage::of_this_process().peak_resident_mib();
    let mut writer = mapper.shuffle_writer(1, 0, 1);
    (0..3 << 10).try_for_each(|_| writer.write(0, &[7; MIB]))?;
    let status = writer.commit_async().wait()?;
    for (place, node) in [("another node", &reducer), ("its own node", &mapper)] {
        let read = |block: Result<_, blockwire::Error>| Ok(io::copy(&mut block?, &mut io::sink())?);
        let (size, time) = timed(|| {
            node.fetch_outputs(&[status], 0..1, FetchConfig::default())
                .map(read)
                .sum::<Result<u64>>()
        })?;
        ensure!(size == 3 << 30);
        println!(
            "a block of 3 GiB read at {place}: {time:.1} s, with a peak of {:.0} MiB for both nodes",
            peak()?
        );
    }
    mapper.remove(BlockSelector::Shuffle(1))?;
    for maps in [200, 2000] {
        let (outputs, writing) = timed(|| write(&mapper, maps, 5000, 100))?;
        let fetch = |number| {
            size_of(reducer.fetch_outputs(&outputs, number..number + 1, FetchConfig::default()))
        };
        let (size, fetching) = timed(|| (0..5000).map(fetch).sum::<Result<usize>>())?;
        ensure!(
            size == maps as usize * 5000 * 100
                && mapper.remove(BlockSelector::Shuffle(0))? == size / 100
        );
        println!(
            "{maps} x 5000 x 100 bytes: written in {writing:.1} s and fetched in {fetching:.1} s, with a peak of {:.0} MiB for both nodes and the master",
            peak()?
        );
    }
    Ok(())
}

fn node(memory: usize, master: Option<Master>) -> Result<BlockManager> {
    let mut config = Config::default();
    (config.store.memory, config.master) = (Some(memory as u64), master);
    Ok(BlockManager::start(config)?)
}

fn write(node: &BlockManager, maps: u32, reducers: u32, size: usize) -> Result<Vec<MapStatus>> {
    let block = filled(size);
    let run_task = |map| {
        let mut writer = node.shuffle_writer(0, map, reducers);
        (0..reducers).try_for_each(|reducer| writer.write(reducer, &block))?;
        Ok(writer.commit_async().wait()?)
    };
    (0..maps).map(run_task).collect()
}

fn size_of(blocks: blockwire::ShuffleFetcher) -> Result<usize> {
    blocks.map(|block| Ok(block?.size as usize)).sum()
}
