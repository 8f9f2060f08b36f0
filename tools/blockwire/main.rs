//! The `blockwire` command.

mod bench;
mod capture;
mod conform;
mod daemon;
mod decode;
mod files;
mod get;
mod heap;
mod interrupt;
mod ls;
mod master;
mod metrics;
mod monitor;
mod options;
mod progress;
mod put;
mod replay;
mod rm;
mod serve;
mod shuffle_service;
mod size;
mod spark_conf;
mod status;

use std::process::ExitCode;

use blockwire::NetError;
use clap::Parser;

/// Stores, replicates and moves named blocks of bytes, over the NIO protocol of Spark 1.0 to 1.5.
/// Serves the shuffle of Spark 3.5 and 4.
#[derive(Parser)]
#[command(
    version,
    after_help = "Example:\n  blockwire serve &\n  blockwire put notes README.md\n  blockwire get notes"
)]
enum Command {
    Serve(serve::Args),
    Put(put::Args),
    Get(get::Args),
    Rm(rm::Args),
    Ls(ls::Args),
    Master(master::Args),
    Status(status::Args),
    ShuffleService(shuffle_service::Args),
    Conform(conform::Args),
    Decode(decode::Args),
    Replay(replay::Args),
    Bench(bench::Args),
}

fn main() -> ExitCode {
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("warn"));
    let outcome = match Command::parse() {
        Command::Serve(args) => serve::run(args),
        Command::Put(args) => put::run(args),
        Command::Get(args) => get::run(args),
        Command::Rm(args) => rm::run(args),
        Command::Ls(args) => ls::run(args),
        Command::Master(args) => master::run(args),
        Command::Status(args) => status::run(args),
        Command::ShuffleService(args) => shuffle_service::run(args),
        Command::Conform(args) => conform::run(args),
        Command::Decode(args) => decode::run(args),
        Command::Replay(args) => replay::run(args),
        Command::Bench(args) => bench::run(args),
    };
    outcome.unwrap_or_else(report)
}

fn report(error: anyhow::Error) -> ExitCode {
    // A reader such as `head` has had all that it wants.
    if files::is_closed_pipe(&error) {
        return ExitCode::SUCCESS;
    }
    if error.is::<interrupt::Interrupted>() {
        return interrupt::Interrupted.into();
    }
    let net_error = match error.downcast_ref() {
        Some(blockwire::Error::Net(error)) => Some(error),
        _ => error.downcast_ref(),
    };
    if let Some(NetError::Exposed { addr, .. }) = net_error {
        return report(options::WrongCall::exposed(addr.ip()).into());
    }
    if let Some(setting @ (NetError::Certificate(_) | NetError::NoTls)) = net_error {
        return report(options::WrongCall(setting.to_string()).into());
    }
    match error.downcast_ref() {
        // With one holder, its own failure says it all.
        Some(blockwire::Error::Unreachable { failures, .. }) if failures.len() == 1 => {
            eprintln!("error: {}", failures[0]);
        }
        _ => eprintln!("error: {}", options::with_causes(&error)),
    }
    ExitCode::from(if error.is::<options::WrongCall>() { 2 } else { 1 })
}
