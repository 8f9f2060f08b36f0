//! Passing the pieces of large requests to their spools, in order, on the I/O threads.

use std::sync::Arc;

use bytes::Bytes;

use super::{Endpoint, Key, Sockets};
use crate::net::command::Command;
use crate::net::handler::{Ticket, guarded};
use crate::net::{ConnectionManagerId, Refusal, Responder, Spool};

pub(super) struct Spooling {
    connection: Key,
    peer: ConnectionManagerId,
    request_id: i32,
    /// Away while an I/O thread writes to it.
    spool: Option<Box<dyn Spool>>,
    pieces: Vec<Bytes>,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Arriving,
    Whole(Ticket),
    Cancelled,
}

impl<S: Sockets> Endpoint<S> {
    pub(super) fn open_spool(
        &mut self,
        key: Key,
        peer: ConnectionManagerId,
        request_id: i32,
        spool: Box<dyn Spool>,
    ) {
        let Some(connection) = self.receiving.get_mut(key) else { return };
        let (spool, pieces, stage) = (Some(spool), Vec::new(), Stage::Arriving);
        let slot = self.spools.insert(Spooling {
            connection: key,
            peer,
            request_id,
            spool,
            pieces,
            stage,
        });
        connection.spools.push((request_id, slot));
    }

    pub(super) fn spool_piece(&mut self, key: Key, request_id: i32, data: Bytes, is_last: bool) {
        let Some(spools) = self.receiving.get_mut(key).map(|connection| &mut connection.spools)
        else {
            return;
        };
        let Some(position) = spools.iter().position(|&(id, _)| id == request_id) else { return };
        let (_, slot) = if is_last { spools.swap_remove(position) } else { spools[position] };
        let peer = self.spools[slot].peer;
        self.peers.entry(peer).or_default().spool_bytes += data.len();
        self.usage.held_bytes += data.len();
        self.spools[slot].pieces.push(data);
        if is_last {
            self.spools[slot].stage = Stage::Whole(self.issue_ticket(peer, request_id, 0));
        }
        self.advance_spool(slot);
    }

    pub(super) fn cancel_spool(&mut self, key: Key, request_id: i32) {
        let Some(spools) = self.receiving.get_mut(key).map(|connection| &mut connection.spools)
        else {
            return;
        };
        if let Some(position) = spools.iter().position(|&(id, _)| id == request_id) {
            let (_, slot) = spools.swap_remove(position);
            self.cancel_spool_slot(slot);
        }
    }

    pub(super) fn cancel_spool_slot(&mut self, slot: usize) {
        self.spools[slot].stage = Stage::Cancelled;
        self.advance_spool(slot);
    }

    pub(super) fn handle_spooled(
        &mut self,
        slot: usize,
        bytes: usize,
        spool: Result<Box<dyn Spool>, Refusal>,
    ) {
        let Spooling { connection, peer, request_id, stage, .. } = self.spools[slot];
        self.release_pieces(peer, bytes);
        match spool {
            Ok(spool) => {
                self.spools[slot].spool = Some(spool);
                self.advance_spool(slot);
            }
            Err(refusal) => {
                match stage {
                    Stage::Arriving => self.refuse_arriving(connection, request_id, refusal),
                    Stage::Whole(ticket) => self.handle_answer(ticket, Err(refusal)),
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
        let Some(mut spool) = spooling.spool.take() else { return };
        let shared = Arc::clone(&self.shared);
        match spooling.stage {
            // Dropping it deletes a file, which is no work for the loop.
            Stage::Cancelled => {
                self.remove_spool(slot);
                self.threads.io.run(move || drop(spool));
            }
            _ if !spooling.pieces.is_empty() => {
                let pieces = std::mem::take(&mut spooling.pieces);
                self.threads.io.run(move || {
                    let bytes = pieces.iter().map(Bytes::len).sum();
                    let written = guarded(|| {
                        Ok(pieces.into_iter().try_for_each(|piece| spool.write_all(&piece))?)
                    });
                    shared.command(Command::Spooled {
                        slot,
                        bytes,
                        spool: written.map(|()| spool),
                    });
                });
            }
            Stage::Whole(ticket) => {
                self.remove_spool(slot);
                self.threads.io.run(move || spool.finish(Responder::new(shared, ticket)));
            }
            Stage::Arriving => spooling.spool = Some(spool),
        }
    }

    fn remove_spool(&mut self, slot: usize) {
        let Spooling { peer, pieces, .. } = self.spools.remove(slot);
        self.release_pieces(peer, pieces.iter().map(Bytes::len).sum());
    }

    fn release_pieces(&mut self, peer: ConnectionManagerId, bytes: usize) {
        self.peers.entry(peer).and_modify(|peer| peer.spool_bytes -= bytes);
        self.usage.held_bytes -= bytes;
    }
}
