//! The stores with no network.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;
use std::sync::Arc;
use std::{fs, io, thread};

use anyhow::{Context, Result, ensure};
use blockwire::{
    BlockId, BlockManager, BlockSelector, BlockValue, Bytes, Offline, StorageLevel, StoreConfig,
};

use crate::rig::*;

struct CountingAllocator;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

// SAFETY: every call goes on to the system allocator unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.realloc(pointer, layout, size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

struct Value(Bytes);

impl BlockValue for Value {
    fn encode(&self) -> io::Result<Bytes> {
        Ok(self.0.clone())
    }

    fn decode(bytes: Bytes) -> io::Result<Self> {
        Ok(Self(bytes))
    }

    fn size_estimate(&self) -> usize {
        self.0.len()
    }
}

fn store(memory: usize, adjust: impl FnOnce(&mut StoreConfig)) -> Result<BlockManager<Offline>> {
    let mut config = StoreConfig::default();
    config.memory = Some(memory as u64);
    adjust(&mut config);
    Ok(BlockManager::offline(config)?)
}

fn cache(memory: usize) -> moka::sync::Cache<BlockId, Bytes> {
    moka::sync::Cache::builder()
        .weigher(|_, bytes: &Bytes| bytes.len() as u32 + 400)
        .max_capacity(memory as u64)
        .build()
}

fn nanoseconds_each(count: usize, work: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    Ok(seconds(|| (0..count).try_for_each(work))? * 1e9 / count as f64)
}

pub fn run() -> Result<()> {
    hits()?;
    eviction()?;
    [4 * KIB, 64 * KIB, MIB, 16 * MIB].into_iter().try_for_each(files)?;
    [(10, 100_000), (1000, 1000)]
        .into_iter()
        .try_for_each(|(reducers, records)| shuffle(reducers, records))
}

fn hits() -> Result<()> {
    const COUNT: usize = 10_000;
    let ours = store(256 * MIB, |_| {})?;
    let theirs = cache(256 * MIB);
    let ids = (0..2 * COUNT).map(name).collect::<Vec<_>>();
    for (id, typed) in ids.iter().zip(&ids[COUNT..]) {
        ours.put(id, filled(KIB), MEMORY)?;
        ours.put_value(typed, Arc::new(Value(filled(KIB))), StorageLevel::MEMORY_ONLY)?;
        theirs.insert(id.clone(), filled(KIB));
    }
    let pick = |n: usize| n * 7919 % COUNT;
    let bytes = |n| black_box(ours.get(&ids[pick(n)])?).map(drop).context("a miss");
    let value =
        |n| black_box(ours.get_value::<Value>(&ids[COUNT + pick(n)])?).map(drop).context("a miss");
    let moka = |n| black_box(theirs.get(&ids[pick(n)])).map(drop).context("a miss");

    let before = ALLOCATIONS.get();
    (0..COUNT).try_for_each(|n| bytes(n).and(value(n)))?;
    println!("allocations in {} memory hits: {}", 2 * COUNT, ALLOCATIONS.get() - before);
    for threads in [1, 8] {
        let time = |get: &(dyn Fn(usize) -> Result<()> + Sync)| {
            let work = |thread: usize| {
                (0..2_000_000 / threads)
                    .try_for_each(|n| get(n + thread * 1234))
                    .expect("every get hits")
            };
            let all = || {
                thread::scope(|scope| {
                    (0..threads).for_each(|thread| drop(scope.spawn(move || work(thread))))
                })
            };
            let began = std::time::Instant::now();
            all();
            Ok(began.elapsed().as_secs_f64() * 1e9 / 2e6)
        };
        let [bytes, value, moka] =
            side_by_side([&|| time(&bytes), &|| time(&value), &|| time(&moka)])?;
        println!(
            "memory hit, {threads} threads: {bytes:.0} ns for bytes, {value:.0} ns for a value, {moka:.0} ns in moka"
        );
    }
    Ok(())
}

