//! What links and servers report to their users.

use crate::{BufMut, Disconnect};

/// What happened on a [`Link`](crate::Link), or on one connection of a [`Server`](crate::Server).
/// Variants that later releases add will be safe to ignore.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// The handshake is done, and messages may be sent. Nothing sent earlier is sent again.
    Connected {
        /// The peer's [`Options::incarnation`](crate::Options::incarnation). It differs from that
        /// of the last connection if the peer has restarted.
        incarnation: u64,
    },
    /// A message begins. Nothing more arrives on this connection until `land` says where its body
    /// goes, so a receiver that is not ready simply leaves it waiting.
    Head {
        /// The checked head.
        head: Vec<u8>,
        /// The body's length in bytes, as the sender claims it. Check it before allocating.
        body_len: u64,
    },
    /// The message is complete: the buffers given to `land`, filled and checked.
    Body(Vec<BufMut>),
    /// The connection has ended. Messages sent on it may or may not have arrived.
    Lost {
        /// Why the connection ended.
        cause: Disconnect,
        /// The buffers given to `land`, if their body never finished.
        unfilled: Vec<BufMut>,
    },
}

/// Identifies one of a server's connections. A server never reuses an id, and the number has no
/// other meaning. Tests of code that handles events may make their own ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub usize);
