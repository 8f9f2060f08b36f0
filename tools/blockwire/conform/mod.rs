//! `blockwire conform`: tests a node against protocol.md.

mod answer;
mod block;
mod case;
mod cases;
mod framer;
mod link;
mod login;
mod node;
mod peer;
mod report;
mod rules;
mod sockets;
mod survey;
mod vectors;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use blockwire::{Address, Dialect};

use self::case::{Case, Needs, Stop};
use self::node::{NO_SECRET, Node};
use self::report::{Tally, Verdict};
use crate::files::Output;
use crate::options::{DEFAULT_NODE, Security, TIME_FOR_ADDRESS, WrongCall};

/// Heavy cases move hundreds of megabytes, so they get this many timeouts.
const HEAVY_PATIENCE: u32 = 6;

/// Test a node against the protocol's rules
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  blockwire conform --node 127.0.0.1:7337
  blockwire conform --node 127.0.0.1:7337 --strict --junit report.xml chunks 4.5

The cases store blocks under new names and leave them there, so use a scratch node.")]
pub struct Args {
    /// Only these: a case's id, a group such as `chunks`, or a rule such as `2.3`
    #[arg(value_name = "CASE")]
    selectors: Vec<String>,

    /// The node to test. It must be able to dial back to this host
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_NODE)]
    node: Address,

    /// Test this dialect, 1.0 or 1.1 [default: each one that the node answers in]
    #[arg(long)]
    dialect: Option<Dialect>,

    /// Also run the SHOULD cases, where blockwire is stricter than Spark
    #[arg(long)]
    strict: bool,

    /// Also run the cases that could exhaust the node's memory
    #[arg(long)]
    heavy: bool,

    /// How long one case may take
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_timeout)]
    timeout: Duration,

    /// Also write the results there as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,

    /// List the cases, and test no node
    #[arg(long, conflicts_with = "junit")]
    list: bool,

    /// Print test vectors as JSON lines, and test no node
    #[arg(long, conflicts_with_all = ["list", "junit", "selectors"])]
    vectors: bool,

    #[command(flatten)]
    security: Security,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let out = &mut Output { inner: anstream::stdout(), is_outlived: true };
    let cases = select(&args.selectors)?;
    if args.vectors {
        vectors::all().iter().try_for_each(|vector| writeln!(out, "{vector}"))?;
    } else if args.list {
        report::print_list(out, &cases)?;
        if args.selectors.is_empty() {
            report::print_untested_rules(out)?;
        }
    } else if test_node(&args, &cases, out)?.failed > 0 {
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

fn parse_timeout(text: &str) -> Result<Duration> {
    let timeout = humantime::parse_duration(text)?;
    ensure!(!timeout.is_zero() && timeout.as_secs() <= 3600, "give more than 0s and at most 1h");
    Ok(timeout)
}

fn select(selectors: &[String]) -> Result<Vec<&'static Case>, WrongCall> {
    if let Some(unknown) = selectors.iter().find(|s| !cases::all().any(|case| case.matches(s))) {
        return Err(WrongCall(format!("no case matches {unknown:?}: see --list")));
    }
    let wanted = |case: &&Case| selectors.is_empty() || selectors.iter().any(|s| case.matches(s));
    Ok(cases::all().filter(wanted).collect())
}

fn test_node(args: &Args, cases: &[&'static Case], out: &mut impl Write) -> Result<Tally> {
    let peer = args.node.reach(TIME_FOR_ADDRESS)?;
    let address = peer.addr();
    let timeout = args.timeout;
    let secret = args.security.secret()?;
    let junit = args.junit.as_ref().map(|path| {
        File::create(path).map_err(|error| WrongCall(format!("cannot write {path:?}: {error}")))
    });
    let junit = junit.transpose()?;
    let local_ip = peer.local_ip_toward().with_context(|| format!("cannot reach {address}"))?;
    let is_guarded = local_ip.is_loopback() || secret.is_some() || args.security.insecure;
    ensure!(is_guarded, WrongCall::exposed(local_ip));
    let reach = || TcpStream::connect_timeout(&address, timeout);
    reach().with_context(|| format!("cannot reach {address}"))?;
    let node =
        Node { address, dialect: Dialect::default(), secret, timeout, deadline: Instant::now() };
    let dialects = match args.dialect {
        Some(dialect) => vec![dialect],
        None => survey::dialects(&node).with_context(|| format!("cannot test {address}"))?,
    };

    let mut verdicts = Vec::new();
    let completion = dialects.into_iter().try_for_each(|dialect| -> Result<()> {
        let applies = |case: &&&Case| !matches!(case.needs, Needs::Dialect(d) if d != dialect);
        for case in cases.iter().filter(applies) {
            let verdict = judge(args, case, &node, dialect);
            report::print_verdict(out, verdicts.last(), &verdict)?;
            let has_failed = matches!(verdict.outcome, Err(Stop::Failed { .. }));
            verdicts.push(verdict);
            if has_failed {
                let gone = || format!("{address} stopped listening, at or before case {}", case.id);
                reach().with_context(gone)?;
            }
        }
        Ok(())
    });
    if let Some(file) = junit {
        report::write_junit(BufWriter::new(file), &verdicts).context("--junit")?;
    }
    completion?;

    let tally = Tally::of(&verdicts);
    report::print_tally(out, &tally)?;
    if tally.passed() + tally.failed == 0 {
        return Err(WrongCall("none of the chosen cases could run: see --list".into()).into());
    }
    Ok(tally)
}

fn judge(args: &Args, case: &'static Case, node: &Node, dialect: Dialect) -> Verdict {
    let start = Instant::now();
    let outcome = match case.needs {
        _ if !case.rule().is_must() && !args.strict => Err(Stop::Skipped("needs --strict")),
        Needs::Heavy if !args.heavy => Err(Stop::Skipped("needs --heavy")),
        Needs::Secret if node.secret.is_none() => Err(Stop::Skipped(NO_SECRET)),
        Needs::NoSecret if node.secret.is_some() => Err(Stop::Skipped("needs no secret")),
        Needs::Heavy => (case.run)(&node.for_case(dialect, node.timeout * HEAVY_PATIENCE)),
        _ => (case.run)(&node.for_case(dialect, node.timeout)),
    };
    Verdict { case, dialect, outcome, elapsed: start.elapsed() }
}
