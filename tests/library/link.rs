//! What two blockwire nodes do beyond Spark's protocol.

use std::io::{self, Read};
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use blockwire::master::{BlockManagerMaster, MasterServer};
use blockwire::wire::link::{self, Frame, Mark};
use blockwire::wire::{Envelope, Inbox, Record, RecordHead, RecordKind, encode_records};
use blockwire::{
    BlockId, BlockManager, Body, Bytes, Error, LocalMaster, Master, NetError, StorageLevel,
};

use crate::cluster::Cluster;
use crate::nodes::{KIB, MIB, connections, echo, node};
use crate::support::mock::Mock;
use crate::support::relay::{BACK, FORTH, Relay};
use crate::support::{assert_mentions, eventually, id, noise};

const MEMORY: StorageLevel = StorageLevel::MEMORY_ONLY_SER;
const DISK: StorageLevel = StorageLevel::DISK_ONLY;

fn roomy() -> BlockManager {
    node(|config| config.store.memory = Some(256 << 20))
}

fn received(node: &BlockManager) -> usize {
    node.connection_manager().stats().bytes_received as usize
}

fn rest_of(mut stream: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn a_node_under_another_port_answers_on_the_one_connection_and_dials_nobody() {
    let (server, client) = (node(|_| {}), node(|_| {}));
    let relay = Relay::to(server.id());
    client.client().put(relay.id(), &id("a"), noise(1, 5 * MIB), DISK).unwrap();
    assert!(client.client().get(relay.id(), &id("a")).unwrap() == Some(noise(1, 5 * MIB)));
    assert_eq!(
        (relay.connections(), server.connection_manager().stats().connections_dialled),
        (1, 0)
    );
}

#[test]
fn a_peer_that_dials_back_gets_no_more_marks_in_its_headers() {
    let (client, mut peer) = (connections(|_| {}), Mock::new());
    let status = client.send_message_reliably(peer.id(), "first");
    let request = peer.receive();
    peer.ack(&request, b"");
    status.wait().unwrap();
    let (_open, mut header) = (client.send_message_reliably(peer.id(), ()), [1; 45]);
    peer.inbound.unwrap().0.read_exact(&mut header).unwrap();
    assert_eq!((&header[25..29], &header[41..]), (&[0; 4][..], &[0; 4][..]));
}

#[test]
fn no_flipped_bit_of_a_sealed_chunk_or_a_frame_passes_for_anything() {
    let mock = Mock::new();
    let mut chunk = mock.chunk(Envelope::request(2), 4, b"body");
    link::seal(&mut chunk[..45], crc32fast::hash(b"body"));
    assert!(Inbox::new().receive(&mut &chunk[..]).unwrap().is_some());
    let frame = Frame::Window { id: 2, limit: 4 * MIB }.encode(mock.claims);
    assert!(matches!(link::mark_of(&frame), Ok(Mark::Frame(Some(_)))));
    for stream in [chunk.clone(), [frame, chunk].concat()] {
        for bit in 0..stream.len() * 8 {
            let mut damaged = stream.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(!matches!(Inbox::new().receive(&mut &damaged[..]), Ok(Some(_))), "bit {bit}");
        }
    }
}

#[test]
fn a_damaged_put_or_get_is_sent_again_even_if_it_is_the_first() {
    for (size, offset) in [(100, 10), (100, 26), (100, 90), (3 * MIB, 2000), (30 * MIB, 20 * MIB)] {
        let (server, client) = (node(|_| {}), node(|_| {}));
        let relay = Relay::to(server.id());
        relay.flip(FORTH, offset);
        client.client().put(relay.id(), &id("a"), noise(1, size), MEMORY).unwrap();
        assert!(server.get(&id("a")).unwrap() == Some(noise(1, size)));
        relay.flip(BACK, offset);
        assert!(client.client().get(relay.id(), &id("a")).unwrap() == Some(noise(1, size)));
        relay.flip(BACK, offset);
        assert!(rest_of(client.client().stream(vec![relay.id()], &id("a"), ..)) == noise(1, size));
        assert_eq!(relay.connections(), 4);
    }
}

#[test]
fn a_paused_stream_holds_up_nothing_else_and_outlasts_every_timeout() {
    let short = Duration::from_millis(400);
    let hasty = || {
        node(|config| {
            (config.store.memory, config.net.ack_timeout, config.net.stall_timeout) =
                (Some(256 << 20), short * 3, short * 3);
        })
    };
    let (server, client) = (hasty(), hasty());
    for (name, seed, level) in [("a", 1, MEMORY), ("b", 2, DISK), ("c", 3, MEMORY)] {
        server.put(&id(name), noise(seed, 40 * MIB), level).unwrap();
    }
    let [a, b, c] =
        ["a", "b", "c"].map(|name| client.client().stream(vec![server.id()], &id(name), ..));
    assert!(rest_of(c) == noise(3, 40 * MIB));
    // This request is younger than the streams, and times out.
    let silent = Mock::new();
    let sender = client.connection_manager().sender().with_ack_timeout(short * 7);
    assert!(matches!(
        sender.send_message_reliably(silent.id(), "x").wait(),
        Err(NetError::Timeout { .. })
    ));
    assert!(received(&client) < (40 + 2 * 10) * MIB);
    assert!(rest_of(b) == noise(2, 40 * MIB) && rest_of(a) == noise(1, 40 * MIB));
    assert!(received(&client) < 121 * MIB, "something was sent twice");
}

#[test]
fn a_paused_stream_whose_block_is_wanted_for_memory_goes_on_from_disk() {
    let (server, client) = (node(|_| {}), node(|_| {}));
    server.put(&id("a"), noise(1, 40 * MIB), StorageLevel::MEMORY_AND_DISK_SER).unwrap();
    let mut stream = client.client().stream(vec![server.id()], &id("a"), ..);
    stream.read_exact(&mut [0; 10]).unwrap();
    server.put(&id("new"), noise(2, 40 * MIB), MEMORY).unwrap();
    assert!(rest_of(stream) == noise(1, 40 * MIB)[10..]);
}

#[tokio::test]
async fn a_stream_can_be_awaited_and_says_when_its_block_is_missing() {
    let server = node(|_| {});
    server.put(&id("a"), noise(1, 3 * MIB), DISK).unwrap();
    let (mut stream, mut bytes) =
        (server.client().stream(vec![server.id()], &id("a"), 5..), Vec::new());
    while let Some(piece) = stream.next_piece().await {
        bytes.extend(piece.unwrap());
    }
    assert!(bytes == noise(1, 3 * MIB)[5..]);
    let missing = server.client().stream(vec![server.id()], &id("b"), ..).next_piece().await;
    assert!(matches!(missing, Some(Err(Error::NotFound { .. }))));
}

#[test]
fn dropping_a_stream_or_a_fetcher_stops_the_transfer() {
    let (server, client) = (roomy(), node(|_| {}));
    server.put(&id("a"), noise(1, 200 * MIB), MEMORY).unwrap();
    let is_over = || {
        server.connection_manager().stats().queued_reply_bytes
            + client.connection_manager().stats().partial_messages
            == 0
    };
    let mut stream = client.client().stream(vec![server.id()], &id("a"), ..);
    stream.read_exact(&mut [0]).unwrap();
    drop(stream);
    eventually(is_over);
    assert!(received(&client) < 12 * MIB);

    let relay = Relay::to(server.id());
    let fetcher = client.fetch([(relay.id(), id("a"), 200 << 20)], Default::default());
    eventually(|| client.connection_manager().stats().partial_messages > 0);
    drop(fetcher);
    let at_drop = received(&client);
    eventually(is_over);
    assert!(received(&client) < (at_drop + 40 * MIB).min(200 * MIB));
}

#[test]
fn a_connection_that_a_firewall_forgot_is_found_out_and_replaced() {
    let cluster = Cluster::new();
    let (server, spare) = (
        cluster.node_with(|config| config.net.silence_timeout = Duration::from_millis(400)),
        node(|_| {}),
    );
    let relay = Relay::to(spare.id());
    cluster.0.register(relay.id()).unwrap();
    for name in ["before", "after"] {
        assert_eq!(server.put(&id(name), "x", StorageLevel::DISK_ONLY_2).unwrap().copies, 2);
        relay.forget();
    }
}

#[test]
fn a_silent_peer_is_told_from_one_whose_handler_is_slow() {
    let client = connections(|config| config.silence_timeout = Duration::from_secs(2));
    let (slow, (release, released)) = (connections(|_| {}), crossbeam_channel::bounded::<()>(0));
    slow.on_receive_message(move |_| Ok(released.iter().count().to_string()));
    let waiting = client.send_message_reliably(slow.id(), "x");
    let gone = echo(|_| {});
    let relay = Relay::to(gone.id());
    client.send_message_reliably_sync(relay.id(), "x").unwrap();
    relay.forget();
    assert_mentions(
        client.send_message_reliably_sync(relay.id(), "x").unwrap_err(),
        "silent for 2s",
    );
    drop(release);
    assert_eq!(waiting.wait().unwrap(), "0");
}

#[test]
fn a_range_is_cut_to_its_block_wherever_that_lies() {
    let (server, bytes) = (node(|_| {}), noise(1, 700 * KIB));
    let edges = [0, 1, 256 * KIB - 1, 256 * KIB, 512 * KIB + 7, 700 * KIB, 800 * KIB];
    for (name, level) in [("m", MEMORY), ("d", DISK)] {
        server.put(&id(name), bytes.clone(), level).unwrap();
        for (start, end) in edges.into_iter().flat_map(|start| edges.map(|end| (start, end))) {
            let got = server
                .client()
                .get_range(server.id(), &id(name), start as u64..end as u64)
                .unwrap()
                .unwrap();
            assert!(got.iter().eq(bytes.iter().take(end).skip(start)), "{name} {start}..{end}");
        }
    }
    assert_eq!(server.client().get_range(server.id(), &id("none"), 1..2).unwrap(), None);
    assert!(received(&server) < 20 * MIB);
}

#[test]
fn a_peer_with_no_link_is_asked_for_the_whole_block_and_never_for_a_range() {
    let (client, mut peer) = (node(|_| {}), Mock::new());
    let get = client.client().get_range_async(peer.id(), &id("a"), 1..=2);
    let stream = client.client().stream(vec![peer.id()], &id("a"), 3..);
    let mut gets = 0;
    while gets < 2 {
        let request = peer.receive();
        assert!(request.body.is_empty() || request.body == encode_records([&Record::get(id("a"))]));
        gets += usize::from(!request.body.is_empty());
        peer.ack(&request, &encode_records([&Record::got(id("a"), "hello")]));
    }
    assert_eq!((get.wait().unwrap().unwrap(), rest_of(stream)), ("el".into(), b"lo".into()));
}

#[test]
fn records_round_trip_on_both_sides_of_two_gibibytes() {
    for data_len in (i32::MAX as usize - 40..i32::MAX as usize + 9).chain([5 << 30, (3 << 40) + 1])
    {
        for kind in [RecordKind::Got, RecordKind::Put(DISK.into())] {
            let (head, mut bytes) = (RecordHead { kind, id: id("a"), data_len }, Vec::new());
            head.encode(&mut bytes);
            assert_eq!(
                (bytes.len(), RecordHead::decode(&mut &bytes[..])),
                (head.encoded_len(), Ok(head))
            );
        }
    }
}

#[test]
fn a_message_of_over_two_gibibytes_goes_as_the_first_on_its_link_and_as_an_ack() {
    use blockwire::net::{Handler, Refusal, Request, Responder, Spool};

    const SIZE: u64 = (2 << 30) + 12_345;
    struct Counts(u64);
    impl io::Write for Counts {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.len() as u64;
            Ok(bytes.len())
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    impl Spool for Counts {
        fn finish(self: Box<Self>, responder: Responder) {
            responder.reply(zeros(self.0));
        }
    }
    impl Handler for Counts {
        fn handle(&self, _: Request, responder: Responder) {
            responder.reply(());
        }
        fn spool(&self, _: &[u8], _: usize) -> Result<Option<Box<dyn Spool>>, Refusal> {
            Ok(Some(Box::new(Self(0))))
        }
    }
    // Pages that are only read take no memory.
    fn zeros(len: u64) -> Body {
        vec![0; len as usize].into()
    }

    let (server, client) = (connections(|_| {}), connections(|_| {}));
    server.set_handler(Counts(0));
    assert_eq!(
        client.sender().send_message_into(server.id(), zeros(SIZE), Counts(0)).wait().unwrap().0,
        SIZE
    );
}

#[test]
fn received_blocks_are_aligned_whatever_their_names_and_neighbours() {
    let (server, client) = (roomy(), node(|_| {}));
    let sizes = [4096, 7, 5001, 16 * KIB - 1, 16 * KIB + 3, 70_001, MIB + 1];
    let blocks =
        Vec::from_iter((0..100).map(|n| (id(&"x".repeat(n + 1)), noise(n as u64, sizes[n % 7]))));
    for (n, (id, bytes)) in blocks.iter().enumerate() {
        server.put(id, bytes.clone(), [MEMORY, DISK][n % 2]).unwrap();
    }
    let check = |id: &BlockId, got: Bytes| {
        assert!(
            got == blocks[id.name().len() - 1].1
                && (got.len() < 4096 || got.as_ptr().addr().is_multiple_of(64)),
            "{id}"
        );
    };
    let ids = Vec::from_iter(blocks.iter().map(|(id, _)| id.clone()));
    let batch = client.client().get_many(server.id(), &ids).unwrap();
    // Large blocks of a batch lie in one buffer, so none has been copied.
    let [first, second] = [4, 5].map(|n| batch[n].clone().unwrap().unwrap().as_ptr_range());
    assert!((0..200).contains(&second.start.addr().wrapping_sub(first.end.addr())));
    for (id, got) in ids.iter().zip(batch) {
        check(id, got.unwrap().unwrap());
        check(id, client.client().get(server.id(), id).unwrap().unwrap());
    }
    for fetcher in [&client, &server] {
        let wanted = ids.iter().map(|id| (server.id(), id.clone(), 1));
        fetcher.fetch(wanted, Default::default()).for_each(|(id, got)| check(&id, got.unwrap()));
    }
}

#[test]
fn a_node_is_listed_where_it_advertises_only_if_the_master_finds_it_there() {
    let master = Arc::new(LocalMaster::default());
    let server = MasterServer::start(master.clone(), Default::default()).unwrap();
    let advertising = |address: String| {
        node(|config| {
            config.master = Some(Master::Named(
                format!("localhost:{}", server.id().addr().port()).parse().unwrap(),
            ));
            (config.net.advertise, config.heartbeat) =
                (address.parse().ok(), Duration::from_millis(50));
            config.master_timeout = Duration::from_millis(500);
        })
    };
    let published = TcpListener::bind("127.0.0.1:0").unwrap();
    let hidden = advertising(published.local_addr().unwrap().to_string());
    let relay = Relay::on(published, hidden.connection_manager().id());
    eventually(|| hidden.is_registered());
    hidden.put(&id("a"), "x", DISK).unwrap();
    assert_eq!(
        (hidden.id(), master.locations(&[id("a")]).unwrap()[0][0].node),
        (relay.id(), relay.id())
    );

    let impostor = advertising(relay.id().to_string());
    assert!(!impostor.is_registered() && master.locations(&[id("a")]).unwrap()[0].len() == 1);
}

#[test]
fn a_host_that_drops_every_packet_is_not_said_to_have_accepted() {
    // A listener whose backlog is full drops each new SYN.
    let full = crate::support::mock::ClosedPort::new().open(0);
    let _queued = std::net::TcpStream::connect(full.id().addr()).unwrap();
    let client = connections(|config| config.ack_timeout = Duration::from_millis(200));
    assert_mentions(
        client.send_message_reliably_sync(full.id(), "x").unwrap_err(),
        "cannot connect to",
    );
}

#[test]
fn a_damaged_file_that_goes_out_unread_is_caught_by_its_receiver_and_then_by_its_holder() {
    use std::os::unix::fs::FileExt;

    let (damaged, sound, client) = (node(|_| {}), node(|_| {}), node(|_| {}));
    for server in [&damaged, &sound] {
        server.put(&id("a"), noise(1, 5 * MIB + 1), DISK).unwrap();
        assert!(client.client().get(server.id(), &id("a")).unwrap() == Some(noise(1, 5 * MIB + 1)));
    }
    let file = std::fs::File::options()
        .write(true)
        .open(damaged.file_segment(&id("a")).unwrap().path)
        .unwrap();
    file.write_all_at(b"rot", 3 << 20).unwrap();
    let stream = client.client().stream(vec![damaged.id(), sound.id()], &id("a"), ..);
    assert!(rest_of(stream) == noise(1, 5 * MIB + 1) && !damaged.contains(&id("a")));
    let redials = u64::from(cfg!(target_os = "linux"));
    assert_eq!(client.connection_manager().stats().connections_dialled, 2 + redials);
}

#[test]
fn segments_of_a_shared_file_arrive_whole_wherever_they_start() {
    let (server, client) =
        (node(|config| config.store.consolidate_shuffle_files = true), node(|_| {}));
    let sizes = [5, 2 * MIB + 3, 200 * KIB, 4 * MIB];
    for (map, size) in (0..).zip(sizes) {
        let mut writer = server.shuffle_writer(0, map, 1);
        writer.write(0, &noise(map.into(), size)).unwrap();
        writer.commit().unwrap();
        assert!(
            client.client().get(server.id(), &BlockId::shuffle(0, map, 0)).unwrap()
                == Some(noise(map.into(), size))
        );
    }
    let batch = client
        .client()
        .get_many(server.id(), &[0, 1, 2, 3].map(|map| BlockId::shuffle(0, map, 0)))
        .unwrap();
    assert!(
        (0..)
            .zip(sizes)
            .zip(batch)
            .all(|((map, size), got)| got.unwrap() == Some(noise(map, size)))
    );
}

#[test]
fn puts_that_have_left_for_a_slow_path_do_not_time_out_while_they_move_or_wait_their_turn() {
    let (server, client) =
        (node(|_| {}), node(|config| config.net.ack_timeout = Duration::from_secs(3)));
    let relay = Relay::to(server.id());
    relay.slow_down(FORTH, 200);
    let put =
        |n, size| client.client().put_async(relay.id(), &BlockId::rdd(0, n), noise(1, size), DISK);
    for put in
        Vec::from_iter([put(0, 900 * KIB)].into_iter().chain((1..20).map(|n| put(n, 10 * KIB))))
    {
        put.wait().unwrap();
    }
}

#[test]
fn a_stream_outlives_any_number_of_cuts_that_let_it_get_further() {
    let (server, client) = (node(|_| {}), node(|_| {}));
    server.put(&id("a"), noise(1, 60 * MIB), MEMORY).unwrap();
    let relay = Relay::to(server.id());
    let (mut stream, mut bytes) =
        (client.client().stream(vec![relay.id()], &id("a"), ..), Vec::new());
    for _ in 0..4 {
        stream.by_ref().take(12 << 20).read_to_end(&mut bytes).unwrap();
        relay.cut(BACK, 0);
    }
    stream.read_to_end(&mut bytes).unwrap();
    assert!(bytes == noise(1, 60 * MIB) && relay.connections() == 5);
}
