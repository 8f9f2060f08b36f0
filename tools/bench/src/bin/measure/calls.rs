//! Remote calls through each interface, at many sizes, and on a busy or idle machine.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use blockwire::{
    BlockClient, BlockManager, Config, ConnectionManagerId, NetConfig, Secret, StorageLevel,
};

use crate::rig::*;

const BLOCKS: usize = 1000;

pub fn interfaces() -> Result<()> {
    let rig = Rig::new(&[])?;
    rig.load(BLOCKS, KIB, MEMORY)?;
    for depth in [1, 64] {
        let [promises, futures, callbacks] = side_by_side([
            &|| rig.get_rate(BLOCKS, KIB, depth),
            &|| futures(&rig, depth),
            &|| callbacks(&rig, depth),
        ])?;
        println!(
            "get 1 KiB, depth {depth}: {promises:.0}/s waiting, {futures:.0}/s under tokio, {callbacks:.0}/s with callbacks"
        );
    }
    let blocking = |_| {
        numbers_for(SECOND, 0)
            .map(|n| expect(rig.client.get(rig.node, &name(n % BLOCKS))?, KIB).map(|()| 1.0))
            .sum()
    };
    println!("get 1 KiB, 8 blocking threads: {:.0}/s", on_threads(8, blocking)?);
    println!(
        "get 1 KiB, 8 threads at depth 8: {:.0}/s",
        on_threads(8, |_| rig.get_rate(BLOCKS, KIB, 8))?
    );

    let mut config = NetConfig::default();
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, "s3cret")?;
    config.secret = Some(Secret::from_file(&file)?);
    let guarded = Rig::with(&["--secret-file", &file.path().to_string_lossy()], config)?;
    guarded.load(BLOCKS, KIB, MEMORY)?;
    let [open, secret] =
        side_by_side([&|| rig.get_rate(BLOCKS, KIB, 64), &|| guarded.get_rate(BLOCKS, KIB, 64)])?;
    println!("get 1 KiB, depth 64: {open:.0}/s without a secret, {secret:.0}/s with one");

    let peers: Vec<_> =
        (0..100).map(|_| BlockManager::start(Config::default())).collect::<Result<_, _>>()?;
    peers.iter().try_for_each(|peer| peer.put(&name(0), filled(KIB), MEMORY).map(drop))?;
    for depth in [100, 1600] {
        let spread = rate(
            depth,
            |n| rig.client.get_async(peers[n % 100].id(), &name(0)),
            |got| expect(got, KIB),
        )?;
        println!("get 1 KiB from 100 peers, depth {depth}: {spread:.0}/s");
    }
    Ok(())
}

fn on_threads(count: usize, work: impl Fn(usize) -> Result<f64> + Sync) -> Result<f64> {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|number| scope.spawn(move || work(number))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a panic aborts")).sum()
    })
}

fn futures(rig: &Rig, depth: usize) -> Result<f64> {
    let task = |client: BlockClient, node| async move {
        let mut done = 0.0;
        for number in numbers_for(SECOND, 0) {
            expect(client.get_async(node, &name(number % BLOCKS)).await?, KIB)
                .map(|()| done += 1.0)?;
        }
        anyhow::Ok(done)
    };
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        let tasks: tokio::task::JoinSet<_> =
            (0..depth).map(|_| task(rig.client.clone(), rig.node)).collect();
        tasks.join_all().await.into_iter().sum()
    })
}

fn callbacks(rig: &Rig, depth: usize) -> Result<f64> {
    fn chain(
        client: BlockClient,
        node: ConnectionManagerId,
        done: usize,
        end: Instant,
        total: mpsc::Sender<Result<f64>>,
    ) {
        client.get_async(node, &name(done % BLOCKS)).on_complete(move |got| {
            match got.map_err(Into::into).and_then(|got| expect(got, KIB)) {
                Ok(()) if Instant::now() < end => chain(client, node, done + 1, end, total),
                last => drop(total.send(last.map(|()| done as f64))),
            }
        });
    }
    let (total, totals) = mpsc::channel();
    let end = Instant::now() + SECOND;
    (0..depth).for_each(|_| chain(rig.client.clone(), rig.node, 0, end, total.clone()));
    totals.iter().take(depth).sum()
}

