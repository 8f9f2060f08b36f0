//! The ways to wait for an ack, and what settles a promise.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use blockwire::net::{Handler, MessageSender, Refusal, Request, Responder};
use blockwire::{Body, Bytes, ConnectionManagerId, Dialect, NetError};
use crossbeam_channel::{bounded, unbounded};

use crate::nodes::{MIB, connections, echo};
use crate::support::mock::{ClosedPort, Mock};
use crate::support::{PATIENCE, assert_mentions, eventually, noise};

#[tokio::test]
async fn a_promise_can_be_waited_for_with_a_timeout_awaited_or_given_a_callback() {
    let (client, mut peer) = (connections(|_| {}), Mock::new());
    let [timed, awaited, called] =
        ["1", "2", "3"].map(|body| client.send_message_reliably(peer.id(), body));
    let timed = timed.wait_timeout(Duration::from_millis(1)).unwrap_err();
    let (tell, hear) = bounded(1);
    called.on_complete(move |ack| {
        tell.send((ack.unwrap(), thread::current().name().map(str::to_owned))).unwrap();
    });
    let answering = thread::spawn(move || {
        for request in [peer.receive(), peer.receive(), peer.receive()].iter().rev() {
            peer.ack(request, &request.body);
        }
        peer
    });
    assert_eq!(awaited.await.unwrap(), "2");
    assert_eq!(timed.wait_timeout(Duration::MAX).unwrap().unwrap(), "1");
    assert_eq!(
        hear.recv_timeout(PATIENCE).unwrap(),
        ("3".into(), Some("blockwire-user".to_owned()))
    );
    answering.join().unwrap();
}

#[test]
fn a_silent_peer_times_out_in_either_dialect_and_the_error_names_the_likely_causes() {
    for dialect in [Dialect::V1_0, Dialect::V1_1] {
        let client = connections(|config| {
            (config.dialect, config.ack_timeout) = (dialect, Duration::from_millis(200));
        });
        let peer = Mock::speaking(dialect);
        let error = client.send_message_reliably_sync(peer.id(), "hello").unwrap_err();
        assert!(
            matches!(error, NetError::Timeout { dialled_back: false, .. }) && error.is_retryable()
        );
        for cause in ["never dialled back", "firewall", "NAT", "dialect"].iter() {
            assert_mentions(&error, cause);
        }
        assert_eq!((client.stats().pending_requests, client.stats().timeouts), (0, 1));
    }
}

#[test]
fn late_repeated_and_unknown_acks_are_counted_and_never_acked() {
    let (client, mut peer) = (connections(|_| {}), Mock::new());
    let hasty = client
        .sender()
        .with_ack_timeout(Duration::from_millis(200))
        .send_message_reliably(peer.id(), "late");
    let late = peer.receive();
    assert!(matches!(hasty.wait(), Err(NetError::Timeout { .. })));
    let [first, second] =
        ["first", "second"].map(|body| client.send_message_reliably(peer.id(), body));
    let (asked, mut unknown) = ([peer.receive(), peer.receive()], late.clone());
    unknown.header.envelope.id -= 1;

    for request in [&late, &asked[0], &asked[0], &unknown, &asked[1]].into_iter() {
        peer.ack(request, &request.body);
    }
    assert_eq!((first.wait().unwrap(), second.wait().unwrap()), ("first".into(), "second".into()));
    assert_eq!(client.stats().stray_acks, 3);
    peer.call(client.id(), b"");
}

#[test]
fn no_reply_an_error_and_a_panic_each_get_one_ack() {
    let (server, client) = (connections(|_| {}), connections(|_| {}));
    server.on_receive_message(|request| match &request.body[..] {
        b"fail" => Err("no such task".into()),
        b"panic" => panic!("planted"),
        _ => Ok(()),
    });
    let call = |body| client.send_message_reliably_sync(server.id(), body);
    assert!(matches!(call("fail"), Err(NetError::Remote { text, .. }) if text == "no such task"));
    for _ in 0..8 {
        assert_mentions(call("panic").unwrap_err(), "the handler panicked: planted");
    }
    assert_eq!(call("fine").unwrap(), "");
    assert_eq!((server.stats().messages_sent, client.stats().stray_acks), (10, 0));
}

#[test]
fn a_request_with_a_body_is_not_acked_as_a_success_when_nothing_handles_it() {
    let (server, client) = (connections(|_| {}), connections(|_| {}));
    assert_eq!(client.send_message_reliably_sync(server.id(), ()).unwrap(), "");
    assert!(matches!(
        client.send_message_reliably_sync(server.id(), "put"),
        Err(NetError::Busy { .. })
    ));
}

struct WaitsOnTheLoop(MessageSender);

impl Handler for WaitsOnTheLoop {
    fn handle(&self, _: Request, _dropped: Responder) {}

    fn answer_on_loop(&self, request: &Request) -> Option<Result<Body, Refusal>> {
        let wait = || Ok(self.0.send_message_reliably(request.sender, ()).wait()?.into());
        (request.body == "wait").then(wait)
    }
}

#[test]
fn waiting_on_the_loop_and_dropping_a_responder_are_errors_not_hangs() {
    let (server, client) = (connections(|_| {}), connections(|_| {}));
    server.set_handler(WaitsOnTheLoop(server.sender()));
    assert_mentions(
        client.send_message_reliably_sync(server.id(), "wait").unwrap_err(),
        "event loop's thread",
    );
    assert_mentions(
        client.send_message_reliably_sync(server.id(), "drop").unwrap_err(),
        "dropped the request",
    );
}

