//! Running one transport's server and client as two processes on loopback.

use std::io::Read;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use blockwire_bench::process::{Process, blockwire, built};

use crate::Workload;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Contender {
    /// Tokio tasks await the promises, as engines do
    Blockwire,
    /// Each request is sent from the callback of the last, on the event loop
    BlockwireCallbacks,
    Netty,
    Grpc,
    Redis,
    Memcached,
    Raw,
    SparkNio,
    /// In dialect 1.0, which has no link, and so no checksums
    BlockwireUnchecked,
    BlockwireTls,
    GrpcTls,
}

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub ops_per_s: f64,
    pub p99_us: f64,
    /// CPU seconds of server and client per second.
    pub cores: Option<f64>,
}

impl Contender {
    pub fn name(self) -> &'static str {
        [
            "blockwire",
            "blockwire, callbacks",
            "Netty",
            "gRPC",
            "Redis",
            "memcached",
            "raw TCP",
            "Spark 1.5 NIO",
            "blockwire, no link",
            "blockwire, TLS",
            "gRPC, TLS",
        ][self as usize]
    }

    fn is_ours(self) -> bool {
        matches!(
            self,
            Self::Blockwire
                | Self::BlockwireCallbacks
                | Self::BlockwireUnchecked
                | Self::BlockwireTls
        )
    }

    pub fn can_run(self, workload: &Workload) -> bool {
        match workload.op {
            "mixed" => matches!(self, Self::Blockwire | Self::Netty),
            "getdisk" => {
                !matches!(self, Self::Grpc | Self::GrpcTls | Self::Redis | Self::Memcached)
            }
            _ => true,
        }
    }

    pub fn run(self, workload: &Workload, seconds: f64) -> Result<Sample> {
        let numbers = [
            workload.op.to_owned(),
            workload.size.to_string(),
            workload.depth.to_string(),
            seconds.to_string(),
        ];
        if self == Self::SparkNio {
            let mut script =
                Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../interop/bench"));
            return parse(&String::from_utf8(script.args(&numbers).output()?.stdout)?, None);
        }
        let scratch = tempfile::tempdir()?;
        let peer = |role| {
            let mut command = self.peer_command();
            command.arg(role).args(&numbers).env("DATA", scratch.path().join("blocks"));
            command.envs(
                (self == Self::GrpcTls)
                    .then(|| ("GRPC_CERTIFICATE", scratch.path().join("certificate"))),
            );
            command
        };
        if workload.op == "getdisk" && !self.is_ours() {
            let mut make = Self::Raw.peer_command();
            make.args(["client", "mkfile"])
                .args(&numbers[1..])
                .env("DATA", scratch.path().join("blocks"))
                .status()?;
        }
        let secret = (self == Self::BlockwireTls).then_some(("BLOCKWIRE_SECRET", "benchmark"));
        let (server, address) = match self {
            _ if self.is_ours() => {
                // Puts evict as they go once they have filled what the other peers cycle through.
                let memory = if workload.op == "put" { &["--memory", "256m"][..] } else { &[] };
                Process::listening(
                    blockwire(&["serve", "--listen", "127.0.0.1:0"]).args(memory).envs(secret),
                )?
            }
            Self::Redis | Self::Memcached => self.start_key_value_server(scratch.path())?,
            _ => Process::listening(&mut peer("server"))?,
        };
        let mut client = match self {
            Self::BlockwireCallbacks => bench_command(&numbers, address),
            _ if self.is_ours() => {
                let mut command = program(if workload.is_mixed() { "mixed" } else { "tasks" });
                command.arg("client").args(&numbers).envs(secret);
                command.envs((self == Self::BlockwireUnchecked).then_some(("DIALECT", "1.0")));
                command
            }
            _ => peer("client"),
        };
        let client = Process::spawn(client.env("PORT", address.port().to_string()))?;
        watch(&server, client, seconds)
    }

    fn peer_command(self) -> Command {
        let mut command = match self {
            Self::Netty => java(),
            Self::Grpc | Self::GrpcTls => program("grpc"),
            Self::Raw => program("raw"),
            _ => program("kv"),
        };
        command
            .env("KV", self.name().to_lowercase())
            .env("WARMUP", if self == Self::Netty { "8" } else { "1" });
        with_tuned_allocator(command)
    }

    fn start_key_value_server(self, scratch: &Path) -> Result<(Process, SocketAddr)> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let (program, options) = match self {
            Self::Redis => (
                "redis-server",
                "--bind 127.0.0.1 --save  --appendonly no --disable-thp no --loglevel warning --port",
            ),
            _ => ("memcached", "-l 127.0.0.1 -U 0 -u nobody -m 2048 -I 128m -t 1 -R 1024 -p"),
        };
        let mut command = with_tuned_allocator(Command::new(program));
        let mut server = Process::spawn(
            command.args(options.split(' ')).arg(address.port().to_string()).current_dir(scratch),
        )?;
        while TcpStream::connect(address).is_err() {
            ensure!(server.0.try_wait()?.is_none(), "{program} did not start");
            thread::sleep(Duration::from_millis(20));
        }
        Ok((server, address))
    }
}

