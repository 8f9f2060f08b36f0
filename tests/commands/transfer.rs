//! `put`, `get`, `rm`, `status` and `bench` against one node.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Stdio;

use blockwire::wire::{Record, RecordKind, decode_records, encode_records};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::mock::{ClosedPort, Mock};
use crate::support::process::{Daemon, Run, blockwire, run, run_with_input};
use crate::support::{assert_mentions, noise};

fn put(node: &Daemon, name: &str, bytes: &[u8]) -> Run {
    run_with_input(&mut blockwire(&["put", "--node", &node.address, name]), bytes)
}

#[test]
fn a_file_and_a_pipe_come_back_byte_for_byte_in_either_dialect() {
    let (node, directory) = (Daemon::serve(&["--memory", "4m"]), TempDir::new().unwrap());
    let [input, output] =
        ["in put", "out put"].map(|name| directory.path().join(name).to_str().unwrap().to_owned());
    for (size, dialect) in [(0, "1.1"), (1000, "1.0"), (3 << 20, "1.1"), ((20 << 20) + 1, "1.0")] {
        let (bytes, name) = (noise(1, size), format!("größe {size}"));
        fs::write(&input, &bytes).unwrap();
        run(&["put", "--node", &node.address, "--dialect", dialect, &name, &input]).ok();
        run(&["get", "--node", &node.address, "--dialect", dialect, &name, "-o", &output]).ok();
        assert!(fs::read(&output).unwrap() == bytes);

        put(&node, &format!("piped {size}"), &bytes).ok();
        assert!(run(&["get", "--node", &node.address, &format!("piped {size}")]).ok() == bytes);
    }
}

#[test]
fn a_put_of_other_bytes_says_so_and_one_of_the_same_bytes_succeeds() {
    let node = Daemon::serve(&[]);
    put(&node, "a", b"one").ok();
    put(&node, "a", b"one").ok();
    put(&node, "a", b"two").fails(1, "already holds other bytes");
    assert_eq!(run(&["rm", "--node", &node.address, "a"]).ok(), b"removed 1 copy\n");
    run(&["rm", "--node", &node.address, "a"]).fails(1, "not found");
    put(&node, "a", b"two").ok();
}

#[test]
fn a_failed_get_leaves_the_file_untouched_and_a_good_one_keeps_its_mode_and_links() {
    let (node, directory) = (Daemon::serve(&[]), TempDir::new().unwrap());
    let (file, link) = (directory.path().join("file"), directory.path().join("link"));
    fs::write(&file, "precious").unwrap();
    fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
    symlink(&file, &link).unwrap();
    let get = || run(&["get", "--node", &node.address, "a", "-o", link.to_str().unwrap()]);
    get().fails(1, "block a not found");
    assert_eq!(fs::read(&file).unwrap(), b"precious");

    put(&node, "a", b"new").ok();
    get().ok();
    assert_eq!(
        (fs::read(&file).unwrap(), file.metadata().unwrap().permissions().mode() & 0o777),
        (b"new".to_vec(), 0o640)
    );
    assert!(link.is_symlink() && fs::read_dir(&directory).unwrap().count() == 2);
}

#[test]
fn a_file_of_two_gibibytes_is_refused_for_a_peer_with_no_link() {
    let (node, file) = (Daemon::serve(&[]), tempfile::NamedTempFile::new().unwrap());
    // Its framing is what takes it over the limit.
    file.as_file().set_len((1 << 31) - 10).unwrap();
    run(&["put", "--node", &node.address, "--dialect", "1.0", "a", file.path().to_str().unwrap()])
        .fails(1, "over the limit of 2147483647");
}

#[test]
fn a_range_includes_both_its_ends() {
    let node = Daemon::serve(&[]);
    put(&node, "a", b"0123456789").ok();
    let get = |range, dialect| {
        run(&["get", "--node", &node.address, "--dialect", dialect, "a", "--range", range])
    };
    for dialect in ["1.0", "1.1"] {
        assert_eq!(
            ["2-4", "7-", "9-1k", "10-"].map(|range| get(range, dialect).exits(0).out),
            ["234", "789", "9", ""]
        );
    }
    get("4-2", "1.1").fails(2, "END lies before START");
}

