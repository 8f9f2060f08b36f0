//! blockwire beside the other transports, as medians of alternating runs.

mod contender;
mod report;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::contender::{Contender, Sample};

/// Times each workload on each contender, round after round, and prints Markdown tables.
#[derive(Parser)]
struct Args {
    /// Only the workloads whose names contain this, such as "get 1 KiB"
    #[arg(long, default_value = "")]
    only: String,

    /// Time the sizes between those of the main table instead
    #[arg(long)]
    between: bool,

    /// Who takes part [default: all but those that show what checksums and TLS cost]
    #[arg(long, value_enum, value_delimiter = ',')]
    contenders: Vec<Contender>,

    /// How many runs each median is of
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,

    /// The measured time of each run
    #[arg(long, default_value_t = 3.0)]
    seconds: f64,

    /// Also draw the ratios, as SVG
    #[arg(long)]
    chart: Option<PathBuf>,
}

#[derive(Clone, Copy)]
pub struct Workload {
    op: &'static str,
    size: usize,
    depth: usize,
    /// The ratio to the better of Netty and gRPC that blockwire must reach.
    target: f64,
}

const WORKLOADS: [Workload; 11] = [
    Workload { op: "get", size: 1 << 10, depth: 1, target: 2.5 },
    Workload { op: "get", size: 1 << 10, depth: 64, target: 5.0 },
    Workload { op: "put", size: 1 << 10, depth: 64, target: 4.0 },
    Workload { op: "get", size: 64 << 10, depth: 16, target: 1.3 },
    Workload { op: "get", size: 1 << 20, depth: 8, target: 1.0 },
    Workload { op: "get", size: 64 << 20, depth: 2, target: 1.1 },
    Workload { op: "put", size: 1 << 20, depth: 8, target: 1.1 },
    Workload { op: "getdisk", size: 4 << 10, depth: 16, target: 2.0 },
    Workload { op: "getdisk", size: 64 << 10, depth: 16, target: 1.25 },
    Workload { op: "getdisk", size: 1 << 20, depth: 8, target: 1.25 },
    Workload { op: "mixed", size: 64 << 20, depth: 2, target: 5.0 },
];

fn workloads_between() -> Vec<Workload> {
    let floors = [(3 << 10, 2.0), (24 << 10, 1.5), (300 << 10, 1.0), (5 << 20, 1.0)];
    let of_op = |op| floors.map(|(size, target)| Workload { op, size, depth: 16, target });
    ["get", "put", "getdisk"].map(of_op).concat()
}

impl Workload {
    fn is_mixed(&self) -> bool {
        self.op == "mixed"
    }

    fn name(&self) -> String {
        let size = if self.size < 1 << 20 {
            format!("{} KiB", self.size >> 10)
        } else {
            format!("{} MiB", self.size >> 20)
        };
        if self.is_mixed() {
            format!("get 1 KiB beside {size} gets")
        } else {
            format!("{} {size}, depth {}", self.op, self.depth)
        }
    }
}

pub type Row = (Workload, BTreeMap<Contender, Vec<Sample>>);

fn main() -> Result<()> {
    let args = Args::parse();
    let contenders = if args.contenders.is_empty() {
        &Contender::value_variants()[..=Contender::SparkNio as usize]
    } else {
        &args.contenders
    };
    let workloads = if args.between { workloads_between() } else { WORKLOADS.into() };
    let chosen = workloads.into_iter().filter(|workload| workload.name().contains(&args.only));
    let mut rows: Vec<Row> = chosen.map(|workload| (workload, BTreeMap::new())).collect();
    for _ in 0..args.rounds {
        for (workload, samples) in &mut rows {
            for &contender in contenders.iter().filter(|contender| contender.can_run(workload)) {
                let sample = contender.run(workload, args.seconds)?;
                eprintln!("{}: {}: {sample:.1?}", workload.name(), contender.name());
                samples.entry(contender).or_default().push(sample);
            }
        }
    }
    report::print_tables(&rows, contenders);
    args.chart.map_or(Ok(()), |path| std::fs::write(path, report::chart(&rows)))?;
    Ok(())
}
