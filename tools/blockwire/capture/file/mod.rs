//! From the bytes of a capture file to TCP segments, on a thread of its own. That lets reading and
//! decompressing run beside decoding, and lets Ctrl-C end a wait for standard input.

mod container;
mod packet;

use std::io::{self, Read};
use std::ops::Range;
use std::thread;

use anyhow::{Result, anyhow, bail};
use crossbeam_channel::{Receiver, Sender, bounded};
use flate2::read::MultiGzDecoder;
use indicatif::ProgressBar;
use pcap_file::DataLink;

use self::container::Container;
use self::packet::Unusable;
use super::{Nanos, Segment};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// Small enough that a batch is still in the cache when it is decoded.
const READ_SIZE: usize = 256 << 10;
const BATCHES_AHEAD: usize = 8;
/// A longer record is taken for damage.
const MAX_RECORD: usize = 16 << 20;

pub enum Delivery {
    Batch(Batch),
    End(Result<FileReport>),
}

/// The segments of one read.
#[derive(Default)]
pub struct Batch {
    /// How far the input has been read, before any decompression.
    pub position: u64,
    bytes: Vec<u8>,
    segments: Vec<(Segment, Range<usize>)>,
}

/// What was wrong with a file as a whole.
#[derive(Default)]
pub struct FileReport {
    pub packets: u64,
    /// Why reading stopped before the end.
    pub damage: Option<String>,
    pub unknown_link: Option<(DataLink, u64)>,
    pub fragments: u64,
    /// How many packets lack part of their headers.
    pub snapped_headers: u64,
    /// The longest that a cut packet is.
    pub snap_length: Option<usize>,
}

pub struct SegmentReader {
    pub deliveries: Receiver<Delivery>,
    spares: Sender<Batch>,
}

impl Batch {
    pub fn segments(&self) -> impl Iterator<Item = (&Segment, &[u8])> {
        self.segments.iter().map(|(segment, payload)| (segment, &self.bytes[payload.clone()]))
    }
}

impl SegmentReader {
    pub fn spawn(input: impl Read + Send + 'static) -> Self {
        let (out, deliveries) = bounded(BATCHES_AHEAD);
        let (spares, recycled) = bounded(BATCHES_AHEAD + 2);
        thread::spawn(move || out.send(Delivery::End(read(input, &out, &recycled))).is_ok());
        Self { deliveries, spares }
    }

    pub fn recycle(&self, batch: Batch) {
        // A spare that has no place is simply freed.
        self.spares.try_send(batch).ok();
    }
}

fn decompressed<'a>(mut input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    input.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut start)?;
    let is_gzip = start == GZIP_MAGIC;
    let input = io::Cursor::new(start).chain(input);
    Ok(if is_gzip { Box::new(MultiGzDecoder::new(input)) } else { Box::new(input) })
}

fn read(input: impl Read, out: &Sender<Delivery>, spares: &Receiver<Batch>) -> Result<FileReport> {
    let position = ProgressBar::hidden();
    let mut input = decompressed(position.wrap_read(input))?;
    let mut container = Container::default();
    let mut report = FileReport::default();
    let (mut batch, mut filled) = (Batch::default(), 0);
    let damage = loop {
        if batch.bytes.len() < filled + READ_SIZE {
            batch.bytes.resize(filled + READ_SIZE, 0);
        }
        match input.read(&mut batch.bytes[filled..filled + READ_SIZE]) {
            Ok(0) => break (filled > 0).then(|| anyhow!("it ends inside a packet")),
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => break Some(error.into()),
        }
        let mut rest = &batch.bytes[..filled];
        let parsed = loop {
            match container.next_frame(&mut rest) {
                Ok(Some(frame)) => {
                    let found = report.count(&frame);
                    batch.segments.extend(found.map(|(segment, payload)| {
                        let start = payload.as_ptr().addr() - batch.bytes.as_ptr().addr();
                        (segment, start..start + payload.len())
                    }));
                }
                Ok(None) if rest.len() > MAX_RECORD => break Err(anyhow!("a record is too long")),
                other => break other.map(drop),
            }
        };
        if rest.len() < filled {
            let mut next = spares.try_recv().unwrap_or_default();
            next.segments.clear();
            filled = rest.len();
            next.bytes.resize(next.bytes.len().max(filled), 0);
            next.bytes[..filled].copy_from_slice(rest);
            batch.position = position.position();
            if out.send(Delivery::Batch(std::mem::replace(&mut batch, next))).is_err() {
                break None;
            }
        }
        if let Err(error) = parsed {
            break Some(error);
        }
    };
    match damage {
        None if !container.is_open() => bail!("it is empty, so not a capture"),
        Some(error) if !container.is_open() && error.is::<io::Error>() => return Err(error),
        Some(_) if !container.is_open() => {
            bail!("it is not a capture: pcap and pcapng can be read, plain or in gzip")
        }
        _ => report.damage = damage.map(|error| format!("{error:#}")),
    }
    Ok(report)
}

impl FileReport {
    fn count<'a>(&mut self, frame: &container::Frame<'a>) -> Option<(Segment, &'a [u8])> {
        self.packets += 1;
        if frame.snapped > 0 {
            self.snap_length = self.snap_length.max(Some(frame.data.len()));
        }
        match packet::segment_in(frame) {
            Ok(found) => return Some(found),
            Err(Unusable::NotTcp) => {}
            Err(Unusable::UnknownLink(link)) => self.unknown_link.get_or_insert((link, 0)).1 += 1,
            Err(Unusable::Fragment) => self.fragments += 1,
            Err(Unusable::Snapped) => self.snapped_headers += 1,
        }
        None
    }
}