pub fn sizes() -> Result<()> {
    println!("| Size | Depth | get | put | getdisk | put to disk |\n|---|---|---|---|---|---|");
    for size in [0, 100, 5000, 20_000, 300_000, 3_000_000, 17_000_000, 1 << 30] {
        let count = (256 * MIB / size.max(1)).clamp(1, 2000);
        let depth = (64 * MIB / size.max(1)).clamp(1, 16);
        let memory = (256 * MIB).max(size * 2 + MIB).to_string();
        let gets = |level| {
            let rig = Rig::new(&[])?;
            rig.load(count, size, level).and_then(|()| rig.get_rate(count, size, depth))
        };
        let puts = |level| {
            let rig = Rig::new(&["--memory", &memory])?;
            let bytes = filled(size);
            rate(
                depth,
                |n| rig.client.put_async(rig.node, &name(n), bytes.clone(), level),
                |_| Ok(()),
            )
        };
        let rates = [
            gets(MEMORY)?,
            puts(MEMORY)?,
            gets(StorageLevel::DISK_ONLY)?,
            puts(StorageLevel::DISK_ONLY)?,
        ];
        let show = |rate: f64| {
            if size < 100_000 {
                format!("{:.0} k/s", rate / 1e3)
            } else {
                format!("{:.2} GB/s", rate * size as f64 / 1e9)
            }
        };
        println!("| {size} | {depth} | {} |", rates.map(show).join(" | "));
    }
    Ok(())
}

pub fn busy_and_idle() -> Result<()> {
    polling(0)?;
    polling(thread::available_parallelism()?.get())?;
    idle()
}

fn polling(busy_threads: usize) -> Result<()> {
    let mut config = NetConfig::default();
    config.spin = Duration::ZERO;
    let sleeping = || Rig::with(&["--spin", "0s"], config.clone());
    // On busy cores, the scheduler's placement changes a run severalfold. The second rig that
    // does not poll shows how much of a difference is chance.
    let rigs = [Rig::new(&[])?, sleeping()?, sleeping()?];
    rigs.iter().try_for_each(|rig| rig.load(BLOCKS, KIB, MEMORY))?;
    let rounds = if busy_threads == 0 { 3 } else { 30 };
    let compare = |depth| {
        let mut means = [0.0; 3];
        for _ in 0..rounds {
            for (mean, rig) in means.iter_mut().zip(&rigs) {
                *mean += rig.get_rate(BLOCKS, KIB, depth)? / f64::from(rounds);
            }
        }
        let [on, off, control] = means;
        println!(
            "get 1 KiB, depth {depth}, {busy_threads} busy threads: {on:.0}/s polling, {off:.0}/s and {control:.0}/s not"
        );
        Ok(())
    };
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..busy_threads {
            scope.spawn(|| {
                while !stop.load(Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let compared = [1, 64].into_iter().try_for_each(compare);
        stop.store(true, Relaxed);
        compared
    })
}

fn idle() -> Result<()> {
    let rig = Rig::new(&[])?;
    rig.load(4, 32 * MIB, StorageLevel::DISK_ONLY).and_then(|()| rig.get_rate(4, 32 * MIB, 4))?;
    let usage = rig.server.usage();
    let pooled = || rig.connections.stats().pooled_bytes / MIB;
    let before = pooled();
    thread::sleep(3 * SECOND);
    let cpu = usage.cpu_seconds()?;
    thread::sleep(5 * SECOND);
    let used = usage.cpu_seconds()? - cpu;
    let resident = usage.resident_mib()?;
    println!(
        "idle for 5 s: the node uses {used:.2} s of CPU and {resident:.0} MiB; the client's pool went from {before} to {} MiB",
        pooled()
    );
    Ok(())
}
