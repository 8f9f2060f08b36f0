//! The codec by itself.

use std::io::{self, IoSlice, Write};
use std::net::SocketAddr;

use blockwire::wire::{
    ChunkHeader, Envelope, FrameError, Inbox, Message, MessageIds, Outbox, Record, RecordError,
    decode_records, encode_records,
};
use blockwire::{BlockId, Bytes, Dialect, StorageLevel};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::nodes::MIB;
use crate::support::{id, noise};

fn sender() -> SocketAddr {
    "127.0.0.1:36511".parse().unwrap()
}

fn chunk(
    dialect: Dialect,
    sender: SocketAddr,
    id: i32,
    total_size: usize,
    bytes: &[u8],
) -> Vec<u8> {
    let mut out = Vec::new();
    ChunkHeader {
        dialect,
        envelope: Envelope::request(id),
        total_size,
        chunk_size: bytes.len(),
        sender,
    }
    .encode(&mut out);
    out.extend(bytes);
    out
}

fn receive_all<'a>(reads: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<Message>, FrameError> {
    let (mut inbox, mut messages) = (Inbox::new(), Vec::new());
    for mut input in reads {
        while let Some(message) = inbox.receive(&mut input)? {
            messages.push(message);
        }
    }
    Ok(messages)
}

/// A socket that takes a few bytes at a time, and notes where each slice lay.
struct Trickle {
    most: usize,
    bytes: Vec<u8>,
    starts: Vec<*const u8>,
}

impl Trickle {
    fn drain(outbox: &mut Outbox, most: usize) -> Self {
        let mut socket = Self { most, bytes: Vec::new(), starts: Vec::new() };
        while outbox.write_to(&mut socket).unwrap() > 0 {}
        assert!(outbox.is_empty());
        socket
    }
}

