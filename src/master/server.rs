//! Serving a master to other processes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::BlockManagerMaster;
use super::advertised::Advertised;
use super::protocol::{BLOCKS_PER_CALL, Call, Introduction, LARGEST_CALL};
use crate::net::{
    ConnectionManager, ConnectionManagerId, Handler, MessageSender, NetConfig, NetError, Refusal,
    Request, Responder,
};
use crate::wire::control::{self, ControlError};
use crate::wire::decode_records;

/// A master that has just started, or has been stopped for a while, may have forgotten nodes that are
/// alive. For two heartbeats it keeps back any answer that their reports could change.
const WARM_UP: Duration = Duration::from_secs(2);
/// No call for this long means that there are no nodes, or that the master was not running.
const SILENCE: Duration = Duration::from_secs(5);
/// Under a node's default timeout for the master.
const LONGEST_HOLD: Duration = Duration::from_secs(4);

/// Answers [`RemoteMaster`](super::RemoteMaster)s until it is dropped.
///
/// ```
/// use std::sync::Arc;
/// use blockwire::master::{BlockManagerMaster, MasterServer};
/// use blockwire::{BlockManager, Config, LocalMaster, Master};
///
/// let master = Arc::new(LocalMaster::default());
/// let server = MasterServer::start(master.clone(), Default::default())?;
///
/// let mut config = Config::default();
/// config.master = Some(Master::Remote(server.id()));
/// let node = BlockManager::start(config)?;
/// assert_eq!(master.nodes()?, [node.id()]);
/// # Ok::<(), blockwire::Error>(())
/// ```
#[derive(Debug)]
pub struct MasterServer {
    connections: ConnectionManager,
}

impl MasterServer {
    /// Listens as `config` says, and passes calls on to `master`.
    pub fn start(
        master: Arc<dyn BlockManagerMaster>,
        mut config: NetConfig,
    ) -> Result<Self, NetError> {
        config.limits.message_size = config.limits.message_size.min(LARGEST_CALL);
        let connections = ConnectionManager::start(config)?;
        let warmth = Arc::new(Mutex::new(Warmth {
            last_call: Instant::now(),
            warm_at: Instant::now() + WARM_UP,
        }));
        connections.set_handler(Service {
            master,
            sender: connections.sender(),
            warmth,
            advertised: Arc::default(),
        });
        Ok(Self { connections })
    }

    /// The address that nodes are given.
    pub fn id(&self) -> ConnectionManagerId {
        self.connections.id()
    }

    /// Its transport, which has its counters.
    pub fn connection_manager(&self) -> &ConnectionManager {
        &self.connections
    }
}

#[derive(Clone)]
struct Service {
    master: Arc<dyn BlockManagerMaster>,
    sender: MessageSender,
    warmth: Arc<Mutex<Warmth>>,
    advertised: Arc<Advertised>,
}

struct Warmth {
    last_call: Instant,
    warm_at: Instant,
}

impl Handler for Service {
    fn handle(&self, request: Request, responder: Responder) {
        let mut warmth = self.warmth.lock();
        let now = Instant::now();
        if now - std::mem::replace(&mut warmth.last_call, now) > SILENCE {
            warmth.warm_at = now + WARM_UP;
        }
        drop(warmth);
        self.clone().answer_by(now + LONGEST_HOLD, request, responder);
    }
}

impl Service {
    fn answer_by(self, deadline: Instant, request: Request, responder: Responder) {
        let is_warm = Instant::now() >= self.warmth.lock().warm_at.min(deadline);
        match self.answer(&request, is_warm).transpose() {
            Some(answer) => responder.answer(answer.map(Into::into)),
            None => self.sender.clone().after(WARM_UP / 20, move || {
                let handlers = self.sender.threads().handlers.clone();
                handlers.run(move || self.answer_by(deadline, request, responder));
            }),
        }
    }

    /// `None` if it is too early to say.
    fn answer(&self, request: &Request, is_warm: bool) -> Result<Option<Bytes>, Refusal> {
        let (master, introduction) = (&self.master, introduction_in(request)?);
        let node = introduction
            .as_ref()
            .map_or(Some(request.sender), |node| self.advertised.address_of(node));
        Ok(Some(match control::decode(request.body.clone()) {
            Err(_) if request.body.is_empty() => Bytes::new(),
            Err(ControlError::Absent) => {
                return Err("this is a master, which holds no blocks".into());
            }
            Err(_) => {
                return Err("this is a master, not a node, and does not know that request".into());
            }
            Ok(Call::Register) => {
                let verify = |node| self.advertised.verify(node, &self.sender, &master.nodes()?);
                control::encode(&master.register(introduction.map_or(Ok(request.sender), verify)?)?)
            }
            Ok(Call::Unregister) => {
                control::encode(&node.map_or(Ok(()), |node| master.unregister(node))?)
            }
            Ok(Call::Report(blocks)) => {
                // A full report has more behind it.
                if !is_warm && blocks.len() == BLOCKS_PER_CALL {
                    let mut warmth = self.warmth.lock();
                    warmth.warm_at = warmth.warm_at.max(Instant::now() + WARM_UP / 10);
                }
                let blocks = at_most_one_call(&blocks)?;
                control::encode(&node.map_or(Ok(None), |node| master.report(node, blocks))?)
            }
            Ok(Call::Locations(blocks)) => match master.locations(at_most_one_call(&blocks)?)? {
                locations if !is_warm && locations.iter().any(Vec::is_empty) => return Ok(None),
                locations => control::encode(&locations),
            },
            Ok(Call::Holders(_)) if !is_warm => return Ok(None),
            Ok(Call::Holders(blocks)) => control::encode(&master.holders(&blocks)?),
            Ok(Call::Nodes) => control::encode(&master.nodes()?),
        }))
    }
}

fn introduction_in(request: &Request) -> Result<Option<Introduction>, Refusal> {
    let second = decode_records(request.body.clone())
        .flatten()
        .nth(1)
        .filter(|record| record.kind == control::KIND);
    Ok(second.map(|record| serde_json::from_slice(&record.data)).transpose()?)
}

fn at_most_one_call<T>(blocks: &[T]) -> Result<&[T], Refusal> {
    if blocks.len() > BLOCKS_PER_CALL {
        return Err(format!("a call may name {BLOCKS_PER_CALL} blocks").into());
    }
    Ok(blocks)
}
