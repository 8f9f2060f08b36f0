//! Nodes with a master: locations, replication, removal and repair.

use std::sync::Arc;
use std::time::Duration;

use blockwire::master::{BlockManagerMaster, BlockReport, MasterServer};
use blockwire::wire::{Record, decode_records};
use blockwire::{
    BlockId, BlockManager, BlockSelector, Config, Error, LocalMaster, Master, NetConfig,
    StorageLevel,
};

use crate::disk::DAMAGES;
use crate::nodes::{Gated, KIB, MIB, node};
use crate::support::mock::{ClosedPort, Mock};
use crate::support::{PATIENCE, eventually, id, noise};

const TWICE: StorageLevel = StorageLevel::MEMORY_AND_DISK_SER_2;

pub struct Cluster(pub Arc<LocalMaster>);

impl Cluster {
    pub fn new() -> Self {
        Self(Arc::new(LocalMaster::new(PATIENCE * 10)))
    }

    pub fn node_with(&self, adjust: impl FnOnce(&mut Config)) -> BlockManager {
        node(|config| {
            config.master = Some(Master::InProcess(self.0.clone()));
            config.heartbeat = Duration::from_millis(20);
            adjust(config);
        })
    }

    pub fn nodes<const N: usize>(&self) -> [BlockManager; N] {
        std::array::from_fn(|_| self.node_with(|_| {}))
    }

    pub fn copies(&self, block: &BlockId) -> usize {
        self.0.locations(std::slice::from_ref(block)).unwrap()[0].len()
    }
}

/// A node first finds out whether its peer takes a link, which this one does not.
fn receive_replica(peer: &mut Mock) -> blockwire::wire::Message {
    let probe = peer.receive();
    peer.ack(&probe, b"");
    peer.receive()
}

#[test]
fn the_master_knows_of_a_put_its_spills_and_its_drops_when_the_put_returns() {
    let cluster = Cluster::new();
    let a = cluster
        .node_with(|config| (config.store.memory, config.heartbeat) = (Some(250 << 10), PATIENCE));
    a.put(&id("dropped"), noise(0, 100 * KIB), StorageLevel::MEMORY_ONLY_SER).unwrap();
    a.put(&id("spilled"), noise(0, 100 * KIB), StorageLevel::MEMORY_AND_DISK_SER).unwrap();
    assert!(
        a.put(&id("new"), noise(0, 200 * KIB), StorageLevel::MEMORY_ONLY_SER).unwrap().is_reported
    );

    let locations = cluster.0.locations(&["dropped", "spilled", "new"].map(id)).unwrap();
    let tiers: Vec<Vec<_>> = locations
        .iter()
        .map(|all| all.iter().map(|l| (l.node, l.status.memory, l.status.disk)).collect())
        .collect();
    assert_eq!(
        tiers,
        [vec![], vec![(a.id(), None, Some(102_400))], vec![(a.id(), Some(204_800), None)]]
    );
}

#[test]
fn a_get_tells_nobody_has_it_from_nobody_could_deliver_it() {
    let (cluster, dead) = (Cluster::new(), ClosedPort::new());
    let [a, b] = cluster.nodes();
    let status = a.put(&id("held"), "x", StorageLevel::DISK_ONLY).unwrap().status;
    cluster.0.register(dead.id()).unwrap();
    cluster
        .0
        .report(dead.id(), &["held", "stranded"].map(|name| BlockReport::new(id(name), status, 1)))
        .unwrap();

    assert_eq!(b.get(&id("held")).unwrap().unwrap(), "x");
    assert_eq!(
        [&a, &b].map(|node| node.get_async(&id("held")).wait().unwrap().unwrap()),
        ["x", "x"]
    );
    assert_eq!(b.get_value::<Gated>(&id("held")).unwrap().unwrap().bytes, "x");
    assert_eq!((b.get_local(&id("held")).unwrap(), b.get(&id("nowhere")).unwrap()), (None, None));
    assert!(
        matches!(b.get(&id("stranded")), Err(error @ Error::Unreachable { .. }) if error.is_retryable())
    );
}

