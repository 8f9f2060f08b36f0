//! The engine's code may block, panic or call the library, and the node carries on.

use std::error::Error as _;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use blockwire::net::{Link, Tap};
use blockwire::wire::BUSY;
use blockwire::{
    BlockClient, BlockId, BlockManager, BlockSelector, Body, Error, FetchConfig, Master, NetError,
    StorageLevel,
};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use crate::cluster::Cluster;
use crate::nodes::{Gated, KIB, MIB, connections, echo, node};
use crate::support::mock::Mock;
use crate::support::{PATIENCE, assert_mentions, id, noise};

const DISK: StorageLevel = StorageLevel::DISK_ONLY;
/// Far more than any pool starts with.
const MANY: usize = 40;

/// A reader and writer that blocks, as on a full pipe, until its [`Blockage`] is dropped.
#[derive(Clone)]
struct Stuck(Sender<()>, Receiver<()>);

struct Blockage {
    entered: Receiver<()>,
    _release: Sender<()>,
}

fn stuck() -> (Stuck, Blockage) {
    let ((enter, entered), (_release, released)) = (unbounded(), bounded(0));
    (Stuck(enter, released), Blockage { entered, _release })
}

impl Stuck {
    fn block(&self) -> io::Result<usize> {
        let _ = self.0.send(());
        let _ = self.1.recv();
        Err(io::ErrorKind::BrokenPipe.into())
    }
}

impl Blockage {
    fn wait_for(&self, count: usize) {
        (0..count).for_each(|_| self.entered.recv_timeout(PATIENCE).unwrap());
    }
}

impl Read for Stuck {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.block()
    }
}

