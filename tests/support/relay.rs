//! A TCP proxy that a test can have flip a bit, slow down, or cut or forget its connections.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use blockwire::ConnectionManagerId;

pub const FORTH: usize = 0;
pub const BACK: usize = 1;

/// It relays until the test process ends.
#[derive(Clone)]
pub struct Relay(Arc<State>);

struct State {
    id: ConnectionManagerId,
    ways: [Mutex<Way>; 2],
    accepted: AtomicUsize,
    /// This many of the first connections pass nothing any more.
    forgotten: AtomicUsize,
}

#[derive(Default)]
struct Way {
    seen: Vec<u8>,
    flip_at: Option<usize>,
    cut_at: Option<usize>,
    /// How long each KiB takes.
    delay: Duration,
}

impl Relay {
    pub fn to(node: ConnectionManagerId) -> Self {
        Self::on(TcpListener::bind("127.0.0.1:0").unwrap(), node)
    }

    pub fn on(listener: TcpListener, node: ConnectionManagerId) -> Self {
        let (id, (ways, accepted, forgotten)) =
            (listener.local_addr().unwrap().into(), Default::default());
        let relay = Self(Arc::new(State { id, ways, accepted, forgotten }));
        let this = relay.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let number = this.0.accepted.fetch_add(1, SeqCst);
                let Ok(far) = TcpStream::connect(node.addr()) else { continue };
                for (way, from, to) in [(FORTH, &near, &far), (BACK, &far, &near)] {
                    let (this, from, to) =
                        (this.clone(), from.try_clone().unwrap(), to.try_clone().unwrap());
                    thread::spawn(move || this.pass(number, way, from, to));
                }
            }
        });
        relay
    }

    pub fn id(&self) -> ConnectionManagerId {
        self.0.id
    }

    pub fn connections(&self) -> usize {
        self.0.accepted.load(SeqCst)
    }

    /// All that has gone that way.
    pub fn seen(&self, way: usize) -> Vec<u8> {
        self.0.ways[way].lock().unwrap().seen.clone()
    }

    /// Flips a bit in the byte that comes after `offset` more have gone that way.
    pub fn flip(&self, way: usize, offset: usize) {
        let mut way = self.0.ways[way].lock().unwrap();
        way.flip_at = Some(way.seen.len() + offset);
    }

    /// Closes the connection that would carry more than `count` further bytes that way.
    pub fn cut(&self, way: usize, count: usize) {
        let mut way = self.0.ways[way].lock().unwrap();
        way.cut_at = Some(way.seen.len() + count);
    }

    pub fn slow_down(&self, way: usize, kibibytes_a_second: u32) {
        self.0.ways[way].lock().unwrap().delay = Duration::from_secs(1) / kibibytes_a_second;
    }

    /// The connections so far stay open, and drop all that is sent.
    pub fn forget(&self) {
        self.0.forgotten.store(self.connections(), SeqCst);
    }

    fn pass(&self, number: usize, way: usize, mut from: TcpStream, mut to: TcpStream) {
        let mut buffer = vec![0; 1 << 16];
        to.set_nodelay(true).unwrap();
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            if number < self.0.forgotten.load(SeqCst) {
                continue;
            }
            let mut way = self.0.ways[way].lock().unwrap();
            let start = way.seen.len();
            if let Some(at) = way.flip_at.take_if(|at| *at < start + count) {
                buffer[at - start] ^= 4;
            }
            if way.cut_at.take_if(|at| *at < start + count).is_some() {
                break;
            }
            way.seen.extend(&buffer[..count]);
            let delay = way.delay * count as u32 / 1024;
            drop(way);
            thread::sleep(delay);
            if to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        let _ = (to.shutdown(Shutdown::Both), from.shutdown(Shutdown::Both));
    }
}
