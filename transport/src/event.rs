//! What links and servers report to their users.

use crate::{BufMut, Disconnect};

/// What happened on a [`Link`](crate::Link), or on one connection of a [`Server`](crate::Server).
/// Kinds that come later will be safe to ignore.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// The handshake is done, and messages may be sent. Nothing sent earlier is sent again.
    Connected {
        /// Differs from the last one if the peer has restarted.
        incarnation: u64,
    },
    /// A message begins. Nothing more arrives on this connection until `land` says where its body
    /// goes, so a receiver that is not ready simply leaves it waiting.
    Head {
        /// The checked head.
        head: Vec<u8>,
        /// The sender's claim. Check it before allocating.
        body_len: u64,
    },
    /// The message is complete: the buffers given to `land`, filled and checked.
    Body(Vec<BufMut>),
    /// The connection has ended. Messages sent on it may or may not have arrived.
    Lost {
        /// Why.
        cause: Disconnect,
        /// The buffers given to `land`, if their body never finished.
        unfilled: Vec<BufMut>,
    },
}

/// Names one of a server's connections. A server never reuses one, and its number means nothing.
/// Make your own to test the code that handles events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub usize);
