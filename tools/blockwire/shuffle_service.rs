//! `blockwire shuffle-service`

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use blockwire::Secret;
use blockwire::shuffle_service::{Cipher, ServiceConfig, ServiceError, ShuffleService};
use clap::builder::{OsStringValueParser, TypedValueParser};

use crate::daemon::Daemon;
use crate::metrics::Metrics;
use crate::monitor::{Monitor, Monitored};
use crate::options::{Security, WrongCall, parse_listen, with_causes};
use crate::serve::trimmed_path;
use crate::size::parse_size;
use crate::spark_conf::SparkConf;

/// Serve the shuffle files of Spark 3.5 and 4, in place of its external shuffle service
#[derive(clap::Args, Debug)]
#[command(
    after_help = "Example:\n  blockwire shuffle-service --listen 0.0.0.0:7337 --local-dir /mnt/spark --properties-file conf/spark-defaults.conf"
)]
pub struct Args {
    /// A directory that executors keep their files under; repeat it, or use commas. Required, unless spark.local.dir is set
    #[arg(long, value_name = "DIR", value_delimiter = ',', value_parser = OsStringValueParser::new().map(trimmed_path))]
    local_dir: Vec<PathBuf>,

    /// Where to listen; port 0 picks a free one [default: spark.shuffle.service.port or 7337, on 127.0.0.1]
    #[arg(long, value_name = "ADDR", value_parser = parse_listen)]
    listen: Option<SocketAddr>,

    /// Read Spark's settings for the port, logins and encryption from this file
    #[arg(long, value_name = "FILE")]
    properties_file: Option<PathBuf>,

    /// One such setting, which overrides the file's
    #[arg(long, value_name = "KEY=VALUE")]
    conf: Vec<String>,

    #[command(flatten)]
    security: Security,

    #[command(flatten)]
    monitor: Monitor,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let start = move || {
        let config = configure(&args).map_err(|error| WrongCall(with_causes(&error)))?;
        let service = Arc::new(ShuffleService::start(config).map_err(|error| match error {
            ServiceError::Exposed { addr } => WrongCall::exposed(addr.ip()).into(),
            ServiceError::NoLocalDirs => WrongCall(format!("{error}: give --local-dir")).into(),
            ServiceError::Certificate(_) => WrongCall(error.to_string()).into(),
            other => anyhow::Error::from(other),
        })?);
        Ok((Arc::clone(&service), args.monitor.serve(service)?))
    };
    if let Some((daemon, (service, metrics))) = Daemon::start(start)? {
        daemon.announce_and_wait(service.local_addr(), metrics)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn configure(args: &Args) -> Result<ServiceConfig> {
    let read =
        |path: &PathBuf| SparkConf::read(path).with_context(|| format!("cannot read {path:?}"));
    let mut conf = args.properties_file.as_ref().map(read).transpose()?.unwrap_or_default();
    for setting in &args.conf {
        let (key, value) = setting.split_once('=').context("--conf takes KEY=VALUE")?;
        conf.set(key, value);
    }
    let listed = conf
        .text("spark.local.dir")
        .filter(|_| args.local_dir.is_empty())
        .into_iter()
        .flat_map(|list| list.split(','));
    let dirs = args.local_dir.iter().cloned().chain(listed.map(|dir| dir.trim().into()));
    let mut config = ServiceConfig::new(dirs.filter(|dir| !dir.as_os_str().is_empty()).collect());

    let port = conf.parsed("spark.shuffle.service.port", "a port", |text| text.parse().ok())?;
    config.listen = args.listen.unwrap_or((Ipv4Addr::LOCALHOST, port.unwrap_or(7337)).into());
    let timeout =
        conf.time("spark.shuffle.io.connectionTimeout")?.or(conf.time("spark.network.timeout")?);
    config.idle_timeout = timeout.map_or(config.idle_timeout, |time| {
        if time.is_zero() { std::time::Duration::MAX } else { time }
    });
    let cache =
        conf.parsed("spark.shuffle.service.index.cache.size", "a size such as 100m", |text| {
            parse_size(text).ok()
        })?;
    config.index_cache = cache.map_or(config.index_cache, |size| size as usize);
    config.insecure = args.security.insecure;
    config.secret = secret(&args.security, &conf)?;
    encrypt(&mut config, &conf)?;
    Ok(config)
}

fn secret(security: &Security, conf: &SparkConf) -> Result<Option<Secret>> {
    let own = security.secret()?;
    if own.is_some() || conf.flag("spark.authenticate")? != Some(true) {
        return Ok(own);
    }
    let text = env::var("_SPARK_AUTH_SECRET")
        .ok()
        .or(conf.text("spark.authenticate.secret").map(Into::into));
    let text = match (text, conf.text("spark.authenticate.secret.file")) {
        (Some(text), _) => text,
        (None, Some(path)) => {
            BASE64_STANDARD.encode(fs::read(path).with_context(|| format!("cannot read {path:?}"))?)
        }
        (None, None) => bail!(
            "spark.authenticate is true, and there is no secret: set spark.authenticate.secret, or give --secret-file"
        ),
    };
    Ok(Some(Secret::new(text)?))
}

fn encrypt(config: &mut ServiceConfig, conf: &SparkConf) -> Result<()> {
    let is_on = |key| Ok::<_, anyhow::Error>(conf.flag(key)? == Some(true));
    if is_on("spark.ssl.rpc.enabled")? {
        let file = |name| {
            let path = conf
                .text(&format!("spark.ssl.rpc.{name}"))
                .or(conf.text(&format!("spark.ssl.{name}")));
            path.map(PathBuf::from).with_context(|| {
                format!("TLS needs a PEM file in spark.ssl.rpc.{name}: a key store is not read")
            })
        };
        config.tls = Some((file("certChain")?, file("privateKey")?));
    }
    let (has_crypto, must_encrypt) =
        (is_on("spark.network.crypto.enabled")?, is_on("spark.network.sasl.serverAlwaysEncrypt")?);
    ensure!(
        has_crypto
            || config.tls.is_some()
            || !(must_encrypt || is_on("spark.authenticate.enableSaslEncryption")?),
        "SASL's 3DES encryption is not supported: use spark.network.crypto.enabled or spark.ssl.rpc.enabled"
    );
    ensure!(
        !has_crypto || config.secret.is_some(),
        "spark.network.crypto.enabled needs spark.authenticate and a secret"
    );
    config.allows_sasl = config.tls.is_some()
        || !(must_encrypt
            || has_crypto && conf.flag("spark.network.crypto.saslFallback")? == Some(false));
    let version = conf.parsed("spark.network.crypto.authEngineVersion", "1 or 2", |text| {
        text.parse().ok().filter(|version| matches!(version, 1_u8 | 2))
    })?;
    config.derives_session_key = version == Some(2);
    let cipher = conf.parsed(
        "spark.network.crypto.cipher",
        "AES/CTR/NoPadding or AES/GCM/NoPadding",
        |text| match text {
            "aes/ctr/nopadding" => Some(Cipher::Ctr),
            "aes/gcm/nopadding" => Some(Cipher::Gcm),
            _ => None,
        },
    )?;
    config.cipher = cipher.unwrap_or(config.cipher);
    Ok(())
}

impl Monitored for ShuffleService {
    fn metrics(&self) -> Metrics {
        Metrics::of_shuffle_service(&self.stats())
    }

    fn unreadiness(&self) -> Option<&'static str> {
        None
    }
}
