//! Running the binary.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

pub struct Run {
    pub status: i32,
    pub out: String,
    pub err: String,
}

/// A `blockwire serve` of our own.
pub struct Node {
    pub address: String,
    child: Child,
}

pub fn blockwire(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_blockwire"));
    command.args(args).env_remove("BLOCKWIRE_SECRET").env_remove("RUST_LOG");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn run(args: &[&str], input: &[u8]) -> Run {
    let mut child = blockwire(args).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = thread::scope(|scope| {
        // The tool may have its answer before it has read everything.
        scope.spawn(move || stdin.write_all(input).ok());
        child.wait_with_output().unwrap()
    });
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Run {
        status: output.status.code().unwrap(),
        out: text(output.stdout),
        err: text(output.stderr),
    }
}

pub fn decode(capture: &[u8], options: &[&str]) -> Run {
    run(&[&["decode", "-"], options].concat(), capture)
}

pub fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

impl Run {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.out.contains(text), "no {text:?} in:\n{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.err.contains(text), "no {text:?} in:\n{}", self.err);
        self
    }

    pub fn messages(&self) -> Vec<Value> {
        json_lines(&self.out)
    }

    pub fn ids(&self) -> Vec<i64> {
        self.messages().iter().map(|message| message["id"].as_i64().unwrap()).collect()
    }
}

impl Node {
    pub fn start(options: &[&str]) -> Self {
        let mut command = blockwire(&[&["serve", "--listen", "127.0.0.1:0"], options].concat());
        let mut child = command.stderr(Stdio::null()).spawn().unwrap();
        let line = BufReader::new(child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        Self { address: line.strip_prefix("listening on ").unwrap().into(), child }
    }

    pub fn stop(mut self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

pub fn replay(capture: &[u8], node: &str, options: &[&str]) -> Run {
    run(&[&["replay", "-", "--node", node], options].concat(), capture)
}

pub fn recording(name: &str) -> Vec<u8> {
    std::fs::read(fixture(&format!("captures/spark-{name}.pcap.gz"))).unwrap()
}
