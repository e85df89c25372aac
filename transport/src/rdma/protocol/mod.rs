//! What two connected queue pairs say to each other. No I/O: the device is a [`Wire`].
//!
//! Each SEND is a packet of frames. A large buffer's frames are only offered: their headers travel
//! in a packet, and the receiver READs their payloads. `docs/rdma.md` has the layout.

mod inbound;
mod landing;
mod outbound;
mod packet;
mod ring;
mod session;
#[cfg(test)]
mod tests;

pub use packet::Remote;
pub use ring::Ring;
pub use session::Session;

use super::Failure;
use crate::{Buf, BufMut};

/// The data packets that a side may have sent and not yet seen consumed.
const WINDOW: usize = 16;
/// Every receipt covers at least one packet of the window, so no more than a window of them can be
/// waiting. With a receive for each, a receipt needs no credit and can always be sent.
pub const RECEIVES: usize = 2 * WINDOW;
/// Twice what the peer can leave waiting, since a completion may lag behind the peer's answer.
const RECEIPT_SLOTS: usize = 2 * WINDOW;
/// The most SENDs that are posted at once.
pub const SENDS: usize = WINDOW + RECEIPT_SLOTS;
/// The most READs that are posted at once.
pub const READS: usize = 8;
/// Smaller buffers are copied, and never registered.
const LARGE: usize = 16 << 10;

/// A connected queue pair. Posting takes a buffer, and its [`Completion`] hands it back.
///
/// A request that fails never completes. The wire's owner learns of it, and ends the session.
pub trait Wire {
    /// Sends the first `len` bytes of a slot of the ring.
    fn send(&mut self, slot: BufMut, len: usize);

    /// Lets a slot of the ring take one of the peer's packets.
    fn receive(&mut self, slot: BufMut);

    /// Fills `target` from the peer's memory.
    fn read(&mut self, target: BufMut, from: Remote);

    /// Lets the peer read a buffer.
    fn expose(&mut self, buffer: &Buf) -> Result<Remote, Failure>;

    /// A buffer to read into, for bytes whose destinations are too small to register.
    fn bounce_buffer(&mut self, len: usize) -> Result<BufMut, Failure>;
}

/// A request that succeeded. Those of one kind complete in the order of their posting.
pub enum Completion {
    Sent(BufMut),
    Received { slot: BufMut, len: usize },
    Read(BufMut),
}
