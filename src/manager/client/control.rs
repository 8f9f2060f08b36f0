//! Asking a blockwire node for its status, or to remove blocks.

use bytes::Bytes;
use serde::de::DeserializeOwned;

use super::retry::Exchange;
use crate::manager::Error;
use crate::manager::protocol::{NodeCall, UNKNOWN_CALL};
use crate::net::{AckUse, Body, ConnectionManagerId, NetError, Resolver};
use crate::wire::control;

pub(super) struct Control<T> {
    pub call: NodeCall,
    pub resolver: Resolver<T, Error>,
}

impl<T: DeserializeOwned + Send + 'static> Exchange for Control<T> {
    fn request(&mut self) -> Result<(Body, AckUse), NetError> {
        Ok((control::encode(&self.call).into(), AckUse::Incidental))
    }

    fn finish(self, peer: ConnectionManagerId, ack: Result<Bytes, NetError>) -> Option<Self> {
        let decode = |ack| control::decode(ack).map_err(|cause| Error::NotANode { peer, cause });
        let explain = |cause| match cause {
            NetError::Remote { text, .. } if text.starts_with(UNKNOWN_CALL) => {
                NetError::NoLink { peer }
            }
            other => other,
        };
        self.resolver.settle(ack.map_err(explain).map_err(Error::Net).and_then(decode));
        None
    }
}