#[test]
fn wrong_calls_exit_2_and_show_the_accepted_forms() {
    run(&["put", "a", "--level", "RAM"]).fails(2, "MEMORY_AND_DISK_SER");
    run(&["put", ""]).fails(2, "cannot be empty");
    run(&["serve", "--memory", "lots"]).fails(2, "48m");
    run(&["serve", "--limit", "speed=1"]).fails(2, "message-size");
    run(&["serve", "--listen", "0.0.0.0:0"]).fails(2, "--secret-file");
    run(&["get", "a", "--dialect", "2"]).fails(2, "1.0 for Spark 1.0");
    run(&["get", "a", "--node", "no port"]).fails(2, "HOST:PORT");
    run(&["get", "a", "--node", "127.0.0.1:1", "--master", "127.0.0.1:2"])
        .fails(2, "cannot be used with");
    run_with_input(blockwire(&["serve"]).env("BLOCKWIRE_SECRET", ""), b"")
        .fails(2, "secret is empty");
}

#[test]
fn a_refused_connection_and_a_node_that_never_dials_back_are_explained() {
    let (closed, silent) = (ClosedPort::new(), Mock::new());
    run(&["get", "a", "--node", &closed.id().to_string()])
        .fails(1, &format!("cannot connect to {}", closed.id()));
    run(&["get", "a", "--node", &silent.id().to_string(), "--timeout", "200ms"])
        .fails(1, "never dialled back");
}

#[test]
fn a_peers_text_reaches_the_terminal_escaped() {
    let mut peer = Mock::new();
    let address = peer.id().to_string();
    let getting = std::thread::spawn(move || run(&["get", "a", "--node", &address]));
    let request = peer.receive();
    peer.refuse(&request, "\x1b[2Jgone");
    getting.join().unwrap().fails(1, r"\u{1b}[2Jgone");
}

#[test]
fn a_reader_that_closes_the_pipe_ends_get_cleanly() {
    let node = Daemon::serve(&[]);
    put(&node, "a", &noise(1, 1 << 20)).ok();
    let mut get = blockwire(&["get", "--node", &node.address, "a"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    get.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let output = get.wait_with_output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_under_standard_output_is_a_failure() {
    let node = Daemon::serve(&[]);
    put(&node, "a", b"x").ok();
    let full = File::options().write(true).open("/dev/full").unwrap();
    let output = blockwire(&["get", "--node", &node.address, "a"]).stdout(full).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn the_secret_comes_from_a_file_or_the_environment() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "s3cret\r\n").unwrap();
    let node = Daemon::start(
        blockwire(&["serve", "--listen", "127.0.0.1:0", "--secret-file"])
            .arg(file.path())
            .env("RUST_LOG", "trace"),
    );
    let put = |secret| {
        run_with_input(
            blockwire(&["put", "--node", &node.address, "a"]).env("BLOCKWIRE_SECRET", secret),
            b"x",
        )
    };
    put("s3cret").ok();
    put("other").fails(1, "wrong secret");
    assert!(node.log().contains("wrong secret") && !node.log().contains("s3cret"));
}

#[test]
fn bench_reports_each_op_and_leaves_no_block_behind() {
    let node = Daemon::serve(&["--memory", "8m"]);
    for op in ["get", "put", "getdisk"] {
        let json = run(&[
            "bench",
            "--node",
            &node.address,
            "--op",
            op,
            "--size",
            "1m",
            "--depth",
            "4",
            "--seconds",
            "0.05",
            "--json",
        ])
        .ok();
        let result: Value = serde_json::from_slice(&json).unwrap();
        assert!(
            result["ops_per_s"].as_f64() > Some(0.0)
                && result["p99_us"].as_f64() >= result["p50_us"].as_f64(),
            "{result}"
        );
    }
    let status: Value =
        serde_json::from_slice(&run(&["status", "--node", &node.address, "--json"]).ok()).unwrap();
    let store = &status["nodes"][0]["store"];
    assert!(
        store["memory"]["blocks"] == 0
            && store["disk"]["blocks"] == 0
            && store["evictions"].as_u64() > Some(0),
        "{status}"
    );
    assert_mentions(run(&["status", "--node", &node.address]).out, "8.00 MiB");
}

#[test]
fn bench_notices_a_wrong_byte() {
    let mut peer = Mock::new();
    let address = peer.id().to_string();
    let benching = std::thread::spawn(move || {
        run(&["bench", "--node", &address, "--size", "100", "--depth", "1"])
    });
    let mut blocks = std::collections::HashMap::new();
    while let Some(request) = peer.try_receive() {
        let Record { kind, id, data } =
            decode_records(request.body.clone()).next().unwrap().unwrap();
        let reply =
            (kind == RecordKind::Get).then(|| Record::got(id.clone(), Vec::clone(&blocks[&id])));
        blocks.entry(id).or_insert_with(|| {
            data.iter().enumerate().map(|(at, byte)| byte ^ u8::from(at == 50)).collect()
        });
        peer.ack(&request, &encode_records(&reply));
    }
    benching.join().unwrap().fails(1, "wrong bytes");
}
