//! Replaying at our node, and at stand-ins that watch what arrives.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::thread;
use std::time::{Duration, Instant};

use blockwire::net::{Handler, Request, Responder};
use blockwire::wire::{Envelope, Record, RecordKind, decode_records};
use blockwire::{BlockId, ConnectionManager, RawLevel, StorageLevel};
use crossbeam_channel::{Receiver, Sender, unbounded};

use crate::craft::{Link, Talk, get, got, put};
use crate::tool::{Daemon, Run, blockwire, fixture, recording, replay, run};

fn at_fresh_node(capture: &[u8], options: &[&str]) -> Run {
    replay(capture, &Daemon::serve(&[]).address, options)
}

/// Hands the test each request but the greeting.
struct StandIn(Sender<Arrival>);
type Arrival = (Vec<Record>, Responder);

impl Handler for StandIn {
    fn handle(&self, request: Request, responder: Responder) {
        if request.body.is_empty() {
            responder.reply(());
        } else {
            self.0.send((decode_records(request.body).flatten().collect(), responder)).unwrap();
        }
    }
}

fn at_stand_in(capture: &[u8], options: &[&str], serve: impl FnOnce(&Receiver<Arrival>)) -> Run {
    let mut config = blockwire::NetConfig::default();
    config.workers = 1;
    let (manager, (sender, arrivals)) = (ConnectionManager::start(config).unwrap(), unbounded());
    manager.set_handler(StandIn(sender));
    thread::scope(|scope| {
        let replaying = scope.spawn(|| replay(capture, &manager.id().to_string(), options));
        serve(&arrivals);
        let run = replaying.join().unwrap();
        assert!(arrivals.is_empty(), "more was sent than expected");
        run
    })
}

fn next(arrivals: &Receiver<Arrival>) -> Arrival {
    arrivals.recv_timeout(Duration::from_secs(30)).unwrap()
}

#[test]
fn spark_recordings_replay_with_no_difference_in_either_dialect() {
    for version in ["1.0", "1.5"] {
        for (name, replies) in [("basic", 9), ("names", 7), ("interleaved", 8)] {
            for dialect in [&[][..], &["--dialect", "1.0"], &["--dialect", "1.1"]] {
                at_fresh_node(&recording(&format!("{version}-{name}")), dialect)
                    .exits(0)
                    .says("recorded replies: 0")
                    .prints(&format!("Replies compared: {replies} in"));
            }
        }
    }
}

#[test]
fn a_node_that_holds_other_bytes_differs_by_block() {
    let node = Daemon::serve(&[]);
    run(&["put", "--node", &node.address, "rdd_1_2"], b"abc").exits(0);
    replay(&recording("1.5-interleaved"), &node.address, &[])
        .exits(1)
        .prints(
            "rdd_1_2: recorded 65537 B with crc32 832195ac, now 3 B with crc32 352441c2  [#15 from",
        )
        .prints("Differences: 1\n");

    let path = fixture("captures/spark-1.5-interleaved.pcap.gz");
    let mut unread = blockwire(&["replay", &path, "--node", &node.address]).spawn().unwrap();
    drop(unread.stdout.take());
    assert_eq!(unread.wait().unwrap().code(), Some(1));
}

#[test]
fn errors_match_whatever_their_wording_or_dialect() {
    for dialect in ["1.0", "1.1"] {
        at_fresh_node(&recording("1.5-errors"), &["--dialect", dialect, "--other-messages"])
            .exits(0)
            .prints("Replies compared: 7");
        // Spark 1.0 acks a put with an invalid level as if it had stored the block.
        at_fresh_node(&recording("1.0-errors"), &["--dialect", dialect])
            .exits(1)
            .says("--other-messages sends: 1")
            .prints("rdd_3_0: recorded success, now a failure")
            .prints("Differences: 1\n");
    }
}

#[test]
fn a_block_that_was_missing_and_is_not_now_is_a_difference() {
    let node = Daemon::serve(&[]);
    run(&["put", "--node", &node.address, "rdd_9_9"], b"").exits(0);
    for name in ["1.0-errors", "1.5-errors"] {
        replay(&recording(name), &node.address, &[])
            .exits(1)
            .prints("rdd_9_9: recorded missing, now 0 B");
    }
}

#[test]
fn in_dialect_1_0_a_failure_does_not_spread_to_requests_beside_it() {
    let mut talk = Talk::new();
    talk.request(1, &[get("shuffle_1_1_1")]);
    (2..200).for_each(|id| _ = talk.request(id, &[put(&format!("rdd_1_{id}"), &[0; 9000])]));
    (1..200).for_each(|id| _ = talk.ack(id, &[]));
    at_fresh_node(&talk.pcap(), &["--dialect", "1.0"]).exits(0).prints("Replies compared: 199");
}

#[test]
fn the_busiest_node_is_the_default_and_an_option_picks_another() {
    let capture = recording("1.5-basic");
    at_fresh_node(&capture, &[]).says("what 127.0.0.1:42147 received (requests: 9)");
    at_fresh_node(&capture, &["--recorded", "127.0.0.1:36511"]).exits(0).prints("compared: 1 ");
    at_fresh_node(&capture, &["--recorded", "1"]).exits(2).says("127.0.0.1:42147, 127.0.0.1:36511");
}

#[test]
fn blocks_that_the_capture_never_puts_are_seeded() {
    at_fresh_node(&recording("1.0-replication"), &["--recorded", "36611"])
        .exits(0)
        .says("replies: 1");
    let late_start =
        std::fs::read(fixture("capture-forms/partial-starts-mid-stream.pcap.gz")).unwrap();
    at_fresh_node(&late_start, &[]).exits(0).says("replies: 4").prints("compared: 4 ");
}

