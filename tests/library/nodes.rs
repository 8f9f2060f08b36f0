//! Nodes and values for the tests beside this file.

use std::io;
use std::sync::Arc;

use blockwire::{
    BlockManager, BlockValue, Bytes, Config, ConnectionManager, NetConfig, Offline, StoreConfig,
};
use crossbeam_channel::{Receiver, Sender, bounded};
use tempfile::TempDir;

use crate::support::PATIENCE;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub fn connections(adjust: impl FnOnce(&mut NetConfig)) -> ConnectionManager {
    let mut config = NetConfig::default();
    adjust(&mut config);
    ConnectionManager::start(config).unwrap()
}

pub fn echo(adjust: impl FnOnce(&mut NetConfig)) -> ConnectionManager {
    let server = connections(adjust);
    server.on_receive_message(|request| Ok(request.body));
    server
}

pub fn node(adjust: impl FnOnce(&mut Config)) -> BlockManager {
    let mut config = Config::default();
    config.store.memory = Some(64 << 20);
    adjust(&mut config);
    BlockManager::start(config).unwrap()
}

pub fn store(
    memory: usize,
    adjust: impl FnOnce(&mut StoreConfig),
) -> (BlockManager<Offline>, TempDir) {
    let (mut config, root) = (StoreConfig::default(), TempDir::new().unwrap());
    (config.memory, config.local_dirs) = (Some(memory as u64), vec![root.path().into()]);
    adjust(&mut config);
    (BlockManager::offline(config).unwrap(), root)
}

/// A value whose encoding waits for the test, which is how a test holds a disk write up or fails it.
pub struct Gated {
    pub bytes: Bytes,
    gate: Option<(Sender<()>, Receiver<io::Result<()>>)>,
}

pub struct Gate {
    reached: Receiver<()>,
    verdict: Sender<io::Result<()>>,
}

impl Gated {
    pub fn new(bytes: Bytes) -> (Arc<Self>, Gate) {
        let ((arrive, reached), (verdict, hear)) = (bounded(16), bounded(16));
        (Arc::new(Self { bytes, gate: Some((arrive, hear)) }), Gate { reached, verdict })
    }
}

impl Gate {
    pub fn wait_until_reached(&self) {
        self.reached.recv_timeout(PATIENCE).unwrap();
    }

    pub fn was_reached(&self) -> bool {
        !self.reached.is_empty()
    }

    pub fn open(&self) {
        self.verdict.send(Ok(())).unwrap();
    }

    pub fn fail(&self) {
        self.verdict.send(Err(io::Error::other("planted failure"))).unwrap();
    }
}

impl BlockValue for Gated {
    fn encode(&self) -> io::Result<Bytes> {
        if let Some((arrive, hear)) = &self.gate {
            arrive.send(()).unwrap();
            hear.recv_timeout(PATIENCE).unwrap()?;
        }
        Ok(self.bytes.clone())
    }

    fn decode(bytes: Bytes) -> io::Result<Self> {
        Ok(Self { bytes, gate: None })
    }

    fn size_estimate(&self) -> usize {
        self.bytes.len()
    }
}