fn program(name: &str) -> Command {
    Command::new(built().join("release").join(name))
}

/// The peers reuse freed memory, on huge pages. blockwire runs on the system allocator.
fn with_tuned_allocator(mut command: Command) -> Command {
    command
        .env("LD_PRELOAD", "libjemalloc.so.2")
        .env("MALLOC_CONF", "oversize_threshold:0,dirty_decay_ms:-1,thp:always");
    command
}

fn java() -> Command {
    let mut java = Command::new("java");
    java.args("-Xms1g -Xmx1g -XX:MaxDirectMemorySize=4g -XX:+UseParallelGC -XX:+AlwaysPreTouch -XX:+UseTransparentHugePages".split(' '));
    let packages = ["java.nio", "sun.nio.ch", "jdk.internal.misc", "jdk.internal.ref", "java.lang"];
    java.args(packages.map(|package| format!("--add-opens=java.base/{package}=ALL-UNNAMED")));
    java.args([
        "-Dio.netty.tryReflectionSetAccessible=true",
        "-Dio.netty.leakDetection.level=disabled",
        "-Djava.net.preferIPv4Stack=true",
    ]);
    java.arg(concat!(
        "-Dlog4j2.configurationFile=",
        env!("CARGO_MANIFEST_DIR"),
        "/netty/log4j2.properties"
    ));
    java.args([
        "-cp",
        &format!("{0}/netty/classes:{0}/netty/jars/*", built().display()),
        "Workload",
    ]);
    java
}

fn bench_command([op, size, depth, seconds]: &[String; 4], node: SocketAddr) -> Command {
    blockwire(&[
        "bench",
        "--json",
        "--node",
        &node.to_string(),
        "--op",
        op,
        "--size",
        size,
        "--depth",
        depth,
        "--seconds",
        seconds,
    ])
}

/// Waits for the client. CPU time is taken from inside the measured time, which ends with the client.
fn watch(server: &Process, mut client: Process, seconds: f64) -> Result<Sample> {
    let (began, mut cpu) = (Instant::now(), Vec::new());
    while client.0.try_wait()?.is_none() {
        if let (Ok(serving), Ok(asking)) =
            (server.usage().cpu_seconds(), client.usage().cpu_seconds())
        {
            cpu.push((began.elapsed().as_secs_f64(), serving + asking));
        }
        thread::sleep(Duration::from_millis(100));
    }
    let end = began.elapsed().as_secs_f64();
    cpu.retain(|&(time, _)| (end - seconds..end - 0.7).contains(&time));
    let cores = cpu
        .first()
        .zip(cpu.last())
        .filter(|_| cpu.len() > 1)
        .map(|(first, last)| (last.1 - first.1) / (last.0 - first.0));
    let mut output = String::new();
    client.0.stdout.as_mut().context("no pipe")?.read_to_string(&mut output)?;
    parse(&output, cores)
}

/// Reads the JSON of `blockwire bench`, or a peer's `NAME OP SIZE DEPTH OPS_PER_S MB_PER_S P50 P99`.
fn parse(output: &str, cores: Option<f64>) -> Result<Sample> {
    let json = serde_json::from_str::<serde_json::Value>(output).unwrap_or_default();
    let field = |key: &str, column| {
        json[key].as_f64().or_else(|| output.split_whitespace().nth(column)?.parse().ok())
    };
    let (ops_per_s, p99_us) =
        field("ops_per_s", 4).zip(field("p99_us", 7)).context("the client failed")?;
    Ok(Sample { ops_per_s, p99_us, cores })
}
