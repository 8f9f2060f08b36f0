//! `blockwire ls`

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};
use blockwire::master::BlockManagerMaster;
use blockwire::{BlockId, BlockSelector, BlockStatus, ConnectionManagerId};
use serde_json::json;

use crate::options::{Dial, Target};

/// List the blocks of a node or of a cluster, by name
#[derive(clap::Args, Debug)]
#[command(after_help = "Example:\n  blockwire ls --master 127.0.0.1:7338 rdd_1_")]
pub struct Args {
    /// Only the names that start with this
    #[arg(default_value = "", hide_default_value = true)]
    prefix: String,

    #[command(flatten)]
    target: Target,

    /// Print a JSON object for each block, one to a line
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    dial: Dial,
}

type Copies = Vec<(ConnectionManagerId, BlockStatus)>;

pub fn run(Args { prefix, target, json, dial }: Args) -> Result<ExitCode> {
    let (connections, node, master) = target.connect(&dial)?;
    let client = dial.surveying(&connections);
    let nodes = master
        .map_or(Ok(vec![node]), |master| master.holders(&BlockSelector::Prefix(prefix.clone())))?;
    let (mut blocks, mut failures) = (BTreeMap::<BlockId, Copies>::new(), Vec::new());
    let mut pages =
        Vec::from_iter(nodes.into_iter().map(|node| (node, client.list_async(node, &prefix, 0))));
    while !pages.is_empty() {
        for (node, page) in std::mem::take(&mut pages) {
            let page =
                page.wait().map_err(|cause| failures.push(cause.to_string())).unwrap_or_default();
            pages.extend(page.next.map(|next| (node, client.list_async(node, &prefix, next))));
            for (id, status) in page.blocks {
                blocks.entry(id).or_insert_with(|| Vec::with_capacity(1)).push((node, status));
            }
        }
    }
    let mut out = BufWriter::new(io::stdout().lock());
    for (id, mut copies) in blocks {
        copies.sort_by_key(|(node, _)| *node);
        if json { write_json(&mut out, &id, &copies) } else { write_line(&mut out, &id, &copies) }?;
    }
    out.flush()?;
    if !failures.is_empty() {
        bail!("the list is not complete: {}", failures.join("; "));
    }
    Ok(ExitCode::SUCCESS)
}

fn tiers_of(status: BlockStatus) -> Vec<&'static str> {
    let tiers = [("memory", status.memory), ("off-heap", status.off_heap), ("disk", status.disk)];
    tiers.into_iter().filter_map(|(name, size)| size.and(Some(name))).collect()
}

fn write_line(out: &mut impl Write, id: &BlockId, copies: &Copies) -> io::Result<()> {
    let holders = Vec::from_iter(
        copies.iter().map(|&(node, status)| format!("{node}={}", tiers_of(status).join("+"))),
    );
    writeln!(out, "{id}\t{}\t{}", copies[0].1.size(), holders.join(" "))
}

fn write_json(out: &mut impl Write, id: &BlockId, copies: &Copies) -> io::Result<()> {
    let holders = Vec::from_iter(
        copies.iter().map(|&(node, status)| json!({ "node": node, "tiers": tiers_of(status) })),
    );
    writeln!(out, "{}", json!({ "name": id, "size": copies[0].1.size(), "holders": holders }))
}
