//! The blocking, pipelined connection of the raw and key-value peers.

use std::collections::VecDeque;
use std::io::{IoSlice, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Instant;

use super::{Args, Meter, knob, port};

/// Blocking connection. Small bodies come many to a read; large ones are read straight into
/// their destination, with the next header picked up by the same readv.
pub struct Connection {
    pub socket: TcpStream,
    buffer: Vec<u8>,
    at: usize,
    end: usize,
    /// The most body bytes in one system call.
    io_max: usize,
}

impl Connection {
    pub fn new(socket: TcpStream, incoming_body: usize) -> Connection {
        socket.set_nodelay(true).unwrap();
        let capacity = if incoming_body >= 32 << 10 { 256 } else { 256 << 10 };
        Connection {
            socket,
            buffer: vec![0; capacity],
            at: 0,
            end: 0,
            io_max: knob("IO_MAX", 1 << 20),
        }
    }

    pub fn connect(args: &Args) -> Connection {
        let socket = TcpStream::connect(("127.0.0.1", port())).unwrap();
        Connection::new(socket, if args.op == "put" { 0 } else { args.size })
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
        unsafe { dst.copy_from_nonoverlapping(self.buffer.as_ptr().add(self.at), got) };
        self.at += got;
        while got < len {
            let want = (len - got).min(self.io_max);
            let iov = [
                libc::iovec { iov_base: dst.wrapping_add(got).cast(), iov_len: want },
                libc::iovec {
                    iov_base: self.buffer.as_mut_ptr().cast(),
                    iov_len: self.buffer.len(),
                },
            ];
            // SAFETY: the vectors cover the rest of `dst` and our own buffer.
            let count = unsafe {
                libc::readv(
                    self.socket.as_raw_fd(),
                    iov.as_ptr(),
                    if want == len - got { 2 } else { 1 },
                )
            };
            if count <= 0 {
                return false;
            }
            self.at = 0;
            self.end = (count as usize).saturating_sub(len - got);
            got += count as usize - self.end;
        }
        true
    }

    pub fn read(&mut self, dst: &mut [u8]) -> bool {
        // SAFETY: the pointer and the length are those of one slice.
        unsafe { self.read_raw(dst.as_mut_ptr(), dst.len()) }
    }

    /// A fresh allocation, not zeroed first.
    pub fn read_owned(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(len);
        // SAFETY: the capacity is `len`, and all of it is written before the length is set.
        unsafe {
            assert!(self.read_raw(bytes.as_mut_ptr(), len), "connection closed");
            bytes.set_len(len);
        }
        bytes
    }

    pub fn expect(&mut self, want: &[u8]) {
        let got = &mut [0; 64][..want.len()];
        assert!(self.read(got), "connection closed");
        assert!(got == want, "unexpected reply {:?}", String::from_utf8_lossy(got));
    }

    pub fn write(&mut self, mut parts: &mut [IoSlice]) {
        while !parts.is_empty() {
            let count = match parts[0].get(..self.io_max) {
                Some(piece) => self.socket.write(piece),
                None => self.socket.write_vectored(parts),
            }
            .unwrap();
            IoSlice::advance_slices(&mut parts, count);
        }
    }
}

/// Keeps `depth` requests in flight, at most `batch` to a write. A request's clock starts when its
/// slot frees, so time waiting to be written counts, as it does in the asynchronous peers.
pub fn pipeline<'a>(
    args: &Args,
    connection: &mut Connection,
    batch: usize,
    request: impl Fn(usize, &mut Vec<IoSlice<'a>>),
    mut reply: impl FnMut(usize, &mut Connection),
) -> Meter {
    let mut meter = Meter::new(args);
    let mut issued: VecDeque<Instant> = vec![Instant::now(); args.depth].into();
    let (mut sent, mut done, mut parts) = (0, 0, Vec::new());
    while !issued.is_empty() {
        while sent < done + issued.len() {
            let upto = (done + issued.len()).min(sent + batch);
            (sent..upto).for_each(|number| request(number % args.blocks, &mut parts));
            connection.write(&mut parts);
            parts.clear();
            sent = upto;
        }
        for _ in 0..batch {
            reply(done % args.blocks, connection);
            done += 1;
            let now = Instant::now();
            if meter.record(issued.pop_front().unwrap(), now) {
                issued.push_back(now);
            }
            if connection.buffered() == 0 || done == sent {
                break;
            }
        }
    }
    meter
}
