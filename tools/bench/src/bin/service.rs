//! The shuffle service beside Spark's, under reducers that are light enough for the service to be what is measured.

use std::fs::{self, File};
use std::io::{BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use blockwire::wire::service::{Frame, Reply};
use blockwire_bench::median;
use blockwire_bench::process::{Process, blockwire};
use bytes::BufMut;
use clap::Parser;
use rustix::fs::{Advice, fadvise};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const SUB_DIRS: u32 = 64;
/// A fifth of `spark.reducer.maxSizeInFlight`, which is what Spark puts in one request.
const REQUEST_BYTES: usize = (48 << 20) / 5;

/// Times `blockwire shuffle-service` and Spark's service in turn
#[derive(Parser)]
struct Args {
    /// Only the rows whose name has this text
    #[arg(long, default_value = "")]
    only: String,

    /// The length of each of a row's three runs
    #[arg(long, default_value_t = 1.5)]
    seconds: f64,

    /// The command that runs a class of tools/interop/modern
    #[arg(last = true, required = true)]
    java: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Load {
    Connections(usize),
    /// One pass over files that are not in the page cache.
    Cold,
    SparkClient,
}

struct Row {
    maps: usize,
    reducers: usize,
    size: usize,
    load: Load,
}

struct Link(BufReader<TcpStream>, Vec<u8>);

fn main() -> Result<()> {
    let (args, most) = (Args::parse(), getrlimit(Resource::Nofile).maximum);
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    println!(
        "| Maps × reducers × block | blockwire, blocks/s | Spark | Ratio | CPU µs a block | Peak MiB |\n|---|---|---|---|---|---|"
    );
    let four = Load::Connections(4);
    for (maps, reducers, kib, load, remark) in [
        (500, 200, 1, four, ""),
        (500, 200, 8, four, ""),
        (200, 150, 24, four, ""),
        (100, 100, 64, four, ""),
        (20, 25, 1024, four, ""),
        (20_000, 20, 1, four, ", many outputs"),
        (50, 200, 8, Load::Connections(5000), ", 5,000 connections"),
        (500, 200, 8, Load::Cold, ", cold"),
        (500, 200, 8, Load::SparkClient, ", Spark's client"),
    ] {
        let name = format!("{maps} × {reducers} × {kib} KiB{remark}");
        if name.contains(&args.only) {
            println!(
                "| {name} | {} |",
                Row { maps, reducers, size: kib << 10, load }.compare(&args)?
            );
        }
    }
    Ok(())
}

impl Args {
    fn java(&self, class: &str) -> Command {
        let mut command = Command::new(&self.java[0]);
        command.args(&self.java[1..]).arg(class);
        command
    }
}

impl Row {
    fn compare(&self, args: &Args) -> Result<String> {
        let root = tempfile::tempdir()?;
        let dir = root.path().join("blockmgr-1");
        let files = self.write_outputs(&dir)?;
        let ours = Process::listening(
            blockwire(&["shuffle-service", "--listen", "127.0.0.1:0", "--local-dir"])
                .arg(root.path()),
        )?;
        let services = [ours, Process::listening(&mut args.java("SparkService"))?];
        // The JIT needs the longer one.
        for ((_, address), warm_up) in services.iter().zip([0.5, 8.0]) {
            Link::open(*address)?.register(&dir)?;
            self.fetch_for(*address, 4, Some(warm_up))?;
        }
        let mut runs = [Vec::new(), Vec::new()];
        for _ in 0..3 {
            for ((process, address), runs) in services.iter().zip(&mut runs) {
                if self.load == Load::Cold {
                    files.iter().try_for_each(|path| {
                        anyhow::Ok(fadvise(File::open(path)?, 0, None, Advice::DontNeed)?)
                    })?;
                }
                let before = process.usage().cpu_seconds()?;
                let (rate, blocks) = match self.load {
                    Load::Connections(count) => {
                        self.fetch_for(*address, count, Some(args.seconds))?
                    }
                    Load::Cold => self.fetch_for(*address, 4, None)?,
                    Load::SparkClient => self.fetch_with_spark(args, *address)?,
                };
                runs.push((rate, (process.usage().cpu_seconds()? - before) * 1e6 / blocks));
            }
        }
        let [ours, spark] = runs.map(|runs| {
            (median(runs.iter().map(|run| run.0)), median(runs.iter().map(|run| run.1)))
        });
        let peak = |at: usize| services[at].0.usage().peak_resident_mib();
        Ok(format!(
            "{:.1} k | {:.1} k | **{:.2}×** | {:.1}, {:.1} | {:.0}, {:.0}",
            ours.0 / 1e3,
            spark.0 / 1e3,
            ours.0 / spark.0,
            ours.1,
            spark.1,
            peak(0)?,
            peak(1)?
        ))
    }

    /// Each block begins and ends with this.
    fn mark(&self, map: usize, reducer: usize) -> [u8; 8] {
        (map * self.reducers + reducer).to_be_bytes()
    }

    fn write_outputs(&self, dir: &Path) -> Result<Vec<PathBuf>> {
        let (mut files, mut data) = (Vec::new(), vec![0; self.reducers * self.size]);
        let index = Vec::from_iter(
            (0..=self.reducers).flat_map(|reducer| (reducer * self.size).to_be_bytes()),
        );
        fastrand::fill(&mut data);
        for map in 0..self.maps {
            for (reducer, block) in data.chunks_mut(self.size).enumerate() {
                block[..8].copy_from_slice(&self.mark(map, reducer));
                block[self.size - 8..].copy_from_slice(&self.mark(map, reducer));
            }
            for (ending, bytes) in [("index", &index), ("data", &data)] {
                let name = format!("shuffle_0_{map}_0.{ending}");
                let hash = name
                    .bytes()
                    .fold(0_i32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
                let folder = dir.join(format!("{:02x}", hash.unsigned_abs() % SUB_DIRS));
                fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(&name), bytes))?;
                files.push(folder.join(name));
            }
        }
        rustix::fs::sync();
        Ok(files)
    }

    /// Returns the blocks per second, and how many there were in all. With no `seconds` it reads each once.
    fn fetch_for(
        &self,
        service: SocketAddr,
        connections: usize,
        seconds: Option<f64>,
    ) -> Result<(f64, f64)> {
        let links = (0..connections).map(|_| Link::open(service)).collect::<Result<Vec<_>>>()?;
        let (next, done, stop) = (AtomicUsize::new(0), AtomicUsize::new(0), AtomicBool::new(false));
        let (maps, gate) = (Vec::from_iter(0..self.maps), std::sync::Barrier::new(connections + 1));
        let reduce = |mut link: Link| {
            gate.wait();
            while let reducer = next.fetch_add(1, Relaxed)
                && !stop.load(Relaxed)
                && (seconds.is_some() || reducer < self.reducers)
            {
                for maps in maps.chunks(REQUEST_BYTES / self.size) {
                    link.fetch(self, maps, reducer % self.reducers)?;
                    done.fetch_add(maps.len(), Relaxed);
                }
            }
            anyhow::Ok(())
        };
        let start = thread::scope(|scope| {
            let reducers =
                Vec::from_iter(links.into_iter().map(|link| scope.spawn(|| reduce(link))));
            let start = Instant::now();
            gate.wait();
            if let Some(seconds) = seconds {
                thread::sleep(Duration::from_secs_f64(seconds));
                stop.store(true, Relaxed);
            }
            reducers
                .into_iter()
                .try_for_each(|reducer| reducer.join().expect("it does not panic"))
                .map(|()| start)
        })?;
        let blocks = done.into_inner() as f64;
        Ok((blocks / start.elapsed().as_secs_f64(), blocks))
    }

    fn fetch_with_spark(&self, args: &Args, service: SocketAddr) -> Result<(f64, f64)> {
        let numbers =
            [service.port().into(), self.maps, self.reducers].map(|number| number.to_string());
        let output = args.java("SparkReducers").args(numbers).output()?;
        let text = String::from_utf8(output.stdout)?;
        let Some((rate, blocks)) = text.trim().split_once(' ') else {
            bail!("{}", String::from_utf8_lossy(&output.stderr))
        };
        Ok((rate.parse()?, blocks.parse()?))
    }
}

impl Link {
    fn open(service: SocketAddr) -> Result<Self> {
        let socket = TcpStream::connect(service)?;
        socket
            .set_nodelay(true)
            .and_then(|()| socket.set_read_timeout(Some(Duration::from_secs(60))))?;
        Ok(Self(BufReader::with_capacity(64 << 10, socket), Vec::new()))
    }

    fn register(&mut self, dir: &Path) -> Result<()> {
        let mut body = about_the_executor(2);
        body.put_i32(1);
        put_text(&mut body, &dir.to_string_lossy());
        body.put_u32(SUB_DIRS);
        put_text(&mut body, "org.apache.spark.shuffle.sort.SortShuffleManager");
        self.call(&body).map(drop)
    }

    fn fetch(&mut self, row: &Row, maps: &[usize], reducer: usize) -> Result<()> {
        let (mut body, mut requests) = (about_the_executor(9), Vec::new());
        body.put_i32(0);
        body.put_i32(maps.len() as i32);
        body.extend(maps.iter().flat_map(|map| map.to_be_bytes()));
        body.put_i32(maps.len() as i32);
        body.extend(maps.iter().flat_map(|_| [1, reducer as i32]).flat_map(i32::to_be_bytes));
        body.push(0);
        let Reply::Stream { id: stream, chunks } = Reply::decode(self.call(&body)?)? else {
            bail!("no stream")
        };
        (0..chunks).for_each(|index| Frame::ChunkRequest { stream, index }.encode(&mut requests));
        self.0.get_mut().write_all(&requests)?;
        for &map in maps {
            let (block, mark) = (self.next(1)?, row.mark(map, reducer));
            ensure!(
                block.len() == row.size && block.starts_with(&mark) && block.ends_with(&mark),
                "a block is wrong"
            );
        }
        Ok(())
    }

    fn call(&mut self, body: &[u8]) -> Result<&[u8]> {
        let mut request = Vec::new();
        Frame::Rpc { id: 1, body }.encode(&mut request);
        self.0.get_mut().write_all(&request)?;
        self.next(4)
    }

    /// The body of the next frame, which must be of type `kind`.
    fn next(&mut self, kind: u8) -> Result<&[u8]> {
        let (Self(socket, frame), mut length) = (self, [0; 8]);
        socket.read_exact(&mut length)?;
        let len = usize::from_be_bytes(length) - 8;
        frame.resize(len.max(frame.len()), 0);
        socket.read_exact(&mut frame[..len])?;
        ensure!(frame[0] == kind, "{}", String::from_utf8_lossy(&frame[..len]));
        Ok(&frame[13..len])
    }
}

fn about_the_executor(kind: u8) -> Vec<u8> {
    let mut body = vec![kind];
    put_text(&mut body, "app");
    put_text(&mut body, "1");
    body
}

fn put_text(body: &mut Vec<u8>, text: &str) {
    body.put_i32(text.len() as i32);
    body.extend(text.as_bytes());
}
