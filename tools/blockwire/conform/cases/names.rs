//! Section 5: block names and storage levels.

use std::time::Duration;

use blockwire::BlockId;

use crate::conform::answer::require_gots;
use crate::conform::block::Block;
use crate::conform::case::{Case, Outcome, case};
use crate::conform::node::Node;

pub const CASES: &[Case] = &[
    case("names/rdd", "5.1", |node| accepts(node, "rdd_#_0")),
    case("names/rdd-largest-partition", "5.1", |node| accepts(node, "rdd_#_2147483647")),
    case("names/shuffle", "5.1", |node| {
        let mut peer = node.peer()?;
        let block = Block::named("shuffle_#_1_2", 50);
        peer.store(&block)?;
        let id = peer.send(&[block.get()])?;
        let answer = peer.success(id)?.filter(|ack| !ack.body.is_empty());
        answer.map_or(Ok(()), |ack| require_gots(&ack, [&block]))
    }),
    case("names/broadcast", "5.1", |node| accepts(node, "broadcast_#")),
    case("names/broadcast-field", "5.1", |node| accepts(node, "broadcast_#_piece0")),
    case("names/task-result-over-32-bits", "5.1", |node| accepts(node, "taskresult_#00000000")),
    case("names/stream-input", "5.1", |node| accepts(node, "input-#-1400000000000")),
    case("names/non-ascii", "5.1", |node| accepts(node, "test_größe-数据-#")),
    case("names/surrogate-pair", "5.1", |node| accepts(node, "test_𝄞#")),
    case("names/case-matters", "5.1", |node| distinct(node, 4, &["a", "A"])),
    case("names/engines-own", "5.2", |node| accepts(node, "tables:users part #")),
    case("names/1000-characters", "5.2", |node| {
        distinct(node, 8, &[&"n".repeat(1000), &"n".repeat(1001)])
    }),
    case("names/slashes-and-dots", "5.3", |node| {
        distinct(node, 8, &["/a", "/./a", "//a", "/b/../a", "_a", "%2Fa", "\\a", "/a/"])
    }),
    case("levels/memory", "5.4", |node| distinct(node, 4, &[""])),
    case("levels/disk", "5.4", |node| distinct(node, 8, &[""])),
    case("levels/memory-and-disk", "5.4", |node| distinct(node, 12, &[""])),
    case("levels/no-tier", "5.5", |node| not_stored(node, 0, 1)),
    case("levels/deserialized-alone", "5.5", |node| not_stored(node, 1, 1)),
    case("levels/replication-0", "5.5", |node| not_stored(node, 4, 0)),
    case("levels/replication-negative", "5.5", |node| not_stored(node, 4, -1)),
    case("levels/replication-40", "5.5", |node| not_stored(node, 4, 40)),
    case("levels/off-heap-with-memory", "5.5", |node| not_stored(node, 6, 1)),
    case("levels/off-heap-replicated", "5.5", |node| not_stored(node, 2, 2)),
];

fn accepts(node: &Node, pattern: &str) -> Outcome {
    let block = Block::named(pattern, 50);
    require_gots(&node.peer()?.ask(&[block.put_at(4, 1), block.get()])?, [&block])
}

/// Stores a block under each ending of one new name, and reads them all back.
fn distinct(node: &Node, flags: i32, endings: &[&str]) -> Outcome {
    let stem = Block::new(0).id;
    let with_ending = |ending| {
        let id = BlockId::new(format!("{stem}{ending}")).expect("the stem is not empty");
        Block { id, ..Block::new(20_000) }
    };
    let blocks: Vec<_> = endings.iter().map(with_ending).collect();
    let mut peer = node.peer()?;
    require_gots(&peer.ask(&blocks.iter().map(|b| b.put_at(flags, 1)).collect::<Vec<_>>())?, [])?;
    peer.require_all_held(&blocks)
}

fn not_stored(node: &Node, flags: i32, replication: i32) -> Outcome {
    let (mut peer, block) = (node.peer()?, Block::new(10));
    let id = peer.send(&[block.put_at(flags, replication)])?;
    // Spark 1.0 never answers a replication of 40, so no answer is demanded.
    peer.watch(Duration::from_secs(1), |peer| peer.take_ack_or_close(id))?;
    node.require_absent(&block)
}
