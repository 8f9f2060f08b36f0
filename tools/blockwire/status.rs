//! `blockwire status`

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use blockwire::master::{BlockManagerMaster, MasterStats, stats_of};
use blockwire::{ConnectionManagerId, Error, Membership, NodeStatus, TierStats};
use indicatif::HumanBytes;
use serde_json::json;

use crate::options::{Dial, Target};

const HEADINGS: [&str; 13] = [
    "NODE",
    "STATE",
    "MEMORY",
    "BUDGET",
    "OFF-HEAP",
    "DISK",
    "MEMORY-FULL",
    "DISK-FULL",
    "HITS",
    "MISSES",
    "EVICTIONS",
    "RECEIVED",
    "SENT",
];

/// Show the blocks and traffic of a node, or of every node in a cluster
#[derive(clap::Args, Debug)]
#[command(after_help = "Example:\n  blockwire status --master 127.0.0.1:7338 --json")]
pub struct Args {
    #[command(flatten)]
    target: Target,

    /// Print every counter as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    dial: Dial,
}

type Answer = (ConnectionManagerId, Result<NodeStatus, Error>);

pub fn run(Args { target, json, dial }: Args) -> Result<ExitCode> {
    let (connections, node, master) = target.connect(&dial)?;
    let client = dial.surveying(&connections);
    let census = master.as_ref().map(|master| stats_of(master)).transpose()?.flatten();
    let answers: Vec<Answer> = match master {
        Some(master) => {
            let asked: Vec<_> =
                master.nodes()?.into_iter().map(|node| (node, client.status_async(node))).collect();
            asked.into_iter().map(|(node, status)| (node, status.wait())).collect()
        }
        None => vec![(node, Ok(client.status_async(node).wait()?))],
    };
    let out = &mut io::stdout().lock();
    if json {
        write_json(out, &answers, census)?;
    } else {
        write_table(out, &answers)?;
        census.map(|census| write_census(out, census)).transpose()?;
    }
    // A node that has just died stays listed until it times out. That is status, not a failure.
    answers
        .iter()
        .filter_map(|(_, status)| status.as_ref().err())
        .for_each(|error| log::warn!("{error}"));
    Ok(ExitCode::SUCCESS)
}

fn write_census(
    out: &mut impl Write,
    MasterStats { copies, blocks_lacking_copies, is_complete, .. }: MasterStats,
) -> io::Result<()> {
    let doubt = if is_complete { "" } else { ". It has not heard from all its nodes yet" };
    writeln!(
        out,
        "\nCopies that the master lists: {copies}. Blocks that lack copies: {blocks_lacking_copies}{doubt}"
    )
}

fn write_json(
    out: &mut impl Write,
    answers: &[Answer],
    census: Option<MasterStats>,
) -> io::Result<()> {
    let describe = |(id, status): &Answer| match status {
        Ok(status) => {
            json!({ "id": id, "store": status.store, "traffic": status.traffic, "activity": status.activity, "membership": status.membership })
        }
        Err(error) => json!({ "id": id, "error": error.to_string() }),
    };
    writeln!(
        out,
        "{:#}",
        json!({ "master": census, "nodes": answers.iter().map(describe).collect::<Vec<_>>() })
    )
}

fn write_table(out: &mut impl Write, answers: &[Answer]) -> io::Result<()> {
    let rows: Vec<_> =
        [HEADINGS.map(str::to_owned).to_vec()].into_iter().chain(answers.iter().map(row)).collect();
    let width = |column| {
        rows.iter()
            .filter_map(|row: &Vec<String>| row.get(column))
            .map(String::len)
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<_> = (0..HEADINGS.len()).map(width).collect();
    rows.iter().try_for_each(|row| {
        let cells: Vec<_> =
            row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")).collect();
        writeln!(out, "{}", cells.join("  ").trim_end())
    })
}

fn row((id, status): &Answer) -> Vec<String> {
    let Ok(NodeStatus { store, traffic, membership, .. }) = status else {
        return vec![id.to_string(), "unreachable".to_owned()];
    };
    let bytes = |count| HumanBytes(count).to_string();
    let tier = |tier: TierStats| match tier.blocks {
        0 => "-".to_owned(),
        1 => format!("1 block, {}", bytes(tier.bytes)),
        blocks => format!("{blocks} blocks, {}", bytes(tier.bytes)),
    };
    let state = match membership {
        Some(Membership::Alone) => "no master",
        Some(Membership::Unregistered) => "unregistered",
        Some(Membership::Registered) => "registered",
        Some(Membership::Leaving) => "leaving",
        _ => "-",
    };
    let fullness = |used: u64, all: u64| {
        (u128::from(used) * 100)
            .checked_div(all.into())
            .map_or("-".to_owned(), |share| format!("{share}%"))
    };
    let disk_room =
        store.disk_used.saturating_add(store.disk_free).min(store.disk_quota.unwrap_or(u64::MAX));
    let tiers = [
        id.to_string(),
        state.to_owned(),
        tier(store.memory),
        bytes(store.memory_budget),
        tier(store.off_heap),
        tier(store.disk),
        fullness(store.memory_used, store.memory_budget),
        fullness(store.disk_used, disk_room),
    ];
    let counts = [store.hits, store.misses, store.evictions].map(|count| count.to_string());
    tiers
        .into_iter()
        .chain(counts)
        .chain([traffic.bytes_received, traffic.bytes_sent].map(bytes))
        .collect()
}
