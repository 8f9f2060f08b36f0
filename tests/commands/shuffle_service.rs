//! `blockwire shuffle-service`, with the tests as its executors. `tools/interop/modern` has the real ones.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use blockwire::Secret;
use blockwire::wire::sasl;
use blockwire::wire::service::{Frame, Reply};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::process::{BINARY, Daemon, blockwire, run};
use crate::support::spark_client::{
    Body, Client, encoded, executor_dir, output_file, write_index, write_output,
};
use crate::support::{assert_mentions, eventually, files_under, noise};

/// A service with the executor 1 of `app`.
struct Host {
    service: Daemon,
    client: Client,
    dir: PathBuf,
    root: TempDir,
}

fn start(root: &Path, options: &[&str]) -> Daemon {
    let common =
        ["shuffle-service", "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", "--local-dir"];
    Daemon::start(blockwire(&common).arg(root).args(options))
}

impl Host {
    fn new(options: &[&str]) -> Self {
        let root = TempDir::new().unwrap();
        let (service, dir) = (start(root.path(), options), executor_dir(root.path(), "a"));
        let mut client = Client::to(&service.address);
        client.call(Body::register("app", &[&dir], 1)).unwrap();
        Self { service, client, dir, root }
    }

    fn block(&mut self, map: i64, reducer: i32) -> Result<Vec<u8>, String> {
        self.client
            .fetch(Body::fetch("app", &[(map, reducer, reducer + 1)]), false)
            .map(|blocks| blocks.concat())
    }

    fn shows(&self, metric: &str) -> bool {
        self.service.http_get("/metrics").1.contains(&format!("\nblockwire_shuffle_{metric}\n"))
    }
}

fn log_in(client: &mut Client, app: &str, secret: &str) -> Result<Vec<u8>, String> {
    let challenge = client.call(Body(vec![0xea]).text(app).text(""))?;
    let (response, _) = sasl::respond(&Secret::new(secret).unwrap(), &challenge, "cnonce").unwrap();
    client.call(Body(vec![0xea]).text(app).text(response))
}

#[test]
fn blocks_of_any_size_come_as_chunks_or_as_streams() {
    let (mut host, mut random) = (Host::new(&[]), fastrand::Rng::with_seed(1));
    let mut block = |seed| {
        let bits = random.u8(..22);
        noise(seed, random.usize(..1 << bits))
    };
    let outputs = Vec::from_iter(
        (0..8).map(|map| Vec::from_iter((0..8).map(|reducer| block(8 * map + reducer)))),
    );
    for (map, blocks) in (0..).zip(&outputs) {
        write_output(&host.dir, map, &Vec::from_iter(blocks.iter().map(|block| &block[..])));
    }
    for round in 0..20 {
        let parts = Vec::from_iter(
            (0..random.usize(1..20))
                .map(|_| (random.i64(0..8), random.i32(0..7)))
                .map(|(map, start)| (map, start, start + 1 + round % 2)),
        );
        let expected = parts
            .iter()
            .map(|&(map, start, end)| outputs[map as usize][start as usize..end as usize].concat());
        assert!(
            host.client
                .fetch(Body::fetch("app", &parts), round % 3 == 0)
                .unwrap()
                .into_iter()
                .eq(expected)
        );
    }
    assert!(host.shows("failures_total 0"));
}

#[test]
fn a_block_over_2_gib_is_streamed() {
    let (mut host, size) = (Host::new(&[]), (2 << 30) + 5);
    write_index(&host.dir, 0, [0, size as i64]);
    fs::File::create(output_file(&host.dir, 0, "data"))
        .unwrap()
        .write_all_at(b"end", size - 3)
        .unwrap();
    assert_mentions(host.block(0, 0).unwrap_err(), "can only be streamed");
    host.client.ask(Body::fetch("app", &[(0, 0, 1)]), true).unwrap();
    assert_eq!(host.client.receive_head(), Ok((Vec::new(), size)));
    let (mut left, mut buffer) = (size as usize - 3, vec![0; 1 << 20]);
    while left > 0 {
        left -=
            std::num::NonZero::new(host.client.0.read(&mut buffer[..left.min(1 << 20)]).unwrap())
                .unwrap()
                .get();
    }
    host.client.0.read_exact(&mut buffer[..3]).unwrap();
    assert_eq!(&buffer[..3], b"end");
}

