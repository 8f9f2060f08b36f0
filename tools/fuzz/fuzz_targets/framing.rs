//! A node takes the same requests from any stream however it is split, and `Inbox` agrees with it.
//! The node runs on pipes in memory, so no address in the input is ever dialled.

#![no_main]

use blockwire::net::simulation::requests_in;
use blockwire::wire::Inbox;
use bytes::Bytes;
use libfuzzer_sys::fuzz_target;

fn requests_by_inbox(mut stream: &[u8]) -> Option<Vec<Bytes>> {
    let (mut inbox, mut requests) = (Inbox::new(), Vec::new());
    while let Some(message) = inbox.receive(&mut stream).ok()? {
        assert_eq!(message.body.len(), message.header.total_size);
        let envelope = message.header.envelope;
        requests.extend((!envelope.is_ack() && !envelope.security).then_some(message.body));
    }
    Some(requests)
}

fuzz_target!(|input: &[u8]| {
    let Some((&read_size, stream)) = input.split_first() else { return };
    let whole = requests_in(stream, usize::MAX);
    assert_eq!(requests_in(stream, (usize::from(read_size) + 1).pow(2)), whole);
    // A node also closes a connection for faults that are not the framing's.
    if whole.is_some() {
        assert_eq!(requests_by_inbox(stream), whole);
    }
});
