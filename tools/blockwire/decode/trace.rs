//! The timeline in the Trace Event format of Chrome, which Perfetto opens.
//!
//! Each node that receives requests is a process. Requests overlap without nesting, so each is an
//! asynchronous slice: a `b` and an `e` event that share an id. A plain `id` would take the
//! slice out of its process.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};
use foldhash::HashMap;
use serde_json::{Value, json};

use super::wording::{description, kind_name};
use crate::capture::{Message, Nanos};

const CANNOT_WRITE: &str = "cannot write the trace";

pub struct Trace {
    out: BufWriter<File>,
    separator: &'static str,
    processes: HashMap<SocketAddr, usize>,
}

impl Trace {
    pub fn create(path: &Path) -> Result<Self> {
        let file =
            File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
        let mut out = BufWriter::new(file);
        out.write_all(br#"{"traceEvents":["#)?;
        Ok(Self { out, separator: "\n", processes: HashMap::default() })
    }

    /// A request that was never answered lasts as long as it took to send.
    pub fn add(&mut self, start: Nanos, request: &Message, ack: Option<&Message>) -> Result<()> {
        let pid = self.process(request.receiver)?;
        let kind = request.content.entries().first().map_or("message", kind_name);
        let outcome = match ack {
            None => " (never answered)",
            Some(ack) if ack.header.envelope.error => " (failed)",
            Some(_) => "",
        };
        let name = format!("{kind} from {}{outcome}", request.header.sender);
        let event = |phase: &str, time: Nanos, args: Value| {
            json!({
                "ph": phase, "cat": "request", "name": name, "id2": { "local": request.number.to_string() },
                "pid": pid, "tid": pid, "ts": time.saturating_sub(start) as f64 / 1e3, "args": args,
            })
        };
        let asked = json!({ "id": request.header.envelope.id, "request": description(request) });
        self.write(event("b", request.started, asked))?;
        self.write(event(
            "e",
            ack.unwrap_or(request).finished,
            json!({ "ack": ack.map(description) }),
        ))
    }

    pub fn finish(mut self) -> Result<()> {
        self.out.write_all(b"\n]}\n").and_then(|()| self.out.flush()).context(CANNOT_WRITE)
    }

    fn process(&mut self, node: SocketAddr) -> Result<usize> {
        let next = self.processes.len() + 1;
        let pid = *self.processes.entry(node).or_insert(next);
        if pid == next {
            self.write(
                json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": node } }),
            )?;
        }
        Ok(pid)
    }

    fn write(&mut self, event: Value) -> Result<()> {
        let separator = std::mem::replace(&mut self.separator, ",\n");
        write!(self.out, "{separator}{event}").context(CANNOT_WRITE)
    }
}