#[test]
fn only_an_executors_own_directory_under_a_root_can_be_registered() {
    let (mut host, elsewhere) = (Host::new(&[]), TempDir::new().unwrap());
    let (root, outside) = (host.root.path().to_owned(), executor_dir(elsewhere.path(), "x"));
    symlink(&outside, root.join("blockmgr-link"))
        .and_then(|()| symlink(&elsewhere, root.join("link")))
        .unwrap();
    for (dir, cause) in [
        (outside, "under no --local-dir"),
        ("blockmgr-a".into(), "under no --local-dir"),
        (root.clone(), "must end in blockmgr-*"),
        (root.join("blockmgr-a/00"), "must end in blockmgr-*"),
        (root.join("blockmgr-a/../blockmgr-a"), "have no `..`"),
        (root.join("blockmgr-link"), "without following a link"),
        (root.join("link/blockmgr-x"), "without following a link"),
        (root.join(".//blockmgr-a/"), "another application"),
    ] {
        assert_mentions(host.client.call(Body::register("other", &[&dir], 1)).unwrap_err(), cause);
    }
    assert_mentions(host.client.call(Body::register("app", &[], 1)).unwrap_err(), "1 to 256");
    assert_mentions(
        host.client.call(Body::register("app", &[&host.dir], 0)).unwrap_err(),
        "one subdirectory",
    );
    assert!(host.shows("registered_executors 1"));
}

#[test]
fn links_pipes_and_hostile_indexes_are_not_served() {
    let (mut host, elsewhere) = (Host::new(&[]), TempDir::new().unwrap());
    let outside = executor_dir(elsewhere.path(), "x");
    write_output(&outside, 0, &[b"private"]);
    (0..3).for_each(|map| write_index(&host.dir, map, [0, 7]));
    symlink(output_file(&outside, 0, "data"), output_file(&host.dir, 0, "data")).unwrap();
    assert!(
        std::process::Command::new("mkfifo")
            .arg(output_file(&host.dir, 1, "data"))
            .status()
            .unwrap()
            .success()
    );
    assert_mentions(host.block(0, 0).unwrap_err(), "Failed to open file");
    assert_mentions(host.block(1, 0).unwrap_err(), "no regular file");
    assert_mentions(host.block(2, 0).unwrap_err(), "the data file is missing");

    write_output(&host.dir, 3, &[b"data"]);
    write_index(&host.dir, 3, [-1, 3, 2, 5, i64::MAX]);
    for (reducer, cause) in [
        (-1, "no such reducer"),
        (0, "out of order"),
        (1, "out of order"),
        (2, "shorter"),
        (3, "shorter"),
        (4, "no such reducer"),
    ] {
        assert_mentions(host.block(3, reducer).unwrap_err(), cause);
    }

    fs::remove_dir_all(host.dir.join("00"))
        .and_then(|()| symlink(outside.join("00"), host.dir.join("00")))
        .unwrap();
    assert_mentions(host.block(0, 0).unwrap_err(), "Failed to open file");
    let removal = Body::about(7, "app", "1").texts(&["shuffle_0_0_0.data"]);
    assert_eq!(
        (host.client.call(removal), files_under(&outside).len()),
        (Ok(Reply::Removed(0).encode()), 2)
    );
}

