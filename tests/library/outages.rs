//! A cluster whose nodes are slow, silent, full, damaged or leaving.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use blockwire::master::{BlockManagerMaster, BlockReport, Location, MasterError, Order};
use blockwire::{
    BlockId, BlockManager, BlockSelector, BlockStatus, ConnectionManagerId, Error, FetchConfig,
    LocalMaster, Master, StorageLevel, StoreError,
};

use crate::cluster::Cluster;
use crate::disk::DAMAGES;
use crate::nodes::{KIB, MIB, node};
use crate::support::mock::Mock;
use crate::support::relay::{FORTH, Relay};
use crate::support::{PATIENCE, assert_mentions, eventually, id, noise};

const ONCE: StorageLevel = StorageLevel::DISK_ONLY;
const TWICE: StorageLevel = StorageLevel::DISK_ONLY_2;

/// The documented wrapper, with a switch that cuts its node off.
#[derive(Debug)]
pub struct Wrapped(Arc<LocalMaster>, AtomicBool);

impl Wrapped {
    pub fn cut_off(&self, is_cut_off: bool) {
        self.1.store(is_cut_off, SeqCst);
    }

    pub fn join(cluster: &Cluster) -> (BlockManager, Arc<Self>) {
        let wrapped = Arc::new(Self(cluster.0.clone(), false.into()));
        (
            cluster.node_with(|config| config.master = Some(Master::InProcess(wrapped.clone()))),
            wrapped,
        )
    }

    fn master(&self) -> Result<&LocalMaster, MasterError> {
        if self.1.load(SeqCst) {
            Err(MasterError::Other(Arc::new(std::io::Error::other("cut off"))))
        } else {
            Ok(&self.0)
        }
    }
}

impl BlockManagerMaster for Wrapped {
    fn register(&self, node: ConnectionManagerId) -> Result<ConnectionManagerId, MasterError> {
        self.master()?.register(node)
    }
    fn unregister(&self, node: ConnectionManagerId) -> Result<(), MasterError> {
        self.master()?.unregister(node)
    }
    fn report(
        &self,
        node: ConnectionManagerId,
        blocks: &[BlockReport],
    ) -> Result<Option<Vec<Order>>, MasterError> {
        self.master()?.report(node, blocks)
    }
    fn locations(&self, blocks: &[BlockId]) -> Result<Vec<Vec<Location>>, MasterError> {
        self.master()?.locations(blocks)
    }
    fn holders(&self, blocks: &BlockSelector) -> Result<Vec<ConnectionManagerId>, MasterError> {
        self.master()?.holders(blocks)
    }
    fn nodes(&self) -> Result<Vec<ConnectionManagerId>, MasterError> {
        self.master()?.nodes()
    }
}

/// A master with nothing but what the trait's documentation asks for.
#[derive(Debug, Default)]
pub struct FromScratch(Mutex<BTreeMap<ConnectionManagerId, BTreeMap<BlockId, BlockStatus>>>);

impl BlockManagerMaster for FromScratch {
    fn register(&self, node: ConnectionManagerId) -> Result<ConnectionManagerId, MasterError> {
        self.0.lock().unwrap().insert(node, BTreeMap::new());
        Ok(node)
    }
    fn unregister(&self, node: ConnectionManagerId) -> Result<(), MasterError> {
        self.0.lock().unwrap().remove(&node);
        Ok(())
    }
    fn report(
        &self,
        node: ConnectionManagerId,
        blocks: &[BlockReport],
    ) -> Result<Option<Vec<Order>>, MasterError> {
        Ok(self.0.lock().unwrap().get_mut(&node).map(|held| {
            held.extend(blocks.iter().map(|block| (block.id.clone(), block.status)));
            held.retain(|_, status| status.is_stored());
            Vec::new()
        }))
    }
    fn locations(&self, blocks: &[BlockId]) -> Result<Vec<Vec<Location>>, MasterError> {
        let nodes = self.0.lock().unwrap();
        Ok(blocks
            .iter()
            .map(|id| {
                nodes
                    .iter()
                    .filter_map(|(&node, held)| Some(Location::new(node, *held.get(id)?)))
                    .collect()
            })
            .collect())
    }
    fn holders(&self, blocks: &BlockSelector) -> Result<Vec<ConnectionManagerId>, MasterError> {
        Ok(self
            .0
            .lock()
            .unwrap()
            .iter()
            .filter(|(_, held)| held.keys().any(|id| blocks.matches(id)))
            .map(|(&node, _)| node)
            .collect())
    }
    fn nodes(&self) -> Result<Vec<ConnectionManagerId>, MasterError> {
        Ok(self.0.lock().unwrap().keys().copied().collect())
    }
}

