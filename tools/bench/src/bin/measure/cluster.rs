//! Replication, the fetcher, many nodes, and a large directory.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use blockwire::master::{BlockManagerMaster, BlockReport, RemoteMaster};
use blockwire::{
    BlockId, BlockManager, BlockStatus, Config, ConnectionManager, FetchConfig, Master, NetConfig,
};
use blockwire_bench::process::{Process, Usage, blockwire};

use crate::rig::*;

pub fn run() -> Result<()> {
    fetcher()?;
    replication()?;
    [100_000, 1_000_000].into_iter().try_for_each(directory)?;
    all_to_all()
}

fn start_master() -> Result<(Process, SocketAddr)> {
    Process::listening(&mut blockwire(&["master", "--listen", "127.0.0.1:0"]))
}

fn replication() -> Result<()> {
    for (size, depth) in [(KIB, 1), (KIB, 64), (MIB, 8)] {
        let (_master, address) = start_master()?;
        let rigs: Vec<_> = (0..3)
            .map(|_| Rig::new(&["--master", &address.to_string(), "--memory", "256m"]))
            .collect::<Result<_>>()?;
        let (rig, bytes) = (&rigs[0], filled(size));
        let at_factor = |factor| {
            let level = MEMORY.with_replication(factor)?;
            let put = |n| {
                rig.client.put_async(
                    rig.node,
                    &name(n * 4 + usize::from(factor)),
                    bytes.clone(),
                    level,
                )
            };
            rate(depth, put, |receipt| {
                (receipt.copies == factor)
                    .then_some(())
                    .ok_or_else(|| anyhow::anyhow!("a copy is missing"))
            })
        };
        println!(
            "put {} KiB with a master, depth {depth}: {:.0}/s, {:.0}/s and {:.0}/s at factors 1, 2 and 3",
            size / KIB,
            at_factor(1)?,
            at_factor(2)?,
            at_factor(3)?
        );
    }
    Ok(())
}

fn fetcher() -> Result<()> {
    let rig = Rig::new(&[])?;
    let reducer = BlockManager::start(Config::default())?;
    pipeline(
        0..1_000_000,
        256,
        |n| rig.client.put_async(rig.node, &name(n), filled(KIB), MEMORY),
        |_, _| Ok(()),
    )?;
    let fetch = |count| {
        let mut fetcher = reducer
            .fetch((0..count).map(|n| (rig.node, name(n), KIB as u64)), FetchConfig::default());
        Ok(count as f64 / seconds(|| fetcher.try_for_each(|(_, bytes)| expect(Some(bytes?), KIB)))?)
    };

    let usage = Usage::of_this_process();
    let mut slow = reducer
        .fetch((0..100_000).map(|n| (rig.node, name(n), KIB as u64)), FetchConfig::default());
    let before = usage.resident_mib()?;
    slow.next();
    std::thread::sleep(SECOND);
    println!(
        "fetcher whose consumer has stopped: {:.0} MiB more resident, with a bound of 48 MiB of blocks",
        usage.resident_mib()? - before
    );
    drop(slow);

    let [small, large, single] = side_by_side([&|| fetch(100_000), &|| fetch(1_000_000), &|| {
        rig.get_rate(100_000, KIB, 64)
    }])?;
    println!(
        "fetch of 1 KiB blocks: {small:.0}/s for 100,000 and {large:.0}/s for a million; single gets {single:.0}/s ({:.2}×)",
        small / single
    );
    Ok(())
}

fn directory(count: usize) -> Result<()> {
    let (process, address) = start_master()?;
    let connections = ConnectionManager::start(NetConfig::default())?;
    let master = RemoteMaster::new(connections.sender(), address.into());
    let ids = (0..count).map(name).collect::<Vec<_>>();
    let node = master.register(connections.id())?;
    let mut status = BlockStatus::default();
    status.memory = Some(1024);
    let reports: Vec<_> = ids.iter().map(|id| BlockReport::new(id.clone(), status, 1)).collect();
    let reported = seconds(|| Ok(master.report(node, &reports).map(drop)?))?;
    let (locations, located) = timed(|| Ok(master.locations(&ids)?))?;
    ensure!(locations.iter().all(|holders| holders.len() == 1), "the master lost a block");
    let resident = process.usage().resident_mib()?;
    let dropped = seconds(|| Ok(master.unregister(node)?))?;
    println!(
        "master with {count} blocks: {reported:.2} s to report, {located:.2} s to locate, {dropped:.2} s to drop the node, {resident:.0} MiB"
    );
    Ok(())
}

const NODES: u32 = 100;
const EXCHANGED: usize = 64 * KIB;

/// Each node is a process that runs [`exchange`]. A line to it starts its fetch, and it answers with one.
fn all_to_all() -> Result<()> {
    let (_master, address) = start_master()?;
    let start = |number: u32| {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([
            "--exchange-node",
            &number.to_string(),
            "--exchange-master",
            &address.to_string(),
        ]);
        Ok(Process::listening(command.stdin(Stdio::piped()))?.0)
    };
    let mut nodes: Vec<_> = (0..NODES).map(start).collect::<Result<_>>()?;
    for round in ["first exchange, which dials", "second exchange"] {
        let took = seconds(|| {
            nodes.iter_mut().try_for_each(|node| {
                anyhow::Ok(node.0.stdin.as_mut().context("no pipe")?.write_all(b"\n")?)
            })?;
            nodes.iter_mut().try_for_each(|node| {
                node.0
                    .stdout
                    .as_mut()
                    .context("no pipe")?
                    .read_exact(&mut [0])
                    .context("a node failed")
            })
        })?;
        println!("{NODES} nodes, a 64 KiB block from each to each, {round}: {took:.2} s");
    }
    Ok(())
}

pub fn exchange(number: u32, master: SocketAddr) -> Result<()> {
    let mut config = Config::default();
    config.master = Some(Master::Remote(master.into()));
    let node = BlockManager::start(config)?;
    (0..NODES).try_for_each(|reducer| {
        node.put(&BlockId::shuffle(0, number, reducer), filled(EXCHANGED), MEMORY).map(drop)
    })?;
    println!("listening on {}", node.id());
    for _ in std::io::stdin().lines() {
        let ids: Vec<_> = (0..NODES).map(|map| BlockId::shuffle(0, map, number)).collect();
        let blocks = node
            .locations(&ids)?
            .into_iter()
            .zip(ids)
            .map(|(holders, id)| (holders[0].node, id, EXCHANGED as u64));
        node.fetch(blocks, FetchConfig::default())
            .try_for_each(|(_, bytes)| expect(Some(bytes?), EXCHANGED))?;
        println!();
    }
    Ok(())
}
