//! A large put that goes to its file as it arrives.

use std::io::{self, Write};
use std::sync::Arc;

use super::answer::{Answer, StartedPut};
use crate::block::{BlockId, StorageLevel};
use crate::manager::node::Node;
use crate::net::{Responder, Spool};
use crate::store::{BlockWriter, StoreError};

pub(super) struct PutSpool {
    node: Arc<Node>,
    id: BlockId,
    level: StorageLevel,
    /// Bytes of the record's head that have yet to pass.
    head_left: usize,
    writer: BlockWriter,
}

impl PutSpool {
    pub fn new(
        node: Arc<Node>,
        id: BlockId,
        level: StorageLevel,
        head_len: usize,
    ) -> Result<Self, StoreError> {
        Ok(Self {
            writer: node.store.writer(id.clone(), level)?,
            node,
            id,
            level,
            head_left: head_len,
        })
    }
}

impl Write for PutSpool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let skipped = self.head_left.min(bytes.len());
        self.head_left -= skipped;
        self.writer.write(&bytes[skipped..]).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Spool for PutSpool {
    fn finish(self: Box<Self>, responder: Responder) {
        let Self { node, id, level, writer, .. } = *self;
        match node.finish_streamed(&id, level, writer) {
            Ok(report) => {
                Answer::new(None, vec![StartedPut { id, level, report }], responder, None)
                    .send_once_complete();
            }
            Err(cause) => responder.answer(Err(cause.into())),
        }
    }
}
