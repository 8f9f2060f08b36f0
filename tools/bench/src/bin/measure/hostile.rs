//! A node among very many peers, malformed streams and dying connections.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use anyhow::{Result, ensure};
use blockwire::wire::{ChunkHeader, Envelope, MAX_MESSAGE_SIZE, Record, encode_records};
use blockwire::{BlockClient, BlockSelector, ConnectionManager, Dialect, NetConfig, StorageLevel};

use crate::rig::*;

pub fn run() -> Result<()> {
    many_peers()?;
    malformed_streams()
}

fn chunk(sender: SocketAddr, id: i32, total_size: usize, bytes: &[u8]) -> Vec<u8> {
    let mut chunk = Vec::new();
    ChunkHeader {
        dialect: Dialect::V1_1,
        envelope: Envelope::request(id),
        total_size,
        chunk_size: bytes.len(),
        sender,
    }
    .encode(&mut chunk);
    chunk.extend(bytes);
    chunk
}

fn many_peers() -> Result<()> {
    const PEERS: usize = 5000;
    let rig = Rig::new(&[])?;
    rig.load(1, KIB, MEMORY)?;
    let before = rig.server.usage().resident_mib()?;
    let get = encode_records([&Record::get(name(0))]);
    let (_held, took) = timed(|| {
        let ask = |_| {
            let listener = TcpListener::bind("127.0.0.1:0")?;
            let mut stream = TcpStream::connect(rig.node.addr())?;
            stream.write_all(&chunk(listener.local_addr()?, 2, get.len(), &get))?;
            Ok((listener, stream))
        };
        let hear = |(listener, asking): (TcpListener, TcpStream)| {
            let (mut answering, _) = listener.accept()?;
            answering.read_exact(&mut [0; KIB])?;
            Ok((asking, answering))
        };
        (0..PEERS)
            .map(ask)
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .map(hear)
            .collect::<Result<Vec<_>>>()
    })?;
    let traffic = rig.client.status_async(rig.node).wait()?.traffic;
    let connections = traffic.sending_connections + traffic.receiving_connections;
    let each = (rig.server.usage().resident_mib()? - before) * 1024.0 / connections as f64;
    println!(
        "{PEERS} peers served at once in {took:.2} s: {connections} connections, {each:.1} KiB resident each"
    );
    Ok(())
}

/// One of five kinds of stream: noise, a giant claim, many unfinished messages, a bad body, gets that are never read.
fn bad_stream(number: usize, sender: SocketAddr, random: &mut fastrand::Rng) -> Vec<u8> {
    let mut noise = vec![0; random.usize(1..400_000)];
    random.fill(&mut noise);
    let get = encode_records([&Record::get(name(random.usize(..60)))]);
    match number % 5 {
        0 => noise,
        1 => chunk(
            sender,
            2,
            random.usize(noise.len()..[8 * MIB, MAX_MESSAGE_SIZE][number % 2]),
            &noise,
        ),
        2 => (1..)
            .zip(noise.chunks(2000))
            .flat_map(|(id, piece)| chunk(sender, id, MIB, piece))
            .collect(),
        3 => chunk(sender, 2, noise.len(), &noise),
        _ => (1..200).flat_map(|id| chunk(sender, id, get.len(), &get)).collect(),
    }
}

fn malformed_streams() -> Result<()> {
    let rig = Rig::new(&["--memory", "64m"])?;
    let mut random = fastrand::Rng::with_seed(1);
    let mut held = Vec::new();
    rig.load(63, MIB, MEMORY)?;
    for number in 0..2000 {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let mut stream = TcpStream::connect(rig.node.addr())?;
        // The node may close the connection before all of it is written.
        let _ = stream.write_all(&bad_stream(number, listener.local_addr()?, &mut random));
        held.push((listener, stream));
        if number % 20 == 0 {
            expect(rig.client.get(rig.node, &name(number % 63))?, MIB)?;
        }
    }
    let gets = rig.get_rate(63, MIB, 1)?;
    let put =
        seconds(|| Ok(rig.client.put(rig.node, &name(99), filled(MIB), MEMORY).map(drop)?))?;
    let peak = rig.server.usage().peak_resident_mib()?;
    println!(
        "2,000 bad streams held open at a full node with 64 MiB: peak {peak:.0} MiB; it serves {gets:.0} gets of 1 MiB a second, and a put in {put:.3} s"
    );
    Ok(())
}

pub fn soak() -> Result<()> {
    let rig = Rig::new(&["--memory", "64m"])?;
    let mut random = fastrand::Rng::with_seed(1);
    let usage = rig.server.usage();
    let data = filled(20 * MIB);
    let mut killed = 0;
    let levels = [MEMORY, StorageLevel::MEMORY_AND_DISK_SER, StorageLevel::DISK_ONLY];
    for minute in 1..=10 {
        for _ in numbers_for(60 * SECOND, 0) {
            let connections = ConnectionManager::start(NetConfig::default())?;
            let client = BlockClient::new(connections.sender());
            let block = |n| blockwire::BlockId::broadcast_piece(0, n);
            for _ in 0..20 {
                let size = random.usize(..data.len()) >> random.u8(..16);
                drop(client.put_async(
                    rig.node,
                    &block(random.u32(..200)),
                    data.slice(..size),
                    levels[random.usize(..3)],
                ));
                drop(client.get_async(rig.node, &block(random.u32(..200))));
            }
            // Its connections end in the middle of whatever they carry.
            thread::sleep(SECOND / random.u32(20..1000));
            drop(connections);
            killed += 1;
            if killed % 50 == 0 {
                rig.client.remove_async(rig.node, BlockSelector::Broadcast(0)).wait()?;
            }
        }
        thread::sleep(3 * SECOND);
        let traffic = rig.client.status_async(rig.node).wait()?.traffic;
        ensure!(
            (traffic.peers, traffic.partial_messages, traffic.queued_reply_bytes) == (1, 0, 0),
            "something is left: {traffic:?}"
        );
        println!(
            "minute {minute}: {killed} clients killed, {:.0} MiB resident, {} descriptors",
            usage.resident_mib()?,
            usage.descriptors()?
        );
    }
    Ok(())
}
