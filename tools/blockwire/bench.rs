//! `blockwire bench`

use std::collections::VecDeque;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use blockwire::{
    BlockClient, BlockId, BlockSelector, Bytes, ConnectionManagerId, Error, Promise, StorageLevel,
};
use clap::ValueEnum;
use hdrhistogram::Histogram;
use serde_json::json;

use crate::options::{DEFAULT_NODE, Dial, WrongCall};
use crate::size::parse_size;

const WORKING_SET_BYTES: u64 = 256 << 20;
const WORKING_SET_BLOCKS: u64 = 4096;
/// How much of each end of a block is compared while the clock runs. The warm-up compares all of it.
const CHECKED_ENDS: usize = 8;

/// Measure a running node
#[derive(clap::Args, Debug)]
#[command(after_help = "Example:\n  blockwire bench --op get --size 1k --depth 64 --seconds 3")]
pub struct Args {
    /// The node, as HOST:PORT. The run's blocks can evict its own, and are removed afterwards
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_NODE)]
    node: ConnectionManagerId,

    /// What to time
    #[arg(long, value_enum, default_value_t = Op::Get)]
    op: Op,

    /// The size of each block
    #[arg(long, default_value = "1k", value_parser = parse_size)]
    size: u64,

    /// How many requests to keep in flight
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..))]
    depth: u16,

    /// How long to measure, after a warm-up
    #[arg(long, value_name = "S", default_value = "3", value_parser = parse_seconds)]
    seconds: Duration,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    dial: Dial,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Op {
    /// Get blocks that are in memory
    Get,
    /// Put blocks to memory, each under a new name
    Put,
    /// Get blocks that are on disk
    Getdisk,
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .filter(|seconds| !seconds.is_zero())
        .ok_or("use a number of seconds above 0, such as 3 or 0.5")
}

pub fn run(args: Args) -> Result<ExitCode> {
    ensure!(
        args.size <= blockwire::wire::MAX_MESSAGE_SIZE as u64,
        WrongCall("--size must be under 2g".to_owned())
    );
    let connections = args.dial.start(args.node)?;
    let client = BlockClient::new(connections.sender());
    // Spark cannot say what its budget is.
    let budget = match client.status(args.node).wait() {
        Err(Error::NotANode { .. }) => u64::MAX,
        status => status?.store.memory_budget,
    };
    let run = Run::new(&args, client, budget);
    let measured = if args.op == Op::Put { run.time_puts() } else { run.time_gets() };
    let _ = run.client.remove(args.node, BlockSelector::Broadcast(run.tag)).wait();
    measured?.write(&args, &mut io::stdout().lock())?;
    Ok(ExitCode::SUCCESS)
}

struct Run<'a> {
    args: &'a Args,
    client: BlockClient,
    /// The run's blocks are the pieces of one broadcast that no engine would number so high.
    tag: u64,
    blocks: Vec<(BlockId, Bytes)>,
}

struct Measurement {
    elapsed: Duration,
    nanoseconds: Histogram<u64>,
}

impl<'a> Run<'a> {
    fn new(args: &'a Args, client: BlockClient, memory_budget: u64) -> Self {
        let room = if args.op == Op::Get {
            WORKING_SET_BYTES.min(memory_budget / 4 * 3)
        } else {
            WORKING_SET_BYTES
        };
        let count = (room / args.size.max(1024)).clamp(1, WORKING_SET_BLOCKS);
        let tag = fastrand::u64(1 << 40..1 << 41);
        let block = |number| {
            let mut bytes = vec![0; args.size as usize];
            fastrand::fill(&mut bytes);
            (BlockId::broadcast_piece(tag, number as u32), bytes.into())
        };
        Self { args, client, tag, blocks: (0..count).map(block).collect() }
    }

    fn block(&self, number: usize) -> &(BlockId, Bytes) {
        &self.blocks[number % self.blocks.len()]
    }

    fn time_gets(&self) -> Result<Measurement> {
        let node = self.args.node;
        let level = if self.args.op == Op::Get {
            StorageLevel::MEMORY_ONLY_SER
        } else {
            StorageLevel::DISK_ONLY
        };
        for (id, bytes) in &self.blocks {
            self.client.put(node, id, bytes.clone(), level)?;
        }
        let get = |number| self.client.get_async(node, &self.block(number).0);
        self.time(get, |number, got, is_warming_up| check(self.block(number), got, is_warming_up))
    }

