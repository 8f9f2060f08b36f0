//! `blockwire conform` against our node, and against nodes that are wrong on purpose.

#![cfg(feature = "cli")]

mod command;
mod faults;
mod model;
mod our_node;
mod vectors;

use std::net::SocketAddr;
use std::process::Command;

/// Long enough for the two forms of the password to differ.
const SECRET: &str = "0123456789012345678901234567890123456789012345678901234567890123456789";

fn blockwire(secret: Option<&str>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_blockwire"));
    command.env_remove("BLOCKWIRE_SECRET").env_remove("CLICOLOR_FORCE");
    command.envs(secret.map(|secret| ("BLOCKWIRE_SECRET", secret)));
    command
}

#[derive(Debug)]
struct Run {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Run {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
        Self { status: output.status.code(), stdout, stderr }
    }

    fn offline(args: &[&str]) -> Self {
        Self::of(blockwire(None).arg("conform").args(args))
    }

    fn against(node: SocketAddr, secret: Option<&str>, args: &[&str]) -> Self {
        Self::of(blockwire(secret).args(["conform", "--node", &node.to_string()]).args(args))
    }

    /// The ids of the cases with this verdict: `ok`, `FAIL` or `skip`.
    fn cases(&self, verdict: &str) -> Vec<&str> {
        let lines = self.stdout.lines().filter(|line| line.trim_start().starts_with(verdict));
        lines.filter_map(|line| line.split_whitespace().nth(3)).collect()
    }

    #[track_caller]
    fn assert_status(&self, status: i32) -> &Self {
        assert_eq!(self.status, Some(status), "{}{}", self.stdout, self.stderr);
        self
    }
}