/// Lists a peer that never answers as a holder of `names`.
fn silent_holder(cluster: &Cluster, names: &[&str], status: BlockStatus) -> Mock {
    let silent = Mock::new();
    cluster.0.register(silent.id()).unwrap();
    cluster
        .0
        .report(
            silent.id(),
            &Vec::from_iter(names.iter().map(|name| BlockReport::new(id(name), status, 1))),
        )
        .unwrap();
    silent
}

#[test]
fn through_a_wrapper_a_holder_that_was_away_drops_only_what_was_removed() {
    let cluster = Cluster::new();
    let [(a, _), (away, switch)] = [(); 2].map(|()| Wrapped::join(&cluster));
    for name in ["query/copied", "kept"].iter() {
        drop(a.put(&id(name), "old", TWICE).unwrap());
    }
    switch.cut_off(true);
    cluster.0.unregister(away.id()).unwrap();
    assert!(!away.put(&id("query/unreported"), "old", ONCE).unwrap().is_reported);
    a.remove(BlockSelector::Prefix("query/".into())).unwrap();
    a.put(&id("query/copied"), "new", TWICE).unwrap();
    away.put(&id("query/later"), "new", ONCE).unwrap();

    switch.cut_off(false);
    assert!(away.is_registered());
    let read = |name| a.get(&id(name)).unwrap();
    assert_eq!(["query/unreported", "query/later"].map(read), [None, Some("new".into())]);
    eventually(|| {
        !away.contains(&id("query/unreported"))
            && away.get_local(&id("query/copied")).unwrap().is_none_or(|bytes| bytes == "new")
    });
    assert_eq!(cluster.copies(&id("kept")), 2);
}

#[test]
fn a_node_that_has_missed_forgotten_removals_drops_its_older_blocks_and_one_that_missed_few_does_not()
 {
    let cluster = Cluster::new();
    let [(a, _), (away, switch)] = [(); 2].map(|()| Wrapped::join(&cluster));
    away.put(&id("old"), "x", ONCE).unwrap();
    for (removals, stays) in [(2, true), (50, false)] {
        switch.cut_off(true);
        cluster.0.unregister(away.id()).unwrap();
        (0..removals).for_each(|n| {
            assert_eq!(a.remove(BlockSelector::Prefix(n.to_string().repeat(30_000))).unwrap(), 0);
        });
        switch.cut_off(false);
        eventually(|| cluster.0.nodes().unwrap().len() == 2 && away.is_registered());
        assert_eq!(a.get(&id("old")).unwrap().is_some(), stays);
    }
    eventually(|| away.list().is_empty());
    assert_eq!(a.put(&id("new"), "x", TWICE).unwrap().copies, 2);
}

#[test]
fn a_master_written_from_scratch_still_serves_puts_gets_removals_and_leaving() {
    let master = Arc::new(FromScratch::default());
    let [a, b, c] =
        [(); 3].map(|()| node(|config| config.master = Some(Master::InProcess(master.clone()))));
    assert_eq!(
        ["rdd_1_0", "kept"].map(|name| a.put(&id(name), "x", TWICE).unwrap().copies),
        [2, 2]
    );
    assert_eq!(c.remove(BlockSelector::Rdd(1)).unwrap(), 2);
    assert_eq!(a.decommission(PATIENCE).saved, 1);
    assert_eq!([&b, &c].map(|node| node.list().len()), [1, 1]);
    assert_eq!(b.get(&id("rdd_1_0")).unwrap(), None);
}

