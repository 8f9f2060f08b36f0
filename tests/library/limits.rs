//! Peers that flood, hoard or never read, and callers that outrun the network.

use std::io::Write;
use std::thread;

use blockwire::wire::{BUSY, Envelope, Record, encode_records};
use blockwire::{BlockId, Bytes, NetError, StorageLevel};
use crossbeam_channel::bounded;

use crate::nodes::{KIB, MIB, connections, echo, node};
use crate::support::mock::{Mock, expect_closed};
use crate::support::{assert_mentions, eventually, id, noise};

#[test]
fn a_full_queue_slows_the_caller_or_refuses_one_that_must_not_wait() {
    let client = connections(|config| config.limits.pending_requests = 2);
    let mut peer = Mock::new();
    let _open = ["1", "2"].map(|body| client.send_message_reliably(peer.id(), body));
    let peer_id = peer.id();
    assert!(matches!(
        client.sender().non_blocking().send_message_reliably(peer_id, "no").wait(),
        Err(NetError::QueueFull)
    ));
    // If the test fails, dropping the client ends this wait.
    let sender = client.sender();
    let third = thread::spawn(move || sender.send_message_reliably(peer_id, "3"));
    let [first, _] = [peer.receive(), peer.receive()];
    assert!(client.stats().pending_requests == 2 && !third.is_finished());
    peer.ack(&first, b"");
    assert_eq!(peer.receive().body, "3");
}

#[test]
fn large_requests_that_fill_the_queue_do_not_hold_up_small_ones() {
    let client = connections(|config| config.limits.pending_request_bytes = MIB);
    let (silent, sender) = (Mock::new(), client.sender().non_blocking());
    let send = |size| sender.send_message_reliably(silent.id(), noise(0, size));
    let _open = send(2 * MIB);
    assert!(matches!(send(MIB).wait(), Err(NetError::QueueFull)));
    assert!(!send(10).is_settled());
}

#[test]
fn reading_pauses_behind_a_slow_handler_and_resumes_with_no_new_bytes() {
    let server = connections(|config| config.limits.transit_bytes = Some(4 * MIB));
    let client = connections(|_| {});
    let (release, released) = bounded::<()>(0);
    server.on_receive_message(move |_| Ok(released.iter().count().to_string()));
    let statuses: Vec<_> =
        (0..200).map(|_| client.send_message_reliably(server.id(), noise(0, 100 * KIB))).collect();
    eventually(|| server.stats().transit_bytes > MIB);
    assert!(server.stats().transit_bytes < 2 * MIB);
    drop(release);
    for status in statuses {
        assert_eq!(status.wait().unwrap(), "0");
    }
}

#[test]
fn a_peer_that_owes_an_ack_is_still_read_and_its_excess_is_refused() {
    let server = connections(|config| config.limits.transit_bytes = Some(MIB));
    let mut peer = Mock::new();
    let (release, released) = bounded::<()>(0);
    server.on_receive_message(move |_| Ok(released.iter().count().to_string()));
    let status = server.send_message_reliably(peer.id(), "ours");
    let ours = peer.receive();
    (0..100).for_each(|_| assert!(peer.request(server.id(), &[0; 100 * KIB]) > 0));
    peer.ack(&ours, b"got through");
    assert_eq!(status.wait().unwrap(), "got through");
    assert!(peer.receive().body.starts_with(BUSY.as_bytes()));
    drop(release);
}

#[test]
fn a_peer_that_hoards_the_budget_gives_way_to_others() {
    let server = echo(|config| config.limits.transit_bytes = Some(4 * MIB));
    let mut hoarder = Mock::new();
    for id in 1..=4 {
        hoarder.write(server.id(), &hoarder.chunk(Envelope::request(id), MIB, &[0; 1000 * KIB]));
    }
    eventually(|| server.stats().bytes_received > 4000 * KIB as u64);
    assert_eq!(Mock::new().call(server.id(), &[7; MIB]).body.len(), MIB);
    assert!(hoarder.receive().body.starts_with(BUSY.as_bytes()));
    assert!(server.stats().transit_bytes <= 4 * MIB);
}

