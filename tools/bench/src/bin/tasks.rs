//! blockwire's client as engines call it: tokio tasks that await their promises, as in the gRPC peer.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use blockwire::{
    BlockClient, BlockId, Bytes, ConnectionManager, ConnectionManagerId, NetConfig, Secret,
    StorageLevel,
};
use blockwire_bench::peer::{Args, Meter, check, knob, port};

struct Run {
    args: Args,
    client: BlockClient,
    node: ConnectionManagerId,
    blocks: Vec<Bytes>,
    issued: AtomicUsize,
    meter: Mutex<Meter>,
}

fn name(number: usize) -> BlockId {
    BlockId::task_result(number as u64)
}

impl Run {
    async fn put(&self, number: usize) {
        let is_disk = self.args.op == "getdisk";
        let level = if is_disk { StorageLevel::DISK_ONLY } else { StorageLevel::MEMORY_ONLY_SER };
        let bytes = self.blocks[number % self.blocks.len()].clone();
        let receipt = self.client.put_async(self.node, &name(number), bytes, level).await.unwrap();
        assert!(!receipt.other_bytes_held);
    }

    async fn get(&self, number: usize) -> Bytes {
        self.client.get_async(self.node, &name(number)).await.unwrap().unwrap()
    }

    /// Blocks are immutable, so each put has a new name.
    async fn keep_one_request_open(self: Arc<Self>) {
        let mut issued = Instant::now();
        loop {
            let number = self.issued.fetch_add(1, Relaxed);
            if self.args.op == "put" {
                self.put(number).await;
            } else {
                let number = number % self.blocks.len();
                check(&self.get(number).await, number, self.args.size);
            }
            let now = Instant::now();
            if !self.meter.lock().unwrap().record(issued, now) {
                return;
            }
            issued = now;
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let args = Args::parse();
    let mut config = NetConfig::default();
    config.secret = Secret::new(knob("BLOCKWIRE_SECRET", String::new())).ok();
    config.dialect = knob("DIALECT", config.dialect);
    let connections = ConnectionManager::start(config).unwrap();
    let run = Arc::new(Run {
        client: BlockClient::new(connections.sender()),
        node: SocketAddr::from(([127, 0, 0, 1], port())).into(),
        blocks: args.working_set().into_iter().map(Bytes::from).collect(),
        issued: args.blocks.into(),
        meter: Mutex::new(Meter::new(&args)),
        args,
    });
    for (number, block) in run.blocks.iter().enumerate() {
        run.put(number).await;
        assert!(run.get(number).await == block, "read-back differs");
    }
    *run.meter.lock().unwrap() = Meter::new(&run.args);
    let start_task = |_| tokio::spawn(Arc::clone(&run).keep_one_request_open());
    for task in (0..run.args.depth).map(start_task).collect::<Vec<_>>() {
        task.await.unwrap();
    }
    run.meter.lock().unwrap().print("blockwire");
}
