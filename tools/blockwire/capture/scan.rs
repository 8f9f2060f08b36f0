//! One reading of a capture, from its first byte to a report of what it lacks.

use anyhow::{Context, Result, bail};
use crossbeam_channel::RecvTimeoutError;
use indicatif::ProgressBar;

use super::file::{Delivery, FileReport, SegmentReader};
use super::traffic::{Connections, Losses};
use super::{Input, Message, Nanos, Stash};
use crate::interrupt::Interrupt;

#[expect(clippy::large_enum_variant, reason = "nearly every one is a message")]
pub enum Found {
    /// The time of the first TCP packet. It comes before any message.
    Start(Nanos),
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

/// Gives `visit` every whole message.
pub fn scan(
    input: Input,
    stash: Stash,
    bar: &ProgressBar,
    interrupt: &Interrupt,
    mut visit: impl FnMut(Found) -> Result<()>,
) -> Result<Report> {
    let Input { name, file, .. } = input;
    let reader = SegmentReader::spawn(file);
    let mut connections = Connections::new(stash);
    let mut has_started = false;
    let file = loop {
        if interrupt.check().is_err() {
            break None;
        }
        match reader.deliveries.recv_timeout(Interrupt::POLL) {
            Ok(Delivery::Batch(batch)) => {
                for (segment, payload) in batch.segments() {
                    if !std::mem::replace(&mut has_started, true) {
                        visit(Found::Start(segment.time))?;
                    }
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
