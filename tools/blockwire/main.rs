//! The `blockwire` command.

mod options;

use std::io;
use std::process::ExitCode;

use clap::Parser;

/// Stores, replicates and moves named blocks of bytes, over the NIO protocol of Spark 1.0 to 1.5.
#[derive(Parser)]
#[command(version)]
enum Command {}

fn main() -> ExitCode {
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("warn"));
    let outcome: anyhow::Result<ExitCode> = match Command::parse() {};
    outcome.unwrap_or_else(|error| {
        // A reader such as `head` has had all that it wants.
        if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        eprintln!("error: {error:#}");
        ExitCode::from(if error.is::<options::WrongCall>() { 2 } else { 1 })
    })
}
