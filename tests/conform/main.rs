//! `blockwire conform` against our node, and against nodes that are wrong on purpose.

#![cfg(feature = "cli")]

#[path = "../support/mod.rs"]
mod support;

mod command;
mod faults;
mod link_model;
mod model;
mod our_node;
mod vectors;

use std::net::SocketAddr;
use std::process::Command;

use support::process::Run;

/// Long enough for the two forms of the password to differ.
const SECRET: &str = "0123456789012345678901234567890123456789012345678901234567890123456789";

fn blockwire(secret: Option<&str>) -> Command {
    let mut command = support::process::blockwire(&[]);
    command.envs(secret.map(|secret| ("BLOCKWIRE_SECRET", secret)));
    command
}

impl Run {
    fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    fn offline(args: &[&str]) -> Self {
        Self::of(blockwire(None).arg("conform").args(args))
    }

    fn against(node: SocketAddr, secret: Option<&str>, args: &[&str]) -> Self {
        Self::of(blockwire(secret).args(["conform", "--node", &node.to_string()]).args(args))
    }

    /// The ids of the cases with this verdict: `ok`, `FAIL` or `skip`.
    fn cases(&self, verdict: &str) -> Vec<&str> {
        let lines = self.out.lines().filter(|line| line.trim_start().starts_with(verdict));
        lines.filter_map(|line| line.split_whitespace().nth(3)).collect()
    }
}
