//! `blockwire decode`: what happened in a capture.

mod extract;
mod filter;
mod json;
mod summary;
mod timeline;
mod trace;
mod wording;

use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use indicatif::ProgressBar;

use self::extract::Extractor;
use self::filter::Filter;
use self::summary::Summary;
use self::timeline::Timeline;
use self::trace::Trace;
use crate::capture::{self, Found, Input, Message, Nanos, Pairing, Stash};
use crate::files::Output;
use crate::interrupt::Interrupt;
use crate::progress::bytes_bar;

/// Show the messages in a packet capture, each request paired with its ack
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  blockwire decode cluster.pcap.gz
  blockwire decode cluster.pcap --block 'shuffle_3_*' --extract blocks/
  tcpdump -i any -U -w - tcp | blockwire decode - --json")]
pub struct Args {
    /// A pcap or pcapng file, plain or in gzip, or - for standard input
    capture: PathBuf,

    /// Print one line of JSON per message, and no summary
    #[arg(long)]
    json: bool,

    /// Print only the summary
    #[arg(long, conflicts_with = "json")]
    summary: bool,

    /// Show login tokens, from which a weak secret can be guessed
    #[arg(long)]
    show_tokens: bool,

    #[command(flatten)]
    filter: Filter,

    /// Write the blocks to files in this new or empty folder
    #[arg(long, value_name = "DIR")]
    extract: Option<PathBuf>,

    /// Write the timeline to this file, for ui.perfetto.dev to open
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

/// A request and its ack.
#[derive(Clone, Copy)]
struct Exchange<'a> {
    request: &'a Message,
    ack: &'a Message,
}

struct Decoder {
    args: Args,
    out: BufWriter<Output<StdoutLock<'static>>>,
    pairing: Pairing,
    /// The zero of the times shown.
    start: Nanos,
    timeline: Timeline,
    summary: Summary,
    extractor: Option<Extractor>,
    trace: Option<Trace>,
    /// The fetches from a shuffle service that `--extract` would have saved.
    fetches_not_extracted: u64,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let input = Input::open(&args.capture)?;
    let interrupt = Interrupt::catch()?;
    let stash = if args.extract.is_some() { Stash::new(|_, _| true) } else { Stash::nothing() };
    // Lines that scroll past show progress by themselves, and would tear a bar.
    let has_bar = args.summary || !io::stdout().is_terminal();
    let bar = if has_bar { bytes_bar(input.len) } else { ProgressBar::hidden() };
    let mut decoder = Decoder {
        out: BufWriter::with_capacity(
            64 << 10,
            Output {
                inner: io::stdout().lock(),
                is_outlived: args.extract.is_some() || args.trace.is_some(),
            },
        ),
        pairing: Pairing::default(),
        start: 0,
        timeline: Timeline::new(args.show_tokens),
        summary: Summary::default(),
        extractor: args.extract.as_deref().map(Extractor::create).transpose()?,
        trace: args.trace.as_deref().map(Trace::create).transpose()?,
        fetches_not_extracted: 0,
        args,
    };
    let report = capture::scan(input, stash, &bar, &interrupt, |found| match found {
        Found::Start(time) => {
            decoder.start = time;
            Ok(())
        }
        Found::Message(message) => decoder.take(message),
        Found::Lull => Ok(decoder.out.flush()?),
    })?;
    drop(bar);
    decoder.finish()?;
    report.tell()?;
    Ok(interrupt.check().map_or_else(ExitCode::from, |()| ExitCode::SUCCESS))
}

impl Exchange<'_> {
    /// From the request's first byte to the ack's last.
    fn latency(self) -> Nanos {
        self.ack.finished - self.request.started
    }
}

impl Decoder {
    fn take(&mut self, mut message: Message) -> Result<()> {
        let body = message.body.take();
        let cannot_extract = self.extractor.is_some()
            && message.is_of_service
            && message.content.gots().any(|got| self.args.filter.wants(&got.head.id));
        self.fetches_not_extracted += u64::from(cannot_extract);
        let partner = self.pairing.take_partner(&message);
        let exchange = partner.as_ref().map(|partner| {
            if message.is_ack() {
                Exchange { request: partner, ack: &message }
            } else {
                Exchange { request: &message, ack: partner }
            }
        });
        let filter = &self.args.filter;
        if filter.selects(&message) || partner.as_ref().is_some_and(|other| filter.selects(other)) {
            if self.args.json {
                json::write(&mut self.out, &message, exchange, self.args.show_tokens)?;
            } else if !self.args.summary {
                self.timeline.write(&mut self.out, self.start, &message, exchange)?;
            }
            self.summary.count(&message, exchange);
            let is_part = exchange.is_some_and(|both| both.request.block_asked_in_part().is_some());
            if let (Some(extractor), Some(mut body), false) = (&mut self.extractor, body, is_part) {
                let mut wanted =
                    message.content.entries().iter().filter(|e| filter.wants(&e.head.id));
                wanted.try_for_each(|entry| extractor.save(entry, &mut body))?;
            }
            if let (Some(trace), Some(exchange)) = (&mut self.trace, exchange) {
                trace.add(self.start, exchange.request, Some(exchange.ack))?;
            }
        }
        if partner.is_none() {
            self.pairing.wait(message);
            self.count_unpaired()?;
        }
        Ok(())
    }

    fn count_unpaired(&mut self) -> Result<()> {
        for message in self.pairing.drain_given_up().filter(|m| self.args.filter.selects(m)) {
            self.summary.count_unpaired(&message);
            if let Some(trace) = self.trace.as_mut().filter(|_| message.is_request()) {
                trace.add(self.start, &message, None)?;
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        self.pairing.finish();
        self.count_unpaired()?;
        self.trace.map(Trace::finish).transpose()?;
        if !self.args.json && !self.summary.is_empty() {
            if !self.args.summary {
                writeln!(self.out)?;
            }
            self.summary.write(&mut self.out, self.start)?;
        }
        self.out.flush()?;
        if self.summary.is_empty() && self.args.filter.is_set() {
            eprintln!("No message matches the filters");
        }
        if let Some(extractor) = &self.extractor {
            extractor.tell();
        }
        if self.fetches_not_extracted > 0 {
            eprintln!(
                "warning: the blocks of {} fetches from a shuffle service were not extracted",
                self.fetches_not_extracted
            );
        }
        Ok(())
    }
}
