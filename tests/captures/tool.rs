//! Running `decode` and `replay`.

use std::path::Path;

use serde_json::Value;

pub use crate::support::process::{Daemon, Run, blockwire};

pub fn run(args: &[&str], input: &[u8]) -> Run {
    crate::support::process::run_with_input(&mut blockwire(args), input)
}

pub fn decode(capture: &[u8], options: &[&str]) -> Run {
    run(&[&["decode", "-"], options].concat(), capture)
}

pub fn replay(capture: &[u8], node: &str, options: &[&str]) -> Run {
    run(&[&["replay", "-", "--node", node], options].concat(), capture)
}

pub fn fixture(name: &str) -> String {
    text(&crate::support::fixture(name)).to_owned()
}

pub fn recording(name: &str) -> Vec<u8> {
    std::fs::read(fixture(&format!("captures/spark-{name}.pcap.gz"))).unwrap()
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

impl Run {
    pub fn messages(&self) -> Vec<Value> {
        json_lines(&self.out)
    }

    pub fn ids(&self) -> Vec<i64> {
        self.messages().iter().map(|message| message["id"].as_i64().unwrap()).collect()
    }
}
