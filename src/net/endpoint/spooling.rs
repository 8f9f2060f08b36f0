//! Passing the pieces of large messages to their sinks, in order, on the I/O threads.

use std::io;
use std::mem;
use std::sync::Arc;

use bytes::Bytes;

use super::{Endpoint, Key, Sockets};
use crate::net::command::{Command, Completion};
use crate::net::handler::{Ticket, guarded_io};
use crate::net::sink::Sink;
use crate::net::{ConnectionManagerId, NetError, Responder};
use crate::wire::Envelope;

pub(super) struct Spooling {
    connection: Key,
    peer: ConnectionManagerId,
    envelope: Envelope,
    /// Away while an I/O thread writes to it.
    sink: Option<Sink>,
    pieces: Vec<Bytes>,
    stage: Stage,
}

enum Stage {
    Arriving,
    WholeRequest(Ticket),
    /// Its request has left the table, since no deadline or lost connection can matter now.
    WholeAck(Completion),
    Cancelled,
}

impl<S: Sockets> Endpoint<S> {
    pub(super) fn open_spool(
        &mut self,
        key: Key,
        peer: ConnectionManagerId,
        envelope: Envelope,
        sink: Sink,
    ) {
        let Some(connection) = self.receiving.get_mut(key) else { return };
        let sink = Some(sink);
        let pieces = Vec::new();
        let stage = Stage::Arriving;
        let slot =
            self.spools.insert(Spooling { connection: key, peer, envelope, sink, pieces, stage });
        connection.spools.push((envelope.id, slot));
        match self.pending.get_mut(&envelope.ack_id) {
            Some(pending) => pending.spooled_ack = Some((key, envelope.id)),
            None if envelope.is_ack() => self.stop_arriving(key, envelope.id),
            None => {}
        }
    }

    pub(super) fn spool_piece(&mut self, key: Key, message_id: i32, data: Bytes, is_last: bool) {
        let Some(spools) = self.receiving.get_mut(key).map(|connection| &mut connection.spools)
        else {
            return;
        };
        let Some(position) = spools.iter().rposition(|&(id, _)| id == message_id) else { return };
        let (_, slot) = if is_last { spools.swap_remove(position) } else { spools[position] };
        let Spooling { peer, envelope, .. } = self.spools[slot];
        self.peers.entry(peer).or_default().spool_bytes += data.len();
        self.usage.held_bytes += data.len();
        self.spools[slot].pieces.push(data);
        if is_last {
            self.spools[slot].stage = if envelope.is_ack() {
                self.take_completion(envelope.ack_id).map_or(Stage::Cancelled, Stage::WholeAck)
            } else {
                Stage::WholeRequest(self.issue_ticket(peer, message_id, 0))
            };
        }
        self.advance_spool(slot);
    }

    pub(super) fn cancel_spool(&mut self, slot: usize) {
        self.spools[slot].stage = Stage::Cancelled;
        self.advance_spool(slot);
    }

    pub(super) fn handle_spooled(&mut self, slot: usize, bytes: usize, sink: io::Result<Sink>) {
        let Spooling { connection, peer, envelope, .. } = self.spools[slot];
        self.release_pieces(peer, bytes);
        match sink {
            Ok(sink) => {
                self.spools[slot].sink = Some(sink);
                self.advance_spool(slot);
            }
            Err(cause) => {
                match mem::replace(&mut self.spools[slot].stage, Stage::Cancelled) {
                    Stage::Arriving if envelope.is_ack() => {
                        self.settle(envelope.ack_id, Err(NetError::Sink(cause.into())));
                    }
                    Stage::Arriving => self.refuse_arriving(connection, envelope.id, cause.into()),
                    Stage::WholeRequest(ticket) => self.handle_answer(ticket, Err(cause.into())),
                    Stage::WholeAck(completion) => {
                        completion(Err(NetError::Sink(cause.into())), &self.sender);
                    }
                    Stage::Cancelled => {}
                }
                self.remove_spool(slot);
            }
        }
        self.serve(peer);
    }

    /// Starts the next step, unless one is running.
    fn advance_spool(&mut self, slot: usize) {
        let spooling = &mut self.spools[slot];
        let Some(mut sink) = spooling.sink.take() else { return };
        let shared = Arc::clone(&self.shared);
        if !spooling.pieces.is_empty() && !matches!(spooling.stage, Stage::Cancelled) {
            let pieces = mem::take(&mut spooling.pieces);
            return self.threads.io.run(move || {
                let bytes = pieces.iter().map(Bytes::len).sum();
                let written =
                    guarded_io(|| pieces.into_iter().try_for_each(|piece| sink.write_all(&piece)));
                shared.command(Command::Spooled { slot, bytes, sink: written.map(|()| sink) });
            });
        }
        if matches!(spooling.stage, Stage::Arriving) {
            return spooling.sink = Some(sink);
        }
        match (self.remove_spool(slot), sink) {
            (Stage::WholeRequest(ticket), Sink::Request(spool)) => {
                self.threads.io.run(move || spool.finish(Responder::new(shared, ticket)));
            }
            (Stage::WholeAck(completion), _) => completion(Ok(Bytes::new()), &self.sender),
            // Dropping it may delete a file, which is no work for the loop.
            (_, sink) => self.threads.io.run(move || drop(sink)),
        }
    }

    fn remove_spool(&mut self, slot: usize) -> Stage {
        let Spooling { peer, pieces, stage, .. } = self.spools.remove(slot);
        self.release_pieces(peer, pieces.iter().map(Bytes::len).sum());
        stage
    }

    fn release_pieces(&mut self, peer: ConnectionManagerId, bytes: usize) {
        self.peers.entry(peer).and_modify(|peer| peer.spool_bytes -= bytes);
        self.usage.held_bytes -= bytes;
    }
}
