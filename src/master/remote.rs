//! The master, in another process.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use log::warn;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::protocol::{BLOCKS_PER_CALL, Call, INCOMPLETE, Introduction, second_message};
use super::questions::once_complete;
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
    waits_for_nodes: bool,
}

impl RemoteMaster {
    /// The master at `peer`. Nothing is dialled until the first call.
    pub fn new(sender: MessageSender, peer: ConnectionManagerId) -> Self {
        Self::named(sender, peer.into())
    }

    /// The master at `address`, which is looked up for the first call, and again after each failure.
    pub fn named(sender: MessageSender, address: Address) -> Self {
        Self { sender, address, peer: Arc::default(), waits_for_nodes: true }
    }

    /// The same, which fails with [`MasterError::Incomplete`] at once, rather than after half a minute.
    pub(crate) fn without_waiting(self) -> Self {
        Self { waits_for_nodes: false, ..self }
    }

    /// Returns the answer, and where the master was found.
    fn call<T: DeserializeOwned>(
        &self,
        call: Call<'_>,
        advertised: &[ConnectionManagerId],
    ) -> Result<(T, ConnectionManagerId), MasterError> {
        let id = self.sender.config().advertise.as_ref().map(|_| self.sender.node_id().to_owned());
        let records = [
            control::encode(&call),
            control::encode(&Introduction { id, addresses: advertised.to_vec() }),
        ];
        let ask = || {
            let mut body = Body::from(records[0].clone());
            body.append(records[1].clone());
            let (peer, ack) = self.send(body).map_err(MasterError::Net)?;
            if second_message::<String>(&ack).as_deref() == Some(INCOMPLETE) {
                return Err(MasterError::Incomplete {
                    known: located_from(control::decode(ack).unwrap_or_default(), peer),
                });
            }
            Ok((
                control::decode(ack).map_err(|cause| MasterError::NotAMaster { peer, cause })?,
                peer,
            ))
        };
        // A removal is not sent again as it is, since it is valid only for a moment.
        if self.waits_for_nodes && !matches!(call, Call::Report(_)) {
            once_complete(ask)
        } else {
            ask()
        }
    }

    fn call_for_nodes(&self, call: Call<'_>) -> Result<Vec<ConnectionManagerId>, MasterError> {
        let (nodes, peer) = self.call::<Vec<_>>(call, &[])?;
        Ok(nodes.into_iter().map(|node| seen_from_afar(node, peer)).collect())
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

/// A node that the master lists on loopback is on the master's host, and is reached where that is.
pub(crate) fn seen_from_afar(
    node: ConnectionManagerId,
    master: ConnectionManagerId,
) -> ConnectionManagerId {
    let mut there = master.addr();
    there.set_port(node.addr().port());
    if node.addr().ip().is_loopback() && !there.ip().is_loopback() { there.into() } else { node }
}

fn located_from(
    mut locations: Vec<Vec<Location>>,
    master: ConnectionManagerId,
) -> Vec<Vec<Location>> {
    for location in locations.iter_mut().flatten() {
        location.node = seen_from_afar(location.node, master);
    }
    locations
}

impl BlockManagerMaster for RemoteMaster {
    fn register(&self, _node: ConnectionManagerId) -> Result<ConnectionManagerId, MasterError> {
        let advertised = self.sender.config().advertise.as_ref().map(Address::resolve);
        let advertised = advertised.transpose().map_err(MasterError::Net)?.unwrap_or_default();
        let (listed, peer) = self.call(Call::Register, &advertised)?;
        if !advertised.is_empty() && !advertised.contains(&listed) {
            warn!(
                "the master is too old to take an advertised address, and lists this node as {listed}"
            );
        }
        Ok(seen_from_afar(listed, peer))
    }

    fn unregister(&self, _node: ConnectionManagerId) -> Result<(), MasterError> {
        let _: () = self.call(Call::Unregister, &[])?.0;
        Ok(())
    }

    fn report(
        &self,
        _node: ConnectionManagerId,
        blocks: &[BlockReport],
    ) -> Result<Option<Vec<Order>>, MasterError> {
        let heartbeat = blocks.is_empty().then_some(blocks);
        let mut orders = Vec::new();
        for batch in blocks.chunks(BLOCKS_PER_CALL).chain(heartbeat) {
            let (Some(mut more), peer) =
                self.call::<Option<Vec<Order>>>(Call::Report(batch.into()), &[])?
            else {
                return Ok(None);
            };
            if let Some(Order::Notice(notice)) = more.last_mut() {
                notice.translate(|node| seen_from_afar(node, peer));
            }
            orders.extend(more);
        }
        Ok(Some(orders))
    }

    fn locations(&self, blocks: &[BlockId]) -> Result<Vec<Vec<Location>>, MasterError> {
        let (mut known, mut is_complete) = (Vec::with_capacity(blocks.len()), true);
        for batch in blocks.chunks(BLOCKS_PER_CALL) {
            match self.call::<Vec<_>>(Call::Locations(batch.into()), &[]) {
                Ok((answer, peer)) if answer.len() == batch.len() => {
                    known.extend(located_from(answer, peer));
                }
                Ok((answer, peer)) => {
                    let cause = ControlError::Json(format!(
                        "{} answers for {} blocks",
                        answer.len(),
                        batch.len()
                    ));
                    return Err(MasterError::NotAMaster { peer, cause });
                }
                Err(MasterError::Incomplete { known: mut so_far }) if !self.waits_for_nodes => {
                    so_far.resize(batch.len(), Vec::new());
                    known.extend(so_far);
                    is_complete = false;
                }
                Err(cause) => return Err(cause),
            }
        }
        if is_complete { Ok(known) } else { Err(MasterError::Incomplete { known }) }
    }

    fn holders(&self, blocks: &BlockSelector) -> Result<Vec<ConnectionManagerId>, MasterError> {
        self.call_for_nodes(Call::Holders(std::borrow::Cow::Borrowed(blocks)))
    }

    fn nodes(&self) -> Result<Vec<ConnectionManagerId>, MasterError> {
        self.call_for_nodes(Call::Nodes)
    }
}