#[test]
fn a_damaged_local_copy_is_read_from_its_replica() {
    let [a, _b] = Cluster::new().nodes();
    a.put(&id("a"), noise(1, KIB), StorageLevel::DISK_ONLY_2).unwrap();
    DAMAGES[2](&a.file_segment(&id("a")).unwrap().path);
    assert_eq!(a.get(&id("a")).unwrap(), Some(noise(1, KIB)));
}

#[test]
fn local_remote_spooled_and_typed_puts_are_all_replicated() {
    let (cluster, client) = (Cluster::new(), node(|_| {}));
    let nodes: [_; 4] = cluster.nodes();
    let thrice = StorageLevel::MEMORY_AND_DISK.with_replication(3).unwrap();
    let (value, gate) = Gated::new(noise(1, KIB));
    // It is encoded once for the replicas, and once when it is read as bytes below.
    (0..2).for_each(|_| gate.open());
    let copies = [
        nodes[0].put(&id("local"), noise(1, KIB), thrice).unwrap().copies,
        nodes[0].put_value(&id("typed"), value, thrice).unwrap().copies,
        client.client().put(nodes[0].id(), &id("remote"), noise(1, KIB), thrice).unwrap().copies,
        client
            .client()
            .put(nodes[0].id(), &id("spooled"), noise(1, 20 * MIB), thrice)
            .unwrap()
            .copies,
    ];
    assert_eq!(copies, [3; 4]);
    for block in ["local", "typed", "remote", "spooled"].map(id) {
        let held: Vec<_> =
            nodes.iter().filter_map(|node| node.get_local(&block).unwrap()).collect();
        assert!(
            held.len() == 3
                && held.iter().all(|bytes| *bytes == noise(1, held[0].len()))
                && cluster.copies(&block) == 3
        );
    }
}

#[test]
fn a_dead_peer_is_replaced_and_then_avoided() {
    let (cluster, dead) = (Cluster::new(), ClosedPort::new());
    cluster.0.register(dead.id()).unwrap();
    let [a, b] = cluster.nodes();
    (0..30).for_each(|n| assert_eq!(a.put(&BlockId::rdd(0, n), "x", TWICE).unwrap().copies, 2));
    assert_eq!(b.list().len(), 30);
    assert!(a.connection_manager().stats().connections_dialled <= 3);
}

#[test]
fn a_shortfall_is_reported_and_a_repeated_put_makes_it_good() {
    let cluster = Cluster::new();
    let [a, b] = cluster.nodes();
    let four = TWICE.with_replication(4).unwrap();
    assert_eq!(b.client().put(a.id(), &id("a"), "x", four).unwrap().copies, 2);
    assert_eq!((b.list().len(), cluster.copies(&id("a"))), (1, 2));

    let [c] = cluster.nodes();
    assert!(b.client().put(a.id(), &id("a"), "other", four).unwrap().other_bytes_held);
    assert!(c.get_local(&id("a")).unwrap().is_none_or(|bytes| bytes == "x"));
    assert_eq!(a.put(&id("a"), "x", four).unwrap().copies, 3);
}

#[test]
fn a_replica_that_stored_nothing_or_holds_other_bytes_is_not_counted() {
    let cluster = Cluster::new();
    let [a] = cluster.nodes();
    let small = cluster.node_with(|config| config.store.memory = Some(1 << 20));
    assert_eq!(
        a.put(&id("large"), noise(0, 2 * MIB), StorageLevel::MEMORY_ONLY_SER_2).unwrap().copies,
        1
    );
    small.put(&id("taken"), "theirs", StorageLevel::DISK_ONLY).unwrap();
    for _first_and_repeated in 0..2 {
        assert_eq!(a.put(&id("taken"), "ours", TWICE).unwrap().copies, 1);
    }
}

#[test]
fn a_stalled_replica_gets_factor_one_and_stalls_neither_the_client_nor_the_node() {
    let (cluster, mut silent, client) = (Cluster::new(), Mock::new(), node(|_| {}));
    cluster.0.register(silent.id()).unwrap();
    let a = cluster.node_with(|config| {
        (config.replication_timeout, config.net.workers) = (Duration::from_millis(500), 1);
    });
    let put = client.client().put_async(a.id(), &id("a"), "x", TWICE);
    let replica = decode_records(receive_replica(&mut silent).body).next().unwrap().unwrap();
    assert_eq!(replica, Record::put(id("a"), "x", StorageLevel::MEMORY_AND_DISK_SER));
    client.client().put(a.id(), &id("b"), "y", StorageLevel::DISK_ONLY).unwrap();
    assert_eq!(put.wait().unwrap().copies, 1);
}

