//! Connections: dialling, reading, writing and closing.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::thread;
use std::time::Duration;

use blockwire::wire::{ChunkHeader, Envelope, MAX_MESSAGE_SIZE};
use blockwire::{Body, ConnectionManager, Dialect, NetConfig, NetError};

use crate::nodes::{KIB, MIB, connections, echo};
use crate::support::mock::{ClosedPort, Mock, connect_from, expect_closed};
use crate::support::{PATIENCE, eventually};

#[test]
fn a_send_that_races_the_end_of_a_write_needs_no_nudge() {
    // With no polling, the loop falls asleep between rounds and every send has to wake it.
    let (server, client) = (echo(|_| {}), connections(|config| config.spin = Duration::ZERO));
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                for _ in 0..10_000 {
                    assert_eq!(
                        client
                            .send_message_reliably(server.id(), "x")
                            .wait_timeout(PATIENCE)
                            .unwrap()
                            .unwrap(),
                        "x"
                    );
                }
            });
        }
    });
}

#[test]
fn sends_before_the_connect_completes_share_one_connection() {
    let (client, mut peer) = (connections(|_| {}), Mock::new());
    let _statuses: Vec<_> =
        (0..500).map(|_| client.send_message_reliably(peer.id(), "x")).collect();
    (0..500).for_each(|_| assert_eq!(peer.receive().body, "x"));
    assert!(!peer.has_caller());
}

#[test]
fn five_hundred_clients_connect_at_once() {
    let (server, mut peer) = (echo(|_| {}), Mock::new());
    let mut clients: Vec<_> =
        (0..500).map(|_| connect_from(Ipv4Addr::LOCALHOST.into(), server.id())).collect();
    (1..).zip(&mut clients).for_each(|(id, client)| {
        client.write_all(&peer.chunk(Envelope::request(id), 1, b"x")).unwrap();
    });
    let mut acked: Vec<_> = (0..500).map(|_| peer.receive().header.envelope.ack_id).collect();
    acked.sort();
    assert_eq!(acked, (1..=500).collect::<Vec<_>>());
}

#[test]
#[cfg(target_os = "linux")]
fn connecting_has_a_deadline_of_its_own() {
    // Linux drops further SYNs once the accept queue is full.
    let peer = ClosedPort::new().open(0);
    let _fills_the_queue = connect_from(Ipv4Addr::LOCALHOST.into(), peer.id());
    let client = connections(|config| config.connect_timeout = Duration::from_millis(200));
    let error = client.send_message_reliably_sync(peer.id(), "x").unwrap_err();
    assert!(
        matches!(&error, NetError::Connect { cause, .. } if cause.kind() == io::ErrorKind::TimedOut),
        "{error}"
    );
}

#[test]
fn a_link_that_stops_in_the_middle_of_an_ack_is_closed_freed_and_dialled_again() {
    let client = connections(|config| config.stall_timeout = Duration::from_millis(200));
    let mut peer = Mock::new();
    let status = client.send_message_reliably(peer.id(), "get");
    let request = peer.receive();
    peer.write(
        client.id(),
        &peer.chunk(Envelope::ack(2, request.header.envelope.id), MIB, &[0; 100 * KIB]),
    );
    assert!(
        matches!(status.wait(), Err(NetError::ConnectionLost { cause, .. }) if cause.kind() == io::ErrorKind::TimedOut)
    );
    assert_eq!((peer.try_receive(), client.stats().partial_messages), (None, 0));

    let _status = client.send_message_reliably(peer.id(), "again");
    assert_eq!(peer.receive().body, "again");
}

#[test]
fn a_peer_that_stops_reading_is_dropped() {
    let client = connections(|config| config.stall_timeout = Duration::from_millis(200));
    let peer = Mock::new();
    let error = client
        .send_message_reliably_sync(peer.id(), Body::from_reader(io::repeat(0), 1 << 30))
        .unwrap_err();
    assert!(
        matches!(error, NetError::ConnectionLost { cause, .. } if cause.kind() == io::ErrorKind::TimedOut)
    );
}

#[test]
fn a_message_that_is_too_long_for_a_peer_with_no_link_is_refused_before_any_of_it_is_sent() {
    let (client, mut peer) = (connections(|_| {}), Mock::new());
    let status = client.send_message_reliably(peer.id(), Body::from_reader(io::empty(), 1 << 31));
    let question = peer.receive();
    peer.ack(&question, b"");
    let error = status.wait().unwrap_err();
    assert!(matches!(error, NetError::TooLarge { size: 0x8000_0000, limit: MAX_MESSAGE_SIZE, .. }));
    assert!(!error.is_retryable() && client.stats().bytes_sent == 45);
}

#[test]
fn a_malformed_header_closes_that_connection_alone() {
    let (server, mut bystander) = (echo(|_| {}), Mock::new());
    bystander.call(server.id(), b"before");
    let header = |total: i32, chunk: i32| {
        let mut bytes = bystander.chunk(Envelope::request(9), 0, b"");
        bytes[12..20].copy_from_slice(&[total.to_be_bytes(), chunk.to_be_bytes()].concat());
        bytes
    };
    for bytes in [b"GET / HTTP/1.0\r\n\r\n".to_vec(), header(-1, 1), header(4, 5)] {
        let mut stranger = Mock::new();
        stranger.write(server.id(), &bytes);
        expect_closed(stranger.connection(server.id()));
    }
    assert_eq!(bystander.call(server.id(), b"after").body, "after");
    assert_eq!(server.stats().connections_rejected, 3);
}

