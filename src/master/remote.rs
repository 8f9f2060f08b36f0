//! The master, in another process.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use log::warn;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::protocol::{BLOCKS_PER_CALL, Call, Introduction};
use super::{BlockManagerMaster, BlockReport, Location, MasterError, Order};
use crate::block::{BlockId, BlockSelector};
use crate::net::{Address, Body, ConnectionManagerId, MessageSender, NetError};
use crate::wire::Dialect;
use crate::wire::control::{self, ControlError};

/// How long each of a name's addresses gets to accept a connection.
const TIME_FOR_ADDRESS: Duration = Duration::from_secs(2);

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
    address: Address,
    /// Where its address led, until a call there fails.
    peer: Arc<Mutex<Option<ConnectionManagerId>>>,
}

impl RemoteMaster {
    /// The master at `peer`. Nothing is dialled until the first call.
    pub fn new(sender: MessageSender, peer: ConnectionManagerId) -> Self {
        Self::named(sender, peer.into())
    }

    /// The master at `address`, which is looked up for the first call, and again after each failure.
    pub fn named(sender: MessageSender, address: Address) -> Self {
        Self { sender, address, peer: Arc::default() }
    }

    fn call<T: DeserializeOwned>(&self, call: Call<'_>) -> Result<T, MasterError> {
        self.call_checked(call, &[], |_| Ok(()))
    }

    fn call_checked<T: DeserializeOwned>(
        &self,
        call: Call<'_>,
        advertised: &[ConnectionManagerId],
        check: impl FnOnce(&T) -> Result<(), ControlError>,
    ) -> Result<T, MasterError> {
        let mut body = Body::from(control::encode(&call));
        if self.sender.config().advertise.is_some() {
            let id = self.sender.node_id().to_owned();
            body.append(control::encode(&Introduction { id, addresses: advertised.to_vec() }));
        }
        let (peer, ack) = self.send(body).map_err(MasterError::Net)?;
        let answer = control::decode(ack).and_then(|answer| check(&answer).map(|()| answer));
        answer.map_err(|cause| MasterError::NotAMaster { peer, cause })
    }

    fn send(&self, body: Body) -> Result<(ConnectionManagerId, Bytes), NetError> {
        let known = *self.peer.lock();
        let peer = known.map_or_else(|| self.address.reach(TIME_FOR_ADDRESS), Ok)?;
        if known.is_none() {
            self.sender.set_dialect(peer, Dialect::V1_1);
        }
        let ack = self.sender.send_message_reliably(peer, body).wait();
        *self.peer.lock() = ack.is_ok().then_some(peer);
        Ok((peer, ack?))
    }
}

impl BlockManagerMaster for RemoteMaster {
    fn register(&self, _node: ConnectionManagerId) -> Result<ConnectionManagerId, MasterError> {
        let advertised = self.sender.config().advertise.as_ref().map(Address::resolve);
        let advertised = advertised.transpose().map_err(MasterError::Net)?.unwrap_or_default();
        let listed = self.call_checked(Call::Register, &advertised, |_| Ok(()))?;
        if !advertised.is_empty() && !advertised.contains(&listed) {
            warn!(
                "the master is too old to take an advertised address, and lists this node as {listed}"
            );
        }
        Ok(listed)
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
            let has_all = |answer: &Vec<_>| match answer.len() {
                count if count == batch.len() => Ok(()),
                count => {
                    Err(ControlError::Json(format!("{count} answers for {} blocks", batch.len())))
                }
            };
            locations.extend(self.call_checked(Call::Locations(batch.into()), &[], has_all)?);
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
