//! Starting the programs under test, and reading what they use from `/proc`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

/// The directory that `tools/bench/run` installs into.
pub fn built() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("target")
}

pub fn blockwire(args: &[&str]) -> Command {
    let mut command = Command::new(built().join("blockwire/release/blockwire"));
    command.args(args);
    command
}

/// A child process, which is ended when this is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        command
            .stdout(Stdio::piped())
            .spawn()
            .map(Self)
            .with_context(|| format!("cannot start {:?}", command.get_program()))
    }

    /// Starts a server whose first line is `listening on ADDRESS`.
    pub fn listening(command: &mut Command) -> Result<(Self, SocketAddr)> {
        let mut process = Self::spawn(command)?;
        let mut line = String::new();
        BufReader::new(process.0.stdout.as_mut().context("no pipe")?).read_line(&mut line)?;
        let address = line
            .trim()
            .strip_prefix("listening on ")
            .with_context(|| format!("{command:?} did not start"))?;
        Ok((process, address.parse()?))
    }

    pub fn usage(&self) -> Usage {
        Usage(format!("/proc/{}", self.0.id()).into())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}

pub struct Usage(PathBuf);

impl Usage {
    pub fn of_this_process() -> Self {
        Self("/proc/self".into())
    }

    /// User and system time, over all threads.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let stat = fs::read_to_string(self.0.join("stat"))?;
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        let ticks: u64 = fields.skip(11).take(2).map(str::parse::<u64>).sum::<Result<_, _>>()?;
        Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
    }

    pub fn resident_mib(&self) -> Result<f64> {
        self.status_mib("VmRSS:")
    }

    pub fn peak_resident_mib(&self) -> Result<f64> {
        self.status_mib("VmHWM:")
    }

    pub fn descriptors(&self) -> Result<usize> {
        Ok(fs::read_dir(self.0.join("fd"))?.count())
    }

    fn status_mib(&self, key: &str) -> Result<f64> {
        let status = fs::read_to_string(self.0.join("status"))?;
        let kib = status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
        Ok(kib.context("the process has ended")?.parse::<f64>()? / 1024.0)
    }
}
