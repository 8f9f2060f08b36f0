//! Sending the recorded requests and checking the replies.
//!
//! The capture is followed in order. At a recorded ack, the player waits for the target's reply to
//! the same request. So no request goes before those that had been answered when it was sent.

use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use foldhash::HashMap;
use indicatif::ProgressBar;

use super::compare::{Difference, differences};
use super::recording::Step;
use super::request::Request;
use super::seeding::Seeds;
use super::target::{Target, Ticket};
use crate::capture::{Kept, Message, Nanos};
use crate::interrupt::Interrupt;

pub struct Player {
    pub target: Target,
    pub seeds: Seeds,
    pub interrupt: Interrupt,
    pub speed: Option<f64>,
    pub other_messages: bool,
    /// The first request's time in the capture and now. Every deadline counts from it, so lateness
    /// does not add up.
    pub start: Option<(Nanos, Instant)>,
    /// By message number, the requests whose recorded ack has not come yet.
    pub open: HashMap<u64, Ticket>,
    pub tally: Tally,
}

#[derive(Default)]
pub struct Tally {
    pub compared: u64,
    pub differences: u64,
    /// Requests that were sent, but have no recorded reply.
    pub unanswered: u64,
    pub skipped_control: u64,
    pub skipped_other: u64,
    pub skipped_ranges: u64,
}

impl Player {
    pub fn play(&mut self, step: Step, bar: &ProgressBar) -> Result<()> {
        match step {
            Step::Request(message, _) if message.is_control() => self.tally.skipped_control += 1,
            Step::Request(message, _) if !message.is_block_request() && !self.other_messages => {
                self.tally.skipped_other += 1;
            }
            Step::Request(message, _) if self.seeds.cannot_answer(message) => {
                self.tally.skipped_ranges += 1;
            }
            Step::Request(message, body) => {
                self.send(message, *body.context("a request was not kept")?)?;
            }
            Step::Answered { request, ack, .. } => self.check(request, ack, bar)?,
            Step::Unanswered(request) => {
                if let Some(ticket) = self.open.remove(&request.number) {
                    self.target.reply(ticket)?;
                    self.tally.unanswered += 1;
                }
            }
        }
        Ok(())
    }

    fn send(&mut self, message: &Message, body: Kept) -> Result<()> {
        let request = Request::recorded(message, body)?;
        self.seeds.plant_for(message, &mut self.target)?;
        let (first, started) = *self.start.get_or_insert_with(|| (message.started, Instant::now()));
        if let Some(speed) = self.speed {
            let due = message.started.saturating_sub(first) as f64 / 1e9 / speed;
            let due = Duration::try_from_secs_f64(due).unwrap_or(Duration::MAX);
            while let Some(early) = due.checked_sub(started.elapsed()) {
                self.interrupt.check()?;
                thread::sleep(early.min(Interrupt::POLL));
            }
        }
        let ticket = self.target.send(request, self.seeds.reply_size(message))?;
        self.open.insert(message.number, ticket);
        Ok(())
    }

    fn check(&mut self, request: &Message, ack: &Message, bar: &ProgressBar) -> Result<()> {
        let Some(ticket) = self.open.remove(&request.number) else { return Ok(()) };
        let found = differences(&request.content, &ack.content, &self.target.reply(ticket)?);
        self.tally.compared += 1;
        self.tally.differences += found.len() as u64;
        let (id, sender) = (request.header.envelope.id, request.header.sender);
        for Difference { block, recorded, now } in found {
            let block = block.map_or("the whole reply".into(), |block| block.to_string());
            let line = format!("{block}: recorded {recorded}, now {now}  [#{id} from {sender}]");
            bar.suspend(|| writeln!(io::stdout(), "{line}"))?;
        }
        Ok(())
    }
}
