//! The life of a `serve` process.

use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;

use blockwire::wire::Record;
use blockwire::{RawLevel, StorageLevel};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::mock::{Mock, connect_from, expect_closed};
use crate::support::process::{BINARY, Daemon, blockwire, run};
use crate::support::{assert_mentions, eventually, files_under, id};

fn put_on_disk(node: &Daemon) -> Mock {
    let mut peer = Mock::new();
    assert!(
        !peer
            .call_with(node.id(), &[Record::put(id("a"), "x", StorageLevel::DISK_ONLY)])
            .header
            .envelope
            .error
    );
    peer
}

#[test]
fn sigint_and_sigterm_remove_the_directories() {
    for signal in [Signal::INT, Signal::TERM] {
        let mut node = Daemon::serve(&[]);
        put_on_disk(&node);
        assert_eq!(files_under(node.scratch.path()).len(), 1);
        assert!(node.end_with(signal).success());
        assert_eq!(fs::read_dir(&node.scratch).unwrap().count(), 0);
    }
}

#[test]
fn the_next_start_reclaims_a_killed_nodes_directory_and_no_other() {
    let root = TempDir::new().unwrap();
    let serve = || Daemon::serve(&["--local-dir", root.path().to_str().unwrap()]);
    let sparks = root.path().join("spark-local-20140801120000-abcd");
    fs::create_dir(&sparks).and_then(|()| fs::write(sparks.join("rdd_0_0"), "theirs")).unwrap();
    let (live, mut killed) = (serve(), serve());
    put_on_disk(&live);
    put_on_disk(&killed);
    killed.end_with(Signal::KILL);
    assert_eq!(files_under(root.path()).len(), 3);

    let _next = serve();
    assert!(files_under(root.path()).len() == 2 && sparks.exists());
    assert_eq!(run(&["get", "--node", &live.address, "a"]).ok(), b"x");
}

#[test]
fn a_port_in_use_and_an_unusable_directory_are_named() {
    let (taken, file) = (Mock::new(), tempfile::NamedTempFile::new().unwrap());
    run(&["serve", "--listen", &taken.id().to_string()])
        .fails(1, &format!("cannot listen on {}", taken.id()));
    let path = file.path().to_str().unwrap();
    run(&["serve", "--listen", "127.0.0.1:0", "--local-dir", path]).fails(1, path);
}

#[test]
fn the_log_names_a_bad_peer_and_the_cause_and_escapes_its_text() {
    let node = Daemon::serve(&[]);
    let mut browser = Mock::new();
    let mut peer = Mock::speaking(blockwire::Dialect::V1_0);
    browser.write(node.id(), b"GET /\x1b[2J HTTP/1.0\r\n\r\n");
    expect_closed(browser.connection(node.id()));
    let from = browser.connection(node.id()).local_addr().unwrap();
    assert_mentions(
        node.log(),
        &format!(r#"closing the connection from {from}: the bytes "GET /\x1b[2" do not start"#),
    );

    peer.call_with(
        node.id(),
        &[Record::put(id("a\x1b[2J\nforged"), "x", RawLevel { flags: 4, replication: 2 })],
    );
    assert_mentions(node.log(), r"block a\u{1b}[2J\nforged is on 1 of the 2 nodes");
}

#[test]
fn a_node_survives_being_stopped_and_continued() {
    let node = Daemon::serve(&[]);
    let mut peer = put_on_disk(&node);
    for _ in 0..3 {
        node.signal(Signal::STOP);
        rustix::process::waitpid(
            Some(rustix::process::Pid::from_child(&node.child)),
            rustix::process::WaitOptions::UNTRACED,
        )
        .unwrap();
        node.signal(Signal::CONT);
        assert!(peer.call_with(node.id(), &[Record::get(id("a"))]).body.ends_with(b"x"));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn running_out_of_descriptors_neither_ends_the_node_nor_strands_waiting_clients() {
    let node = Daemon::start(Command::new("sh").args([
        "-c",
        r#"ulimit -n 64 && exec "$0" serve --listen 127.0.0.1:0"#,
        BINARY,
    ]));
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", node.child.id())).unwrap().count();
    let mut peer = put_on_disk(&node);
    let baseline = descriptors();

    let mut idle: Vec<_> =
        (0..100).map(|_| connect_from(Ipv4Addr::LOCALHOST.into(), node.id())).collect();
    eventually(|| node.log().contains("cannot accept"));
    // The block cannot be opened now, which says nothing about its file.
    assert!(peer.call_with(node.id(), &[Record::get(id("a"))]).header.envelope.error);
    idle.drain(..80);
    eventually(|| descriptors() == baseline + 20);

    drop(idle);
    (0..10_000).for_each(|_| {
        assert!(peer.call_with(node.id(), &[Record::get(id("a"))]).body.ends_with(b"x"));
    });
    eventually(|| descriptors() == baseline);
    assert!(node.log().lines().count() < 10, "{}", node.log());
}

#[test]
fn local_directories_may_be_given_as_spark_writes_them() {
    let root = TempDir::new().unwrap();
    let list = format!("{0}/a, {0}/b,", root.path().display());
    let _node = Daemon::start(
        blockwire(&["serve", "--listen", "127.0.0.1:0", "--local-dir", &list]).current_dir(&root),
    );
    let mut names =
        Vec::from_iter(fs::read_dir(&root).unwrap().map(|entry| entry.unwrap().file_name()));
    names.sort();
    assert_eq!(names, ["a", "b"]);
}

#[test]
fn a_signal_ends_a_start_that_is_stuck() {
    let directory = TempDir::new().unwrap();
    let pipe = directory.path().join("secret");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let mut node = blockwire(&["serve", "--listen", "127.0.0.1:0", "--secret-file"])
        .arg(&pipe)
        .spawn()
        .unwrap();
    // This returns once the node has begun to read its secret, which never comes.
    let _writer = fs::File::create(pipe).unwrap();
    rustix::process::kill_process(rustix::process::Pid::from_child(&node), Signal::TERM).unwrap();
    assert!(node.wait().unwrap().success());
}
