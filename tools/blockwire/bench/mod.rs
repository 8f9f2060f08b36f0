//! `blockwire bench`

mod pace;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use blockwire::{
    Address, BlockClient, BlockId, BlockSelector, Bytes, ConnectionManagerId, Error, StorageLevel,
};
use clap::ValueEnum;
use serde_json::json;

use self::pace::{Measurement, Pace};
use crate::options::{DEFAULT_NODE, Dial, WrongCall};
use crate::size::parse_size;

const WORKING_SET_BYTES: u64 = 256 << 20;
const WORKING_SET_BLOCKS: u64 = 4096;
/// How much of each end of a block is compared while the clock runs. All of it is compared before.
const CHECKED_ENDS: usize = 8;

/// Measure a running node
#[derive(clap::Args, Debug)]
#[command(after_help = "Example:\n  blockwire bench --op get --size 1k --depth 64 --seconds 3")]
pub struct Args {
    /// The node, as HOST:PORT. The run's blocks can evict its own, and are removed afterwards
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_NODE)]
    node: Address,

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

    /// Wait for the promises on another thread, instead of sending from their callbacks
    #[arg(long)]
    wait: bool,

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
    let (connections, node) = args.dial.start(&args.node)?;
    let client = BlockClient::new(connections.sender());
    // Spark cannot say what its budget is.
    let budget = match client.status_async(node).wait() {
        Err(Error::NotANode { .. }) => u64::MAX,
        status => status?.store.memory_budget,
    };
    let run = Run::new(args, client, node, budget);
    let args = &run.args;
    let measured = if args.op == Op::Put { run.time_puts() } else { run.time_gets() };
    let _ = run.client.remove_async(node, BlockSelector::Broadcast(run.tag)).wait();
    measured?.write(args, &mut io::stdout().lock())?;
    Ok(ExitCode::SUCCESS)
}

struct Run {
    args: Args,
    client: BlockClient,
    node: ConnectionManagerId,
    /// The run's blocks are the pieces of one broadcast that no engine would number so high.
    tag: u64,
    blocks: Vec<(BlockId, Bytes)>,
}

impl Run {
    fn new(
        args: Args,
        client: BlockClient,
        node: ConnectionManagerId,
        memory_budget: u64,
    ) -> Arc<Self> {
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
        let blocks = (0..count).map(block).collect();
        Arc::new(Self { args, client, node, tag, blocks })
    }

    fn block(&self, number: usize) -> &(BlockId, Bytes) {
        &self.blocks[number % self.blocks.len()]
    }

    fn pace(&self) -> Pace {
        let Args { depth, seconds, wait, .. } = self.args;
        Pace { depth: depth.into(), warm_up_requests: 2 * self.blocks.len(), seconds, waits: wait }
    }

    fn time_gets(self: &Arc<Self>) -> Result<Measurement> {
        let level = if self.args.op == Op::Get {
            StorageLevel::MEMORY_ONLY_SER
        } else {
            StorageLevel::DISK_ONLY
        };
        for block in &self.blocks {
            self.put_and_read_back(block, level)?;
        }
        let (issuer, checker) = (Arc::clone(self), Arc::clone(self));
        self.pace().time(
            move |number| issuer.client.get_async(issuer.node, &issuer.block(number).0),
            move |number, got| check(checker.block(number), got, false),
        )
    }

    fn time_puts(self: &Arc<Self>) -> Result<Measurement> {
        let run = Arc::clone(self);
        let level = StorageLevel::MEMORY_ONLY_SER;
        let put = move |number: usize| {
            let id = BlockId::broadcast_piece(run.tag, (run.blocks.len() + number) as u32);
            run.client.put_async(run.node, &id, run.block(number).1.clone(), level)
        };
        let measurement = self.pace().time(put, |_, receipt| {
            ensure!(!receipt.other_bytes_held, "the node holds other bytes under a new name");
            Ok(())
        })?;
        self.put_and_read_back(self.block(0), level).map(|()| measurement)
    }

    fn put_and_read_back(
        &self,
        block @ (id, bytes): &(BlockId, Bytes),
        level: StorageLevel,
    ) -> Result<()> {
        self.client.put(self.node, id, bytes.clone(), level)?;
        check(block, self.client.get(self.node, id)?, true)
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
        let ops = self.nanoseconds.len();
        let seconds = self.elapsed.as_secs_f64();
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
