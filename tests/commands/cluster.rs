//! A master and its nodes as processes.

use blockwire::master::{BlockManagerMaster, RemoteMaster};
use blockwire::{BlockClient, BlockId, ConnectionManager, NetConfig, StorageLevel};
use rustix::process::Signal;
use serde_json::Value;

use crate::support::process::{Daemon, blockwire, run, run_with_input};
use crate::support::{assert_mentions, eventually, noise};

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
