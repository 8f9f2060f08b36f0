//! A master and a node answer any control message, and their clients read any answer.

#![no_main]

use std::sync::{Arc, LazyLock};

use blockwire::master::{Location, MasterServer, Order};
use blockwire::wire::{Record, control, encode_records};
use blockwire::{
    BlockId, BlockManager, Bytes, Config, LocalMaster, NetConfig, NetError, NodeStatus,
};
use libfuzzer_sys::fuzz_target;

// The node does not use this master, so no address in an input is ever dialled.
static NODE: LazyLock<BlockManager> =
    LazyLock::new(|| BlockManager::start(Config::default()).unwrap());
static MASTER: LazyLock<MasterServer> = LazyLock::new(|| {
    MasterServer::start(Arc::new(LocalMaster::default()), NetConfig::default()).unwrap()
});

fuzz_target!(|json: &[u8]| {
    let id = BlockId::new("test_blockwire").unwrap();
    let body =
        encode_records([&Record { kind: control::KIND, id, data: Bytes::copy_from_slice(json) }]);
    for peer in [NODE.id(), MASTER.id()] {
        let answer = NODE.connection_manager().send_message_reliably_sync(peer, body.clone());
        assert!(matches!(answer, Ok(_) | Err(NetError::Remote { .. })), "{answer:?}");
    }
    let _ = control::decode::<NodeStatus>(body.clone());
    let _ = control::decode::<Option<Vec<Order>>>(body.clone());
    let _ = control::decode::<Vec<Vec<Location>>>(body);
});
