//! One encrypted connection, over a socket that may or may not block.

use std::cell::RefCell;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::Ipv4Addr;

use aws_lc_rs::hmac;
use rustls::{ClientConnection, Connection, ServerConnection};

use super::{TlsConfig, TlsError, is_first_byte};

const EXPORTER_LABEL: &[u8] = b"EXPORTER-blockwire-proof";
const PROOF_LEN: usize = 32;
/// What a peer may send before it has proved itself. A long chain of certificates takes half.
const BYTES_BEFORE_PROOF: usize = 32 << 10;
/// At least a whole record is asked for, however little room the caller has.
const LEAST_READ: usize = 17 << 10;
/// The most that is read, or encrypted, at a time.
const BATCH: usize = 256 << 10;

thread_local! {
    static CIPHERTEXT: RefCell<Box<[u8]>> = RefCell::new(vec![0; BATCH].into());
}

/// No byte of the caller's passes, either way, until both sides have proved the secret.
#[derive(Debug)]
pub struct TlsStream {
    tls: Connection,
    key: hmac::Key,
    stage: Stage,
    /// What has been read beyond the room that the caller had.
    unfed: Vec<u8>,
    bytes_before_proof: usize,
    has_heard: bool,
}

#[derive(Debug)]
enum Stage {
    Handshake,
    /// With as much of the peer's proof as has come.
    Proving(Vec<u8>),
    Open,
}

impl TlsStream {
    /// The side that has dialled.
    pub fn dialler(config: &TlsConfig) -> io::Result<Self> {
        // An IP is not sent as a server name, and no name is checked.
        let tls = ClientConnection::new(config.client.clone(), Ipv4Addr::UNSPECIFIED.into());
        Ok(Self::new(tls.map_err(TlsError::from)?.into(), config))
    }

    /// The side that has accepted, and has read the `first` bytes already.
    pub fn acceptor(config: &TlsConfig, first: &[u8]) -> io::Result<Self> {
        let tls = ServerConnection::new(config.server.clone()).map_err(TlsError::from)?;
        Ok(Self { unfed: first.to_vec(), ..Self::new(tls.into(), config) })
    }

