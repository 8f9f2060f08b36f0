//! What the test crates share.

#![allow(dead_code, reason = "each test crate uses a part")]

pub mod mock;
#[cfg(feature = "cli")]
pub mod process;
pub mod relay;
pub mod spark_client;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use blockwire::{BlockId, Bytes};

/// How long a test waits for something that should happen at once, before it fails.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(path)
}

pub fn id(name: &str) -> BlockId {
    BlockId::new(name).unwrap()
}

/// The same bytes for the same seed.
pub fn noise(seed: u64, size: usize) -> Bytes {
    let mut period = vec![0; size.min(65_521)];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    Bytes::from(period.repeat(size.div_ceil(65_521))).slice(..size)
}

/// Waits for a state that has no event to wait on.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub fn assert_mentions(text: impl std::fmt::Display, wanted: &str) {
    let text = text.to_string();
    assert!(text.contains(wanted), "{wanted:?} is not in {text:?}");
}

/// Every file under `root`, apart from the nodes' lock files.
pub fn files_under(root: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path());
    let is_lock = |path: &PathBuf| path.extension().is_some_and(|ending| ending == "lock");
    paths
        .flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] })
        .filter(|path| !is_lock(path))
        .collect()
}