impl Write for Stuck {
    fn write(&mut self, _: &[u8]) -> io::Result<usize> {
        self.block()
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A large put to disk, and a get of it, use the handlers, a spool and the disk threads.
#[track_caller]
fn assert_serves(server: &BlockManager) {
    let (other, bytes) = (node(|_| {}), noise(7, 3 * MIB));
    let put = other.client().put_async(server.id(), &id("probe"), bytes.clone(), DISK);
    put.wait_timeout(PATIENCE).unwrap().unwrap();
    let get = other.client().get_async(server.id(), &id("probe"));
    assert!(get.wait_timeout(PATIENCE).unwrap().unwrap() == Some(bytes));
}

#[test]
fn callbacks_that_wait_for_each_other_may_all_fetch_a_local_block() {
    let (server, mut peer) = (Arc::new(node(|_| {})), Mock::new());
    server.put(&id("local"), "x", DISK).unwrap();
    let ((stuck, blockage), (tell, hear)) = (stuck(), unbounded());
    for _ in 0..MANY {
        let (node, stuck, tell) = (Arc::clone(&server), stuck.clone(), tell.clone());
        server.connection_manager().send_message_reliably(peer.id(), "x").on_complete(move |_| {
            let _ = stuck.block();
            let fetched = node.fetch([(node.id(), id("local"), 1)], Default::default());
            tell.send(fetched.map(|(_, bytes)| bytes.unwrap()).collect::<Vec<_>>()).unwrap();
        });
        let request = peer.receive();
        peer.ack(&request, b"");
    }
    blockage.wait_for(MANY);
    assert_serves(&server);
    drop(blockage);
    (0..MANY).for_each(|_| assert_eq!(hear.recv_timeout(PATIENCE).unwrap(), ["x"]));
}

#[test]
fn handlers_that_block_or_call_back_do_not_keep_another_peer_waiting() {
    let (server, (stuck, blockage)) = (connections(|_| {}), stuck());
    let (sender, own) = (server.sender(), server.id());
    server.on_receive_message(move |request| match &request.body[..] {
        b"block" => Ok(stuck.block()?.to_string().into()),
        b"nested" => Ok(sender.send_message_reliably(own, "plain").wait()?),
        _ => Ok(request.body),
    });
    let clients: Vec<_> = (0..MANY / 4).map(|_| connections(|_| {})).collect();
    let block = |n: usize| clients[n / 4].send_message_reliably(own, "block");
    let _blocked: Vec<_> = (0..MANY).map(block).collect();
    blockage.wait_for(MANY);
    assert_eq!(Mock::new().call(own, b"nested").body, "plain");
}

#[test]
fn blocked_writers_stop_neither_the_disk_nor_shutdown() {
    let (server, asker, (stuck, blockage)) = (node(|_| {}), node(|_| {}), stuck());
    server.put(&id("small"), "x", DISK).unwrap();
    server.put(&id("large"), noise(1, 30 * MIB), DISK).unwrap();
    let get = |name| {
        let stuck = stuck.clone();
        asker.client().get_streamed_async(vec![server.id()], &id(name), move || stuck.clone())
    };
    let mut gets: Vec<_> = (0..MANY).map(|_| get("small")).collect();
    blockage.wait_for(MANY);
    gets.push(get("large"));
    blockage.wait_for(1);
    assert_serves(&asker);
    assert_serves(&server);
    asker.shutdown();
    for get in gets {
        assert!(matches!(get.wait_timeout(PATIENCE).unwrap(), Err(Error::Net(NetError::Shutdown))));
    }
}

#[test]
fn blocked_readers_stop_no_other_message_to_their_peer() {
    let (server, client, (stuck, blockage)) = (echo(|_| {}), connections(|_| {}), stuck());
    let send = |body| client.send_message_reliably(server.id(), body);
    let blocked: Vec<_> = (0..6).map(|_| send(Body::from_reader(stuck.clone(), 3 << 20))).collect();
    for body in [noise(1, 3 * MIB).into(), Body::from_reader(io::repeat(1), 3 << 20)] {
        assert_eq!(send(body).wait_timeout(PATIENCE).unwrap().unwrap().len(), 3 * MIB);
    }
    drop(blockage);
    assert!(blocked.into_iter().all(|status| matches!(status.wait(), Err(NetError::Body(_)))));
}

#[test]
fn a_reader_or_writer_whose_drop_blocks_is_not_dropped_on_the_loop() {
    struct Lingers(Stuck);
    impl Drop for Lingers {
        fn drop(&mut self) {
            let _ = self.0.block();
        }
    }
    impl Read for Lingers {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Ok(0)
        }
    }
    impl Write for Lingers {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            Ok(bytes.len())
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let (server, closed, (stuck, blockage)) =
        (node(|_| {}), crate::support::mock::ClosedPort::new(), stuck());
    let body = Body::from_reader(Lingers(stuck.clone()), 1);
    let sent =
        server.connection_manager().sender().send_message_into(closed.id(), body, Lingers(stuck));
    blockage.wait_for(2);
    assert_serves(&server);
    drop(blockage);
    assert!(matches!(sent.wait(), Err(NetError::Connect { .. })));
}

#[test]
fn a_closure_that_panics_on_a_retry_fails_its_call_alone() {
    let (server, mut peer) = (node(|_| {}), Mock::new());
    let first_time_only = || {
        let has_run = AtomicBool::new(false);
        move || assert!(!has_run.swap(true, Relaxed), "planted")
    };
    let (for_put, for_get) = (first_time_only(), first_time_only());
    let put = server.client().put_streamed_async(
        peer.id(),
        &id("a"),
        move || {
            let _: () = for_put();
            ().into()
        },
        DISK,
    );
    let open = move || {
        for_get();
        Vec::new()
    };
    let get = server.client().get_streamed_async(vec![peer.id()], &id("a"), open);
    for request in [peer.receive(), peer.receive()] {
        peer.refuse(&request, BUSY);
    }
    assert_mentions(put.wait().unwrap_err(), "panicked: planted");
    assert_mentions(get.wait().unwrap_err(), "panicked: planted");
    assert_serves(&server);
}

#[test]
fn a_closure_that_cannot_open_its_stream_gives_its_error_as_the_source() {
    let (connections, peer) = (connections(|_| {}), Mock::new());
    let client = BlockClient::new(connections.sender());
    let denied = || io::Error::from(io::ErrorKind::PermissionDenied);
    let put = client.try_put_streamed_async(peer.id(), &id("a"), move || Err(denied()), DISK);
    let get = client
        .try_get_streamed_async(vec![peer.id()], &id("a"), .., move || Err::<Vec<u8>, _>(denied()));
    for error in [put.wait().unwrap_err(), get.wait().unwrap_err()] {
        let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
        assert_eq!(source.map(io::Error::kind), Some(io::ErrorKind::PermissionDenied), "{error}");
    }
    assert_eq!(connections.stats().connections_dialled, 0);
}

#[test]
fn a_tap_that_panics_does_not_stop_the_node() {
    #[derive(Debug)]
    struct Panics;
    impl Tap for Panics {
        fn opened(&self, _: Link) {}
        fn bytes(&self, _: Link, _: &[u8]) {
            panic!("planted");
        }
        fn closed(&self, _: Link) {
            panic!("planted");
        }
    }
    assert_serves(&node(|config| config.net.tap = Some(Arc::new(Panics))));
}

#[test]
fn a_put_that_waits_for_room_to_send_its_replica_does_not_hold_its_name() {
    let cluster = Cluster::new();
    let server = cluster.node_with(|config| config.net.limits.pending_requests = 1);
    let (_spare, mut peer) = (cluster.node_with(|_| {}), Mock::new());
    // This put learns of the spare node, so that the next would send its replica at once.
    server.put(&id("first"), "x", StorageLevel::DISK_ONLY_2).unwrap();
    let _fills_the_gate = server.connection_manager().send_message_reliably(peer.id(), "x");
    let request = peer.receive();
    thread::scope(|scope| {
        let put = scope.spawn(|| server.put(&id("a"), "x", StorageLevel::DISK_ONLY_2));
        let mut asker = Mock::new();
        let get = [blockwire::wire::Record::get(id("a"))];
        let misses = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            (0..200).all(|_| asker.call_with(server.id(), &get).header.envelope.error)
        }));
        peer.ack(&request, b"");
        assert!(misses.unwrap_or(false) && put.join().unwrap().unwrap().copies == 2);
    });
}

