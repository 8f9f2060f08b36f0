//! The disk and off-heap tiers.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use blockwire::{BlockId, BlockManager, Error, Prior, StorageLevel, StoreConfig, StoreError};
use tempfile::TempDir;

use crate::nodes::{KIB, MIB, node, store};
use crate::support::{assert_mentions, files_under, fixture, id, noise};

const DISK: StorageLevel = StorageLevel::DISK_ONLY;

fn path_of<Mode>(manager: &BlockManager<Mode>, name: &str) -> PathBuf {
    manager.file_segment(&id(name)).unwrap().path
}

fn open(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

pub const DAMAGES: [fn(&Path); 3] = [
    |path| fs::remove_file(path).unwrap(),
    |path| open(path).set_len(fs::metadata(path).unwrap().len() / 2).unwrap(),
    |path| {
        let bytes = fs::read(path).unwrap();
        open(path).write_all_at(&[!bytes[bytes.len() - 2]], bytes.len() as u64 - 2).unwrap();
    },
];

#[test]
fn files_lie_where_spark_puts_them() {
    let rows = fs::read_to_string(fixture("disk-paths.tsv")).unwrap();
    assert_eq!(rows.lines().count(), 25);
    for row in rows.lines().skip(1) {
        let [name, roots, root, subdirectory] = row.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{row}")
        };
        let parent = TempDir::new().unwrap();
        let (manager, _) = store(0, |config| {
            config.local_dirs = (0..roots.parse().unwrap())
                .map(|n: u8| parent.path().join(n.to_string()))
                .collect();
        });
        manager.put(&id(name), "bytes", DISK).unwrap();

        let path = path_of(&manager, name);
        let parts: Vec<_> =
            path.strip_prefix(&parent).unwrap().iter().map(|part| part.to_str().unwrap()).collect();
        assert_eq!((parts[0], parts[2]), (root, subdirectory), "{row}");
        assert!(
            parts[3] == name || name.starts_with("merged_") || cfg!(target_os = "macos"),
            "{row}"
        );
        assert_eq!(fs::read(path).unwrap(), b"bytes");
    }
}

#[test]
fn the_directory_is_private_and_goes_at_shutdown() {
    let (manager, root) = store(0, |_| {});
    manager.put(&id("a"), "x", DISK).unwrap();
    let directory = fs::read_dir(&root).unwrap().next().unwrap().unwrap();
    let shape: String =
        directory.file_name().to_str().unwrap()[12..].replace(|c: char| c.is_ascii_hexdigit(), "0");
    assert!(
        directory.file_name().to_str().unwrap().starts_with("spark-local-20")
            && shape == "00000000000000-0000"
    );
    assert_eq!(directory.metadata().unwrap().permissions().mode() & 0o777, 0o700);

    manager.shutdown();
    assert!(matches!(
        manager.put(&id("b"), "x", StorageLevel::MEMORY_ONLY),
        Err(Error::Store(StoreError::Closed))
    ));
    assert_eq!(fs::read_dir(&root).unwrap().count(), 0);
}

#[test]
fn no_name_leaves_the_store_or_collides_with_another() {
    let (manager, root) = store(0, |_| {});
    let long = "x".repeat(1000);
    let names = [
        "../../../up",
        "/etc/x",
        "a/b",
        "a%2Fb",
        ".",
        "..",
        ".partial",
        "nul\0",
        "A",
        "a",
        &format!("{long}1"),
        &format!("{long}2"),
    ];
    for name in &names {
        manager.put(&id(name), name.to_string(), DISK).unwrap();
    }
    for name in names {
        assert_eq!(manager.get(&id(name)).unwrap().unwrap(), name);
        assert_eq!(
            path_of(&manager, name).canonicalize().unwrap().ancestors().nth(3),
            Some(&*root.path().canonicalize().unwrap())
        );
    }
    assert_eq!(files_under(root.path()).len(), names.len());
}

#[test]
fn a_deleted_truncated_or_altered_file_fails_its_read_and_can_be_put_again() {
    let ((manager, root), bytes) = (store(0, |_| {}), noise(1, MIB));
    for damage in DAMAGES {
        assert_eq!(manager.put(&id("a"), bytes.clone(), DISK).unwrap().prior, Prior::Absent);
        damage(&path_of(&manager, "a"));
        assert!(matches!(manager.get(&id("a")), Err(Error::Store(StoreError::Lost { .. }))));
        assert_eq!((manager.get(&id("a")).unwrap(), files_under(root.path())), (None, Vec::new()));
    }
}