    /// Whether the peer has proved itself.
    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open)
    }

    /// Whether [`flush`](Self::flush) has anything to write.
    pub fn has_output(&self) -> bool {
        self.tls.wants_write()
    }

    /// Goes on with the handshake and the proofs, until the stream is open.
    pub fn open(&mut self, socket: &mut (impl Read + Write + ?Sized)) -> io::Result<()> {
        while !self.is_open() {
            ignore_would_block(self.flush(socket))?;
            if self.unfed.is_empty() {
                self.read_handshake(socket).map_err(|cause| self.explain(cause))?;
            }
            let unfed = std::mem::take(&mut self.unfed);
            let mut input = &unfed[..];
            self.feed(socket, &mut input)?;
            self.unfed = input.to_vec();
            if let Err(refusal) = self.exchange_proofs() {
                self.tls.send_close_notify();
                let _ = self.flush(socket);
                return Err(refusal);
            }
        }
        ignore_would_block(self.flush(socket))
    }

    /// Like a socket's: it gives less than there is room for only once the socket has no more.
    pub fn read(
        &mut self,
        socket: &mut (impl Read + Write + ?Sized),
        mut room: &mut [IoSliceMut<'_>],
    ) -> io::Result<usize> {
        self.open(socket)?;
        let wanted: usize = room.iter().map(|buffer| buffer.len()).sum();
        let unfed = std::mem::take(&mut self.unfed);
        let mut count = self.decrypt(socket, &unfed, &mut room)?;
        CIPHERTEXT.with_borrow_mut(|ciphertext| {
            while count < wanted {
                let asked = (wanted - count).clamp(LEAST_READ, BATCH);
                let got = match socket.read(&mut ciphertext[..asked]) {
                    Ok(0) => break,
                    Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                    Err(cause) if cause.kind() == ErrorKind::WouldBlock && count > 0 => break,
                    got => got?,
                };
                self.has_heard = true;
                count += self.decrypt(socket, &ciphertext[..got], &mut room)?;
                if got < asked && count > 0 {
                    break;
                }
            }
            Ok(count)
        })
    }

    /// Encrypts up to `most` bytes, once all earlier ones have gone. Some may be left to [flush](Self::flush).
    pub fn write(
        &mut self,
        socket: &mut (impl Write + ?Sized),
        slices: &[IoSlice<'_>],
        most: usize,
    ) -> io::Result<usize> {
        self.flush(socket)?;
        if !self.is_open() {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.tls.set_buffer_limit(Some(most.min(BATCH)));
        let count = self.tls.writer().write_vectored(slices)?;
        ignore_would_block(self.flush(socket)).map(|()| count)
    }

    /// Writes what has been encrypted.
    pub fn flush(&mut self, mut socket: &mut (impl Write + ?Sized)) -> io::Result<()> {
        while self.has_output() {
            self.tls.write_tls(&mut socket).map_err(|cause| self.explain(cause))?;
        }
        Ok(())
    }

    /// Whether anything has come since the last call, even if it was less than a record.
    pub(crate) fn poll_heard(&mut self) -> bool {
        std::mem::take(&mut self.has_heard)
    }

    /// The bytes that wait in it, either way.
    pub(crate) fn buffered(&mut self) -> usize {
        let state = self.tls.process_new_packets();
        self.unfed.len()
            + state.map_or(0, |state| state.tls_bytes_to_write() + state.plaintext_bytes_to_read())
    }

    /// Has rustls free the buffer that large records have left, which it does as a read begins.
    pub(crate) fn shrink(&mut self) {
        struct Nothing;
        impl Read for Nothing {
            fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
                Err(ErrorKind::WouldBlock.into())
            }
        }
        let _ = self.tls.read_tls(&mut Nothing);
    }

    fn new(tls: Connection, config: &TlsConfig) -> Self {
        let secret = config.secret.as_ref().map_or(&[][..], |secret| secret.as_bytes());
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
        Self {
            tls,
            key,
            stage: Stage::Handshake,
            unfed: Vec::new(),
            bytes_before_proof: 0,
            has_heard: false,
        }
    }

    fn read_handshake(&mut self, socket: &mut (impl Read + ?Sized)) -> io::Result<()> {
        let mut bytes = [0; 4096];
        let count = socket.read(&mut bytes)?;
        // An alert may come first, too.
        let is_tls = self.bytes_before_proof > 0
            || self.is_acceptor()
            || is_first_byte(bytes[0])
            || bytes[0] == 0x15;
        self.bytes_before_proof += count;
        if count == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        } else if !is_tls {
            return Err(TlsError::NotSpoken.into());
        } else if self.bytes_before_proof > BYTES_BEFORE_PROOF {
            return Err(TlsError::Other("its handshake is too long".into()).into());
        }
        self.unfed.extend(&bytes[..count]);
        Ok(())
    }

    /// Closing is all that a peer says to a greeting that it does not know.
    fn explain(&self, cause: io::Error) -> io::Error {
        let has_closed =
            matches!(cause.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset);
        match self.stage {
            _ if !has_closed || self.is_acceptor() => cause,
            Stage::Handshake if self.bytes_before_proof == 0 => TlsError::Unanswered.into(),
            _ => cause,
        }
    }

    /// The dialler proves first, so a stranger who dials learns nothing to test guesses against.
    fn exchange_proofs(&mut self) -> io::Result<()> {
        if matches!(self.stage, Stage::Handshake) && !self.tls.is_handshaking() {
            self.stage = Stage::Proving(Vec::new());
            if !self.is_acceptor() {
                self.send_proof()?;
            }
        }
        let Stage::Proving(proof) = &mut self.stage else { return Ok(()) };
        let missing = (PROOF_LEN - proof.len()) as u64;
        ignore_would_block(self.tls.reader().take(missing).read_to_end(proof).map(drop))?;
        match proof.len() {
            PROOF_LEN => {}
            _ if self.tls.wants_read() => return Ok(()),
            // Only a refusal closes TLS in good order here.
            _ => return Err(TlsError::WrongSecret.into()),
        }
        let proof = std::mem::take(proof);
        hmac::verify(&self.key, &self.proved_by(!self.is_acceptor())?, &proof)
            .map_err(|_| TlsError::WrongSecret)?;
        self.stage = Stage::Open;
        if self.is_acceptor() { self.send_proof() } else { Ok(()) }
    }

    fn send_proof(&mut self) -> io::Result<()> {
        let proof = hmac::sign(&self.key, &self.proved_by(self.is_acceptor())?);
        self.tls.writer().write_all(proof.as_ref())
    }

    /// It differs for each connection and each role, so a proof can be neither relayed nor reflected.
    fn proved_by(&self, is_acceptor: bool) -> Result<Vec<u8>, TlsError> {
        let exported = self.tls.export_keying_material([0; 32], EXPORTER_LABEL, None)?;
        Ok([&exported[..], if is_acceptor { b"acceptor" } else { b"dialler" }].concat())
    }

    fn is_acceptor(&self) -> bool {
        matches!(self.tls, Connection::Server(_))
    }

    /// Decrypts into `room`, and keeps the part of `input` that it has no room for.
    fn decrypt(
        &mut self,
        socket: &mut (impl Write + ?Sized),
        mut input: &[u8],
        room: &mut &mut [IoSliceMut<'_>],
    ) -> io::Result<usize> {
        let mut count = 0;
        IoSliceMut::advance_slices(room, 0);
        while let Some(buffer) = room.first_mut() {
            match self.tls.reader().read(buffer) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(more) => {
                    count += more;
                    IoSliceMut::advance_slices(room, more);
                }
                Err(cause) if cause.kind() != ErrorKind::WouldBlock => return Err(cause),
                Err(_) if input.is_empty() => break,
                Err(_) => self.feed(socket, &mut input)?,
            }
        }
        self.unfed = input.to_vec();
        Ok(count)
    }

    fn feed(&mut self, socket: &mut (impl Write + ?Sized), input: &mut &[u8]) -> io::Result<()> {
        self.tls.read_tls(input)?;
        let Err(error) = self.tls.process_new_packets() else { return Ok(()) };
        // The alert tells the peer why.
        let _ = self.flush(socket);
        Err(TlsError::from(error).into())
    }
}

fn ignore_would_block(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|cause| if cause.kind() == ErrorKind::WouldBlock { Ok(()) } else { Err(cause) })
}
