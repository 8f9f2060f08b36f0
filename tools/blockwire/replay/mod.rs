//! `blockwire replay`: a recorded node's requests, sent to a live one.
//!
//! The capture is read three times, so that it never has to be held: to pick the node, to seed the
//! target, and to play. Nothing here dials an address but `--node`.

mod compare;
mod payload;
mod player;
mod recording;
mod request;
mod seeding;
mod target;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use blockwire::Address;

use self::player::{Player, Tally};
use self::recording::{Bodies, Recording};
use self::seeding::Seeds;
use self::target::Target;
use crate::capture::{Input, Peer, Rereadable};
use crate::files::is_closed_pipe;
use crate::interrupt::Interrupt;
use crate::options::{DEFAULT_NODE, Dial};

/// Send the requests that a captured node received to a live node, and compare the replies
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Exits with 0 if replies were compared and all match the recorded ones, and with 1 if not.

Examples:
  blockwire replay cluster.pcap --node 127.0.0.1:7337
  blockwire replay cluster.pcap --recorded 10.0.0.7:40123 --speed 2 --dialect 1.1")]
pub struct Args {
    /// A pcap or pcapng file, plain or in gzip, or - for standard input
    capture: PathBuf,

    /// The node to send to
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_NODE)]
    node: Address,

    /// The captured node whose requests are sent, as IP:PORT, IP or PORT [default: the one that
    /// received the most]
    #[arg(long, value_name = "PEER")]
    recorded: Option<Peer>,

    /// Keep the recorded pace times this factor [default: flat out]
    #[arg(long, value_name = "FACTOR", value_parser = positive)]
    speed: Option<f64>,

    /// Also send requests that are not block messages. They go unchanged, with any address in them
    #[arg(long)]
    other_messages: bool,

    #[command(flatten)]
    dial: Dial,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (manager, node) = args.dial.start(&args.node)?;
    let file = Rereadable::new(Input::open(&args.capture)?)?;
    let interrupt = Interrupt::catch()?;
    let recording = Recording::open(file, args.recorded, interrupt.clone())?;
    let dialect = args.dial.dialect.unwrap_or(recording.dialect());
    let (recorded, count) = (recording.node.address, recording.node.received.block_requests);
    eprintln!(
        "Replaying what {recorded} received (requests: {count}) at {}, in dialect {dialect}",
        args.node
    );

    let mut target = Target::greet(manager, node, dialect, interrupt.clone())?;
    let seeds = Seeds::plant(&recording, &mut target)?;
    eprintln!("Blocks put first, from the recorded replies: {}", seeds.early);

    let (speed, other_messages) = (args.speed, args.other_messages);
    let (start, open, tally) = Default::default();
    let mut player = Player { target, seeds, interrupt, speed, other_messages, start, open, tally };
    let played = recording.read(Bodies::Requests, |step, bar| player.play(step, bar));
    let told = tell(&player);
    match played.and(told) {
        // The status must not turn into success because nobody reads the differences.
        Err(error) if !is_closed_pipe(&error) => Err(error),
        _ if player.tally.compared == 0 => {
            bail!("no reply was compared, as the capture has none to these requests")
        }
        _ => Ok(ExitCode::from(u8::from(player.tally.differences > 0))),
    }
}

fn tell(player: &Player) -> Result<()> {
    let Tally { compared, differences, unanswered, skipped_control, skipped_other, skipped_ranges } =
        player.tally;
    let notes = [
        ("Blocks put later, when the recorded node came to have them", player.seeds.late),
        ("Blocks from recorded replies that the node did not store", player.seeds.refused),
        ("Requests sent but not compared, as the capture has no reply", unanswered),
        ("Range gets skipped, as the capture never has their block whole", skipped_ranges),
        ("Control messages skipped", skipped_control),
        ("Other messages skipped, which --other-messages sends", skipped_other),
    ];
    for (note, count) in notes.into_iter().filter(|(_, count)| *count > 0) {
        eprintln!("{note}: {count}");
    }
    if skipped_control > 0 && differences > 0 {
        eprintln!(
            "A remove is a control message, so a block that the recorded node removed shows as a difference"
        );
    }
    let took = player.start.map_or(0.0, |(_, started)| started.elapsed().as_secs_f64());
    Ok(writeln!(
        io::stdout(),
        "Replies compared: {compared} in {took:.3} s. Differences: {differences}"
    )?)
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|factor| *factor > 0.0).ok_or("use a number above 0, such as 1 or 0.5")
}
