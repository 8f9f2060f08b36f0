//! The client, against nodes that answer as Spark does, or worse.

use std::time::Duration;

use blockwire::wire::{BUSY, Message, Record, decode_records, encode_records};
use blockwire::{BlockClient, BlockId, Bytes, Dialect, Error, NetError, StorageLevel};

use crate::disk::DAMAGES;
use crate::nodes::{connections, node};
use crate::support::mock::{ClosedPort, Mock};
use crate::support::{id, noise};

fn asked_for(request: &Message) -> Vec<BlockId> {
    decode_records(request.body.clone()).map(|record| record.unwrap().id).collect()
}

fn gots(names: &[&str]) -> Bytes {
    encode_records(
        &names.iter().map(|name| Record::got(id(name), name.to_string())).collect::<Vec<_>>(),
    )
}

fn texts(results: Vec<Result<Option<Bytes>, Error>>) -> Vec<String> {
    let text = |result: Result<Option<Bytes>, _>| match result {
        Ok(found) => {
            found.map_or("absent".to_owned(), |bytes| String::from_utf8(bytes.to_vec()).unwrap())
        }
        Err(_) => "failed".to_owned(),
    };
    results.into_iter().map(text).collect()
}

#[test]
fn a_batch_has_exactly_one_result_per_id_whatever_the_reply_holds() {
    let (connections, mut peer) = (connections(|_| {}), Mock::new());
    for (reply, expected) in [
        (&[][..], ["absent", "absent", "absent"]),
        (&["C", "A"], ["A", "absent", "C"]),
        (&["A", "A"], ["A", "absent", "absent"]),
        (&["D"], ["absent", "absent", "absent"]),
    ] {
        let batch = BlockClient::new(connections.sender())
            .get_many_async(peer.id(), &["A", "B", "C"].map(id));
        let request = peer.receive();
        peer.ack(&request, &gots(reply));
        assert_eq!(texts(batch.wait().unwrap()), expected);
    }
}

#[test]
fn the_rest_of_a_batch_is_asked_for_again_however_spark_reports_a_missing_block() {
    type Fail = fn(&mut Mock, &Message);
    let as_1_5: Fail = |peer, request| {
        peer.refuse(request, "org.apache.spark.storage.BlockNotFoundException: Block shuffle_0_0_1 not found\n\tat Somewhere");
    };
    let (as_1_1, as_1_0): (Fail, Fail) =
        (|peer, request| peer.refuse(request, ""), |peer, request| peer.ack(request, b""));
    for (fail, result) in [(as_1_5, "absent"), (as_1_1, "failed"), (as_1_0, "absent")] {
        let (connections, mut peer) = (connections(|_| {}), Mock::new());
        let ids = [0, 1, 2].map(|reducer| BlockId::shuffle(0, 0, reducer));
        let batch = BlockClient::new(connections.sender()).get_many_async(peer.id(), &ids);
        let missing = ids[1].clone();
        let serving = std::thread::spawn(move || {
            while let Some(request) = peer.try_receive() {
                match asked_for(&request) {
                    asked if asked.contains(&missing) => fail(&mut peer, &request),
                    asked => peer
                        .ack(&request, &gots(&asked.iter().map(BlockId::name).collect::<Vec<_>>())),
                }
            }
        });
        assert_eq!(texts(batch.wait().unwrap()), ["shuffle_0_0_0", result, "shuffle_0_0_2"]);
        drop(connections);
        serving.join().unwrap();
    }
}

#[test]
fn many_missing_blocks_take_few_round_trips_in_either_dialect() {
    let server = node(|_| {});
    let ids: Vec<_> = (0..5000).map(|n| BlockId::rdd(0, n)).collect();
    ids.iter().step_by(2).for_each(|id| {
        drop(server.put(id, id.name().to_owned(), StorageLevel::MEMORY_ONLY_SER).unwrap());
    });
    for dialect in [Dialect::V1_0, Dialect::V1_1] {
        let connections = connections(|config| config.dialect = dialect);
        let results =
            texts(BlockClient::new(connections.sender()).get_many(server.id(), &ids).unwrap());
        assert!(
            results
                .chunks(2)
                .zip(ids.iter().step_by(2))
                .all(|(pair, id)| pair == [id.name(), "absent"])
        );
        assert!(connections.stats().messages_sent <= 9);
    }
}