#[test]
fn a_group_removal_lets_others_at_the_index_before_it_has_ended() {
    /// Its drop holds up the removal, outside the lock.
    struct Last(Option<Stuck>);
    impl AsRef<[u8]> for Last {
        fn as_ref(&self) -> &[u8] {
            b"x"
        }
    }
    impl Drop for Last {
        fn drop(&mut self) {
            self.0.as_ref().map(Stuck::block);
        }
    }
    let (server, (stuck, blockage)) = (node(|_| {}), stuck());
    for n in 0..5000 {
        let bytes = blockwire::Bytes::from_owner(Last((n == 2500).then(|| stuck.clone())));
        server.put(&BlockId::rdd(0, n), bytes, StorageLevel::MEMORY_ONLY_SER).unwrap();
    }
    thread::scope(|scope| {
        let blockage = blockage;
        let removal = scope.spawn(|| server.remove_local(BlockSelector::Rdd(0)));
        blockage.wait_for(1);
        assert!((1000..4000).contains(&server.list().len()));
        drop(blockage);
        assert_eq!(removal.join().unwrap(), 5000);
    });
}

#[test]
fn any_number_of_one_peers_handlers_may_wait_for_its_later_requests() {
    let (server, client, (stuck, blockage)) = (connections(|_| {}), connections(|_| {}), stuck());
    server.on_receive_message(move |_| Ok(stuck.block()?.to_string()));
    let _calls: Vec<_> =
        (0..MANY).map(|_| client.send_message_reliably(server.id(), "x")).collect();
    blockage.wait_for(MANY);
}

#[test]
fn a_peer_that_has_stopped_holds_up_only_the_requests_to_it() {
    let (server, stopped) = (echo(|_| {}), Mock::new());
    let client = connections(|config| config.limits.pending_request_bytes = MIB);
    let send = |peer| client.sender().non_blocking().send_message_reliably(peer, noise(1, MIB));
    let _waits = send(stopped.id());
    assert!(matches!(send(stopped.id()).wait(), Err(NetError::QueueFull)));
    assert_eq!(send(server.id()).wait().unwrap().len(), MIB);
}

#[test]
fn calls_that_do_not_wait_return_while_the_disk_and_the_master_are_held_up() {
    let master = crate::support::mock::Mock::new();
    let manager = Arc::new(node(|config| {
        (config.master, config.master_timeout) =
            (Some(Master::Remote(master.id())), std::time::Duration::from_secs(1));
        config.store.memory = Some(1 << 20);
    }));
    let (value, gate) = Gated::new(noise(1, 600 * KIB));
    manager.put_value(&id("victim"), value, StorageLevel::MEMORY_AND_DISK).unwrap();
    let put = manager.put_async(&id("new"), noise(2, 600 * KIB), StorageLevel::MEMORY_ONLY_SER);
    gate.wait_until_reached();
    let (get, removal) = (
        manager.get_async(&id("new")),
        manager
            .run_async(|manager| Ok(manager.remove_local(BlockSelector::Prefix("other".into())))),
    );
    let (located, fetch) = (
        manager.locations_async(&[id("a")]),
        manager.fetch_by_id_async(&[id("a")], FetchConfig::default()),
    );
    assert!(!put.is_settled() && !get.is_settled() && !located.is_settled() && !fetch.is_settled());

    gate.open();
    assert!(
        put.wait().is_ok()
            && get.wait().unwrap() == Some(noise(2, 600 * KIB))
            && removal.wait().unwrap() == 0
    );
    assert!(located.wait().is_err() && fetch.wait().is_err());
    assert!(matches!(
        manager.run_async::<()>(|_| panic!("planted")).wait(),
        Err(Error::Panicked { .. })
    ));
}
