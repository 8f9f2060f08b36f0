//! Options that several commands share.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use blockwire::Secret;

/// Where `serve` listens, and where the other commands look for it.
pub const DEFAULT_NODE: &str = "127.0.0.1:7337";

const SECRET_VARIABLE: &str = "BLOCKWIRE_SECRET";

/// A mistake in the call that only shows after parsing. It makes the exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WrongCall(pub String);

#[derive(clap::Args, Debug)]
pub struct Security {
    /// File that holds the cluster's secret [default: the BLOCKWIRE_SECRET variable]
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,

    /// Listen beyond loopback without a secret, open to anyone who can connect
    #[arg(long)]
    pub insecure: bool,
}

impl Security {
    pub fn secret(&self) -> Result<Option<Secret>> {
        let secret = match (&self.secret_file, env::var(SECRET_VARIABLE)) {
            (Some(path), _) => Secret::from_file(path).context("--secret-file"),
            (None, Ok(text)) => Secret::new(text).context(SECRET_VARIABLE),
            (None, Err(env::VarError::NotPresent)) => return Ok(None),
            (None, Err(_)) => Err(anyhow::anyhow!("{SECRET_VARIABLE} is not UTF-8 text")),
        };
        secret.map(Some).map_err(|error| WrongCall(format!("{error:#}")).into())
    }
}