impl Write for Trickle {
    fn write(&mut self, _: &[u8]) -> io::Result<usize> {
        unreachable!("the outbox gathers its writes")
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        assert!(slices.len() <= 1024, "over IOV_MAX");
        self.starts.extend(slices.iter().map(|slice| slice.as_ptr()));
        let end = self.bytes.len().saturating_add(self.most);
        let before = self.bytes.len();
        for slice in slices.iter() {
            self.bytes.extend(&slice[..slice.len().min(end - self.bytes.len())]);
        }
        Ok(self.bytes.len() - before)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn any_dialect() -> impl Strategy<Value = Dialect> {
    prop_oneof![Just(Dialect::V1_0), Just(Dialect::V1_1)]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_chunking_interleaving_and_split_gives_the_same_messages(
        bodies in vec(vec(any::<u8>(), 0..300), 1..6), dialect in any_dialect(), is_ipv6: bool, seed: u64,
    ) {
        let sender = if is_ipv6 { "[::1]:7337".parse().unwrap() } else { sender() };
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut stream, mut unsent) = (Vec::new(), bodies.iter().map(Vec::as_slice).enumerate().collect::<Vec<_>>());
        while !unsent.is_empty() {
            let (index, rest) = unsent.swap_remove(random.usize(..unsent.len()));
            let (now, later) = rest.split_at(random.usize(1..100).min(rest.len()));
            stream.extend(chunk(dialect, sender, index as i32 + 1, bodies[index].len(), now));
            unsent.extend((!later.is_empty()).then_some((index, later)));
        }
        let (mut rest, longest) = (&stream[..], random.usize(1..200));
        let reads = std::iter::from_fn(|| rest.split_off(..random.usize(1..=longest).min(rest.len().max(1))));
        let mut messages = receive_all(reads).unwrap();
        messages.sort_by_key(|message| message.header.envelope.id);
        prop_assert!(messages.iter().all(|message| (message.header.dialect, message.header.sender) == (dialect, sender)));
        prop_assert_eq!(messages.iter().map(|message| message.body.to_vec()).collect::<Vec<_>>(), bodies);
    }

    #[test]
    fn what_the_outbox_writes_the_inbox_reads(
        sizes in vec(vec(prop_oneof![4 => 0..5000_usize, 1 => 0..700_000_usize], 0..4), 1..6),
        dialect in any_dialect(),
        most in 1000..900_000_usize,
    ) {
        let bodies: Vec<Vec<_>> = sizes.iter().map(|parts| parts.iter().map(|&size| noise(size as u64 % 3, size)).collect()).collect();
        let mut outbox = Outbox::new(dialect, sender());
        (1..).zip(&bodies).for_each(|(id, parts)| outbox.push(Envelope::request(id), parts.clone()));
        let mut messages = receive_all([&Trickle::drain(&mut outbox, most).bytes[..]]).unwrap();
        messages.sort_by_key(|message| message.header.envelope.id);
        prop_assert!(messages.iter().map(|message| &message.body[..]).eq(bodies.iter().map(|parts| parts.concat())));
    }

    #[test]
    fn records_survive_any_name_and_no_cut_goes_unnoticed(name in ".+", data: Vec<u8>, kind in 0..3_usize) {
        let block = BlockId::new(name).unwrap();
        let record = [Record::get(block.clone()), Record::got(block.clone(), data.clone()), Record::put(block, data, StorageLevel::DISK_ONLY_2)][kind].clone();
        let body = encode_records([&record]);
        prop_assert_eq!(decode_records(body.clone()).collect::<Vec<_>>(), [Ok(record)]);
        for end in 1..body.len() {
            prop_assert_eq!(decode_records(body.slice(..end)).collect::<Vec<_>>(), [Err(RecordError::Truncated)]);
        }
    }
}

#[test]
fn a_small_message_passes_large_ones_which_take_turns() {
    let mut outbox = Outbox::new(Dialect::V1_1, sender());
    for (id, size) in [(1, 16 * MIB), (2, 16 * MIB), (3, 16 * MIB), (4, MIB), (5, 10)] {
        outbox.push(Envelope::request(id), [noise(0, size)]);
    }
    let stream = Trickle::drain(&mut outbox, usize::MAX).bytes;
    let order: Vec<_> = receive_all([&stream[..]])
        .unwrap()
        .iter()
        .map(|message| message.header.envelope.id)
        .collect();
    assert_eq!(order, [5, 4, 1, 2, 3]);
}

#[test]
fn large_payloads_are_not_copied_on_the_way_out_or_when_records_are_read() {
    let (data, mut outbox) = (noise(0, MIB), Outbox::new(Dialect::V1_1, sender()));
    outbox.push(Envelope::request(1), [data.clone()]);
    assert!(Trickle::drain(&mut outbox, usize::MAX).starts.contains(&data.as_ptr()));

    let body = encode_records([&Record::got(id("a"), data)]);
    assert!(
        body.as_ptr_range()
            .contains(&decode_records(body.clone()).next().unwrap().unwrap().data.as_ptr())
    );
}

#[test]
fn thousands_of_buffers_pass_through_a_tiny_send_buffer() {
    for (count, size, most) in [(5000, 1, 7), (2000, 4096, 5001)] {
        let parts = vec![noise(1, size); count];
        let mut outbox = Outbox::new(Dialect::V1_1, sender());
        outbox.push(Envelope::request(1), parts.clone());
        assert!(
            receive_all([&Trickle::drain(&mut outbox, most).bytes[..]]).unwrap()[0].body
                == parts.concat()
        );
    }
}

#[test]
fn ids_wrap_through_the_negatives_and_skip_zero() {
    let three_after = |last| {
        let mut ids = MessageIds::after(last);
        [ids.issue(), ids.issue(), ids.issue()]
    };
    assert_eq!(three_after(i32::MAX - 1), [i32::MAX, i32::MIN, i32::MIN + 1]);
    assert_eq!(three_after(-2), [-1, 1, 2]);
}

#[test]
fn each_malformed_stream_has_its_own_error() {
    let good = |id, total, bytes: &[u8]| chunk(Dialect::V1_1, sender(), id, total, bytes);
    let with_int = |offset: usize, value: i32| {
        let mut bytes = good(7, 2, b"ab");
        bytes[offset..][..4].copy_from_slice(&value.to_be_bytes());
        bytes
    };
    for (stream, error) in [
        (b"GET".to_vec(), FrameError::NotThisProtocol(b"GET".to_vec())),
        (with_int(12, -1), FrameError::Sizes { total: -1, chunk: 2 }),
        (with_int(16, 3), FrameError::Sizes { total: 2, chunk: 3 }),
        (with_int(16, 0), FrameError::Sizes { total: 2, chunk: 0 }),
        (with_int(8, 0), FrameError::ZeroId),
        (with_int(29, 5), FrameError::AddressLength(5)),
        (with_int(37, 70_000), FrameError::Port(70_000)),
        (
            [good(7, 3, b"ab"), good(7, 4, b"c")].concat(),
            FrameError::SizeChanged { id: 7, was: 3, now: 4 },
        ),
        (
            [good(7, 3, b"ab"), good(7, 3, b"cd")].concat(),
            FrameError::Overrun { id: 7, chunk: 2, missing: 1 },
        ),
    ] {
        assert_eq!(receive_all([&stream[..]]), Err(error));
    }
}

#[test]
fn the_worked_example_in_the_specification_is_what_the_encoder_writes() {
    let page = include_str!("../../protocol.md").split("A worked example").nth(1).unwrap();
    let hex = |line: &'static str| {
        line.split("  ")
            .next()
            .unwrap()
            .split_whitespace()
            .map(|byte| u8::from_str_radix(byte, 16).unwrap())
    };
    let listings: Vec<Vec<u8>> = page
        .split("```")
        .skip(1)
        .step_by(2)
        .map(|listing| listing.lines().flat_map(hex).collect())
        .collect();

    let write = |sender: &str, envelope, record| {
        let mut outbox = Outbox::new(Dialect::V1_1, sender.parse().unwrap());
        outbox.push(envelope, [encode_records([&record])]);
        Trickle::drain(&mut outbox, usize::MAX).bytes
    };
    let get = write("127.0.0.1:36511", Envelope::request(5), Record::get(id("rdd_1_0")));
    let got = write(
        "127.0.0.1:42147",
        Envelope::ack(4, 5),
        Record::got(id("rdd_1_0"), Bytes::from("abc")),
    );
    assert_eq!(listings, [get, got]);
}
