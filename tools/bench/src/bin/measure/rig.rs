//! Nodes, clients and loops that the topics share.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use blockwire::{
    BlockClient, BlockId, Bytes, ConnectionManager, ConnectionManagerId, Error, NetConfig, Promise,
    StorageLevel,
};
use blockwire_bench::process::{Process, blockwire};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const MEMORY: StorageLevel = StorageLevel::MEMORY_ONLY_SER;
pub const SECOND: Duration = Duration::from_secs(1);

/// A `blockwire serve` and a client of it.
pub struct Rig {
    pub client: BlockClient,
    pub node: ConnectionManagerId,
    pub connections: ConnectionManager,
    pub server: Process,
}

impl Rig {
    pub fn new(options: &[&str]) -> Result<Self> {
        Self::with(options, NetConfig::default())
    }

    pub fn with(options: &[&str], config: NetConfig) -> Result<Self> {
        let (server, address) = Process::listening(
            blockwire(&["serve", "--listen", "127.0.0.1:0"]).args(options).env("RUST_LOG", "error"),
        )?;
        let connections = ConnectionManager::start(config)?;
        Ok(Self {
            client: BlockClient::new(connections.sender()),
            node: address.into(),
            connections,
            server,
        })
    }

    /// Puts `count` blocks of `size` bytes under the first names.
    pub fn load(&self, count: usize, size: usize, level: StorageLevel) -> Result<()> {
        let bytes = filled(size);
        pipeline(
            0..count,
            8,
            |n| self.client.put_async(self.node, &name(n), bytes.clone(), level),
            |_, _| Ok(()),
        )
    }

    /// Gets per second over those blocks.
    pub fn get_rate(&self, count: usize, size: usize, depth: usize) -> Result<f64> {
        rate(depth, |n| self.client.get_async(self.node, &name(n % count)), |got| expect(got, size))
    }
}

pub fn name(number: usize) -> BlockId {
    BlockId::task_result(number as u64)
}

pub fn filled(size: usize) -> Bytes {
    vec![7; size].into()
}

pub fn expect(got: Option<Bytes>, size: usize) -> Result<()> {
    let got = got.context("a block is missing")?;
    ensure!(got.len() == size && got.last().is_none_or(|&byte| byte == 7), "a block is wrong");
    Ok(())
}

/// Keeps `depth` promises open, and waits for the oldest.
pub fn pipeline<T>(
    numbers: impl IntoIterator<Item = usize>,
    depth: usize,
    issue: impl Fn(usize) -> Promise<T, Error>,
    mut check: impl FnMut(usize, T) -> Result<()>,
) -> Result<()> {
    let mut numbers = numbers.into_iter().fuse();
    let mut open = VecDeque::new();
    loop {
        open.extend(
            numbers.by_ref().take(depth - open.len()).map(|number| (number, issue(number))),
        );
        let Some((number, promise)) = open.pop_front() else { return Ok(()) };
        check(number, promise.wait()?)?;
    }
}

/// The numbers from `first` on, for as long as `time` lasts.
pub fn numbers_for(time: Duration, first: usize) -> impl Iterator<Item = usize> {
    let end = Instant::now() + time;
    (first..).take_while(move |_| Instant::now() < end)
}

/// Operations per second over a second, after half a second of warm-up. No number is used twice.
pub fn rate<T>(
    depth: usize,
    issue: impl Fn(usize) -> Promise<T, Error>,
    check: impl Fn(T) -> Result<()>,
) -> Result<f64> {
    let mut done = 0;
    let mut run = |time| {
        let first = done;
        let ((), seconds) = timed(|| {
            pipeline(numbers_for(time, first), depth, &issue, |_, result| {
                check(result).map(|()| done += 1)
            })
        })?;
        Ok((done - first) as f64 / seconds)
    };
    run(SECOND / 2).and_then(|_| run(SECOND))
}

pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let began = Instant::now();
    Ok((work()?, began.elapsed().as_secs_f64()))
}

pub fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    timed(work).map(|((), seconds)| seconds)
}

/// The medians of three alternating runs of each.
pub fn side_by_side<const N: usize>(runs: [&dyn Fn() -> Result<f64>; N]) -> Result<[f64; N]> {
    let figures = (0..3).flat_map(|_| runs).map(|run| run()).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|which| {
        blockwire_bench::median(figures.iter().copied().skip(which).step_by(N))
    }))
}
