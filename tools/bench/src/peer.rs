//! What every Rust peer shares: arguments, working set, meter, pipelined blocking client.

use std::collections::VecDeque;
use std::io::{IoSlice, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

pub fn knob<T: std::str::FromStr>(name: &str, default: T) -> T {
    match std::env::var(name) {
        Ok(v) => v.parse().unwrap_or_else(|_| panic!("bad {name}={v}")),
        Err(_) => default,
    }
}

/// `server|client OP SIZE DEPTH SECONDS`
#[derive(Clone)]
pub struct Args {
    pub server: bool,
    pub op: String,
    pub size: usize,
    pub depth: usize,
    pub seconds: f64,
    pub blocks: usize,
}

impl Args {
    pub fn parse() -> Args {
        let a: Vec<String> = std::env::args().collect();
        assert!(a.len() == 6, "usage: server|client OP SIZE DEPTH SECONDS");
        let size: usize = a[3].parse().unwrap();
        Args {
            server: a[1] == "server",
            op: a[2].clone(),
            size,
            depth: a[4].parse().unwrap(),
            seconds: a[5].parse().unwrap(),
            blocks: ((256 << 20) / size).clamp(1, 4096),
        }
    }
    pub fn working_set(&self) -> Vec<Vec<u8>> {
        (0..self.blocks).map(|id| block(id, self.size)).collect()
    }
}

pub fn port() -> u16 {
    std::env::var("PORT").expect("PORT").parse().unwrap()
}

pub fn name(id: usize) -> String {
    format!("block_{id:04}")
}

/// Pseudo-random bytes with the id in the first and last eight.
pub fn block(id: usize, size: usize) -> Vec<u8> {
    let mut b = vec![0; size];
    let mut x = id as u64 + 1;
    for w in b.chunks_exact_mut(8) {
        x = x.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        w.copy_from_slice(&x.to_le_bytes());
    }
    b[..8].copy_from_slice(&(id as u64).to_le_bytes());
    b[size - 8..].copy_from_slice(&(id as u64).to_le_bytes());
    b
}

/// The caller's whole use of a received block: length and both stamps.
pub fn check(b: &[u8], id: usize, size: usize) {
    let stamp = (id as u64).to_le_bytes();
    assert!(b.len() == size && b[..8] == stamp && b[size - 8..] == stamp, "wrong block {id}");
}

/// Closed-loop meter. Warm-up lasts WARMUP seconds and at least two passes over the working set.
pub struct Meter {
    args: Args,
    warm_until: Instant,
    warm_ops: usize,
    start: Option<Instant>,
    elapsed: Option<Duration>,
    window: Duration,
    nanoseconds: Histogram<u64>,
}

impl Meter {
    pub fn new(args: &Args) -> Meter {
        Meter {
            args: args.clone(),
            warm_until: Instant::now() + Duration::from_secs_f64(knob("WARMUP", 1.0)),
            warm_ops: 0,
            start: None,
            elapsed: None,
            window: Duration::from_secs_f64(args.seconds),
            nanoseconds: Histogram::new_with_max(u64::MAX >> 20, 2).unwrap(),
        }
    }

    /// Records one completion; false once the run is over.
    pub fn record(&mut self, issued: Instant, now: Instant) -> bool {
        if self.elapsed.is_some() {
            return false;
        }
        let Some(start) = self.start else {
            self.warm_ops += 1;
            if now >= self.warm_until && self.warm_ops >= 2 * self.args.blocks {
                self.start = Some(now);
            }
            return true;
        };
        self.nanoseconds.saturating_record((now - issued).as_nanos() as u64);
        if now - start >= self.window {
            self.elapsed = Some(now - start);
        }
        self.elapsed.is_none()
    }

    fn quantile_us(&self, q: f64) -> f64 {
        self.nanoseconds.value_at_quantile(q) as f64 / 1e3
    }

    pub fn print(&self, peer: &str) {
        let a = &self.args;
        let rate = self.nanoseconds.len() as f64 / self.elapsed.unwrap().as_secs_f64();
        println!(
            "{peer} {} {} {} {rate:.1} {:.1} {:.1} {:.1}",
            a.op,
            a.size,
            a.depth,
            rate * a.size as f64 / 1e6,
            self.quantile_us(0.5),
            self.quantile_us(0.99)
        );
    }
}

/// Blocking connection. Small bodies come many to a read; large ones are read straight into
/// their destination, with the next header picked up by the same readv.
pub struct Conn {
    pub sock: TcpStream,
    buf: Vec<u8>,
    at: usize,
    end: usize,
    io_max: usize, // most body bytes in one system call
}

impl Conn {
    pub fn new(sock: TcpStream, incoming_body: usize) -> Conn {
        sock.set_nodelay(true).unwrap();
        let cap = if incoming_body >= 32 << 10 { 256 } else { 256 << 10 };
        Conn { sock, buf: vec![0; cap], at: 0, end: 0, io_max: knob("IO_MAX", 1 << 20) }
    }

    pub fn connect(a: &Args) -> Conn {
        let sock = TcpStream::connect(("127.0.0.1", port())).unwrap();
        Conn::new(sock, if a.op == "put" { 0 } else { a.size })
    }

    pub fn buffered(&self) -> usize {
        self.end - self.at
    }

    /// Writes all `len` bytes at `dst`; false at end of stream.
    ///
    /// # Safety
    /// `dst` must be valid for writes of `len` bytes.
    unsafe fn read_raw(&mut self, dst: *mut u8, len: usize) -> bool {
        let mut got = len.min(self.buffered());
        // SAFETY: `got` is within both `len` and what is buffered.
        unsafe { dst.copy_from_nonoverlapping(self.buf.as_ptr().add(self.at), got) };
        self.at += got;
        while got < len {
            let want = (len - got).min(self.io_max);
            let iov = [
                libc::iovec { iov_base: dst.wrapping_add(got).cast(), iov_len: want },
                libc::iovec { iov_base: self.buf.as_mut_ptr().cast(), iov_len: self.buf.len() },
            ];
            // SAFETY: the vectors cover the rest of `dst` and our own buffer.
            let n = unsafe {
                libc::readv(
                    self.sock.as_raw_fd(),
                    iov.as_ptr(),
                    if want == len - got { 2 } else { 1 },
                )
            };
            if n <= 0 {
                return false;
            }
            self.at = 0;
            self.end = (n as usize).saturating_sub(len - got);
            got += n as usize - self.end;
        }
        true
    }

    pub fn read(&mut self, dst: &mut [u8]) -> bool {
        // SAFETY: the pointer and the length are those of one slice.
        unsafe { self.read_raw(dst.as_mut_ptr(), dst.len()) }
    }

    /// A fresh allocation, not zeroed first.
    pub fn read_owned(&mut self, len: usize) -> Vec<u8> {
        let mut v = Vec::with_capacity(len);
        // SAFETY: the capacity is `len`, and all of it is written before the length is set.
        unsafe {
            assert!(self.read_raw(v.as_mut_ptr(), len), "connection closed");
            v.set_len(len);
        }
        v
    }

    pub fn expect(&mut self, want: &[u8]) {
        let got = &mut [0; 64][..want.len()];
        assert!(self.read(got), "connection closed");
        assert!(got == want, "unexpected reply {:?}", String::from_utf8_lossy(got));
    }

    pub fn write(&mut self, mut parts: &mut [IoSlice]) {
        while !parts.is_empty() {
            let n = match parts[0].get(..self.io_max) {
                Some(piece) => self.sock.write(piece),
                None => self.sock.write_vectored(parts),
            }
            .unwrap();
            IoSlice::advance_slices(&mut parts, n);
        }
    }
}

/// Keeps `depth` requests in flight, at most `batch` to a write. A request's clock starts when its
/// slot frees, so time waiting to be written counts, as it does in the asynchronous peers.
pub fn pipeline<'a>(
    a: &Args,
    conn: &mut Conn,
    batch: usize,
    request: impl Fn(usize, &mut Vec<IoSlice<'a>>),
    mut reply: impl FnMut(usize, &mut Conn),
) -> Meter {
    let mut meter = Meter::new(a);
    let mut issued: VecDeque<Instant> = vec![Instant::now(); a.depth].into();
    let (mut sent, mut done, mut parts) = (0, 0, Vec::new());
    while !issued.is_empty() {
        while sent < done + issued.len() {
            let upto = (done + issued.len()).min(sent + batch);
            (sent..upto).for_each(|i| request(i % a.blocks, &mut parts));
            conn.write(&mut parts);
            parts.clear();
            sent = upto;
        }
        for _ in 0..batch {
            reply(done % a.blocks, conn);
            done += 1;
            let now = Instant::now();
            if meter.record(issued.pop_front().unwrap(), now) {
                issued.push_back(now);
            }
            if conn.buffered() == 0 || done == sent {
                break;
            }
        }
    }
    meter
}
