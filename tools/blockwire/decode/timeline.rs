//! One line per message. An ack repeats its request's columns, with the arrow turned round.

use std::io::Write;
use std::net::SocketAddr;

use anyhow::Result;
use foldhash::HashMap;

use super::Exchange;
use super::wording::{describe, push_time};
use crate::capture::{Message, Nanos};

const MAX_ROUTES_CACHED: usize = 4096;

pub struct Timeline {
    show_tokens: bool,
    line: String,
    /// Formatting two addresses costs more than all the rest of a line.
    routes: HashMap<(SocketAddr, SocketAddr, bool), String>,
}

impl Timeline {
    pub fn new(show_tokens: bool) -> Self {
        Self { show_tokens, line: String::new(), routes: HashMap::default() }
    }

    pub fn write(
        &mut self,
        out: &mut impl Write,
        start: Nanos,
        message: &Message,
        exchange: Option<Exchange>,
    ) -> Result<()> {
        if self.routes.len() > MAX_ROUTES_CACHED {
            self.routes.clear();
        }
        let from = message.header.sender;
        let to = message.receiver;
        let is_ack = message.is_ack();
        let route = self.routes.entry((from, to, is_ack)).or_insert_with(|| {
            if is_ack { format!("  {to} < {from}  #") } else { format!("  {from} > {to}  #") }
        });
        let envelope = message.header.envelope;
        let id = if is_ack { envelope.ack_id } else { envelope.id };

        let line = &mut self.line;
        line.clear();
        push_time(line, message.finished.saturating_sub(start), 6, 11);
        line.extend([route, itoa::Buffer::new().format(id), " "]);
        describe(line, message, self.show_tokens)?;
        if let Some(exchange) = exchange {
            line.push_str("  [");
            push_time(line, exchange.latency(), 3, 0);
            line.push_str(" ms]");
        }
        line.push('\n');
        Ok(out.write_all(line.as_bytes())?)
    }
}