#[test]
fn a_missing_shuffle_block_does_not_fail_its_batch_in_dialect_1_0() {
    let server = node(|_| {});
    let connections = connections(|config| config.dialect = Dialect::V1_0);
    server.put(&id("shuffle_0_0_1"), "x", StorageLevel::DISK_ONLY).unwrap();
    let results = BlockClient::new(connections.sender())
        .get_many(server.id(), &["shuffle_0_0_0", "shuffle_0_0_1"].map(id));
    assert_eq!(texts(results.unwrap()), ["failed", "x"]);
}

#[test]
fn a_get_is_retried_a_bounded_number_of_times_and_reaches_a_node_that_listens_late() {
    let (connections, port) = (connections(|_| {}), ClosedPort::new());
    let client = BlockClient::new(connections.sender());
    assert!(matches!(client.get(port.id(), &id("A")), Err(Error::Net(NetError::Connect { .. }))));
    assert_eq!(connections.stats().connections_dialled, 3);

    let get = client.with_retries(100, Duration::MAX).get_async(port.id(), &id("A"));
    crate::support::eventually(|| connections.stats().connections_dialled > 4);
    let mut peer = port.open(8);
    let refused = peer.receive();
    peer.refuse(&refused, &format!("{BUSY}no room"));
    let again = peer.receive();
    peer.ack(&again, &gots(&["A"]));
    assert_eq!(get.wait().unwrap().unwrap(), "A");
}

#[test]
fn a_read_fails_only_when_every_holder_has_been_tried() {
    let good = node(|_| {});
    let lacking = node(|_| {});
    let closed = ClosedPort::new();
    let failing = connections(|_| {});
    good.put(&id("a"), "x", StorageLevel::MEMORY_ONLY_SER).unwrap();
    failing.on_receive_message(|_| Err::<(), _>("broken".into()));
    let get = |holders: &[_]| {
        lacking
            .client()
            .with_retries(0, Duration::ZERO)
            .get_from_any_async(holders.to_vec(), &id("a"))
            .wait()
    };

    let holders = [closed.id(), failing.id(), good.id()];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        assert_eq!(get(&order.map(|position| holders[position])).unwrap().unwrap(), "x");
    }
    assert_eq!(get(&[lacking.id()]).unwrap(), None);
    assert!(
        matches!(get(&[closed.id(), lacking.id(), failing.id()]), Err(Error::Unreachable { failures, .. }) if failures.len() == 2)
    );
}

#[test]
fn a_streamed_get_gives_the_writer_that_got_the_whole_block() {
    let (damaged, good, asker) = (node(|_| {}), node(|_| {}), node(|_| {}));
    for size in [0, 100, 5 << 20] {
        let (block, bytes) = (BlockId::task_result(size as u64), noise(1, size));
        for node in [&damaged, &good] {
            node.put(&block, bytes.clone(), StorageLevel::DISK_ONLY).unwrap();
        }
        if size > 0 {
            DAMAGES[2](&damaged.file_segment(&block).unwrap().path);
        }
        let get = asker.client().get_streamed_async(
            vec![asker.id(), damaged.id(), good.id()],
            &block,
            Vec::new,
        );
        assert!(get.wait().unwrap().unwrap() == bytes);
    }
    assert_eq!(
        asker
            .client()
            .get_streamed_async(vec![good.id()], &id("missing"), Vec::new)
            .wait()
            .unwrap(),
        None
    );
}

#[test]
fn a_writer_that_fails_fails_its_get_alone() {
    let (server, asker) = (node(|_| {}), node(|_| {}));
    for size in [100, 30 << 20] {
        let block = BlockId::task_result(size as u64);
        server.put(&block, noise(1, size), StorageLevel::MEMORY_ONLY_SER).unwrap();
        let get = asker
            .client()
            .get_streamed_async(vec![server.id()], &block, || std::io::Cursor::new([0; 10]));
        assert!(matches!(get.wait(), Err(Error::Net(NetError::Sink(_)))));
        assert!(asker.client().get(server.id(), &block).unwrap().unwrap() == noise(1, size));
    }
    assert_eq!(asker.connection_manager().stats().connections_dialled, 1);
}
