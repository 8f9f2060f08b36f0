//! A master and its nodes as processes.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use blockwire::master::{BlockManagerMaster, RemoteMaster};
use blockwire::{BlockClient, BlockId, ConnectionManager, NetConfig, StorageLevel};
use rustix::process::Signal;
use serde_json::Value;

use crate::support::process::{Daemon, Run, blockwire, run, run_with_input};
use crate::support::{assert_mentions, eventually, id, noise};

/// An IP of its own keeps other tests off the port while the master restarts.
fn start_master(listen: &str) -> Daemon {
    Daemon::start(&mut blockwire(&["master", "--listen", listen, "--node-timeout", "3s"]))
}

const ANY_PORT: &str = if cfg!(target_os = "linux") { "127.0.7.2:0" } else { "127.0.0.1:0" };

#[test]
fn no_acknowledged_block_is_lost_to_a_kill_a_master_restart_or_a_second_kill() {
    let mut master = start_master(ANY_PORT);
    let mut nodes =
        [(); 3].map(|()| Daemon::serve(&["--master", &master.address, "--memory", "1m"]));
    let connections = ConnectionManager::start(NetConfig::default()).unwrap();
    let client = BlockClient::new(connections.sender());
    let directory = RemoteMaster::new(connections.sender(), master.id());
    let blocks: Vec<_> = (0..60).map(BlockId::task_result).collect();
    for (number, block) in blocks.iter().enumerate() {
        let put = client.put(
            nodes[number % 3].id(),
            block,
            noise(number as u64, 100_000),
            StorageLevel::MEMORY_AND_DISK_SER_2,
        );
        assert_eq!(put.unwrap().copies, 2);
    }
    let holders = || {
        directory
            .locations(&blocks)
            .unwrap()
            .into_iter()
            .map(|all| all.iter().map(|l| l.node).collect::<Vec<_>>())
    };
    let check_all = || {
        let gets: Vec<_> = holders()
            .zip(&blocks)
            .map(|(holders, block)| client.get_from_any_async(holders, block))
            .collect();
        (0..)
            .zip(gets)
            .for_each(|(number, get)| assert!(get.wait().unwrap() == Some(noise(number, 100_000))));
    };

    nodes[0].end_with(Signal::KILL);
    check_all();
    eventually(|| holders().all(|holders| holders.len() == 2 && !holders.contains(&nodes[0].id())));

    master.end_with(Signal::KILL);
    let master = start_master(&master.address);
    eventually(|| {
        directory.nodes().is_ok_and(|nodes| nodes.len() == 2)
            && holders().all(|holders| holders.len() == 2)
    });

    nodes[1].end_with(Signal::KILL);
    check_all();
    assert!(run(&["get", "--master", &master.address, "taskresult_7"]).ok() == noise(7, 100_000));
}

#[test]
fn put_get_status_and_rm_work_through_the_master() {
    let master = start_master("127.0.0.1:0");
    let nodes = [(); 2].map(|()| Daemon::serve(&["--master", &master.address]));
    let put = |name, level| {
        run_with_input(
            &mut blockwire(&["put", "--node", &nodes[0].address, name, "--level", level]),
            b"abc",
        )
    };
    put("rdd_1_0", "DISK_ONLY_2").ok();
    put("rdd_1_1", "disk_only_3").fails(1, "only 2 of 3 copies");
    assert_eq!(run(&["get", "--master", &master.address, "rdd_1_0"]).ok(), b"abc");

    let table = run(&["status", "--master", &master.address]).out;
    for node in &nodes {
        assert_mentions(
            table.lines().find(|line| line.contains(&node.address)).unwrap(),
            "2 blocks, 6 B",
        );
    }
    let status: Value =
        serde_json::from_slice(&run(&["status", "--master", &master.address, "--json"]).ok())
            .unwrap();
    assert_eq!(status["nodes"][1]["store"]["disk"]["bytes"], 6);

    assert_eq!(run(&["rm", "--master", &master.address, "--rdd", "1"]).ok(), b"removed 4 copies\n");
    run(&["get", "--master", &master.address, "rdd_1_0"]).fails(1, "not found on any node");
    run(&["get", "--node", &master.address, "rdd_1_0"]).fails(1, "this is a master");
    run(&["get", "--master", &nodes[0].address, "rdd_1_0"]).fails(1, "not a master");
}

fn put(node: &Daemon, name: &str, level: &str, bytes: &[u8]) {
    run_with_input(
        &mut blockwire(&["put", "--node", &node.address, name, "--level", level]),
        bytes,
    )
    .ok();
}