#[test]
fn a_put_is_not_skipped_in_favour_of_a_damaged_file_that_nobody_has_read() {
    let ((manager, _root), bytes) = (store(0, |_| {}), noise(1, MIB));
    manager.put(&id("a"), bytes.clone(), DISK).unwrap();
    for damage in DAMAGES {
        damage(&path_of(&manager, "a"));
        assert_eq!(manager.put(&id("a"), bytes.clone(), DISK).unwrap().prior, Prior::Absent);
        assert!(manager.get(&id("a")).unwrap().unwrap() == bytes);
    }
}

#[test]
fn a_file_that_is_truncated_while_it_is_read_fails_that_read_alone() {
    let (manager, _root) = store(0, |_| {});
    for name in ["a", "b"].iter() {
        manager.put(&id(name), noise(1, 4 * MIB), DISK).unwrap();
    }
    let (mut stream, mut start) = (manager.get_local_stream(&id("a")).unwrap().unwrap(), [0; 7]);
    stream.read_exact(&mut start).unwrap();
    DAMAGES[1](&path_of(&manager, "a"));
    assert_mentions(io::copy(&mut stream, &mut io::sink()).unwrap_err(), "truncated");
    assert!(
        start == noise(1, 7)[..] && manager.get(&id("b")).unwrap().unwrap() == noise(1, 4 * MIB)
    );
}

#[test]
fn running_out_of_space_halfway_leaves_nothing_and_the_retry_works() {
    let (manager, root) = store(0, |config| config.disk_quota = Some(3 << 20));
    manager.put(&id("old"), noise(1, 2 * MIB), DISK).unwrap();
    let put = || manager.put_stream(&id("new"), &noise(2, 2 * MIB)[..], DISK);
    assert!(matches!(put(), Err(Error::Store(StoreError::QuotaExceeded { quota: 0x30_0000, .. }))));
    assert_eq!(files_under(root.path()), [path_of(&manager, "old")]);
    assert!(manager.get(&id("old")).unwrap().unwrap() == noise(1, 2 * MIB));

    manager.remove(id("old")).unwrap();
    put().unwrap();
    assert!(manager.get(&id("new")).unwrap().unwrap() == noise(2, 2 * MIB));
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_has_an_error_of_its_own() {
    let (manager, _root) = store(0, |_| {});
    manager.put(&id("a"), "x", DISK).unwrap();
    let directory = path_of(&manager, "a").ancestors().nth(2).unwrap().join(".partial");
    manager.remove(id("a")).unwrap();
    // The next file that is written aside gets this name.
    std::os::unix::fs::symlink("/dev/full", directory.join("1")).unwrap();
    assert!(matches!(
        manager.put(&id("a"), "x", DISK),
        Err(Error::Store(StoreError::DiskFull { .. }))
    ));
    assert_eq!(fs::read_dir(directory).unwrap().count(), 0);
    assert_eq!(manager.put(&id("a"), "x", DISK).unwrap().prior, Prior::Absent);
}

#[test]
fn a_half_written_file_is_never_under_the_blocks_name() {
    struct LooksAround<'a>(&'a Path);
    impl Read for LooksAround<'_> {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            let files = files_under(self.0);
            assert!(files.len() == 1 && !files[0].ends_with("block"), "{files:?}");
            Ok(0)
        }
    }
    let (manager, root) = store(0, |_| {});
    manager.put_stream(&id("block"), noise(1, MIB).chain(LooksAround(root.path())), DISK).unwrap();
    assert!(files_under(root.path())[0].ends_with("block"));
}

#[test]
fn a_directory_that_was_cleaned_away_is_made_again() {
    let (manager, root) = store(0, |_| {});
    manager.put(&id("a"), "x", DISK).unwrap();
    fs::remove_dir_all(&root).unwrap();
    manager.put(&id("b"), "y", DISK).unwrap();
    // It is locked again too, or this start would reclaim it.
    drop(store(0, |config| config.local_dirs = vec![root.path().into()]));
    assert_eq!(manager.get(&id("b")).unwrap().unwrap(), "y");
}

#[test]
fn an_unusable_root_is_skipped_unless_it_is_the_only_one() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let (manager, _root) = store(0, |config| config.local_dirs.insert(0, file.path().into()));
    (0..8).for_each(|n| drop(manager.put(&BlockId::rdd(0, n), "x", DISK).unwrap()));

    let mut config = StoreConfig::default();
    config.local_dirs = vec![file.path().into()];
    let error = BlockManager::offline(config).unwrap_err();
    assert!(
        matches!(&error, Error::Store(StoreError::UnusableRoot { path, .. }) if path == file.path())
    );
    assert_mentions(error, "not a directory");
}