#[test]
fn acks_without_a_request_do_not_crowd_out_the_requests() {
    let mut talk = Talk::new();
    talk.request(2, &[get("rdd_1_0")]).ack(9, &[got("rdd_9_9", &vec![0; 40 << 20])]);
    talk.ack(2, &[got("rdd_1_0", b"abc")]);
    at_fresh_node(&talk.pcap(), &[]).exits(0).says("replies: 1").prints("compared: 1 ");
}

#[test]
fn a_block_that_appears_midway_is_seeded_midway() {
    let mut talk = Talk::new();
    talk.request(2, &[get("rdd_1_0")]).ack(2, &[]);
    talk.request(3, &[get("rdd_1_0")]).ack(3, &[got("rdd_1_0", b"computed")]);
    at_fresh_node(&talk.pcap(), &[]).exits(0).says("came to have them: 1").prints("compared: 2 ");
}

#[test]
fn a_body_too_large_for_memory_goes_through_a_file() {
    let large = Vec::from_iter(0..=250).repeat(200_000);
    let replicated = Record::put(BlockId::rdd(1, 0), large.clone(), StorageLevel::DISK_ONLY_2);
    let mut talk = Talk::new();
    talk.request(2, &[get("rdd_2_0")]).ack(2, &[got("rdd_2_0", &large)]);
    talk.request(3, &[replicated]);
    let outcome = at_stand_in(&talk.pcap(), &[], |arrivals| {
        let (seed, responder) = next(arrivals);
        assert!(seed == [put("rdd_2_0", &large)]);
        responder.reply(());
        next(arrivals).1.reply(blockwire::wire::encode_records(&[got("rdd_2_0", &large)]));
        let (records, responder) = next(arrivals);
        assert!(
            records == [Record::put(BlockId::rdd(1, 0), large.clone(), StorageLevel::DISK_ONLY)]
        );
        responder.reply(());
    });
    outcome.exits(0).says("as the capture has no reply: 1");
}

#[test]
fn it_logs_in_afresh() {
    let secret = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&secret, "not the recorded one").unwrap();
    let options = ["--secret-file", crate::tool::text(secret.path())];
    let node = Daemon::serve(&options);
    replay(&recording("1.0-sasl"), &node.address, &options).exits(0).prints("compared: 2 ");
    replay(&recording("1.5-sasl"), &node.address, &["--timeout", "200ms"]).exits(1).says("secret");
    at_fresh_node(&recording("1.5-sasl"), &[]).exits(0);
}

#[test]
fn no_recorded_address_is_contacted() {
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [client, server] = listeners.each_ref().map(|each| each.local_addr().unwrap().to_string());
    let mut talk = Talk::over(Link::new(&client, &server), Link::new(&server, &client));
    talk.request(2, &[put("rdd_1_0", b"abc")]).ack(2, &[]);
    at_fresh_node(&talk.pcap(), &[]).exits(0).prints("compared: 1 ");
    for listener in listeners {
        listener.set_nonblocking(true).unwrap();
        assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

#[test]
fn nothing_is_sent_that_would_make_the_target_dial() {
    let put_at = |flags, replication| {
        Record::put(BlockId::rdd(1, 0), "abc", RawLevel { flags, replication })
    };
    let control =
        Record { kind: RecordKind::Other(17), data: "{}".into(), ..get("test_blockwire") };
    let mut talk = Talk::new();
    let engines_own = talk.requests.chunk(Envelope::request(3), 5, b"hello");
    talk.request(2, &[control]).send(false, &engines_own);
    talk.request(4, &[put_at(4, 3), put_at(4, 40)]).ack(4, &[]);
    let outcome = at_stand_in(&talk.pcap(), &[], |arrivals| {
        let (records, responder) = next(arrivals);
        assert_eq!(records, [put_at(4, 1), put_at(4, 0)]);
        responder.reply(());
    });
    outcome.exits(0).says("Control messages skipped: 1");
}

#[test]
fn a_request_waits_for_those_answered_before_it_and_for_no_others() {
    let mut talk = Talk::new();
    talk.request(2, &[get("a")]).request(3, &[get("b")]).ack(3, &[]);
    talk.request(4, &[get("c")]).ack(4, &[]).ack(2, &[]).request(5, &[get("d")]).ack(5, &[]);
    // `b` is never answered, so only its timeout lets `c` go.
    let timeout = Duration::from_secs(1);
    let started = Instant::now();
    let outcome = at_stand_in(&talk.pcap(), &["--timeout", "1s"], |arrivals| {
        let (a, b) = (next(arrivals), next(arrivals));
        assert_eq!([a.0, b.0], [[get("a")], [get("b")]]);
        a.1.reply(());
        for name in ["c", "d"] {
            let (records, responder) = next(arrivals);
            assert!(records == [get(name)] && started.elapsed() >= timeout);
            responder.reply(());
        }
    });
    outcome.exits(1).prints("b: recorded missing, now no reply").prints("Differences: 1\n");
}

#[test]
fn speed_scales_the_recorded_pace() {
    let mut talk = Talk::new();
    talk.request(2, &[]).ack(2, &[]).now += Duration::from_secs(3000);
    let (capture, node) = (talk.request(3, &[]).ack(3, &[]).pcap(), Daemon::serve(&[]));
    replay(&capture, &node.address, &[]).exits(0);
    let started = Instant::now();
    replay(&capture, &node.address, &["--speed", "10000"]).exits(0);
    assert!(started.elapsed() >= Duration::from_millis(300));
    replay(&capture, &node.address, &["--speed", "0"]).exits(2);
}