#[test]
fn a_payload_is_freed_once_it_is_written_long_before_its_deadline() {
    struct Watched(Bytes, #[allow(dead_code, reason = "it is only counted")] Arc<()>);
    impl AsRef<[u8]> for Watched {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let server = connections(|_| {});
    let client = connections(|_| {});
    let alive = Arc::new(());
    let data = noise(0, MIB);
    server.on_receive_message(|_| Ok(()));
    for _ in 0..2000 {
        client
            .send_message_reliably_sync(
                server.id(),
                Bytes::from_owner(Watched(data.clone(), alive.clone())),
            )
            .unwrap();
        assert_eq!(Arc::strong_count(&alive), 1);
    }
    assert_eq!(client.stats().pending_requests, 0);
    eventually(|| server.stats().pooled_bytes == 0);
}

#[test]
fn a_peer_that_dies_after_reading_fails_the_request_under_any_of_its_names() {
    let (client, mut peer) = (connections(|_| {}), Mock::new());
    let names =
        ["localhost", "127.0.0.1"].map(|host| format!("{host}:{}", peer.id().addr().port()));
    let statuses = names.map(|name| {
        client.send_message_reliably(name.parse::<ConnectionManagerId>().unwrap(), "hello")
    });
    peer.receive();
    peer.receive();
    drop(peer);
    for status in statuses {
        assert!(matches!(
            status.wait_timeout(PATIENCE).unwrap(),
            Err(NetError::ConnectionLost { .. })
        ));
    }
}

#[test]
fn an_ack_counts_although_the_peer_closes_at_once() {
    let client = connections(|_| {});
    for _ in 0..50 {
        let mut peer = Mock::new();
        let status = client.send_message_reliably(peer.id(), "hello");
        let request = peer.receive();
        peer.ack(&request, b"bye");
        drop(peer);
        assert_eq!(status.wait().unwrap(), "bye");
    }
}

#[test]
fn a_refusal_reaches_every_queued_send_and_is_not_remembered() {
    let (client, port) = (connections(|_| {}), ClosedPort::new());
    for status in ["1", "2", "3"].map(|body| client.send_message_reliably(port.id(), body)) {
        let error = status.wait().unwrap_err();
        assert_mentions(&error, &format!("cannot connect to {}", port.id()));
        assert!(
            matches!(error, NetError::Connect { cause, .. } if cause.kind() == std::io::ErrorKind::ConnectionRefused)
        );
    }
    let mut peer = port.open(8);
    let _status = client.send_message_reliably(peer.id(), "again");
    assert_eq!(peer.receive().body, "again");
}

#[test]
fn ack_deadline_and_close_race_and_each_promise_settles_once() {
    let (client, (tell, hear)) = (connections(|_| {}), unbounded());
    for round in 0..200 {
        let (server, tell) = (echo(|config| config.workers = 1), tell.clone());
        let sender = client.sender().with_ack_timeout(Duration::from_micros(round * 5));
        let status = sender.send_message_reliably(server.id(), round.to_string());
        status.on_complete(move |outcome| tell.send((round, outcome)).unwrap());
        // Every other server lives until it has had the request.
        while round % 2 == 1 && server.stats().messages_received == 0 && hear.len() as u64 <= round
        {
            thread::yield_now();
        }
    }
    drop(tell);
    let mut settled: Vec<_> = hear.iter().collect();
    settled.sort_by_key(|&(round, _)| round);
    assert!(settled.iter().map(|&(round, _)| round).eq(0..200));
    let mut timeouts = 0;
    for (round, outcome) in settled {
        match outcome {
            Ok(ack) => assert_eq!(ack, round.to_string()),
            Err(NetError::Timeout { .. }) => timeouts += 1,
            Err(NetError::Connect { .. } | NetError::ConnectionLost { .. }) => {}
            Err(other) => panic!("round {round}: {other}"),
        }
    }
    assert_eq!((client.stats().timeouts, client.stats().pending_requests), (timeouts, 0));
}

#[test]
fn shutdown_settles_every_promise_and_joins_every_thread() {
    let (client, peer, alive) = (connections(|_| {}), Mock::new(), Arc::new(()));
    let (held, sender) = (alive.clone(), client.sender());
    client.on_receive_message(move |_| Ok(format!("{held:?}")));
    let statuses: Vec<_> =
        (0..100).map(|_| client.send_message_reliably(peer.id(), "hello")).collect();
    drop(client);
    assert!(
        statuses
            .into_iter()
            .all(|status| status.is_settled() && matches!(status.wait(), Err(NetError::Shutdown)))
    );
    assert!(matches!(
        sender.send_message_reliably(peer.id(), "late").wait(),
        Err(NetError::Shutdown)
    ));
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[test]
fn the_longest_durations_can_be_configured() {
    let server = echo(|config| {
        [config.connect_timeout, config.ack_timeout, config.stall_timeout, config.login_timeout] =
            [Duration::MAX; 4];
        config.secret = blockwire::Secret::new("s3cret").ok();
    });
    assert!(
        server.send_message_reliably_sync(server.id(), noise(0, 8 * MIB)).unwrap()
            == noise(0, 8 * MIB)
    );
}