#[test]
fn only_blocks_are_removed_and_no_old_file_is_served_or_kept_open() {
    let mut host = Host::new(&[]);
    for attempt in [[&b"ab"[..], b"cd"], [b"e", b"fgh"]] {
        write_output(&host.dir, 0, &attempt);
        assert_eq!(host.block(0, 1).unwrap(), attempt[1]);
    }
    assert!(host.shows("open_files 1"));
    let kept = ["00/notes", "00/shuffle_0_0_0.checksum.CRC32", "00/shuffle_0_00_0.data", "rdd_1_2"]
        .map(|name| host.dir.join(name));
    for path in kept.iter().chain([&host.dir.join("00/rdd_1_2")]) {
        fs::write(path, "x").unwrap();
    }
    let names = [
        "notes",
        "shuffle_0_0_0.checksum.CRC32",
        "shuffle_0_00_0.data",
        "../rdd_1_2",
        "",
        "rdd_1_2",
        "shuffle_0_0_0.data",
        "shuffle_0_0_0.index",
    ];
    assert_eq!(
        host.client.call(Body::about(7, "app", "1").texts(&names)),
        Ok(Reply::Removed(3).encode())
    );
    assert!(kept.iter().all(|path| path.exists()) && host.shows("open_files 0"));
    assert_mentions(host.block(0, 1).unwrap_err(), "Failed to open file");

    write_output(&host.dir, 1, &[b"soon deleted"]);
    host.block(1, 0).unwrap();
    fs::remove_dir_all(&host.dir).unwrap();
    eventually(|| host.shows("open_files 0") && host.shows("registered_executors 0"));
    assert_eq!(files_under(host.root.path()), [] as [PathBuf; 0]);
}

#[test]
fn registrations_survive_a_kill_and_damage_to_others() {
    let mut host = Host::new(&[]);
    write_output(&host.dir, 0, &[b"still here"]);
    host.client
        .call(Body::register("damaged", &[&executor_dir(host.root.path(), "b")], 1))
        .unwrap();
    run(&[
        "shuffle-service",
        "--listen",
        "127.0.0.1:0",
        "--local-dir",
        host.root.path().to_str().unwrap(),
    ])
    .fails(1, "another shuffle service");
    host.service.end_with(Signal::KILL);
    for record in files_under(&host.root.path().join(".blockwire-shuffle-service")) {
        fs::write(&record, fs::read_to_string(&record).unwrap().replace("damaged", "damages"))
            .unwrap();
    }
    host.service = start(host.root.path(), &[]);
    host.client = Client::to(&host.service.address);
    assert_eq!(host.block(0, 0).unwrap(), b"still here");
    assert!(host.shows("registered_executors 1"));
    assert_mentions(host.service.log(), "it is damaged");
}

#[test]
fn a_reader_that_stalls_holds_up_no_other_and_is_dropped() {
    let mut host = Host::new(&["--conf", "spark.network.timeout=2s"]);
    write_output(&host.dir, 0, &[&noise(1, 20_000), b"small"]);
    let mut stalled = Client::to(&host.service.address);
    stalled.ask(Body::fetch("app", &[(0, 0, 1); 3000]), false).unwrap();
    eventually(|| host.block(0, 1).unwrap() == b"small" && host.shows("connections 1"));
    eventually(|| host.shows("buffered_bytes 0"));
}

#[test]
fn a_fault_in_the_middle_of_a_block_closes_the_connection() {
    let mut host = Host::new(&[]);
    write_output(&host.dir, 0, &[&vec![7; 64 << 20]]);
    host.client.ask(Body::fetch("app", &[(0, 0, 1)]), false).unwrap();
    host.client.receive_head().unwrap();
    fs::remove_dir_all(&host.dir).unwrap();
    eventually(|| host.shows("registered_executors 0"));
    let mut start = Vec::new();
    let _may_be_reset = host.client.0.read_to_end(&mut start);
    assert!(start.len() < 64 << 20 && start.iter().all(|&byte| byte == 7));
    assert!(host.shows("dropped_connections_total 1"));
}

#[test]
fn streams_that_are_left_half_read_stay_within_memory_and_descriptors() {
    let root = TempDir::new().unwrap();
    let script =
        r#"ulimit -n 128; exec "$0" shuffle-service --listen 127.0.0.1:0 --local-dir "$@""#;
    let mut command = std::process::Command::new("sh");
    let service = Daemon::start(
        command.args(["-c", script, BINARY]).arg(root.path()).args(["--metrics", "127.0.0.1:0"]),
    );
    let (mut client, dir, block) =
        (Client::to(&service.address), executor_dir(root.path(), "a"), noise(1, 40_000));
    client.call(Body::register("app", &[&dir], 1)).unwrap();
    (0..200).for_each(|map| write_output(&dir, map, &[&block]));
    for first in 0..400 {
        let handle = client
            .call(Body::fetch(
                "app",
                &Vec::from_iter((first..first + 20).map(|map| (map % 200, 0, 1))),
            ))
            .unwrap();
        let Ok(Reply::Stream { id: stream, .. }) = Reply::decode(&handle) else {
            panic!("{handle:?}")
        };
        client.send(Frame::ChunkRequest { stream, index: 0 });
        assert!(client.receive().unwrap() == block);
    }
    let metrics = service.http_get("/metrics").1;
    let buffered =
        metrics.lines().find_map(|line| line.strip_prefix("blockwire_shuffle_buffered_bytes "));
    assert!(buffered.unwrap().parse::<u64>().unwrap() < 13 << 20, "{buffered:?}");
}

