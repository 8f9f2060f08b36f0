//! The scheduler. It keeps a status for each map task, and runs again those that a reducer finds lost.

use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use blockwire::master::MasterServer;
use blockwire::{LocalMaster, MapStatus, NetConfig};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::table::{self, Groups, MAPS, REDUCERS};
use crate::worker::{Outcome, Task};

const WORKERS: usize = 3;

pub async fn run() -> Result<()> {
    let master = MasterServer::start(
        Arc::new(LocalMaster::new(Duration::from_secs(3))),
        NetConfig::default(),
    )?;
    let (program, address) = (std::env::current_exe()?, master.id().to_string());
    let mut workers =
        (0..WORKERS).map(|_| Worker::spawn(&program, &address)).collect::<Result<Vec<_>>>()?;

    let mut outputs = run_maps(&mut workers, Vec::from_iter(1..MAPS)).await?;
    let attempts = run_maps(&mut workers, vec![0, 0]).await?;
    ensure!(attempts[0] == attempts[1], "two attempts have both won");
    outputs.insert(0, attempts[0]);

    let (mut groups, mut reducer, mut reruns) = (Groups::new(), 0, 0);
    while reducer < REDUCERS {
        if reducer == REDUCERS / 2 && workers.len() == WORKERS {
            workers.remove(0).process.kill().await?;
        }
        let count = workers.len();
        let worker = &mut workers[reducer as usize % count];
        worker.start(&Task::Reduce(reducer, outputs.clone())).await?;
        match worker.outcome().await? {
            Outcome::Reduced(more) => {
                groups.extend(more);
                reducer += 1;
            }
            // A rerun has other bytes, but the same rows for each reducer, so those that are done stay right.
            Outcome::MapsLost(maps) => {
                for status in run_maps(&mut workers, maps).await? {
                    outputs[status.map as usize] = status;
                    reruns += 1;
                }
            }
            other => bail!("a reduce task ended with {other:?}"),
        }
    }
    for worker in &mut workers {
        worker.process.wait().await?;
    }

    let mut expected = Groups::new();
    (0..MAPS).flat_map(table::scan).for_each(|batch| table::aggregate(&mut expected, &batch));
    ensure!(groups == expected, "the result differs from a single process's");
    ensure!(reruns > 0, "the worker that was killed had no output");
    let rows: u64 = groups.values().map(|(count, _)| count).sum();
    println!(
        "{rows} rows in {} groups, as in a single process. {reruns} map tasks ran again",
        groups.len()
    );
    Ok(())
}

/// The workers run theirs at the same time.
async fn run_maps(workers: &mut [Worker], maps: Vec<u32>) -> Result<Vec<MapStatus>> {
    for (turn, &map) in maps.iter().enumerate() {
        workers[turn % workers.len()].start(&Task::Map(map)).await?;
    }
    let mut statuses = Vec::new();
    for turn in 0..maps.len() {
        match workers[turn % workers.len()].outcome().await? {
            Outcome::Mapped(status) => statuses.push(status),
            other => bail!("a map task ended with {other:?}"),
        }
    }
    Ok(statuses)
}

/// It ends when its standard input is closed, which waiting for it does.
struct Worker {
    process: Child,
    outcomes: Lines<BufReader<ChildStdout>>,
}

impl Worker {
    fn spawn(program: &Path, master: &str) -> Result<Self> {
        let mut process = Command::new(program)
            .arg(master)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        Ok(Self {
            outcomes: BufReader::new(process.stdout.take().context("no pipe")?).lines(),
            process,
        })
    }

    async fn start(&mut self, task: &Task) -> Result<()> {
        let line = serde_json::to_string(task)? + "\n";
        Ok(self.process.stdin.as_mut().context("no pipe")?.write_all(line.as_bytes()).await?)
    }

    async fn outcome(&mut self) -> Result<Outcome> {
        Ok(serde_json::from_str(&self.outcomes.next_line().await?.context("a worker has failed")?)?)
    }
}
