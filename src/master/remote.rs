//! The master, in another process.

use serde::de::DeserializeOwned;

use super::protocol::{BLOCKS_PER_CALL, Call};
use super::{BlockManagerMaster, BlockReport, Location, MasterError, Order};
use crate::block::{BlockId, BlockSelector};
use crate::net::{ConnectionManagerId, MessageSender};
use crate::wire::control::{self, ControlError};

/// The client of a [`MasterServer`](super::MasterServer). It registers and reports as the node
/// that its sender belongs to.
///
/// ```
/// use blockwire::master::{BlockManagerMaster, MasterServer, RemoteMaster};
/// # let server = MasterServer::start(std::sync::Arc::new(blockwire::LocalMaster::default()), Default::default())?;
///
/// let connections = blockwire::ConnectionManager::start(Default::default())?;
/// assert_eq!(RemoteMaster::new(connections.sender(), server.id()).nodes()?, []);
/// # Ok::<(), blockwire::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RemoteMaster {
    sender: MessageSender,
    peer: ConnectionManagerId,
}

impl RemoteMaster {
    /// The master at `peer`. Nothing is dialled until the first call.
    pub fn new(sender: MessageSender, peer: ConnectionManagerId) -> Self {
        Self { sender, peer }
    }

    fn call<T: DeserializeOwned>(&self, call: Call<'_>) -> Result<T, MasterError> {
        let ack = self
            .sender
            .send_message_reliably(self.peer, control::encode(&call))
            .wait()
            .map_err(MasterError::Net)?;
        control::decode(ack).map_err(|cause| MasterError::NotAMaster { peer: self.peer, cause })
    }
}

impl BlockManagerMaster for RemoteMaster {
    fn register(&self, _node: ConnectionManagerId) -> Result<ConnectionManagerId, MasterError> {
        self.call(Call::Register)
    }

    fn unregister(&self, _node: ConnectionManagerId) -> Result<(), MasterError> {
        self.call(Call::Unregister)
    }

    fn report(
        &self,
        _node: ConnectionManagerId,
        blocks: &[BlockReport],
    ) -> Result<Option<Vec<Order>>, MasterError> {
        let heartbeat = blocks.is_empty().then_some(blocks);
        let mut orders = Vec::new();
        for batch in blocks.chunks(BLOCKS_PER_CALL).chain(heartbeat) {
            let Some(more) = self.call::<Option<Vec<Order>>>(Call::Report(batch.into()))? else {
                return Ok(None);
            };
            orders.extend(more);
        }
        Ok(Some(orders))
    }

    fn locations(&self, blocks: &[BlockId]) -> Result<Vec<Vec<Location>>, MasterError> {
        let mut locations = Vec::with_capacity(blocks.len());
        for batch in blocks.chunks(BLOCKS_PER_CALL) {
            let answer: Vec<_> = self.call(Call::Locations(batch.into()))?;
            if answer.len() != batch.len() {
                let cause = ControlError::Json(format!(
                    "{} answers for {} blocks",
                    answer.len(),
                    batch.len()
                ));
                return Err(MasterError::NotAMaster { peer: self.peer, cause });
            }
            locations.extend(answer);
        }
        Ok(locations)
    }

    fn holders(&self, blocks: &BlockSelector) -> Result<Vec<ConnectionManagerId>, MasterError> {
        self.call(Call::Holders(std::borrow::Cow::Borrowed(blocks)))
    }

    fn nodes(&self) -> Result<Vec<ConnectionManagerId>, MasterError> {
        self.call(Call::Nodes)
    }
}