#[test]
fn one_peer_floods_while_another_is_served() {
    let (server, mut flooder) = (echo(|_| {}), Mock::new());
    let burst = flooder.chunk(Envelope::ack(1, 1), 0, b"").repeat(10_000);
    let mut connection = flooder.connection(server.id()).try_clone().unwrap();
    // The flood ends when the server does, also if the test fails.
    let flood = thread::spawn(move || while connection.write_all(&burst).is_ok() {});
    eventually(|| server.stats().stray_acks > 0);
    let mut pinger = Mock::new();
    (0..20).for_each(|_| assert_eq!(pinger.call(server.id(), b"ping").body, "ping"));
    drop(server);
    flood.join().unwrap();
}

#[test]
fn a_client_that_asks_and_never_reads_gets_a_bounded_queue_and_starves_nobody() {
    let (server, mut greedy) = (node(|_| {}), Mock::new());
    server.put(&id("a"), noise(0, MIB), StorageLevel::MEMORY_ONLY_SER).unwrap();
    let get = encode_records([&Record::get(id("a"))]);
    (0..2000).for_each(|_| assert!(greedy.request(server.id(), &get) > 0));
    let stats = || server.connection_manager().stats();
    eventually(|| stats().messages_received == 2000);
    assert!(stats().queued_reply_bytes <= 18 * MIB, "{:?}", stats());
    assert!(node(|_| {}).client().get(server.id(), &id("a")).unwrap().unwrap() == noise(0, MIB));
}

#[test]
fn a_tiny_request_for_a_huge_reply_is_refused_before_anything_is_read() {
    let (server, mut peer) = (node(|_| {}), Mock::new());
    server.put(&id("a"), noise(0, MIB), StorageLevel::DISK_ONLY).unwrap();
    // 2048 copies are over the limit only with their framing, and 4096 would wrap to a small size.
    for copies in [2048, 4096, 100_000] {
        let ack = peer.call_with(server.id(), &vec![Record::get(id("a")); copies]);
        assert!(ack.header.envelope.error);
        assert_mentions(String::from_utf8_lossy(&ack.body), "over the limit of 2147483647");
    }
    assert_eq!(server.stats().hits, 0);
}

#[test]
fn past_the_limits_on_size_records_and_names_the_error_names_the_limit() {
    let server = node(|config| {
        let limits = &mut config.net.limits;
        (limits.message_size, limits.records_per_batch, limits.name_length) = (5000, 3, 10);
    });
    let mut peer = Mock::new();
    for (records, cause) in [
        (vec![Record::put(id("a"), noise(0, 5000), StorageLevel::DISK_ONLY)], "limit of 5000"),
        (vec![Record::get(id("a")); 4], "limit of 3 records"),
        (
            vec![Record::put(id("12345678901"), "x", StorageLevel::MEMORY_ONLY_SER)],
            "limit of 10 characters",
        ),
    ] {
        assert_mentions(
            String::from_utf8_lossy(&peer.call_with(server.id(), &records).body),
            cause,
        );
    }
    assert!(
        !peer
            .call_with(
                server.id(),
                &[Record::put(id("数据数据数据数据数据"), "x", StorageLevel::DISK_ONLY)]
            )
            .header
            .envelope
            .error
    );
    assert_eq!(server.list().len(), 1);
}

#[test]
fn too_many_unfinished_messages_close_the_connection_that_has_them() {
    for (per_connection, total) in [(10, 1000), (1000, 10)] {
        let server = echo(|config| {
            (config.limits.partial_messages_per_connection, config.limits.partial_messages) =
                (per_connection, total);
        });
        let mut peer = Mock::new();
        let starts: Vec<_> =
            (1..=11).flat_map(|id| peer.chunk(Envelope::request(id), 2, b"x")).collect();
        peer.connection(server.id()).write_all(&starts).unwrap();
        expect_closed(peer.connection(server.id()));
        assert_eq!((server.stats().partial_messages, server.stats().transit_bytes), (0, 0));
    }
}

