//! `blockwire serve` keeps every rule, in both dialects.

use std::net::SocketAddr;

use crate::support::process::Daemon;
use crate::{Run, SECRET, blockwire};

fn serve(secret: Option<&str>) -> Daemon {
    Daemon::start(blockwire(secret).args(["serve", "--listen", "127.0.0.1:0", "--memory", "128m"]))
}

/// Runs the suite, and checks that it skipped cases only for one of `reasons`.
#[track_caller]
fn assert_passes(node: SocketAddr, secret: Option<&str>, args: &[&str], reasons: &[&str]) {
    let run = Run::against(node, secret, args);
    let run = run.exits(0);
    assert!(run.out.contains("dialect 1.0\n") && run.out.contains("dialect 1.1\n"));
    for line in run.out.lines().filter(|line| line.trim_start().starts_with("skip")) {
        assert!(reasons.iter().any(|reason| line.contains(reason)), "{line}");
    }
}

#[test]
fn passes_strictly_twice() {
    let server = serve(None);
    let node = server.id().addr();
    for _ in 0..2 {
        assert_passes(node, None, &["--strict"], &["needs --heavy", "needs a secret"]);
    }
}

#[test]
fn passes_strictly_with_a_secret() {
    let server = serve(Some(SECRET));
    let reasons = ["needs --heavy", "needs no secret"];
    assert_passes(server.id().addr(), Some(SECRET), &["--strict"], &reasons);
}

#[test]
fn passes_the_heavy_cases() {
    let list = Run::offline(&["--list"]).out;
    let heavy = list.lines().filter(|line| line.ends_with("(with --heavy)"));
    let mut args: Vec<_> = heavy.filter_map(|line| line.split_whitespace().nth(2)).collect();
    args.extend(["--strict", "--heavy"]);
    assert_passes(serve(None).id().addr(), None, &args, &[]);
}
