//! Any stream gives the same messages and the same verdict, however it is split.

#![no_main]

use blockwire::wire::{Inbox, Message};
use libfuzzer_sys::fuzz_target;

fn receive(stream: &[u8], read_size: usize) -> (Vec<Message>, bool) {
    let (mut inbox, mut messages) = (Inbox::new(), Vec::new());
    for mut input in stream.chunks(read_size) {
        loop {
            match inbox.receive(&mut input) {
                Ok(Some(message)) => messages.push(message),
                Ok(None) => break,
                Err(_) => return (messages, false),
            }
        }
    }
    (messages, true)
}

fuzz_target!(|input: &[u8]| {
    let Some((&read_size, stream)) = input.split_first() else { return };
    let whole = receive(stream, usize::MAX);
    assert!(whole.0.iter().all(|message| message.body.len() == message.header.total_size));
    assert_eq!(receive(stream, usize::from(read_size) + 1), whole);
});