#[test]
fn removal_reaches_every_node_and_the_master() {
    let cluster = Cluster::new();
    let nodes: [_; 3] = cluster.nodes();
    for (node, name) in
        nodes.iter().cycle().zip(["rdd_1_0", "rdd_1_1", "broadcast_1", "shuffle_1_0_0", "x"])
    {
        node.put(&id(name), "x", TWICE).unwrap();
    }
    let selectors = [
        BlockSelector::Rdd(1),
        BlockSelector::Broadcast(1),
        BlockSelector::Shuffle(1),
        id("x").into(),
    ];
    assert_eq!(selectors.clone().map(|selector| nodes[0].remove(selector).unwrap()), [4, 2, 2, 2]);
    assert!(nodes.iter().all(|node| node.list().is_empty()));
    assert!(selectors.iter().all(|selector| cluster.0.holders(selector).unwrap().is_empty()));
}

#[test]
fn blocks_are_brought_back_to_their_factor_when_a_node_leaves() {
    let cluster = Cluster::new();
    let [a, b, c] = cluster.nodes();
    let blocks: Vec<_> = (0..40).map(|n| BlockId::rdd(0, n)).collect();
    let levels = [TWICE, StorageLevel::DISK_ONLY_2].into_iter().cycle();
    blocks
        .iter()
        .zip(levels)
        .for_each(|(block, level)| drop(a.put(block, block.to_string(), level).unwrap()));
    drop(a);
    eventually(|| blocks.iter().all(|block| cluster.copies(block) == 2));
    assert!(blocks.iter().all(|block| {
        [&b, &c].iter().all(|node| node.get_local(block).unwrap().unwrap() == block.name())
    }));
}

#[test]
fn nodes_carry_on_without_the_master_and_tell_a_new_one_everything_factors_included() {
    // An address of its own, so that no other test takes the port between the two masters.
    let serve = |listen, node_timeout| {
        let (master, mut config) = (Arc::new(LocalMaster::new(node_timeout)), NetConfig::default());
        config.listen = listen;
        (MasterServer::start(master.clone(), config).unwrap(), Cluster(master))
    };
    let (server, _) = serve(
        if cfg!(target_os = "linux") { "127.0.7.1:0" } else { "127.0.0.1:0" }.parse().unwrap(),
        PATIENCE,
    );
    let address = server.id();
    let join = || {
        node(|config| {
            (config.master, config.heartbeat) =
                (Some(Master::Remote(address)), Duration::from_millis(20));
        })
    };
    let (a, b) = (join(), join());
    a.put(&id("replicated"), "x", TWICE).unwrap();
    // This report is answered with the factor of the replica.
    b.put(&id("other"), "y", StorageLevel::DISK_ONLY).unwrap();

    drop(server);
    drop(a);
    assert!(!b.put(&id("meanwhile"), "z", StorageLevel::DISK_ONLY).unwrap().is_reported);
    assert_eq!(b.get(&id("replicated")).unwrap().unwrap(), "x");
    assert!(matches!(b.get(&id("nowhere")), Err(Error::Master(_))));

    let (_server, cluster) = serve(address.addr(), Duration::from_secs(1));
    let c = join();
    assert_eq!(c.get(&id("meanwhile")).unwrap().unwrap(), "z");
    eventually(|| c.contains(&id("replicated")) && cluster.copies(&id("replicated")) == 2);
}

#[test]
fn a_callback_may_wait_for_the_master_in_turn() {
    let (cluster, (tell, hear)) = (Cluster::new(), crossbeam_channel::unbounded());
    let [a] = cluster.nodes().map(Arc::new);
    for n in 0..50 {
        let (putter, getter, tell, told) = (a.clone(), a.clone(), tell.clone(), tell.clone());
        let again = move |_| {
            tell.send(putter.put(&BlockId::rdd(1, n), "x", StorageLevel::DISK_ONLY).is_ok())
                .unwrap();
        };
        a.put_async(&BlockId::rdd(0, n), "x", StorageLevel::MEMORY_ONLY_SER).on_complete(again);
        a.get_async(&id("nowhere"))
            .on_complete(move |_| told.send(getter.get(&id("nowhere")).is_ok()).unwrap());
    }
    assert!((0..100).all(|_| hear.recv_timeout(PATIENCE).unwrap()));
}

