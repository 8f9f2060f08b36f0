//! Serving a master to other processes.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use log::warn;
use serde::Serialize;

use super::advertised::Advertised;
use super::facts::Fact;
use super::protocol::{
    BLOCKS_PER_CALL, Call, INCOMPLETE, Introduction, LARGEST_CALL, second_message,
};
use super::questions::{ASK_AGAIN_AFTER, tell};
use super::{BlockManagerMaster, MasterError};
use crate::net::{
    Body, ConnectionManager, ConnectionManagerId, Handler, MessageSender, NetConfig, NetError,
    Refusal, Request, Responder,
};
use crate::wire::control::{self, ControlError};

/// A master that knows no facts is taken to be incomplete for two heartbeats.
const WARM_UP_OF_OTHERS: Duration = Duration::from_secs(2);
/// A caller of the first release cannot ask again, so its call is held for nearly as long as it waits.
const LONGEST_HOLD: Duration = Duration::from_secs(4);
/// So that the master can tell its own pause from the silence of all its nodes.
const TICK: Duration = Duration::from_millis(500);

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
        // No earlier master can have had a port that the kernel picks.
        let may_be_restart = config.listen.port() != 0;
        let connections = ConnectionManager::start(config)?;
        let knows_facts = matches!(
            tell(&*master, if may_be_restart { Fact::Serving } else { Fact::Census }),
            Ok(Some(_))
        );
        if knows_facts {
            tick(Arc::downgrade(&master), connections.sender());
        }
        let warm_at = Instant::now()
            + if may_be_restart && !knows_facts { WARM_UP_OF_OTHERS } else { Duration::ZERO };
        connections.set_handler(Service {
            master,
            sender: connections.sender(),
            warm_at,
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

fn tick(master: Weak<dyn BlockManagerMaster>, sender: MessageSender) {
    sender.clone().after(TICK, move || {
        sender.threads().handlers.clone().run(move || {
            master.upgrade().map(|master| tell(&*master, Fact::Census));
            tick(master, sender);
        });
    });
}

#[derive(Clone)]
struct Service {
    master: Arc<dyn BlockManagerMaster>,
    sender: MessageSender,
    warm_at: Instant,
    advertised: Arc<Advertised>,
}

impl Handler for Service {
    fn handle(&self, request: Request, responder: Responder) {
        self.clone().answer_by(Instant::now() + LONGEST_HOLD, request, responder);
    }
}

impl Service {
    fn answer_by(self, deadline: Instant, request: Request, responder: Responder) {
        let introduction = second_message::<Introduction>(&request.body);
        match self.answer(&request, introduction.as_ref()) {
            Ok(Err(MasterError::Incomplete { known })) if introduction.is_some() => {
                let mut body = Body::from(control::encode(&known));
                body.append(control::encode(&INCOMPLETE));
                responder.reply(body);
            }
            Ok(Err(MasterError::Incomplete { .. })) if Instant::now() < deadline => {
                self.sender.clone().after(ASK_AGAIN_AFTER, move || {
                    let handlers = self.sender.threads().handlers.clone();
                    handlers.run(move || self.answer_by(deadline, request, responder));
                });
            }
            Ok(Err(cause @ MasterError::Incomplete { .. })) => {
                responder.answer(Err(Refusal::busy(cause)));
            }
            answer => responder.answer(answer.and_then(|answer| Ok(answer?))),
        }
    }

    /// The outer error is about the call, and the inner one is the master's.
    fn answer(
        &self,
        request: &Request,
        introduction: Option<&Introduction>,
    ) -> Result<Result<Body, MasterError>, Refusal> {
        fn encoded<T: Serialize>(answer: Result<T, MasterError>) -> Result<Body, MasterError> {
            answer.map(|answer| control::encode(&answer).into())
        }

        let (master, is_warm) = (&self.master, Instant::now() >= self.warm_at);
        let advertising =
            introduction.and_then(|caller| Some((caller.id.as_deref()?, &caller.addresses)));
        let node =
            advertising.map_or(Some(request.sender), |(id, _)| self.advertised.address_of(id));
        Ok(match control::decode(request.body.clone()) {
            Err(_) if request.body.is_empty() => Ok(Body::default()),
            Err(ControlError::Absent) => {
                return Err("this is a master, which holds no blocks".into());
            }
            Err(_) => {
                return Err("this is a master, not a node, and does not know that request".into());
            }
            Ok(Call::Register) => {
                let verify = |(id, addresses): (_, &Vec<_>)| {
                    self.advertised.verify(id, addresses, &self.sender, &master.nodes()?)
                };
                let node = advertising.map_or(Ok(request.sender), verify);
                encoded(master.register(node.inspect_err(|cause| {
                    warn!("refusing the node that calls from {}: {}", request.sender, cause.text());
                })?))
            }
            Ok(Call::Unregister) => encoded(node.map_or(Ok(()), |node| master.unregister(node))),
            Ok(Call::Report(blocks)) => {
                let blocks = at_most_one_call(&blocks)?;
                encoded(node.map_or(Ok(None), |node| master.report(node, blocks)))
            }
            Ok(Call::Locations(blocks)) => match master.locations(at_most_one_call(&blocks)?) {
                Ok(known) if !is_warm && known.iter().any(Vec::is_empty) => {
                    Err(MasterError::Incomplete { known })
                }
                locations => encoded(locations),
            },
            Ok(Call::Holders(_)) if !is_warm => Err(MasterError::Incomplete { known: Vec::new() }),
            Ok(Call::Holders(blocks)) => encoded(master.holders(&blocks)),
            Ok(Call::Nodes) => encoded(master.nodes()),
        })
    }
}

fn at_most_one_call<T>(blocks: &[T]) -> Result<&[T], Refusal> {
    if blocks.len() > BLOCKS_PER_CALL {
        return Err(format!("a call may name {BLOCKS_PER_CALL} blocks").into());
    }
    Ok(blocks)
}
