//! Encryption around a transport.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};

use crate::reactor::{Key, Link, Transport};

/// What is encrypted at a time. A client that does not read makes us keep it.
const PIECE: usize = 64 << 10;

pub(super) trait Layer {
    /// Decrypts into `plain`. A handshake may answer in `out`.
    fn open(&mut self, input: &[u8], plain: &mut Vec<u8>, out: &mut Vec<u8>) -> io::Result<()>;

    fn seal(&mut self, plain: &[u8], out: &mut Vec<u8>) -> io::Result<()>;
}

/// Its buffers are freed whenever they are empty, since most connections are idle.
pub(super) struct Layered {
    socket: Box<dyn Transport>,
    layer: Box<dyn Layer>,
    plain: Vec<u8>,
    out: Vec<u8>,
    written: usize,
}

impl Layered {
    pub fn around(socket: Box<dyn Transport>, layer: Box<dyn Layer>) -> Box<dyn Transport> {
        Box::new(Self { socket, layer, plain: Vec::new(), out: Vec::new(), written: 0 })
    }
}

impl Transport for Layered {
    fn link(&self) -> Link {
        self.socket.link()
    }

    fn watch(&mut self, key: Key) -> io::Result<()> {
        self.socket.watch(key)
    }

    fn is_established(&self) -> io::Result<bool> {
        self.socket.is_established()
    }

    fn has_output(&self) -> bool {
        !self.out.is_empty()
    }
}

impl Read for Layered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    /// Like a socket's: it gives less than there is room for only once the socket has no more.
    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let (room, mut input) = (buffers.iter().map(|buffer| buffer.len()).sum(), [0; 16 << 10]);
        while self.plain.len() < room {
            match self.socket.read(&mut input) {
                Ok(0) => break,
                Ok(count) => self
                    .layer
                    .open(&input[..count], &mut self.plain, &mut self.out)
                    .inspect_err(|_| _ = self.flush())?,
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) if cause.kind() == ErrorKind::WouldBlock && !self.plain.is_empty() => {
                    break;
                }
                Err(cause) => return Err(cause),
            }
        }
        let count = (&self.plain[..]).read_vectored(buffers)?;
        self.plain = self.plain[count..].to_vec();
        Ok(count)
    }
}

impl Write for Layered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.flush()?;
        let mut plain = Vec::new();
        for slice in slices {
            plain.extend_from_slice(&slice[..slice.len().min(PIECE - plain.len())]);
        }
        self.layer.seal(&plain, &mut self.out)?;
        match self.flush() {
            Err(cause)
                if !matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                Err(cause)
            }
            _ => Ok(plain.len()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.written < self.out.len() {
            self.written += self.socket.write(&self.out[self.written..])?;
        }
        (self.out, self.written) = (Vec::new(), 0);
        Ok(())
    }
}
