//! What two connected queue pairs say to each other. No I/O: the device is a [`Wire`].
//!
//! Each SEND is a *packet* of frames. A large buffer's frames are only *offered*: their headers
//! travel in a packet, and the receiver READs their payloads. Each data packet takes one *credit*,
//! which the receiver returns when it has consumed the packet. A *receipt* is a packet that only
//! returns credits. `docs/rdma.md` has the layout.

mod body_buffers;
mod inbound;
mod outbound;
mod packet;
mod ring;
mod session;
#[cfg(test)]
mod tests;

pub use packet::RemoteAddress;
pub use ring::Ring;
pub use session::RdmaSession;

use super::RdmaError;
use crate::{Buf, BufMut};

/// The number of credits: how many data packets a side may have sent and not yet seen consumed.
const WINDOW: usize = 16;
/// How many receives are posted: a window for data packets, and a window for receipts. Every
/// receipt covers at least one data packet, so no more than a window of receipts can be waiting. A
/// receipt therefore needs no credit, and can always be sent.
pub const MAX_RECEIVES: usize = 2 * WINDOW;
/// How many slots there are for sending receipts. This is twice what the peer can leave waiting,
/// since a SEND's completion may lag behind the peer's answer.
const RECEIPT_SLOTS: usize = 2 * WINDOW;
/// The most SENDs that are posted at once.
pub const MAX_SENDS: usize = WINDOW + RECEIPT_SLOTS;
/// The most READs that are posted at once.
pub const MAX_READS: usize = 8;
/// Buffers of at least this length are registered and transferred by READ. Smaller buffers are
/// copied.
const MIN_REGISTERED_LEN: usize = 16 << 10;

/// What the protocol needs of a connected queue pair, so that tests can simulate one. Posting a
/// request takes a buffer, and the request's [`Completion`] hands the buffer back.
///
/// A request that fails never completes. The wire's owner sees the failure, and ends the session.
pub trait Wire {
    /// Sends the first `len` bytes of a slot of the ring.
    fn send(&mut self, slot: BufMut, len: usize);

    /// Lets a slot of the ring take one of the peer's packets.
    fn receive(&mut self, slot: BufMut);

    /// Fills `target` from the peer's memory.
    fn read(&mut self, target: BufMut, from: RemoteAddress);

    /// Lets the peer read a buffer.
    fn expose(&mut self, buffer: &Buf) -> Result<RemoteAddress, RdmaError>;

    /// A buffer to read into, for bytes whose destinations are too small to register.
    fn bounce_buffer(&mut self, len: usize) -> Result<BufMut, RdmaError>;
}

/// A work request that succeeded, with its buffer. Requests of one kind complete in the order in
/// which they were posted.
pub enum Completion {
    Sent(BufMut),
    Received { slot: BufMut, len: usize },
    Read(BufMut),
}