fn eviction() -> Result<()> {
    let bytes = filled(KIB);
    let ours = || {
        store(64 * MIB, |_| {}).and_then(|store| {
            nanoseconds_each(500_000, |n| {
                Ok(store.put(&name(n), bytes.clone(), MEMORY).map(drop)?)
            })
        })
    };
    let theirs = || {
        Ok(cache(64 * MIB)).and_then(|cache| {
            nanoseconds_each(500_000, |n| {
                cache.insert(name(n), bytes.clone());
                Ok(())
            })
        })
    };
    let [ours, moka] = side_by_side([&ours, &theirs])?;
    println!("memory put that evicts: {ours:.0} ns, {moka:.0} ns in moka");

    // The oldest million blocks are all of the incoming RDD, and each put has to pass them.
    let store = store(1_010_000 * 420, |_| {})?;
    let put = |rdd, n: usize| {
        Ok(store.put(&BlockId::rdd(rdd, 1_000_000 + n as u32), "", MEMORY).map(drop)?)
    };
    (0..1_000_000).try_for_each(|n| put(1, n))?;
    (0..)
        .take_while(|_| {
            store.stats().evictions == 0
                && store.stats().memory_used + 500 < store.stats().memory_budget
        })
        .try_for_each(|n| put(2, n))?;
    let each = nanoseconds_each(10_000, |n| put(1, 1_000_000 + n))?;
    println!(
        "put that skips a million blocks of its own RDD: {each:.0} ns, with {} evictions",
        store.stats().evictions
    );
    let each = nanoseconds_each(1000, |n| {
        store.put(&BlockId::broadcast(n as u64), "", MEMORY)?;
        ensure!(store.remove(BlockSelector::Broadcast(n as u64))? == 1, "the broadcast stayed");
        Ok(())
    })?;
    println!("put and removal of a broadcast among a million blocks: {each:.0} ns");
    Ok(())
}

/// The GB/s of each of `works` over `count` blocks. They take turns in short batches, because the
/// cost of a fresh page of the page cache changes severalfold from one second to the next.
fn in_turns<const N: usize>(
    count: usize,
    size: usize,
    works: [&dyn Fn(usize) -> Result<()>; N],
) -> Result<[f64; N]> {
    let (batch, mut spent) = (count.div_ceil(100), [0.0; N]);
    for (turn, first) in (0..count).step_by(batch).enumerate() {
        for which in (0..N).map(|place| (place + turn) % N) {
            spent[which] +=
                seconds(|| (first..count.min(first + batch)).try_for_each(works[which]))?;
        }
    }
    Ok(spent.map(|seconds| (count * size) as f64 / seconds / 1e9))
}

fn files(size: usize) -> Result<()> {
    let (count, bytes) = ((512 * MIB / size).min(20_000), filled(size));
    let run = || {
        let spilling = store(size * 4, |_| {})?;
        let disk = store(0, |_| {})?;
        let directory = tempfile::tempdir()?;
        let path = |n: usize| directory.path().join(n.to_string());
        let spill = |n| {
            Ok(spilling
                .put(&name(n), bytes.clone(), StorageLevel::MEMORY_AND_DISK_SER)
                .map(drop)?)
        };
        let put = |n| Ok(disk.put(&name(n), bytes.clone(), StorageLevel::DISK_ONLY).map(drop)?);
        let write = |n| Ok(fs::write(path(n), &bytes)?);
        let get = |n| expect(disk.get(&name(n))?, size);
        let read = |n| expect(Some(fs::read(path(n))?.into()), size);

        // With memory full, each put spills one block.
        (count..count + 4).try_for_each(spill)?;
        let [spill, put, write] = in_turns(count, size, [&spill, &put, &write])?;
        let [get, read] = in_turns(count, size, [&get, &read])?;
        Ok([100.0 * spill / write, spill, put, write, get, read])
    };
    let runs = (0..5).map(|_| run()).collect::<Result<Vec<_>>>()?;
    let [share, spill, put, write, get, read] =
        std::array::from_fn(|which| blockwire_bench::median(runs.iter().map(|run| run[which])));
    println!(
        "blocks of {} KiB, GB/s: spill {spill:.2} ({share:.0}% of plain writes), disk put {put:.2}, plain write {write:.2}, disk get {get:.2}, plain read {read:.2}",
        size / KIB,
    );
    Ok(())
}

fn shuffle(reducers: u32, records: usize) -> Result<()> {
    let write = |is_consolidated| {
        let store = store(0, |config| config.consolidate_shuffle_files = is_consolidated)?;
        let task = |map| {
            let mut writer = store.shuffle_writer(0, map as u32, reducers);
            (0..records * reducers as usize / 10)
                .try_for_each(|n| writer.write(n as u32 % reducers, &[7; 100]))?;
            Ok(writer.commit().map(drop)?)
        };
        Ok((records * reducers as usize * 10) as f64 / nanoseconds_each(20, task)?)
    };
    let [separate, consolidated] = side_by_side([&|| write(false), &|| write(true)])?;
    println!(
        "shuffle write of 100-byte records to {reducers} reducers: {separate:.2} GB/s in one file, {consolidated:.2} GB/s consolidated"
    );
    Ok(())
}
