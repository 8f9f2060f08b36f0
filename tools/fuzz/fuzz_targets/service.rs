//! The shuffle service's frames encode as they were parsed, and a service outlives any call.

#![no_main]

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{LazyLock, Mutex};

use blockwire::shuffle_service::{ServiceConfig, ShuffleService};
use blockwire::wire::service::{Call, Frame, Login, Reply};
use libfuzzer_sys::fuzz_target;
use tempfile::TempDir;

/// It dials nobody, and touches nothing outside its empty root.
static SERVICE: LazyLock<(Mutex<TcpStream>, ShuffleService, TempDir)> = LazyLock::new(|| {
    let root = TempDir::new().unwrap();
    let service = ShuffleService::start(ServiceConfig::new(vec![root.path().into()])).unwrap();
    (TcpStream::connect(service.local_addr()).unwrap().into(), service, root)
});

fuzz_target!(|bytes: &[u8]| {
    let mut encoded = Vec::new();
    if let Ok(Some((frame, _))) = Frame::decode(bytes, 1 << 20) {
        frame.encode(&mut encoded);
        assert_eq!(Frame::decode(&encoded, 1 << 20), Ok(Some((frame, encoded.len()))));
    }
    if let Ok(reply) = Reply::decode(bytes) {
        assert_eq!(Reply::decode(&reply.encode()), Ok(reply));
    }
    // A failed login closes the connection, and so do too many open streams.
    if Login::decode(bytes).is_none() && !matches!(Call::decode(bytes), Ok(Call::Fetch { .. })) {
        let (mut socket, mut length) = (SERVICE.0.lock().unwrap(), [0; 8]);
        encoded.clear();
        Frame::Rpc { id: 1, body: bytes }.encode(&mut encoded);
        socket.write_all(&encoded).and_then(|()| socket.read_exact(&mut length)).unwrap();
        socket.read_exact(&mut vec![0; u64::from_be_bytes(length) as usize - 8]).unwrap();
    }
});
