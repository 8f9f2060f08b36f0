//! blockwire's client in the mixed test: it times 1 KiB gets on a connection that large gets keep full.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use blockwire::{BlockClient, BlockId, ConnectionManager, NetConfig, StorageLevel};
use blockwire_bench::peer::{Args, Meter, block, check, port};

fn main() {
    let args = Args::parse();
    let node = SocketAddr::from(([127, 0, 0, 1], port())).into();
    let connections = ConnectionManager::start(NetConfig::default()).unwrap();
    let client = BlockClient::new(connections.sender());
    let is_over = AtomicBool::new(false);
    let small = args.blocks;
    let name = |number: usize| BlockId::task_result(number as u64);
    for number in 0..=small {
        let bytes = block(number, if number == small { 1024 } else { args.size });
        client.put(node, &name(number), bytes, StorageLevel::MEMORY_ONLY_SER).unwrap();
    }
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut open = VecDeque::new();
            for number in (0..args.blocks).cycle().take_while(|_| !is_over.load(Relaxed)) {
                open.push_back((number, client.get_async(node, &name(number))));
                if let Some((number, get)) =
                    (open.len() == args.depth).then(|| open.pop_front()).flatten()
                {
                    check(&get.wait().unwrap().unwrap(), number, args.size);
                }
            }
        });
        let mut meter = Meter::new(&Args { size: 1024, ..args.clone() });
        while !is_over.load(Relaxed) {
            let issued = Instant::now();
            check(&client.get(node, &name(small)).unwrap().unwrap(), small, 1024);
            is_over.store(!meter.record(issued, Instant::now()), Relaxed);
        }
        meter.print("blockwire");
    });
}