#[test]
fn a_holder_that_was_stopped_brings_no_removed_block_back() {
    let master = start_master("127.0.0.1:0");
    let nodes = [(); 2].map(|()| Daemon::serve(&["--master", &master.address]));
    for name in ["rdd_1_0", "rdd_1_1", "kept"].iter() {
        put(&nodes[0], name, "DISK_ONLY_2", b"old");
    }
    nodes[1].signal(Signal::STOP);
    eventually(|| master.log().contains("is lost"));
    run(&["rm", "--master", &master.address, "--rdd", "1"]).ok();
    put(&nodes[0], "rdd_1_0", "DISK_ONLY", b"newer");

    nodes[1].signal(Signal::CONT);
    eventually(|| {
        assert_eq!(run(&["get", "--master", &master.address, "rdd_1_0"]).ok(), b"newer");
        run(&["get", "--master", &master.address, "rdd_1_1"]).fails(1, "not found");
        run(&["ls", "--node", &nodes[1].address]).out
            == format!("kept\t3\t{}=disk\n", nodes[1].address)
    });
    assert!(
        run(&["ls", "--master", &master.address, "rdd_"]).out
            == format!("rdd_1_0\t5\t{}=disk\n", nodes[0].address)
    );
}

#[test]
fn a_restarted_master_calls_no_block_missing_and_ends_no_removal_before_its_nodes_are_back() {
    let mut master = start_master(ANY_PORT);
    let node = Daemon::serve(&["--master", &master.address]);
    for name in ["read", "removed"].iter() {
        put(&node, name, "DISK_ONLY", b"x");
    }
    node.signal(Signal::STOP);
    master.end_with(Signal::KILL);
    let master = Daemon::start(&mut blockwire(&[
        "master",
        "--listen",
        &master.address,
        "--metrics",
        "127.0.0.1:0",
    ]));
    let commands = [["get", "read"], ["rm", "removed"], ["ls", "rea"]]
        .map(|words| blockwire(&words).args(["--master", &master.address]).spawn().unwrap());
    eventually(|| master.http_get("/metrics").1.contains("blockwire_peers 3"));
    run(&["status", "--master", &master.address]).prints("has not heard from all its nodes");

    node.signal(Signal::CONT);
    assert_eq!(
        commands.map(|command| Run::from(command.wait_with_output().unwrap()).ok()),
        [&b"x"[..], b"removed 1 copy\n", format!("read\t1\t{}=disk\n", node.address).as_bytes()]
    );
}

#[test]
fn sigterm_hands_the_only_copies_over_and_the_last_node_logs_what_is_lost() {
    let master = start_master("127.0.0.1:0");
    let mut nodes = [(); 2].map(|()| Daemon::serve(&["--master", &master.address]));
    put(&nodes[0], "only", "MEMORY_ONLY_SER", b"x");
    assert!(nodes[0].end_with(Signal::TERM).success() && nodes[0].log().is_empty());
    assert_eq!(run(&["get", "--master", &master.address, "only"]).ok(), b"x");
    assert!(nodes[1].end_with(Signal::TERM).success());
    assert_mentions(nodes[1].log(), "1 of 1 blocks could not be handed over: only");
}

#[test]
fn a_leaving_node_serves_reads_and_refuses_puts_until_a_second_signal() {
    let master = Daemon::start(&mut blockwire(&[
        "master",
        "--listen",
        "127.0.0.1:0",
        "--node-timeout",
        "1h",
    ]));
    let [mut leaving, stopped] = [(); 2].map(|()| {
        Daemon::serve(&["--master", &master.address, "--grace", "1h", "--metrics", "127.0.0.1:0"])
    });
    put(&leaving, "only", "DISK_ONLY", b"x");
    stopped.signal(Signal::STOP);
    leaving.signal(Signal::TERM);
    eventually(|| leaving.http_get("/readyz") == (503, "it is leaving\n".into()));
    assert_eq!(run(&["get", "--master", &master.address, "only"]).ok(), b"x");
    run(&["put", "--node", &leaving.address, "new"]).fails(1, "is leaving");
    assert!(leaving.end_with(Signal::TERM).success());
    assert_mentions(leaving.log(), "could not be handed over: only");
}

#[test]
fn nodes_that_all_leave_at_once_do_not_wait_for_each_other() {
    let master = start_master("127.0.0.1:0");
    let mut nodes =
        [(); 3].map(|()| Daemon::serve(&["--master", &master.address, "--grace", "1h"]));
    for node in nodes.iter() {
        put(node, &node.address, "DISK_ONLY_2", b"x");
    }
    nodes.iter().chain([&master]).for_each(|daemon| daemon.signal(Signal::TERM));
    eventually(|| {
        nodes
            .iter_mut()
            .all(|node| node.child.try_wait().unwrap().is_some_and(|status| status.success()))
    });
}

