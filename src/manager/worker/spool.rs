//! A large put that goes into the store as it arrives.

use std::io::{self, Write};
use std::sync::Arc;

use super::answer::{Answer, refusal, refusal_text};
use crate::manager::node::{Node, Put};
use crate::net::{Responder, Spool};
use crate::store::{BlockWriter, StoreError};

pub(super) struct PutSpool {
    node: Arc<Node>,
    put: Put,
    /// Bytes of the record's head that have yet to pass.
    head_left: usize,
    writer: BlockWriter,
}

impl PutSpool {
    pub fn new(
        node: Arc<Node>,
        put: Put,
        head_len: usize,
        data_len: usize,
    ) -> Result<Self, StoreError> {
        Ok(Self { writer: node.writer_for_peer(&put, data_len)?, node, put, head_left: head_len })
    }
}

impl Write for PutSpool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let skipped = self.head_left.min(bytes.len());
        self.head_left -= skipped;
        self.writer
            .write(&bytes[skipped..])
            .inspect_err(|cause| self.node.activity.note_refusal(cause))
            .map_err(|error| io::Error::other(refusal_text(&error)))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Spool for PutSpool {
    fn finish(self: Box<Self>, responder: Responder) {
        let Self { node, put, writer, .. } = *self;
        let (id, level) = (put.id.clone(), put.level);
        match node.finish_streamed(put, writer) {
            Ok(report) => {
                let mut answer = Answer::default();
                answer.add(id, level, report);
                answer.send_once_complete(None, responder);
            }
            Err(cause) => responder.answer(Err(refusal(cause))),
        }
    }
}