#[test]
fn a_damaged_copy_is_made_again() {
    let cluster = Cluster::new();
    let [a, _b] = cluster.nodes();
    a.put(&id("a"), noise(1, KIB), TWICE).unwrap();
    for damage in DAMAGES {
        damage(&a.file_segment(&id("a")).unwrap().path);
        assert_eq!(a.get(&id("a")).unwrap(), Some(noise(1, KIB)));
        eventually(|| a.contains(&id("a")) && cluster.copies(&id("a")) == 2);
        assert_eq!(a.get_local(&id("a")).unwrap(), Some(noise(1, KIB)));
    }
}

#[test]
fn a_block_gets_its_copy_however_many_repairs_have_failed() {
    let cluster = Cluster(Arc::new(LocalMaster::new(Duration::from_millis(60))));
    let [a] = cluster.nodes();
    let full = cluster.node_with(|config| config.store.disk_quota = Some(0));
    a.put(&id("a"), "x", TWICE).unwrap();
    eventually(|| full.node_status().activity.refusals.quota > 7);
    let [empty] = cluster.nodes();
    eventually(|| empty.contains(&id("a")));
}

#[test]
fn copies_that_queue_on_a_slow_link_do_not_time_out_and_are_sent_once() {
    let (cluster, listener) = (
        Cluster(Arc::new(LocalMaster::new(Duration::from_secs(3)))),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let far = cluster.node_with(|config| {
        config.net.advertise =
            Some(ConnectionManagerId::from(listener.local_addr().unwrap()).into());
    });
    let relay = Relay::on(listener, far.connection_manager().id());
    relay.slow_down(FORTH, 1024);
    let a = cluster.node_with(|config| config.replication_timeout = Duration::from_secs(3));
    let puts = Vec::from_iter(
        (0..3).map(|n| a.put_async(&BlockId::task_result(n), noise(n, 2 * MIB), TWICE)),
    );
    assert!(puts.into_iter().all(|put| put.wait().unwrap().copies == 2));
    eventually(|| a.node_status().activity.blocks_to_copy == 0);
    assert!(relay.seen(FORTH).len() < 6 * MIB + 64 * KIB);
}

#[test]
fn a_silent_holder_is_left_for_another_copy() {
    let cluster = Cluster::new();
    let [holder] = cluster.nodes();
    let reader = cluster.node_with(|config| {
        (config.net.failover_timeout, config.net.ack_timeout) =
            (Duration::from_millis(100), PATIENCE * 10);
    });
    let status = holder.put(&id("a"), "x", ONCE).unwrap().status;
    let silent = silent_holder(&cluster, &["a"], status);
    eventually(|| {
        assert_eq!(reader.get(&id("a")).unwrap().unwrap(), "x");
        reader.node_status().activity.failovers > 0
    });
    let (_, fetched) =
        reader.fetch([(silent.id(), id("a"), 1)], FetchConfig::default()).next().unwrap();
    assert_eq!(fetched.unwrap(), "x");
    assert!(reader.node_status().activity.fetch_wait > Duration::ZERO);
    assert_eq!(
        reader
            .client()
            .get_from_any_async(vec![silent.id(), holder.id()], &id("a"))
            .wait()
            .unwrap()
            .unwrap(),
        "x"
    );
}

#[test]
fn reads_of_an_only_copy_fail_when_the_master_drops_its_silent_holder_or_at_their_deadline() {
    let cluster = Cluster::new();
    let reader =
        cluster.node_with(|config| config.net.failover_timeout = Duration::from_millis(500));
    let status = reader.put(&id("own"), "x", ONCE).unwrap().status;
    let mut silent = silent_holder(&cluster, &["a"], status);
    let (get, mut fetcher) = (
        reader.get_async(&id("a")),
        reader.fetch_by_id(&[id("a")], FetchConfig::default()).unwrap(),
    );

    let mut config = FetchConfig::default();
    config.deadline = Some(Duration::from_millis(20));
    let (_, late) = reader.fetch_by_id(&[id("a")], config).unwrap().next().unwrap();
    assert!(matches!(late, Err(Error::Deadline { .. })));

    silent.receive();
    cluster.0.unregister(silent.id()).unwrap();
    assert_mentions(get.wait().unwrap_err(), &format!("{} has been silent", silent.id()));
    assert!(
        matches!(fetcher.next().unwrap().1, Err(Error::NotFound { lost_holder, .. }) if lost_holder == Some(silent.id()))
    );
}

#[test]
fn a_leaving_node_hands_each_block_over_at_its_own_factor_and_names_those_that_fit_nowhere() {
    let cluster = Cluster::new();
    let [leaving] = cluster.nodes();
    let others =
        [(); 3].map(|()| cluster.node_with(|config| config.store.disk_quota = Some(1 << 20)));
    for (name, level, size) in [
        ("once", ONCE, KIB),
        ("twice", TWICE, KIB),
        ("memory", StorageLevel::MEMORY_ONLY_SER, KIB),
        ("large", ONCE, 2 * MIB),
    ] {
        leaving.put(&id(name), noise(1, size), level).unwrap();
    }
    let handover = leaving.decommission(PATIENCE);
    assert_eq!((handover.saved, handover.unsaved), (3, vec![id("large")]));
    assert!(matches!(leaving.put(&id("new"), "x", ONCE), Err(Error::Store(StoreError::Leaving))));
    assert_eq!(others[0].get(&id("large")).unwrap(), Some(noise(1, 2 * MIB)));
    drop(leaving);
    let holders = |name| others.iter().filter(|node| node.contains(&id(name))).count();
    assert_eq!(["once", "twice", "memory"].map(holders), [1, 2, 1]);
}

#[test]
fn two_holders_that_leave_at_once_do_not_count_on_each_other() {
    let cluster = Cluster::new();
    let [a, b] = cluster.nodes();
    a.put(&id("a"), "x", ONCE).and_then(|_| b.put(&id("a"), "x", ONCE)).unwrap();
    let [c] = cluster.nodes();
    std::thread::scope(|scope| {
        [&a, &b]
            .map(|node| scope.spawn(|| node.decommission(PATIENCE)))
            .map(|handover| assert_eq!(handover.join().unwrap().saved, 1))
    });
    assert!(c.contains(&id("a")));
}

#[test]
fn a_leaving_node_does_not_count_on_a_listed_holder_that_is_dead() {
    let (cluster, dead) = (Cluster::new(), crate::support::mock::ClosedPort::new());
    let [leaving, staying] = cluster.nodes();
    let status = leaving.put(&id("a"), "x", ONCE).unwrap().status;
    cluster
        .0
        .register(dead.id())
        .and_then(|dead| cluster.0.report(dead, &[BlockReport::new(id("a"), status, 1)]))
        .unwrap();
    assert!(leaving.decommission(PATIENCE).saved == 1 && staying.contains(&id("a")));
}

#[test]
fn a_slow_peer_is_handed_few_blocks() {
    let (cluster, listener) = (Cluster::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let slow = cluster.node_with(|config| {
        config.net.advertise =
            Some(ConnectionManagerId::from(listener.local_addr().unwrap()).into());
    });
    Relay::on(listener, slow.connection_manager().id()).slow_down(FORTH, 400);
    let [leaving, _fast] = cluster.nodes();
    (0..24).for_each(|n| drop(leaving.put(&BlockId::task_result(n), noise(n, MIB), ONCE).unwrap()));
    assert!(leaving.decommission(PATIENCE).saved == 24 && slow.list().len() < 5);
}
