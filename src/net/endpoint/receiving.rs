//! A connection that a peer dialled. It carries that peer's requests and acks.

use std::io::{self, IoSliceMut};
use std::time::Instant;

use super::Stream;
use super::arrival::{Arrivals, Arrived, Intake};
use super::login::ServerLogin;
use super::peer::Identity;
use super::sending::closed_by_peer;
use crate::net::NetConfig;
use crate::wire::{ChunkHeader, Deframer, Piece};

/// From this size on, a chunk is read straight into its body.
const LARGE_CHUNK: usize = 16 << 10;
/// Among large chunks, this much is read past each: the next header, and little that needs copying.
const LOOKAHEAD: usize = 512;

pub(super) struct ReceivingConnection<T> {
    pub stream: T,
    /// Known from the first header on.
    pub identity: Option<Identity>,
    pub login: ServerLogin,
    pub arrivals: Arrivals,
    /// Its spooled messages, as message id and slot.
    pub spools: Vec<(i32, usize)>,
    pub last_progress: Instant,
    /// When it must have logged in.
    pub log_in_by: Instant,
    /// Set once acks for this peer were lost. Closing this connection is how it finds out.
    pub is_doomed: bool,
    /// Whether it has tried to log in although this node has no secret.
    pub has_tried_login: bool,
    pub is_scheduled: bool,
    pub is_paused: bool,
    /// After a hint that the stream has ended, a short read no longer means that nothing is left.
    pub may_have_ended: bool,
    deframer: Deframer,
    expects_large: bool,
}

/// What one read did.
pub(super) struct ReadOutcome {
    pub bytes: usize,
    pub may_have_more: bool,
}

impl<T: Stream> ReceivingConnection<T> {
    pub fn new(stream: T, config: &NetConfig, now: Instant, log_in_by: Instant) -> Self {
        Self {
            stream,
            identity: None,
            login: ServerLogin::new(config.secret.is_some()),
            arrivals: Arrivals::default(),
            spools: Vec::new(),
            last_progress: now,
            log_in_by,
            is_doomed: false,
            has_tried_login: false,
            is_scheduled: false,
            is_paused: false,
            may_have_ended: false,
            deframer: Deframer::new(config.limits.partial_messages_per_connection),
            expects_large: false,
        }
    }

    /// Whether the peer has begun something that it has yet to finish.
    pub fn is_mid_message(&self) -> bool {
        self.identity.is_none() || !self.deframer.is_idle()
    }

    /// Reads once. What arrived before an error is in `intake` all the same.
    pub fn read(
        &mut self,
        scratch: &mut [u8],
        config: &NetConfig,
        intake: &mut Intake<'_>,
    ) -> io::Result<ReadOutcome> {
        let allowance = self.login.allowance()?;
        let chunk =
            self.deframer.current_chunk().filter(|_| self.expects_large && self.login.is_done());
        let (id, left) = chunk.unwrap_or_default();
        let direct = if chunk.is_some() { self.arrivals.spare(id, left) } else { &mut [] };
        let direct_len = direct.len();
        let scratch_len = if direct_len > 0 && direct_len < left {
            0
        } else if self.expects_large && direct_len == left {
            LOOKAHEAD
        } else {
            scratch.len()
        };
        let scratch = &mut scratch[..scratch_len.min(allowance)];

        let bytes = match self
            .stream
            .read_vectored(&mut [IoSliceMut::new(direct), IoSliceMut::new(scratch)])
        {
            Ok(0) => return Err(closed_by_peer()),
            Ok(bytes) => bytes,
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                ) =>
            {
                return Ok(ReadOutcome {
                    bytes: 0,
                    may_have_more: error.kind() == io::ErrorKind::Interrupted,
                });
            }
            Err(error) => return Err(error),
        };
        self.last_progress = intake.now;
        self.login.count(bytes);
        let read_directly = bytes.min(direct_len);
        if let Some(from) = self.identity.filter(|_| read_directly > 0) {
            self.deframer.skip(read_directly);
            self.arrivals.advance(id, read_directly, from, intake);
        }
        let mut input = &scratch[..bytes - read_directly];
        while let Some(piece) = self.deframer.next_piece(&mut input).map_err(malformed)? {
            self.take_piece(piece, config, intake)?;
        }
        // With epoll and kqueue, bytes that come after a short read raise a new event.
        Ok(ReadOutcome {
            bytes,
            may_have_more: bytes == direct_len + scratch.len() || self.may_have_ended,
        })
    }

    fn take_piece(
        &mut self,
        piece: Piece<'_>,
        config: &NetConfig,
        intake: &mut Intake<'_>,
    ) -> io::Result<()> {
        let from = self.identify(piece.header, config, intake)?;
        let envelope = piece.header.envelope;
        let replaces_an_ack = piece.offset == 0
            && envelope.is_ack()
            && self.arrivals.len() > 0
            && (envelope.error
                || intake.pending.get(&envelope.ack_id).is_some_and(|asked| asked.ack_has_begun));
        if replaces_an_ack && let Some(abandoned) = self.deframer.abandon_replaced_by(envelope) {
            self.arrivals.abandon(abandoned);
        }
        self.expects_large = piece.data.len()
            + self.deframer.current_chunk().map_or(0, |(_, left)| left)
            >= LARGE_CHUNK;
        self.arrivals.push(piece, from, intake);
        Ok(())
    }

    fn identify(
        &mut self,
        header: ChunkHeader,
        config: &NetConfig,
        intake: &mut Intake<'_>,
    ) -> io::Result<Identity> {
        let identity = *self.identity.get_or_insert_with(|| {
            intake.arrived.push(Arrived::FirstHeader(header));
            Identity::new(
                self.stream.link().from,
                header.sender,
                &config.trusted_networks,
                config.secret.is_some(),
            )
        });
        if identity.claimed != header.sender {
            return Err(malformed(format!(
                "its headers named {}, and now name {}",
                identity.claimed, header.sender
            )));
        }
        Ok(identity)
    }
}

/// The kind of error that is the peer's fault, and so is logged as a warning.
pub(super) fn malformed(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}