#[test]
fn off_heap_blocks_live_in_their_own_directory_and_vanishing_is_a_miss() {
    let (directory, other) = (TempDir::new().unwrap(), node(|_| {}));
    let manager = node(|config| config.store.off_heap_dir = Some(directory.path().into()));
    for name in ["local", "remote"] {
        assert_eq!(
            manager.put(&id(name), noise(1, KIB), StorageLevel::OFF_HEAP).unwrap().status.off_heap,
            Some(1024)
        );
        assert_eq!(other.client().get(manager.id(), &id(name)).unwrap(), Some(noise(1, KIB)));
    }
    assert_eq!((manager.stats().off_heap.blocks, manager.stats().memory.blocks), (2, 0));
    for path in &files_under(directory.path()) {
        fs::remove_file(path).unwrap();
    }
    assert_eq!(
        (
            manager.get(&id("local")).unwrap(),
            other.client().get(manager.id(), &id("remote")).unwrap()
        ),
        (None, None)
    );
    assert_eq!(manager.list(), []);
    assert!(matches!(
        other.put(&id("a"), "x", StorageLevel::OFF_HEAP),
        Err(Error::Store(StoreError::NoOffHeapDir))
    ));
}

#[test]
fn ten_times_the_memory_is_held_without_losing_a_block() {
    let (manager, _root) = store(MIB, |_| {});
    let block = |n: u32| (BlockId::rdd(n % 3, n), noise(n.into(), n as usize * KIB));
    (0..150).map(block).for_each(|(id, bytes)| {
        drop(manager.put(&id, bytes, StorageLevel::MEMORY_AND_DISK_SER).unwrap());
    });
    assert!((0..150).map(block).all(|(id, bytes)| manager.get(&id).unwrap() == Some(bytes)));
    assert!(manager.stats().disk.bytes > 10 << 20 && manager.stats().memory_used <= 1 << 20);
}

#[test]
fn a_streamed_put_fails_if_its_file_vanishes_halfway() {
    struct Cleans<'a>(&'a Path);
    impl Read for Cleans<'_> {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            files_under(self.0).iter().try_for_each(fs::remove_file).map(|()| 0)
        }
    }
    let (manager, root) = store(0, |_| {});
    assert!(
        manager
            .put_stream(&id("a"), b"one".chain(Cleans(root.path())).chain(&b"two"[..]), DISK)
            .is_err()
    );
    assert!(!manager.contains(&id("a")));
}

#[test]
fn a_directory_that_fails_is_passed_over_and_the_others_keep_their_placement() {
    let parent = TempDir::new().unwrap();
    let roots = ["good", "bad"].map(|name| parent.path().join(name));
    let (manager, _) = store(4 * KIB, |config| config.local_dirs = roots.to_vec());
    let blocks = Vec::from_iter((0..20).map(BlockId::task_result));
    let put_all = |level| {
        for block in blocks.iter() {
            drop(manager.put(block, noise(1, KIB), level).unwrap());
        }
    };
    let paths = || Vec::from_iter(blocks.iter().map(|block| path_of(&manager, block.name())));
    put_all(DISK);
    let healthy = paths();
    manager.remove(blockwire::BlockSelector::Prefix("task".into())).unwrap();

    fs::remove_dir_all(&roots[1]).and_then(|()| fs::write(&roots[1], "no directory")).unwrap();
    put_all(DISK);
    assert_eq!(paths().iter().zip(&healthy).filter(|(now, before)| now == before).count(), 10);
    assert!(paths().iter().all(|path| path.starts_with(&roots[0])));
    (0..20).for_each(|n| {
        drop(
            manager
                .put(&BlockId::rdd(n, 0), noise(2, KIB), StorageLevel::MEMORY_AND_DISK_SER)
                .unwrap(),
        );
    });
    assert!((0..20).all(|n| manager.get(&BlockId::rdd(n, 0)).unwrap() == Some(noise(2, KIB))));
}

#[test]
fn a_victim_that_cannot_spill_stays_and_lets_others_go() {
    let (manager, _root) = store(MIB, |config| config.disk_quota = Some(100 << 10));
    manager.put(&id("stuck"), noise(1, 500 * KIB), StorageLevel::MEMORY_AND_DISK_SER).unwrap();
    (0..20).for_each(|n| {
        drop(
            manager
                .put(&BlockId::task_result(n), noise(n, 200 * KIB), StorageLevel::MEMORY_ONLY_SER)
                .unwrap(),
        );
    });
    assert!(manager.get(&id("stuck")).unwrap() == Some(noise(1, 500 * KIB)));
}

#[test]
fn a_live_nodes_directory_is_locked_against_cleaners() {
    let (_manager, root) = store(0, |_| {});
    let directory =
        File::open(fs::read_dir(&root).unwrap().next().unwrap().unwrap().path()).unwrap();
    assert!(matches!(directory.try_lock(), Err(fs::TryLockError::WouldBlock)));
}
