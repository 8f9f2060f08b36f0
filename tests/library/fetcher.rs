//! The shuffle fetcher.

use std::collections::BTreeMap;

use blockwire::wire::{Record, decode_records, encode_records};
use blockwire::{BlockId, Error, FetchConfig, NetError, StorageLevel, StoreError};

use crate::cluster::Cluster;
use crate::disk::DAMAGES;
use crate::nodes::{KIB, node};
use crate::support::mock::{ClosedPort, Mock};
use crate::support::{id, noise};

/// Answers the next request with blocks of `size` bytes, and returns how many it asked for.
fn serve_one(peer: &mut Mock, size: usize) -> usize {
    let request = peer.receive();
    let gots: Vec<_> = decode_records(request.body.clone())
        .map(|get| Record::got(get.unwrap().id, noise(0, size)))
        .collect();
    peer.ack(&request, &encode_records(&gots));
    gots.len()
}

#[tokio::test]
async fn every_block_has_exactly_one_result_and_failures_stay_their_own() {
    let (here, there, dead) = (node(|_| {}), node(|_| {}), ClosedPort::new());
    for (node, name) in [(&here, "local"), (&here, "deleted"), (&there, "remote")] {
        node.put(&id(name), name, StorageLevel::DISK_ONLY).unwrap();
    }
    there.put(&id("empty"), "", StorageLevel::DISK_ONLY).unwrap();
    DAMAGES[0](&here.file_segment(&id("deleted")).unwrap().path);

    let wanted = [
        (here.id(), "local"),
        (here.id(), "deleted"),
        (there.id(), "remote"),
        (there.id(), "missing"),
        (there.id(), "empty"),
        (dead.id(), "stranded"),
    ];
    let mut fetcher = here
        .fetch(wanted.map(|(peer, name)| (peer, id(name), 0)), FetchConfig::default())
        .into_stream();
    let mut results = BTreeMap::new();
    while let Some((block, result)) = fetcher.next_block().await {
        assert!(results.insert(block.to_string(), result).is_none());
    }
    assert_eq!(
        ["local", "remote", "empty"].map(|name| results[name].clone().unwrap()),
        ["local", "remote", ""]
    );
    assert!(matches!(results["deleted"], Err(Error::Store(StoreError::Lost { .. }))));
    assert!(matches!(results["missing"], Err(Error::NotFound { .. })));
    assert!(matches!(results["stranded"], Err(Error::Net(NetError::Connect { .. }))));
}

#[test]
fn a_block_that_fails_comes_from_its_replica() {
    let ([a, _b, reducer], dead) = (Cluster::new().nodes(), ClosedPort::new());
    (0..10).for_each(|n| {
        drop(a.put(&BlockId::shuffle(0, n, 0), "x", StorageLevel::DISK_ONLY_2).unwrap());
    });
    let replicas_taken = reducer.list().len() as u64;
    let fetched = reducer
        .fetch((0..10).map(|n| (dead.id(), BlockId::shuffle(0, n, 0), 1)), FetchConfig::default());
    assert_eq!(fetched.filter(|(_, bytes)| bytes.as_ref().unwrap() == "x").count(), 10);
    // Three tries at the dead node, a batch for each of at most two holders, and acks to the replicas and their probe.
    assert!(reducer.connection_manager().stats().messages_sent <= 3 + 2 + replicas_taken + 1);
}

#[test]
fn a_hundred_thousand_tiny_blocks_go_in_bounded_batches() {
    let (reducer, mut peer) = (node(|_| {}), Mock::new());
    let mut fetcher = reducer.fetch(
        (0..100_000).map(|n| (peer.id(), BlockId::shuffle(0, n, 0), 1)),
        FetchConfig::default(),
    );
    let mut taken = 0;
    while taken < 100_000 {
        assert!(reducer.connection_manager().stats().pending_requests <= 4);
        let count = serve_one(&mut peer, 1);
        assert!(count == 1024 || taken + count == 100_000);
        taken += fetcher.by_ref().take(count).filter(|(_, bytes)| bytes.is_ok()).count();
    }
    assert!(fetcher.next().is_none());
}

#[test]
fn bytes_are_released_when_the_consumer_takes_them_and_dropping_cancels_the_rest() {
    let (reducer, mut peer, mut config) = (node(|_| {}), Mock::new(), FetchConfig::default());
    config.bytes_in_flight = 32 * KIB as u64;
    let mut fetcher = reducer
        .fetch((0..100).map(|n| (peer.id(), BlockId::shuffle(0, n, 0), 10 * KIB as u64)), config);
    // The mock's own request follows its acks, so its answer shows that they have been handled.
    let mut requests_after_serving = |count| {
        (0..count).for_each(|_| assert_eq!(serve_one(&mut peer, 10 * KIB), 1));
        let ping = peer.request(reducer.id(), b"");
        std::iter::repeat_with(|| peer.receive())
            .take_while(|message| message.header.envelope.ack_id != ping)
            .count()
    };
    assert_eq!(requests_after_serving(3), 0);
    fetcher.next().unwrap().1.unwrap();
    let request = peer.receive();
    drop(fetcher);
    assert_eq!(reducer.connection_manager().stats().pending_requests, 0);
    peer.ack(&request, b"");
    assert!(peer.call(reducer.id(), b"").body.is_empty());
}

#[test]
fn a_block_larger_than_the_bound_goes_alone_and_failed_bytes_are_released() {
    let (reducer, mapper, mut config) = (node(|_| {}), node(|_| {}), FetchConfig::default());
    config.bytes_in_flight = 1;
    mapper.put(&id("2"), noise(0, KIB), StorageLevel::DISK_ONLY).unwrap();
    let results =
        reducer.fetch(["0", "1", "2"].map(|name| (mapper.id(), id(name), KIB as u64)), config);
    assert_eq!(results.map(|(_, bytes)| bytes.is_ok()).collect::<Vec<_>>(), [false, false, true]);
}

#[test]
fn a_block_whose_node_is_dead_is_read_here_if_this_node_has_it() {
    let (reducer, dead) = (node(|_| {}), ClosedPort::new());
    reducer.put(&id("a"), "x", StorageLevel::DISK_ONLY).unwrap();
    assert_eq!(
        reducer.fetch([(dead.id(), id("a"), 1)], FetchConfig::default()).next().unwrap().1.unwrap(),
        "x"
    );
}

#[test]
fn a_block_whose_only_holder_has_left_is_not_found_rather_than_worth_retrying() {
    let ([mapper, reducer], dead) = (Cluster::new().nodes(), ClosedPort::new());
    mapper.put(&id("held"), "x", StorageLevel::DISK_ONLY).unwrap();
    let by_id = reducer.fetch_by_id(&["held", "gone"].map(id), FetchConfig::default()).unwrap();
    let results = by_id.chain(reducer.fetch([(dead.id(), id("gone"), 1)], FetchConfig::default()));
    let not_found = results.filter(|(_, result)| !result.as_ref().is_ok_and(|bytes| bytes == "x"));
    assert_eq!(
        not_found.map(|(_, result)| result.unwrap_err().to_string()).collect::<Vec<_>>(),
        [
            "block gone not found".to_owned(),
            format!("block gone not found: its holder {} is lost", dead.id())
        ]
    );
}