    fn time_puts(&self) -> Result<Measurement> {
        let (node, mut last) = (self.args.node, 0);
        let named = |number| {
            (BlockId::broadcast_piece(self.tag, number as u32), self.block(number).1.clone())
        };
        let put =
            |(id, bytes)| self.client.put_async(node, &id, bytes, StorageLevel::MEMORY_ONLY_SER);
        let measurement = self.time(
            |number| put(named(number)),
            |number, receipt, _| {
                last = number;
                ensure!(!receipt.other_bytes_held, "the node holds other bytes under a new name");
                Ok(())
            },
        )?;
        // The puts in flight beside the last one may have evicted it, so one more is read back.
        let extra = named(last + 1);
        put(extra.clone()).wait()?;
        check(&extra, self.client.get(node, &extra.0)?, true)?;
        Ok(measurement)
    }

    /// A closed loop: one thread keeps `depth` promises open, and waits for the oldest.
    /// The warm-up is two passes over the working set, and at least a third of the measured time.
    fn time<T>(
        &self,
        issue: impl Fn(usize) -> Promise<T, Error>,
        mut check: impl FnMut(usize, T, bool) -> Result<()>,
    ) -> Result<Measurement> {
        let (began, depth, seconds) =
            (Instant::now(), usize::from(self.args.depth), self.args.seconds);
        let mut open: VecDeque<_> =
            (0..depth).map(|number| (number, began, issue(number))).collect();
        let mut measurement =
            Measurement { elapsed: Duration::ZERO, nanoseconds: Histogram::new(3)? };
        let mut started = None;
        while let Some((number, issued, promise)) = open.pop_front() {
            check(number, promise.wait()?, number < self.blocks.len())?;
            let now = Instant::now();
            if measurement.elapsed >= seconds {
                continue;
            }
            if let Some(started) = started {
                measurement.nanoseconds.record((now - issued).as_nanos() as u64)?;
                measurement.elapsed = now - started;
            } else if number >= 2 * self.blocks.len()
                && now - began >= (seconds / 3).min(Duration::from_secs(1))
            {
                started = Some(now);
            }
            open.push_back((number + depth, now, issue(number + depth)));
        }
        Ok(measurement)
    }
}

fn check((id, wanted): &(BlockId, Bytes), got: Option<Bytes>, every_byte: bool) -> Result<()> {
    let got = got.with_context(|| {
        format!("the node lost block {id}: is its memory large enough for --size?")
    })?;
    let ends = CHECKED_ENDS.min(wanted.len());
    let has_right_ends = got.len() == wanted.len()
        && got.starts_with(&wanted[..ends])
        && got.ends_with(&wanted[wanted.len() - ends..]);
    ensure!(
        has_right_ends && (!every_byte || got == wanted),
        "the node returned wrong bytes for block {id}"
    );
    Ok(())
}

impl Measurement {
    fn write(&self, args: &Args, out: &mut impl Write) -> io::Result<()> {
        let (ops, seconds) = (self.nanoseconds.len(), self.elapsed.as_secs_f64());
        let ops_per_s = ops as f64 / seconds;
        let mb_per_s = ops_per_s * args.size as f64 / 1e6;
        let [p50, p90, p99, max] =
            [0.5, 0.9, 0.99, 1.0].map(|q| self.nanoseconds.value_at_quantile(q) as f64 / 1e3);
        if args.json {
            let result = json!({
                "op": args.op, "size": args.size, "depth": args.depth, "seconds": seconds, "ops": ops,
                "ops_per_s": ops_per_s, "mb_per_s": mb_per_s, "p50_us": p50, "p90_us": p90, "p99_us": p99, "max_us": max,
            });
            return writeln!(out, "{result}");
        }
        writeln!(out, "ops_per_s   {ops_per_s:.1}\nthroughput  {mb_per_s:.1} MB/s")?;
        writeln!(
            out,
            "latency     p50 {p50:.1} us, p90 {p90:.1} us, p99 {p99:.1} us, max {max:.1} us"
        )
    }
}
