//! `blockwire serve` keeps every rule, in both dialects.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Stdio};

use crate::{Run, SECRET, blockwire};

struct Server {
    process: Child,
}

impl Server {
    fn start(secret: Option<&str>) -> Self {
        let mut command = blockwire(secret);
        command.args(["serve", "--listen", "127.0.0.1:0", "--memory", "128m"]);
        Self { process: command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap() }
    }

    fn await_address(&mut self) -> SocketAddr {
        let line = BufReader::new(self.process.stdout.as_mut().unwrap()).lines().next();
        line.unwrap().unwrap().strip_prefix("listening on ").unwrap().parse().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Not a kill, so that the node removes its directories.
        let pid = rustix::process::Pid::from_child(&self.process);
        rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
        self.process.wait().unwrap();
    }
}

/// Runs the suite, and checks that it skipped cases only for one of `reasons`.
#[track_caller]
fn assert_passes(node: SocketAddr, secret: Option<&str>, args: &[&str], reasons: &[&str]) {
    let run = Run::against(node, secret, args);
    run.assert_status(0);
    assert!(run.stdout.contains("dialect 1.0\n") && run.stdout.contains("dialect 1.1\n"));
    for line in run.stdout.lines().filter(|line| line.trim_start().starts_with("skip")) {
        assert!(reasons.iter().any(|reason| line.contains(reason)), "{line}");
    }
}

#[test]
fn passes_strictly_twice() {
    let mut server = Server::start(None);
    let node = server.await_address();
    for _ in 0..2 {
        assert_passes(node, None, &["--strict"], &["needs --heavy", "needs a secret"]);
    }
}

#[test]
fn passes_strictly_with_a_secret() {
    let mut server = Server::start(Some(SECRET));
    let reasons = ["needs --heavy", "needs no secret"];
    assert_passes(server.await_address(), Some(SECRET), &["--strict"], &reasons);
}

#[test]
fn passes_the_heavy_cases() {
    let list = Run::offline(&["--list"]).stdout;
    let heavy = list.lines().filter(|line| line.ends_with("(with --heavy)"));
    let mut args: Vec<_> = heavy.filter_map(|line| line.split_whitespace().nth(2)).collect();
    args.extend(["--strict", "--heavy"]);
    assert_passes(Server::start(None).await_address(), None, &args, &[]);
}