#[test]
fn what_passes_a_limit_closes_the_connection_so_that_spark_retries() {
    let mut host = Host::new(&[]);
    for bytes in
        [&b"GET / HTTP/1.1\r\n"[..], &[0, 0, 0, 0, 1, 0, 0, 0, 3], &[0, 0, 0, 0, 0, 0, 0, 9, 13]]
    {
        let mut client = Client::to(&host.service.address);
        client.0.write_all(bytes).unwrap();
        assert_eq!(client.receive().unwrap_err(), "closed");
    }
    let mut pusher = Client::to(&host.service.address);
    pusher.send(Frame::Upload { id: 1, meta: &[12], len: 0 });
    assert_eq!(
        [(); 2].map(|()| pusher.receive().unwrap_err()),
        ["Cannot handle shuffle block merge", "closed"]
    );

    assert_mentions(
        host.client.call(Body::about(7, "app", "1").int(i32::MAX)).unwrap_err(),
        "cut short",
    );
    let opened =
        (0..).take_while(|_| host.client.call(Body::fetch("app", &[(0, 0, 1)])).is_ok()).count();
    assert_eq!(opened, 4096);
}

#[test]
fn a_login_binds_a_connection_to_its_application() {
    let root = TempDir::new().unwrap();
    let file = root.path().join("spark-defaults.conf");
    fs::write(&file, "\u{feff}spark.authenticate\tTRUE \r\n# old\r\n! secret\r\nspark.authenticate.secret = sés\\\r\n   ame\r\n").unwrap();
    let service = start(root.path(), &["--properties-file", file.to_str().unwrap()]);
    let (mut client, registration) = (Client::to(&service.address), |app| {
        Body::register(app, &[&executor_dir(root.path(), "a")], 1)
    });
    assert_mentions(client.call(registration("app")).unwrap_err(), "needs a login");
    log_in(&mut client, "app", "sésame").unwrap();
    assert_eq!(
        client.call(registration("other")).unwrap_err(),
        "Client for app not authorized for application other."
    );
    client.call(registration("app")).unwrap();

    assert_mentions(
        log_in(&mut Client::to(&service.address), "app", "wrong").unwrap_err(),
        "Authentication failed",
    );
    let mut wants_encryption = Client::to(&service.address);
    wants_encryption.call(Body(vec![0xfb]).text("app").text("salt").text([0; 60])).unwrap_err();
    assert_eq!(wants_encryption.receive().unwrap_err(), "closed");
    let mut wordy = Client::to(&service.address);
    wordy.0.write_all(&encoded(Frame::Rpc { id: 1, body: &[0; 9000] })[..9]).unwrap();
    assert_eq!(wordy.receive().unwrap_err(), "closed");
}

#[test]
fn settings_that_would_be_unsafe_or_wrong_are_refused() {
    let root = TempDir::new().unwrap();
    run(&["shuffle-service"]).fails(2, "--local-dir");
    for (options, cause) in [
        (["--listen", "0.0.0.0:0"], "--insecure"),
        (["--conf", "spark.authenticate=yes"], "must be true or false"),
        (["--conf", "spark.authenticate=true"], "there is no secret"),
        (
            ["--conf", "spark.authenticate.enableSaslEncryption=true"],
            "use spark.network.crypto.enabled or spark.ssl.rpc.enabled",
        ),
        (["--conf", "spark.ssl.rpc.enabled=true"], "a key store is not read"),
    ] {
        run(&[&["shuffle-service", "--local-dir", root.path().to_str().unwrap()], &options[..]]
            .concat())
        .fails(2, cause);
    }
}
