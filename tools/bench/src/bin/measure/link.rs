//! Whether windows cap a transfer on a long path, and what a block of over 2 GiB takes.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use blockwire::{Body, StorageLevel};

use crate::rig::*;

const ONE_WAY: Duration = Duration::from_millis(10);
const SIZE: usize = 1024 * MIB;
/// What the path has in flight each way: the most that Linux's default buffers let TCP have.
const IN_FLIGHT: usize = 6 * MIB;
const PACKET: usize = 64 * KIB;

pub fn run() -> Result<()> {
    let rig = Rig::new(&["--memory", "4g"])?;
    rig.load(1, SIZE, MEMORY)?;
    let (far, source) = (delayed(rig.node.addr())?.into(), delayed(endless_source()?)?);
    let (bytes, fresh) = (filled(SIZE), std::cell::Cell::new(0));
    let drain = |reader: &mut dyn Read| {
        let count = io::copy(&mut io::BufReader::with_capacity(MIB, reader), &mut io::sink())?;
        ensure!(count == SIZE as u64);
        Ok(())
    };
    let times = side_by_side([
        &|| seconds(|| drain(&mut TcpStream::connect(source)?.take(SIZE as u64))),
        &|| seconds(|| expect(rig.client.get(far, &name(0))?, SIZE)),
        &|| seconds(|| drain(&mut rig.client.stream(vec![far], &name(0), ..))),
        &|| {
            seconds(|| {
                Ok(rig
                    .client
                    .put(far, &name(fresh.replace(fresh.get() + 1) + 1), bytes.clone(), MEMORY)
                    .map(drop)?)
            })
        },
    ])?;
    let [tcp, get, stream, put] = times.map(|seconds| SIZE as f64 / seconds / 1e6);
    println!(
        "1 GiB over a round trip of 20 ms, in MB/s: plain TCP {tcp:.0}, get {get:.0}, stream {stream:.0}, put {put:.0}"
    );

    let (rig, size) = (Rig::new(&["--memory", "64m"])?, 5 << 30);
    let sevens = move || Body::from_reader(io::repeat(7), size);
    let put = seconds(|| {
        Ok(rig
            .client
            .put_streamed_async(rig.node, &name(0), sevens, StorageLevel::DISK_ONLY)
            .wait()
            .map(drop)?)
    })?;
    let (count, get) = timed(|| {
        Ok(io::copy(&mut rig.client.stream(vec![rig.node], &name(0), ..), &mut io::sink())?)
    })?;
    ensure!(count == size);
    println!(
        "5 GiB to disk in {put:.1} s and back in {get:.1} s, with a peak of {:.0} MiB at the node",
        rig.server.usage().peak_resident_mib()?
    );
    Ok(())
}

fn endless_source() -> io::Result<SocketAddr> {
    serve(|mut socket| {
        while socket.write_all(&[7; PACKET]).is_ok() {}
        Ok(())
    })
}

/// A proxy whose bytes take [`ONE_WAY`] to arrive, and as long again to make room for more.
fn delayed(target: SocketAddr) -> io::Result<SocketAddr> {
    serve(move |near| {
        let far = TcpStream::connect(target)?;
        for (from, to) in [(&near, &far), (&far, &near)] {
            carry(from.try_clone()?, to.try_clone()?)?;
        }
        Ok(())
    })
}

fn carry(mut from: TcpStream, mut to: TcpStream) -> io::Result<()> {
    to.set_nodelay(true)?;
    let sleep_until = |time: Instant| thread::sleep(time.saturating_duration_since(Instant::now()));
    let ((send, arrivals), (free, room)) =
        (sync_channel(IN_FLIGHT / PACKET), sync_channel(IN_FLIGHT / PACKET));
    while free.try_send((Instant::now(), vec![0; PACKET])).is_ok() {}
    thread::spawn(move || {
        for (free_at, mut packet) in room {
            sleep_until(free_at);
            let Ok(count @ 1..) = from.read(&mut packet) else { return };
            let _ = send.send((Instant::now() + ONE_WAY, packet, count));
        }
    });
    thread::spawn(move || {
        for (due, packet, count) in arrivals {
            sleep_until(due);
            if to.write_all(&packet[..count]).is_err()
                || free.send((due + ONE_WAY, packet)).is_err()
            {
                return;
            }
        }
    });
    Ok(())
}

fn serve(
    handle: impl Fn(TcpStream) -> io::Result<()> + Copy + Send + 'static,
) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr();
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|socket| _ = thread::spawn(move || handle(socket)))
    });
    address
}