#[test]
fn a_replica_that_is_on_its_way_does_not_bring_a_removed_block_back() {
    let (cluster, mut slow, outsider) = (Cluster::new(), Mock::new(), node(|_| {}));
    cluster.0.register(slow.id()).unwrap();
    let a = cluster.node_with(|config| config.heartbeat = PATIENCE);
    let (_put, replica) = (a.put_async(&id("a"), "x", TWICE), receive_replica(&mut slow));
    let slow_id = slow.id();
    let report =
        |status| cluster.0.report(slow_id, &[BlockReport::new(id("a"), status, 1)]).unwrap();
    std::thread::scope(|scope| {
        eventually(|| cluster.copies(&id("a")) == 1);
        let held = a.status(&id("a")).unwrap();
        let removal = scope.spawn(|| outsider.client().remove_everywhere(&*cluster.0, id("a")));
        eventually(|| cluster.copies(&id("a")) == 0);
        report(held);
        slow.ack(&replica, b"");

        let mut from_outsider = slow.for_another_caller();
        let request = from_outsider.receive();
        assert!(request.body.ends_with(br#"{"op":"remove","blocks":{"block":"a"}}"#));
        report(Default::default());
        from_outsider.ack(&request, &blockwire::wire::control::encode(&1));
        assert_eq!(removal.join().unwrap().unwrap(), 2);
    });
}

#[test]
fn neither_a_failed_put_nor_a_local_removal_takes_a_peers_own_copy() {
    let cluster = Cluster::new();
    let [b] = cluster.nodes();
    let a = cluster.node_with(|config| {
        config.store.memory = Some(1 << 20);
        config.store.disk_quota = Some(3 << 20);
    });
    let (small, large) = (noise(0, 2 * MIB), noise(1, 4 * MIB));
    b.put(&id("small"), small.clone(), StorageLevel::DISK_ONLY).unwrap();
    b.put(&id("large"), large.clone(), StorageLevel::DISK_ONLY).unwrap();

    a.put(&id("large"), large.clone(), StorageLevel::MEMORY_ONLY_SER_2).unwrap_err();
    a.put(&id("large"), large, TWICE).unwrap_err();
    let _put = a.put_async(&id("small"), small, TWICE);
    // A removal waits for the replicas that are on their way.
    assert_eq!([a.remove_local(id("large")), a.remove_local(id("small"))], [0, 1]);
    assert!(b.contains(&id("small")) && b.contains(&id("large")));
}

#[test]
fn a_put_that_memory_refuses_leaves_no_replica_in_the_way_of_its_retry() {
    let cluster = Cluster::new();
    let [b] = cluster.nodes();
    let a = cluster.node_with(|config| config.store.memory = Some(1 << 20));
    a.put(&id("a"), noise(0, 2 * MIB), StorageLevel::MEMORY_ONLY_SER_2).unwrap_err();
    assert_eq!(a.put(&id("a"), noise(0, 2 * MIB), StorageLevel::DISK_ONLY_2).unwrap().copies, 2);
    assert_eq!(b.status(&id("a")).unwrap().disk, Some(2 << 20));
}

#[test]
fn two_full_nodes_do_not_keep_each_others_replicas_out() {
    let (cluster, client) = (Cluster::new(), node(|_| {}));
    let nodes = [(); 2].map(|()| cluster.node_with(|config| config.store.memory = Some(4 << 20)));
    let put = |n: u64| {
        client.client().put_async(
            nodes[n as usize % 2].id(),
            &BlockId::task_result(n),
            noise(0, MIB),
            TWICE,
        )
    };
    assert!(
        (0..120)
            .map(put)
            .collect::<Vec<_>>()
            .into_iter()
            .all(|put| put.wait().unwrap().copies == 2)
    );
}
