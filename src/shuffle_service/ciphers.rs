//! The three ways in which Spark encrypts a connection, on the TLS provider's primitives.

use std::io::{self, Read, Write};

use aws_lc_rs::aead::{self, Aad, LessSafeKey, Nonce};
use aws_lc_rs::cipher::{self, EncryptionContext, StreamingEncryptingKey, UnboundCipherKey};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::hkdf::{HKDF_SHA256, KeyType, Salt};
use rustls::ServerConnection;

use super::layer::Layer;

const SEGMENT: usize = 32 << 10;
const TAG: usize = 16;
const NONCE_PREFIX: usize = 7;

/// One keystream each way, with no framing.
pub(super) struct Ctr([StreamingEncryptingKey; 2]);

/// Each write is a length, and a message in the AES-GCM-HKDF streaming format of Tink with its first segment at full size.
pub(super) struct Gcm {
    key: Vec<u8>,
    /// The start of a header or a segment.
    partial: Vec<u8>,
    /// The message that is arriving, and how much of it is to come.
    message: Option<(Segments, u64)>,
}

struct Segments {
    key: LessSafeKey,
    nonce: [u8; 12],
    count: u32,
}

impl Ctr {
    pub fn new(key: &[u8], incoming_iv: &[u8], outgoing_iv: &[u8]) -> Result<Self, Unspecified> {
        let keystream = |iv: &[u8]| {
            let key = UnboundCipherKey::new(
                if key.len() == 16 { &cipher::AES_128 } else { &cipher::AES_256 },
                key,
            )?;
            StreamingEncryptingKey::less_safe_ctr(key, EncryptionContext::Iv128(iv.try_into()?))
        };
        Ok(Self([keystream(incoming_iv)?, keystream(outgoing_iv)?]))
    }

    fn apply(&mut self, way: usize, input: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        let start = out.len();
        out.resize(start + input.len() + cipher::AES_CTR_IV_LEN, 0);
        self.0[way].update(input, &mut out[start..]).map_err(undecryptable)?;
        out.truncate(start + input.len());
        Ok(())
    }
}

impl Layer for Ctr {
    fn open(&mut self, input: &[u8], plain: &mut Vec<u8>, _: &mut Vec<u8>) -> io::Result<()> {
        self.apply(0, input, plain)
    }

    fn seal(&mut self, plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        self.apply(1, plain, out)
    }
}

impl Gcm {
    pub fn new(key: Vec<u8>) -> Self {
        Self { key, partial: Vec::new(), message: None }
    }

    /// The length, the size of the rest of the header, a salt and a prefix for the nonces.
    fn header_len(&self) -> usize {
        8 + 1 + self.key.len() + NONCE_PREFIX
    }

    fn segments_after(&self, header: &[u8]) -> Result<Segments, Unspecified> {
        let ((salt, prefix), mut nonce) = (header[9..].split_at(self.key.len()), [0; 12]);
        nonce[..NONCE_PREFIX].copy_from_slice(prefix);
        Ok(Segments {
            key: gcm_key(&hkdf(&self.key, salt, &header[..8], self.key.len())?)?,
            nonce,
            count: 0,
        })
    }
}

impl Segments {
    fn next_nonce(&mut self, is_last: bool) -> Nonce {
        self.nonce[NONCE_PREFIX..11].copy_from_slice(&self.count.to_be_bytes());
        (self.nonce[11], self.count) = (is_last.into(), self.count.wrapping_add(1));
        Nonce::from(&self.nonce)
    }
}

impl Layer for Gcm {
    fn open(&mut self, mut input: &[u8], plain: &mut Vec<u8>, _: &mut Vec<u8>) -> io::Result<()> {
        while !input.is_empty() {
            let wanted = self
                .message
                .as_ref()
                .map_or(self.header_len(), |(_, left)| (*left).min(SEGMENT as u64) as usize);
            self.partial.extend(
                input.split_off(..input.len().min(wanted - self.partial.len())).unwrap_or_default(),
            );
            if self.partial.len() < wanted {
                break;
            }
            let mut bytes = std::mem::take(&mut self.partial);
            match &mut self.message {
                None => {
                    let left = bytes::Buf::get_u64(&mut &bytes[..])
                        .checked_sub(wanted as u64)
                        .filter(|_| usize::from(bytes[8]) == wanted - 8);
                    self.message = Some((
                        self.segments_after(&bytes).map_err(undecryptable)?,
                        left.ok_or_else(|| undecryptable(Unspecified))?,
                    ));
                }
                Some((segments, left)) => {
                    *left -= wanted as u64;
                    let nonce = segments.next_nonce(*left == 0);
                    plain.extend(
                        &*segments
                            .key
                            .open_in_place(nonce, Aad::empty(), &mut bytes)
                            .map_err(undecryptable)?,
                    );
                }
            }
            self.message.take_if(|(_, left)| *left == 0);
        }
        Ok(())
    }

    fn seal(&mut self, plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        let (mut header, pieces) = (vec![0; self.header_len()], plain.chunks(SEGMENT - TAG));
        let length = header.len() + plain.len() + TAG * pieces.len();
        aws_lc_rs::rand::fill(&mut header).map_err(undecryptable)?;
        header[..8].copy_from_slice(&(length as u64).to_be_bytes());
        header[8] = header.len() as u8 - 8;
        let (mut segments, count) =
            (self.segments_after(&header).map_err(undecryptable)?, pieces.len());
        out.extend(header);
        for (number, piece) in (1..).zip(pieces) {
            let (start, nonce) = (out.len(), segments.next_nonce(number == count));
            out.extend(piece);
            let tag = segments
                .key
                .seal_in_place_separate_tag(nonce, Aad::empty(), &mut out[start..])
                .map_err(undecryptable)?;
            out.extend(tag.as_ref());
        }
        Ok(())
    }
}

impl Layer for ServerConnection {
    fn open(&mut self, mut input: &[u8], plain: &mut Vec<u8>, out: &mut Vec<u8>) -> io::Result<()> {
        while !input.is_empty() && self.read_tls(&mut input)? > 0 {
            let state = self.process_new_packets().map_err(|cause| {
                io::Error::new(io::ErrorKind::InvalidData, format!("TLS has failed: {cause}"))
            });
            self.seal(&[], out)?;
            let available = state?.plaintext_bytes_to_read() as u64;
            self.reader().take(available).read_to_end(plain)?;
        }
        Ok(())
    }

    fn seal(&mut self, plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        self.set_buffer_limit(None);
        self.writer().write_all(plain)?;
        while self.wants_write() {
            self.write_tls(out)?;
        }
        Ok(())
    }
}

pub(super) fn hkdf(
    secret: &[u8],
    salt: &[u8],
    info: &[u8],
    len: usize,
) -> Result<Vec<u8>, Unspecified> {
    struct Len(usize);
    impl KeyType for Len {
        fn len(&self) -> usize {
            self.0
        }
    }
    let mut key = vec![0; len];
    Salt::new(HKDF_SHA256, salt).extract(secret).expand(&[info], Len(len))?.fill(&mut key)?;
    Ok(key)
}

pub(super) fn gcm_key(key: &[u8]) -> Result<LessSafeKey, Unspecified> {
    aead::UnboundKey::new(
        if key.len() == 16 { &aead::AES_128_GCM } else { &aead::AES_256_GCM },
        key,
    )
    .map(LessSafeKey::new)
}

fn undecryptable(_: Unspecified) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "its bytes do not decrypt")
}