#[test]
fn a_header_that_claims_two_gibibytes_commits_almost_nothing() {
    let (server, mut peer) = (echo(|_| {}), Mock::new());
    let (dialect, envelope, sender) = (Dialect::V1_1, Envelope::request(9), peer.claims);
    let mut bytes = Vec::new();
    ChunkHeader {
        dialect,
        envelope,
        total_size: MAX_MESSAGE_SIZE,
        chunk_size: MAX_MESSAGE_SIZE,
        sender,
    }
    .encode(&mut bytes);
    bytes.extend([0; 10 * KIB]);
    peer.write(server.id(), &bytes);
    eventually(|| server.stats().bytes_received == bytes.len() as u64);
    assert!((10 * KIB..128 * KIB).contains(&server.stats().transit_bytes));
}

#[test]
fn a_burst_of_empty_messages_and_a_header_sent_byte_by_byte_are_all_read() {
    let (server, mut peer) = (echo(|_| {}), Mock::new());
    let burst: Vec<_> =
        (1..=1000).flat_map(|id| peer.chunk(Envelope::request(id), 0, b"")).collect();
    peer.write(server.id(), &burst);
    (0..1000).for_each(|_| assert!(peer.receive().header.envelope.is_ack()));

    for (sent, byte) in (burst.len() as u64 + 1..).zip(peer.chunk(Envelope::request(-5), 1, b"x")) {
        peer.write(server.id(), &[byte]);
        eventually(|| server.stats().bytes_received == sent);
    }
    assert_eq!(peer.receive().header.envelope.ack_id, -5);
}

#[test]
fn a_listener_answers_each_peer_in_its_dialect_and_a_dialler_can_be_told_per_peer() {
    let node = echo(|_| {});
    for dialect in [Dialect::V1_0, Dialect::V1_1] {
        assert_eq!(Mock::speaking(dialect).call(node.id(), b"x").header.dialect, dialect);
        let mut peer = Mock::speaking(dialect);
        node.set_dialect(peer.id(), dialect);
        let _status = node.send_message_reliably(peer.id(), "x");
        assert_eq!(peer.receive().header.dialect, dialect);
    }
}

#[test]
fn an_ack_that_fails_midway_is_abandoned_for_an_error_ack_and_freed() {
    let (server, client) = (connections(|_| {}), connections(|_| {}));
    server.on_receive_message(|_| Ok(Body::from_reader(io::repeat(1).take(3 << 20), 4 << 20)));
    for _ in 0..2 {
        assert!(matches!(
            client.send_message_reliably_sync(server.id(), "get"),
            Err(NetError::Remote { .. })
        ));
    }
    let stats = client.stats();
    assert!(stats.bytes_received > 4 << 20);
    assert_eq!((stats.partial_messages, stats.connections_dialled), (0, 1));
}

#[test]
fn listening_beyond_loopback_needs_a_secret_or_an_opt_out() {
    let mut config = NetConfig::default();
    config.listen = "0.0.0.0:0".parse().unwrap();
    assert!(matches!(ConnectionManager::start(config), Err(NetError::Exposed { .. })));
}

#[cfg(target_os = "linux")]
mod addresses {
    use super::*;

    fn mock_at(address: impl std::net::ToSocketAddrs) -> Mock {
        Mock::on(TcpListener::bind(address).unwrap())
    }

    #[test]
    fn a_header_cannot_make_a_node_dial_a_third_host_unless_its_network_is_trusted() {
        let mut peer = mock_at("127.0.0.2:0");
        let mut third = mock_at(("127.0.0.3", peer.claims.port()));
        peer.claims = third.claims;
        peer.call(echo(|_| {}).id(), b"x");
        assert!(!third.has_caller());

        let trusting =
            echo(|config| config.trusted_networks = vec!["127.0.0.3/32".parse().unwrap()]);
        peer.outbound = None;
        let id = peer.request(trusting.id(), b"x");
        assert_eq!(third.receive().header.envelope.ack_id, id);
    }

    #[test]
    fn only_the_peer_that_was_asked_may_ack() {
        let (client, mut peer) = (connections(|_| {}), Mock::new());
        let status = client.send_message_reliably(peer.id(), "x");
        let request = peer.receive();
        let (mut neighbour, mut impostor) = (Mock::new(), mock_at("127.0.0.2:0"));
        impostor.claims = peer.claims;
        neighbour.ack(&request, b"forged");
        impostor.ack(&request, b"forged");
        eventually(|| client.stats().stray_acks == 2);
        peer.ack(&request, b"true");
        assert_eq!(status.wait().unwrap(), "true");
    }

    #[test]
    fn spark_on_debian_may_call_itself_by_another_address_than_its_packets_have() {
        let (client, mut peer) = (connections(|_| {}), mock_at("127.0.1.1:0"));
        peer.outbound = Some(connect_from(Ipv4Addr::LOCALHOST.into(), client.id()));
        let status = client.send_message_reliably(peer.id(), "x");
        let request = peer.receive();
        peer.ack(&request, b"y");
        assert_eq!(status.wait().unwrap(), "y");
    }

    #[test]
    fn a_node_dials_from_the_ip_that_it_listens_on() {
        let [a, b] = ["127.0.0.2:0", "127.0.0.3:0"]
            .map(|address| echo(|config| config.listen = address.parse().unwrap()));
        assert_eq!(a.send_message_reliably_sync(b.id(), "x").unwrap(), "x");
    }
}
