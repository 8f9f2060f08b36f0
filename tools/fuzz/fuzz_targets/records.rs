//! Records that parse encode to the same bytes, and a node answers any body.

#![no_main]

use std::sync::LazyLock;

use blockwire::wire::{Absence, GetOutputs, GetRange, PutResult, decode_records, encode_records};
use blockwire::{BlockManager, Bytes, Config, NetError};
use libfuzzer_sys::fuzz_target;

/// It has no master, so no input can make it dial anyone.
static NODE: LazyLock<BlockManager> = LazyLock::new(|| {
    let mut config = Config::default();
    config.store.memory = Some(4096);
    BlockManager::start(config).unwrap()
});

fuzz_target!(|body: &[u8]| {
    let body = Bytes::copy_from_slice(body);
    if let Ok(records) = decode_records(body.clone()).collect::<Result<Vec<_>, _>>() {
        assert_eq!(encode_records(&records), body);
        records.iter().for_each(|record| {
            drop((
                record.id.kind(),
                GetRange::from_record(record),
                GetOutputs::from_record(record),
                PutResult::from_record(record),
                Absence::parse(record.id.name()),
            ))
        });
    }
    let answer = NODE.connection_manager().send_message_reliably_sync(NODE.id(), body);
    assert!(matches!(answer, Ok(_) | Err(NetError::Remote { .. })), "{answer:?}");
    for (id, _) in NODE.list() {
        assert!(NODE.get_local(&id).is_ok());
        NODE.remove_local(id);
    }
});
