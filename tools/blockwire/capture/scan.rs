//! One reading of a capture, from its first byte to a report of what it lacks.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use crossbeam_channel::RecvTimeoutError;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::file::{Delivery, FileReport, SegmentReader};
use super::traffic::{Connections, Losses};
use super::{Message, Stash};

/// A capture that is ready to be read.
pub struct Input {
    name: String,
    bytes: Box<dyn Read + Send>,
    /// Unknown for a pipe.
    len: Option<u64>,
}

pub enum Found {
    Message(Message),
    /// The input has nothing more for now, so a live reader should be shown what there is.
    Lull,
}

/// Everything that a reading had to skip.
pub struct Report {
    name: String,
    /// `None` if the reading was interrupted.
    file: Option<FileReport>,
    losses: Losses,
}

/// Set by the first Ctrl-C. The second ends the process.
#[derive(Clone)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// How long a wait may go without a look at the flag.
    pub const POLL: Duration = Duration::from_millis(50);
    /// The shell's status for a process that Ctrl-C ended.
    pub const STATUS: u8 = 130;

    pub fn catch() -> io::Result<Self> {
        let flag = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_conditional_default(signal, flag.clone())?;
            signal_hook::flag::register(signal, flag.clone())?;
        }
        Ok(Self(flag))
    }

    pub fn happened(&self) -> bool {
        self.0.load(Relaxed)
    }
}

impl Input {
    /// The file at `path`, or standard input for `-`.
    pub fn open(path: &Path) -> Result<Self> {
        if path == "-" {
            return Ok(Self {
                name: "standard input".into(),
                bytes: Box::new(io::stdin()),
                len: None,
            });
        }
        let name = path.display().to_string();
        let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
        Self::of_file(name, file)
    }

    fn of_file(name: String, file: File) -> Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { name, len: metadata.is_file().then_some(metadata.len()), bytes: Box::new(file) })
    }
}

/// Gives `visit` every whole message. `activity` labels a progress bar, which only a terminal shows.
pub fn scan(
    input: Input,
    stash: Stash,
    activity: Option<&'static str>,
    interrupt: &Interrupt,
    mut visit: impl FnMut(Found) -> Result<()>,
) -> Result<Report> {
    let Input { name, bytes, len } = input;
    let bar = activity.map_or_else(ProgressBar::hidden, |activity| progress_bar(activity, len));
    let reader = SegmentReader::spawn(bytes);
    let mut connections = Connections::new(stash);
    let file = loop {
        if interrupt.happened() {
            break None;
        }
        match reader.deliveries.recv_timeout(Interrupt::POLL) {
            Ok(Delivery::Batch(batch)) => {
                for (segment, payload) in batch.segments() {
                    connections.push(segment, payload);
                    connections.drain().map(Found::Message).try_for_each(&mut visit)?;
                }
                bar.set_position(batch.position);
                reader.recycle(batch);
            }
            Ok(Delivery::End(end)) => {
                break Some(end.with_context(|| format!("cannot read {name}"))?);
            }
            Err(RecvTimeoutError::Timeout) => visit(Found::Lull)?,
            Err(RecvTimeoutError::Disconnected) => bail!("the reader of {name} failed"),
        }
    };
    let losses = connections.finish();
    connections.drain().map(Found::Message).try_for_each(&mut visit)?;
    Ok(Report { name, file, losses })
}

fn progress_bar(activity: &'static str, len: Option<u64>) -> ProgressBar {
    let (bar, template) = match len {
        Some(len) => (ProgressBar::new(len), "{msg} {wide_bar} {bytes}/{total_bytes} {eta}"),
        None => (ProgressBar::no_length(), "{msg} {bytes}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    bar.with_style(style).with_message(activity).with_finish(ProgressFinish::AndClear)
}

impl Report {
    /// Says on standard error what was skipped, and fails if there was none of our traffic.
    pub fn tell(&self) -> Result<()> {
        let mut lines: Vec<_> = self.losses.lines().collect();
        if let Some(file) = &self.file {
            lines.extend(self.file_warnings(file).into_iter().flatten());
        }
        for line in lines {
            eprintln!("warning: {}", blockwire::printable(&line));
        }
        match &self.file {
            Some(FileReport { packets, .. }) if self.losses.connections == 0 => {
                bail!("{} holds no blockwire or Spark NIO traffic (packets: {packets})", self.name)
            }
            _ => Ok(()),
        }
    }

    fn file_warnings(&self, file: &FileReport) -> [Option<String>; 4] {
        let FileReport { packets, fragments, .. } = file;
        let snap_matters =
            self.losses.snapped || file.snapped_headers > 0 || self.losses.connections == 0;
        [
            file.damage.as_ref().map(|why| {
                format!("{} is cut short or damaged after packet {packets}: {why}", self.name)
            }),
            file.snap_length.filter(|_| snap_matters).map(|length| {
                format!(
                    "the snap length cut packets to {length} bytes: capture with `tcpdump -s 0`"
                )
            }),
            file.unknown_link.map(|(link, count)| {
                format!("skipped {count} packets of the unsupported link type {link:?}")
            }),
            (*fragments > 0).then(|| format!("skipped {fragments} IP fragments of TCP packets")),
        ]
    }
}