#[test]
fn replacing_each_node_in_turn_under_load_loses_no_block_and_fails_no_read() {
    let master = Daemon::start(&mut blockwire(&["master", "--listen", "127.0.0.1:0"]));
    let serve = || Daemon::serve(&["--master", &master.address, "--memory", "2m"]);
    let mut nodes = [(); 3].map(|()| serve());
    let connections = ConnectionManager::start(NetConfig::default()).unwrap();
    let directory = RemoteMaster::new(connections.sender(), master.id());
    let client = BlockClient::new(connections.sender()).with_master(directory.clone());
    let read = |number| {
        assert!(
            client.get_from_any_async(Vec::new(), &BlockId::task_result(number)).wait().unwrap()
                == Some(noise(number, 20_000))
        );
    };
    let (acked, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            while !is_over.load(SeqCst) {
                let (number, nodes) = (acked.load(SeqCst), directory.nodes().unwrap());
                let put = client.put(
                    nodes[fastrand::usize(..nodes.len())],
                    &BlockId::task_result(number),
                    noise(number, 20_000),
                    StorageLevel::MEMORY_AND_DISK_SER_2,
                );
                acked.fetch_add(put.is_ok().into(), SeqCst);
            }
        });
        let reader = scope.spawn(|| {
            eventually(|| acked.load(SeqCst) > 0);
            while !is_over.load(SeqCst) {
                read(fastrand::u64(..acked.load(SeqCst)));
            }
        });
        for node in &mut nodes {
            let before = acked.load(SeqCst);
            eventually(|| {
                acked.load(SeqCst) > before + 100 || writer.is_finished() || reader.is_finished()
            });
            node.end_with(Signal::TERM);
            *node = serve();
        }
        is_over.store(true, SeqCst);
    });
    (0..acked.into_inner()).for_each(read);
}

#[test]
fn ls_goes_through_every_page_and_rm_takes_a_prefix() {
    let master = start_master("127.0.0.1:0");
    let nodes = [(); 2].map(|()| Daemon::serve(&["--master", &master.address]));
    let connections = ConnectionManager::start(NetConfig::default()).unwrap();
    let client = BlockClient::new(connections.sender());
    let puts = Vec::from_iter((0..9000).map(|n| {
        client.put_async(
            nodes[0].id(),
            &id(&format!("query/{n:04}")),
            "x",
            StorageLevel::MEMORY_ONLY_SER,
        )
    }));
    assert!(puts.into_iter().all(|put| put.wait().is_ok()));
    put(&nodes[1], "a\tb\n", "DISK_ONLY_2", b"xy");

    let names = Vec::from_iter(
        run(&["ls", "--master", &master.address, "query/"])
            .out
            .lines()
            .map(|line| line[..10].to_owned()),
    );
    assert_eq!(names, Vec::from_iter((0..9000).map(|n| format!("query/{n:04}"))));
    assert_eq!(
        run(&["rm", "--master", &master.address, "--prefix", "query/"]).ok(),
        b"removed 9000 copies\n"
    );
    run(&["ls", "--master", &master.address]).prints("a\\tb\\n\t2\t127.0.0.1:");
    let left: Value =
        serde_json::from_slice(&run(&["ls", "--master", &master.address, "--json"]).ok()).unwrap();
    assert_eq!(
        (&left["name"], &left["size"], &left["holders"][1]["tiers"][0]),
        (&"a\tb\n".into(), &2.into(), &"disk".into())
    );
    run(&["rm", "--master", &master.address, "--prefix", ""]).fails(2, "--prefix");
    nodes[0].signal(Signal::KILL);
    run(&["ls", "--master", &master.address])
        .prints(&nodes[1].address)
        .fails(1, "the list is not complete");
}

#[test]
fn a_removal_that_has_failed_takes_no_later_put() {
    let master = Daemon::start(&mut blockwire(&["master", "--listen", "127.0.0.1:0"]));
    let node = Daemon::serve(&["--master", &master.address]);
    master.signal(Signal::STOP);
    run(&["rm", "--master", &master.address, "--prefix", "a", "--timeout", "1s"]).exits(1);
    put(&node, "after", "DISK_ONLY", b"x");
    master.signal(Signal::CONT);
    eventually(|| run(&["get", "--master", &master.address, "after"]).out == "x");
}
