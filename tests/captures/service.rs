//! Captures of the shuffle service's protocol.

use std::path::Path;
use std::time::Duration;

use blockwire::wire::service::{Frame, Reply};
use serde_json::json;

use crate::craft::{CLIENT, Link, SERVER, Talk};
use crate::support::spark_client::{Body, encoded};
use crate::tool::{decode, replay};

impl Talk {
    fn on_one_socket() -> Self {
        let link = |from: &str, to| Link { from: from.parse().unwrap(), ..Link::new(from, to) };
        Self::over(link(CLIENT, SERVER), link(SERVER, CLIENT))
    }

    /// Spark sends the head and the body in packets of their own.
    fn call(&mut self, body: Body, answer: &[u8]) -> &mut Self {
        let request = encoded(Frame::Rpc { id: -5, body: &body.0 });
        self.send(false, &request[..21])
            .send(false, &request[21..])
            .send(true, &encoded(Frame::RpcResponse { id: -5, body: answer }))
    }

    fn open(&mut self, stream: i64, parts: &[(i64, i32, i32)]) -> &mut Self {
        self.call(
            Body::fetch("app", parts),
            &Reply::Stream { id: stream, chunks: parts.len() as i32 }.encode(),
        )
    }

    fn chunk(&mut self, stream: i64, index: i32, data: &[u8]) -> &mut Self {
        self.send(
            true,
            &[&encoded(Frame::Chunk { stream, index, len: data.len() as u64 }), data].concat(),
        )
    }
}

fn fetches() -> Talk {
    let mut talk = Talk::on_one_socket();
    talk.call(Body::register("app\x1b", &[Path::new("/blockmgr-1")], 64), b"");
    talk.open(1, &[(7, 0, 1), (8, 2, 5)]).open(2, &[(9, 0, 1)]).open(3, &[(10, 0, 1)]).chunk(
        1,
        0,
        &[1; 200_000],
    );
    talk.send(true, &encoded(Frame::Stream { name: "2_0", len: 3 })).send(true, b"abc");
    talk.send(
        true,
        &encoded(Frame::ChunkFailure {
            stream: 3,
            index: 0,
            error: "Failed to open file\n\tat somewhere",
        }),
    );
    talk.now += Duration::from_secs(2);
    talk.chunk(1, 1, b"").open(4, &[(11, 0, 1)]);
    talk
}

#[test]
fn a_fetch_lasts_until_its_last_chunk() {
    let capture = fetches().pcap();
    let run = decode(&capture, &[]).exits(0).prints("#1 register executor 1 of app\\u{1b}\n");
    let run = run.prints("#2 got shuffle_0_7_0 200000 B, got shuffle_0_8_2_5 0 B  [2016.000 ms]");
    let run = run.prints("Slowest requests:\n   0.005000  127.0.0.1:7001 > 127.0.0.1:7002  #2 get shuffle_0_7_0, get shuffle_0_8_2_5");
    let run = run
        .prints("#4 get shuffle_0_10_0: error: Failed to open file\n")
        .prints("Never answered: 1");
    assert_eq!(run.err, "");

    let ack = &decode(&capture, &["--json", "--block", "shuffle_0_9_*"]).messages()[1];
    assert_eq!(ack["protocol"], "shuffle-service");
    assert_eq!(
        ack["blocks"],
        json!([{"type": "got", "id": "shuffle_0_9_0", "size": 3, "crc32": "352441c2"}])
    );
    replay(&capture, SERVER, &[]).fails(1, "no whole block request");
}

#[test]
fn a_lost_packet_costs_only_its_fetch() {
    let mut talk = fetches();
    talk.packets
        .remove(talk.packets.iter().rposition(|packet| packet.payload.len() == 60_000).unwrap());
    decode(&talk.pcap(), &[])
        .prints("got shuffle_0_9_0 3 B")
        .prints("Never answered: 2")
        .says("packets are missing");
}

#[test]
fn a_capture_that_starts_late_is_read_from_the_next_call() {
    let mut talk = fetches();
    talk.packets.drain(..6);
    decode(&talk.pcap(), &[]).prints("got shuffle_0_9_0 3 B").says("starts mid-stream");
}

#[test]
fn encryption_and_sparks_other_rpcs_are_not_misread() {
    let mut talk = Talk::on_one_socket();
    talk.call(Body(vec![0xfb]).text("app").text("salt").text("key"), b"\xfb")
        .send(false, &[9; 50])
        .send(true, &[9; 50]);
    decode(&talk.pcap(), &[])
        .prints("key exchange of app")
        .says("it is encrypted from its login on\n");
    decode(&Talk::on_one_socket().call(Body(vec![1]).text("driver"), b"pong").pcap(), &[])
        .fails(1, "holds no");
}
