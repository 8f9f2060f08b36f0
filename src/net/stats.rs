//! A connection manager's counters.

use serde::{Deserialize, Serialize};

/// What a [`ConnectionManager`](super::ConnectionManager) has done, and what it holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct NetStats {
    /// Messages queued for peers, acks included.
    pub messages_sent: u64,
    /// Whole messages from peers, acks included.
    pub messages_received: u64,
    /// Bytes written to sockets.
    pub bytes_sent: u64,
    /// Bytes read from sockets.
    pub bytes_received: u64,
    /// Connections that we dialled.
    pub connections_dialled: u64,
    /// Connections that we accepted.
    pub connections_accepted: u64,
    /// Requests whose ack did not come in time.
    pub timeouts: u64,
    /// Acks that were late, repeated, or from a peer that was not asked.
    pub stray_acks: u64,
    /// Requests that we answered with an error.
    pub requests_failed: u64,
    /// Those of them that we turned away as busy.
    pub requests_busy: u64,
    /// Connections closed for a malformed header, a failed login or a broken limit.
    pub connections_rejected: u64,
    /// Now: open sending connections.
    pub sending_connections: usize,
    /// Now: open receiving connections.
    pub receiving_connections: usize,
    /// Now: peers that we have a connection or unfinished business with.
    pub peers: usize,
    /// Now: our requests that wait for an ack.
    pub pending_requests: usize,
    /// Now: messages that have begun to arrive.
    pub partial_messages: usize,
    /// Now: bytes of requests that are arriving or unanswered.
    pub transit_bytes: usize,
    /// Now: bytes of acks that wait to be written.
    pub queued_reply_bytes: usize,
    /// Now: bytes of free buffers kept for reuse.
    pub pooled_bytes: usize,
}
