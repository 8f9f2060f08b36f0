//! A distributed word count. It prints what `LC_ALL=C sort | uniq -c` prints for the same words.
//!
//!     cargo run --release --example word_count -- FILE...
//!
//! The driver runs the master, and starts the map and reduce workers as processes of their own.
//! It hands out the input as blocks, the mappers write a shuffle, and the reducers fetch it.
//! Each worker has 1 MiB for blocks, so nearly everything passes through disk.

use std::collections::HashMap;
use std::env;
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use blockwire::master::MasterServer;
use blockwire::{
    BlockClient, BlockId, BlockManager, Config, ConnectionManagerId, FetchConfig, LocalMaster,
    Master, NetConfig, StorageLevel,
};

const MAPPERS: usize = 2;
const REDUCERS: u32 = 3;
const SHUFFLE: u32 = 0;
const SPLIT_SIZE: u64 = 256 << 10;
const WORKER_MEMORY: u64 = 1 << 20;

fn main() -> Result<()> {
    let args: Vec<_> = env::args_os().skip(1).collect();
    match *args.iter().map(|arg| arg.to_str().unwrap_or_default()).collect::<Vec<_>>() {
        ["--map", master] => map(&start_worker(master)?),
        ["--reduce", master, splits, reducer] => {
            reduce(&start_worker(master)?, splits.parse()?, reducer.parse()?)
        }
        [] => anyhow::bail!("name the files whose words to count"),
        _ => drive(
            args.iter()
                .map(|path| File::open(path).with_context(|| format!("cannot read {path:?}"))),
        ),
    }
}

fn drive(files: impl Iterator<Item = Result<File>>) -> Result<()> {
    let master = MasterServer::start(Arc::new(LocalMaster::default()), NetConfig::default())?;
    let address = master.id().to_string();
    let client = BlockClient::new(master.connection_manager().sender());

    let mut mappers: Vec<_> =
        (0..MAPPERS).map(|_| Worker::spawn(&["--map", &address])).collect::<Result<_>>()?;
    let mut splits = 0;
    for file in files {
        let mut file = BufReader::new(file?);
        while let Some(split) = next_split(&mut file)? {
            let mapper = &mut mappers[splits % MAPPERS];
            client.put(
                mapper.id,
                &BlockId::stream(0, splits as u64),
                split,
                StorageLevel::MEMORY_AND_DISK_SER,
            )?;
            mapper.tell(&splits.to_string())?;
            splits += 1;
        }
    }
    for mapper in &mut mappers {
        mapper.tell("done")?;
        ensure!(mapper.output.read_line(&mut String::new())? > 0, "a mapper failed");
    }

    // The mappers stay up meanwhile, since they serve the shuffle.
    let spawn_reducer = |reducer: u32| {
        Worker::spawn(&["--reduce", &address, &splits.to_string(), &reducer.to_string()])
    };
    let mut lines = Vec::new();
    for mut reducer in (0..REDUCERS).map(spawn_reducer).collect::<Result<Vec<_>>>()? {
        lines.extend(reducer.output.by_ref().split(b'\n').collect::<io::Result<Vec<_>>>()?);
        ensure!(reducer.process.wait()?.success(), "a reducer failed");
    }
    lines.sort_by_cached_key(|line| line.rsplit(|&byte| byte == b' ').next().map(<[u8]>::to_vec));
    let mut out = BufWriter::new(io::stdout());
    lines.iter().try_for_each(|line| out.write_all(line).and_then(|()| out.write_all(b"\n")))?;
    Ok(out.flush()?)
}

/// About `SPLIT_SIZE` bytes that end between two words.
fn next_split(file: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
    let mut split = Vec::new();
    file.take(SPLIT_SIZE).read_to_end(&mut split)?;
    while split.last().is_some_and(|byte| !is_space(byte))
        && file.take(1).read_to_end(&mut split)? > 0
    {}
    Ok(Some(split).filter(|split| !split.is_empty()))
}

fn map(node: &BlockManager) -> Result<()> {
    for task in io::stdin().lines() {
        let Ok(split) = task?.parse::<u32>() else {
            println!("done");
            continue;
        };
        let input = BlockId::stream(0, split.into());
        let mut writer = node.shuffle_writer(SHUFFLE, split, REDUCERS);
        for word in words(&node.get(&input)?.context("the split is missing")?) {
            let reducer = (BuildHasherDefault::<DefaultHasher>::default().hash_one(word)
                % u64::from(REDUCERS)) as u32;
            writer.write(reducer, word)?;
            writer.write(reducer, b"\n")?;
        }
        writer.commit()?;
        node.remove_local(input);
    }
    Ok(())
}

fn reduce(node: &BlockManager, splits: u32, reducer: u32) -> Result<()> {
    let ids: Vec<_> = (0..splits).map(|split| BlockId::shuffle(SHUFFLE, split, reducer)).collect();
    let mut bounds = FetchConfig::default();
    bounds.bytes_in_flight = WORKER_MEMORY;

    let mut counts = HashMap::<Vec<u8>, u64>::new();
    for (_, block) in node.fetch_by_id(&ids, bounds)? {
        for word in words(&block?) {
            match counts.get_mut(word) {
                Some(count) => *count += 1,
                None => drop(counts.insert(word.to_vec(), 1)),
            }
        }
    }
    let mut out = BufWriter::new(io::stdout());
    counts.iter().try_for_each(|(word, count)| {
        out.write_all(&[format!("{count:7} ").as_bytes(), word, b"\n"].concat())
    })?;
    Ok(out.flush()?)
}

fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(is_space).filter(|word| !word.is_empty())
}

fn is_space(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

/// A worker's first line of output is its address.
fn start_worker(master: &str) -> Result<BlockManager> {
    let mut config = Config::default();
    config.master = Some(Master::Remote(master.parse()?));
    config.store.memory = Some(WORKER_MEMORY);
    config.store.consolidate_shuffle_files = true;
    let node = BlockManager::start(config)?;
    println!("{}", node.id());
    Ok(node)
}

struct Worker {
    id: ConnectionManagerId,
    process: Child,
    output: BufReader<std::process::ChildStdout>,
}

impl Worker {
    fn spawn(args: &[&str]) -> Result<Self> {
        let mut process = Command::new(env::current_exe()?)
            .args(args)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut output = BufReader::new(process.stdout.take().context("no pipe")?);
        let mut address = String::new();
        output.read_line(&mut address)?;
        Ok(Self { id: address.trim().parse().context("a worker did not start")?, process, output })
    }

    fn tell(&mut self, line: &str) -> Result<()> {
        Ok(writeln!(self.process.stdin.as_mut().context("no pipe")?, "{line}")?)
    }
}

/// Waiting closes the worker's input, which tells it to stop.
impl Drop for Worker {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        let _ = io::copy(&mut self.output, &mut io::sink());
        let _ = self.process.wait();
    }
}