#[test]
fn a_connection_past_the_limit_is_closed_at_once() {
    let server = echo(|config| config.limits.connections = 1);
    let mut first = Mock::new();
    let mut second = Mock::new();
    first.call(server.id(), b"x");
    expect_closed(second.connection(server.id()));
    assert_mentions(
        server.send_message_reliably_sync(second.id(), "x").unwrap_err(),
        "limit of 1 connections",
    );
}

#[test]
fn two_nodes_that_flood_each_other_with_large_puts_and_gets_both_finish() {
    let nodes = [(); 2].map(|()| node(|config| config.store.memory = Some(8 << 20)));
    let flood = |from: usize| {
        let (client, peer) = (nodes[from].client(), nodes[1 - from].id());
        let blocks: Vec<_> = (0..24)
            .map(|n| (BlockId::task_result(n), noise(n, (1 + n as usize % 6) * MIB)))
            .collect();
        let put = |(id, bytes): &(BlockId, Bytes)| {
            client.put_async(peer, id, bytes.clone(), StorageLevel::MEMORY_AND_DISK_SER)
        };
        let puts: Vec<_> = blocks.iter().map(put).collect();
        let gets: Vec<_> = puts
            .into_iter()
            .zip(&blocks)
            .map(|(put, (id, _))| put.wait().map(|_| client.get_async(peer, id)).unwrap())
            .collect();
        assert!(
            gets.into_iter()
                .zip(&blocks)
                .all(|(get, (_, bytes))| get.wait().unwrap().unwrap() == bytes)
        );
    };
    thread::scope(|scope| drop([scope.spawn(|| flood(0)), scope.spawn(|| flood(1))]));
}

#[test]
fn acks_that_nobody_asked_for_and_repeated_logins_hold_nothing() {
    let (server, mut peer) = (echo(|_| {}), Mock::new());
    peer.write(server.id(), &peer.chunk(Envelope::ack(2, 77), 4096, &[0; 4095]));
    eventually(|| server.stats().stray_acks == 1);
    (3..5).for_each(|id| peer.send(server.id(), Envelope::security(id), b""));
    expect_closed(peer.connection(server.id()));
}

#[test]
fn many_small_hoarders_give_way_to_one_larger_request() {
    let server = echo(|config| config.limits.transit_bytes = Some(4 * MIB));
    let mut hoarders: Vec<_> = (0..60).map(|_| Mock::new()).collect();
    for peer in &mut hoarders {
        peer.write(server.id(), &peer.chunk(Envelope::request(2), 64 * KIB, &[0; 64 * KIB - 1]));
    }
    // A client retries a busy node, and the hoarders only get older.
    let client = connections(|_| {});
    eventually(|| server.stats().partial_messages == 60);
    eventually(|| client.send_message_reliably_sync(server.id(), noise(0, MIB)).is_ok());
}

#[test]
fn clients_that_never_read_a_disk_block_share_a_bounded_read_ahead_and_give_way() {
    let server = node(|config| config.store.memory = Some(1 << 20));
    server.put(&id("a"), noise(0, 40 * MIB), StorageLevel::DISK_ONLY).unwrap();
    let mut idlers: Vec<_> = (0..40).map(|_| Mock::new()).collect();
    for peer in &mut idlers {
        assert!(peer.request(server.id(), &encode_records([&Record::get(id("a"))])) > 0);
    }
    eventually(|| {
        server.connection_manager().stats().sending_connections < 40 && server.stats().hits == 40
    });
    assert!(
        node(|_| {}).client().get(server.id(), &id("a")).unwrap().unwrap() == noise(0, 40 * MIB)
    );
}

#[test]
fn a_small_get_passes_large_ones_that_have_filled_the_reply_queue() {
    let (server, mut peer) = (node(|_| {}), Mock::new());
    server.put(&id("large"), noise(0, 60 * MIB), StorageLevel::MEMORY_ONLY_SER).unwrap();
    server.put(&id("small"), "x", StorageLevel::MEMORY_ONLY_SER).unwrap();
    let [.., small] = ["large", "large", "large", "small"]
        .map(|name| peer.request(server.id(), &encode_records([&Record::get(id(name))])));
    eventually(|| server.connection_manager().stats().messages_received == 4);
    assert_eq!(peer.receive().header.envelope.ack_id, small);
}
