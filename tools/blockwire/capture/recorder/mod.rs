//! Writing a node's own traffic as a capture. The event loop only copies bytes into a queue, and
//! a thread writes them out.

mod pcapng;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::mem;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow};
use blockwire::net::{Link, Tap};
use foldhash::HashMap;
use parking_lot::{Condvar, Mutex};

use self::pcapng::PacketWriter;

/// Past this, traffic is left out of the recording rather than waited for.
const MAX_QUEUED_BYTES: usize = 64 << 20;

pub struct Recorder {
    queue: Arc<Queue>,
    writer: JoinHandle<Result<()>>,
}

#[derive(Debug)]
struct Queue {
    state: Mutex<State>,
    filled: Condvar,
    started: Instant,
    /// The wall clock at `started`. Later times count from it, so they never step back.
    epoch: Duration,
}

#[derive(Debug, Default)]
struct State {
    backlog: Backlog,
    /// The next sequence number of each direction of each open connection. It also counts what is
    /// left out, so that a reader sees a gap.
    sequences: HashMap<Link, u32>,
    left_out: u64,
    ended: bool,
}

#[derive(Debug, Default)]
struct Backlog {
    events: Vec<Event>,
    bytes: Vec<u8>,
}

#[derive(Debug)]
struct Event {
    time: Duration,
    link: Link,
    /// Of this direction, and of the other.
    sequences: [u32; 2],
    kind: Kind,
    /// Within the backlog's bytes.
    payload: Range<usize>,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Opened,
    Bytes,
    Closed,
}

impl Recorder {
    pub fn create(path: &Path) -> Result<Self> {
        let failure = format!("cannot record to {}", path.display());
        // It will hold blocks and login tokens.
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
        Self::start(file.context(failure.clone())?, failure)
    }

    fn start(file: impl Write + Send + 'static, failure: String) -> Result<Self> {
        let out = BufWriter::with_capacity(256 << 10, file);
        let packets = PacketWriter::new(out).context(failure.clone())?;
        let queue = Arc::new(Queue {
            state: Mutex::default(),
            filled: Condvar::new(),
            started: Instant::now(),
            epoch: UNIX_EPOCH.elapsed()?,
        });
        let source = queue.clone();
        let writer = thread::Builder::new().name("recorder".into()).spawn(move || {
            source.write_out(packets).context(failure).inspect_err(|error| {
                source.state.lock().ended = true;
                log::error!("{error:#}");
            })
        })?;
        Ok(Self { queue, writer })
    }

    pub fn tap(&self) -> Arc<dyn Tap> {
        self.queue.clone()
    }

    /// Writes what is still queued. The node should have stopped.
    pub fn finish(self) -> Result<()> {
        self.queue.state.lock().ended = true;
        self.queue.filled.notify_one();
        self.writer.join().map_err(|_| anyhow!("the recorder failed"))??;
        match self.queue.state.lock().left_out {
            0 => {}
            bytes => log::warn!("the recording lacks {bytes} bytes: the disk did not keep up"),
        }
        Ok(())
    }
}

impl Queue {
    fn push(&self, link: Link, kind: Kind, data: &[u8]) {
        let time = self.epoch + self.started.elapsed();
        let state = &mut *self.state.lock();
        let ways = [link, Link { from: link.to, to: link.from }];
        // A connection opens and closes once, with the first of its directions.
        if state.sequences.contains_key(&link) == matches!(kind, Kind::Opened) {
            return;
        }
        // As in TCP, the clock picks the first number, which tells two users of one port apart.
        let sequences =
            ways.map(|way| *state.sequences.entry(way).or_insert(time.as_micros() as u32));
        state.sequences.insert(link, sequences[0].wrapping_add(data.len() as u32));
        if matches!(kind, Kind::Closed) {
            for way in &ways {
                state.sequences.remove(way);
            }
        }
        let Backlog { events, bytes } = &mut state.backlog;
        if state.ended || bytes.len() + size_of_val(&events[..]) > MAX_QUEUED_BYTES {
            state.left_out += data.len() as u64;
            return;
        }
        let payload = bytes.len()..bytes.len() + data.len();
        events.push(Event { time, link, sequences, kind, payload });
        bytes.extend_from_slice(data);
        self.filled.notify_one();
    }

    fn write_out(&self, mut packets: PacketWriter<impl Write>) -> Result<()> {
        let mut backlog = Backlog::default();
        loop {
            let mut state = self.state.lock();
            self.filled
                .wait_while(&mut state, |state| state.backlog.events.is_empty() && !state.ended);
            mem::swap(&mut state.backlog, &mut backlog);
            drop(state);
            if backlog.events.is_empty() {
                return Ok(());
            }
            for event in backlog.events.drain(..) {
                packets.write(&event, &backlog.bytes[event.payload.clone()])?;
            }
            backlog.bytes.clear();
            packets.flush()?;
        }
    }
}

impl Tap for Queue {
    fn opened(&self, link: Link) {
        self.push(link, Kind::Opened, &[]);
    }

    fn bytes(&self, link: Link, bytes: &[u8]) {
        self.push(link, Kind::Bytes, bytes);
    }

    fn closed(&self, link: Link) {
        self.push(link, Kind::Closed, &[]);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, Read};

    use super::*;

    #[test]
    fn a_stalled_disk_costs_traffic_and_never_blocks_the_tap() {
        let (mut disk, file) = io::pipe().unwrap();
        let recorder = Recorder::start(file, String::new()).unwrap();
        let link = Link { from: ([127, 0, 0, 1], 1).into(), to: ([127, 0, 0, 1], 2).into() };
        let (queue, piece) = (recorder.queue.clone(), vec![0; 1 << 20]);
        let sent = 3 * MAX_QUEUED_BYTES;
        queue.opened(link);
        let first = queue.state.lock().sequences[&link];
        (0..sent / piece.len()).for_each(|_| queue.bytes(link, &piece));

        let state = queue.state.lock();
        assert!(state.left_out as usize >= MAX_QUEUED_BYTES - 2 * piece.len());
        assert_eq!(state.sequences[&link].wrapping_sub(first) as usize, sent);
        drop(state);
        disk.read_exact(&mut [0; 4]).unwrap();
        drop(disk);
        assert!(recorder.finish().is_err());
    }
}
