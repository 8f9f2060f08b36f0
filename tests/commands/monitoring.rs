//! What an operator sees of a node and a master.

use rustix::process::Signal;

use crate::support::process::{Daemon, blockwire, run, run_with_input};
use crate::support::{assert_mentions, eventually};

#[test]
fn metrics_probes_and_status_follow_a_node_and_its_master() {
    let mut master = Daemon::start(&mut blockwire(&[
        "master",
        "--listen",
        "127.0.0.1:0",
        "--metrics",
        "127.0.0.1:0",
    ]));
    let [node, mut other] = [(); 2].map(|()| {
        Daemon::serve(&[
            "--master",
            &master.address,
            "--metrics",
            "127.0.0.1:0",
            "--memory",
            "1m",
            "--disk-quota",
            "1m",
        ])
    });
    let put = |name, level, size| {
        run_with_input(
            &mut blockwire(&["put", "--node", &node.address, name, "--level", level]),
            &vec![7; size],
        )
    };
    put("twice", "DISK_ONLY_2", 512 << 10).ok();
    put("large", "DISK_ONLY", 2 << 20).fails(1, "quota");
    put("large", "MEMORY_ONLY_SER", 2 << 20).fails(1, "memory");
    run(&["get", "--node", &node.address, "twice"]).ok();

    let (status, metrics) = node.http_get("/metrics");
    assert_eq!(
        [status, node.http_get("/healthz").0, node.http_get("/readyz").0, node.http_get("/").0],
        [200, 200, 200, 404]
    );
    for line in [
        "registered 1",
        "block_bytes{tier=\"disk\"} 524288",
        "disk_quota_bytes 1048576",
        "refused_puts_total{cause=\"quota\"} 1",
        "refused_puts_total{cause=\"memory\"} 1",
        "operation_duration_seconds_count{operation=\"serve_get\"} 1",
        "operation_duration_seconds_count{operation=\"replicate\"} 1",
    ] {
        assert_mentions(&metrics, &format!("\nblockwire_{line}\n"));
    }

    other.end_with(Signal::INT);
    eventually(|| {
        master.http_get("/metrics").1.contains("\nblockwire_master_blocks_lacking_copies 1\n")
    });
    run(&["status", "--master", &master.address])
        .prints("registered")
        .prints("50%")
        .prints("Blocks that lack copies: 1");
    master.end_with(Signal::KILL);
    eventually(|| {
        node.http_get("/readyz") == (503, "it is not registered with its master\n".into())
    });
    assert_eq!(node.http_get("/healthz").0, 200);
}

#[test]
fn clients_that_say_nothing_are_closed_and_keep_no_probe_waiting() {
    let node = Daemon::serve(&["--metrics", "127.0.0.1:0"]);
    let mut idle = Vec::from_iter(
        (0..100).map(|_| std::net::TcpStream::connect(node.metrics.as_ref().unwrap()).unwrap()),
    );
    assert_eq!(node.http_get("/healthz").0, 200);
    idle[..60].iter_mut().for_each(crate::support::mock::expect_closed);
}
