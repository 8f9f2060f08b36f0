//! Serving a master to other processes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::BlockManagerMaster;
use super::protocol::{BLOCKS_PER_CALL, Call, LARGEST_CALL};
use crate::net::{
    ConnectionManager, Handler, MessageSender, NetConfig, NetError, Refusal, Request, Responder,
};
use crate::wire::control::{self, ControlError};

/// A master that has just started may have restarted. For two heartbeats it keeps back any answer
/// that nodes which have yet to report again could change.
const WARM_UP: Duration = Duration::from_secs(2);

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
/// config.master = Some(Master::Remote(server.connection_manager().id()));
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
        connections.set_handler(Service {
            master,
            sender: connections.sender(),
            warm_at: Instant::now() + WARM_UP,
        });
        Ok(Self { connections })
    }

    /// Its transport, which has its address and counters.
    pub fn connection_manager(&self) -> &ConnectionManager {
        &self.connections
    }
}

#[derive(Clone)]
struct Service {
    master: Arc<dyn BlockManagerMaster>,
    sender: MessageSender,
    warm_at: Instant,
}

impl Handler for Service {
    fn handle(&self, request: Request, responder: Responder) {
        let wait = self.warm_at.saturating_duration_since(Instant::now());
        match self.answer(&request, wait.is_zero()).transpose() {
            Some(answer) => responder.answer(answer.map(Into::into)),
            None => {
                let service = self.clone();
                let retry = move || {
                    service.sender.clone().run_on_worker(move || service.handle(request, responder))
                };
                self.sender.after(wait.min(WARM_UP / 20), retry);
            }
        }
    }
}

impl Service {
    /// `None` if it is too early to say.
    fn answer(&self, request: &Request, is_warm: bool) -> Result<Option<Bytes>, Refusal> {
        let (master, node) = (&self.master, request.sender);
        Ok(Some(match control::decode(request.body.clone()) {
            Err(_) if request.body.is_empty() => Bytes::new(),
            Err(ControlError::Absent) => {
                return Err("this is a master, which holds no blocks".into());
            }
            Err(cause) => return Err(format!("this is a master: {cause}").into()),
            Ok(Call::Register) => control::encode(&master.register(node)?),
            Ok(Call::Unregister) => control::encode(&master.unregister(node)?),
            Ok(Call::Report(blocks)) => {
                control::encode(&master.report(node, at_most_one_call(&blocks)?)?)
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

fn at_most_one_call<T>(blocks: &[T]) -> Result<&[T], Refusal> {
    Some(blocks)
        .filter(|_| blocks.len() <= BLOCKS_PER_CALL)
        .ok_or_else(|| format!("a call may name {BLOCKS_PER_CALL} blocks").into())
}
