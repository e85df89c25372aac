//! What two connected queue pairs say to each other. No I/O: the device is a [`Wire`].
//!
//! Frames travel in *packets*. A short packet is one SEND. A long one is a WRITE into a ring that
//! the receiver has advertised, and a SEND that says where. A large buffer's frames are only
//! *offered*: their headers travel in a packet, and the receiver READs their payloads.
//!
//! Each data packet takes one *credit*, which the receiver returns when it has consumed the packet.
//! A *receipt* is a packet that only returns credits. `docs/rdma.md` has the layout.

mod body_buffers;
mod inbound;
mod memory;
mod outbound;
mod packet;
mod session;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use memory::PacketMemory;
pub use packet::RemoteAddress;
pub use session::RdmaSession;

use super::RdmaError;
use crate::{Buf, BufMut};

/// The number of credits: how many data packets a side may have sent and not yet seen consumed.
const WINDOW: usize = 32;
/// How many receives are posted: a window for data packets, and a window for receipts. Every
/// receipt covers at least one data packet, so no more than a window of receipts can be waiting. A
/// receipt therefore needs no credit.
pub const MAX_RECEIVES: usize = 2 * WINDOW;
/// The most SENDs and WRITEs that are posted at once: two for each data packet, and some receipts.
pub const MAX_SENDS: usize = 3 * WINDOW;
/// The most READs that are posted at once.
pub const MAX_READS: usize = 16;
/// How many bytes of data packets may be on their way. It is just under 384 KiB, so that the blocks
/// of [`PacketMemory`] fill their size classes.
pub const RING_LEN: usize = 380 << 10;
/// Buffers of at least this length are offered. For a shorter one, a copy on each side takes less
/// time than the round trip of a READ.
const MIN_OFFERED_LEN: usize = 64 << 10;
/// A READ goes straight into a buffer of at least this length. Shorter ones are not registered.
const MIN_REGISTERED_LEN: usize = 16 << 10;

/// What the protocol needs of a connected queue pair, so that tests can simulate one. Posting a
/// receive or a READ takes a buffer, and the request's [`Completion`] hands the buffer back.
///
/// A request that fails never completes. The wire's owner sees the failure, and ends the session.
pub trait Wire {
    /// See [`PacketMemory::staging`].
    fn staging(&mut self) -> &mut [u8];

    /// See [`PacketMemory::ring`].
    fn ring(&mut self) -> &mut [u8];

    /// Whether there is room for one more `send`. If not, a completion will make room.
    fn can_send(&self) -> bool;

    /// Sends the bytes `packet` of the staging area. Before that, it writes the bytes `written`, if
    /// any, to the same place in the peer's ring. The bytes must stay until the peer has them.
    fn send(&mut self, written: Option<Range<usize>>, packet: Range<usize>);

    /// Lets a slot take one of the peer's SENDs.
    fn receive(&mut self, slot: BufMut);

    /// Fills `target` from the peer's memory.
    fn read(&mut self, target: BufMut, from: RemoteAddress);

    /// Lets the peer read a buffer.
    fn expose(&mut self, buffer: &Buf) -> Result<RemoteAddress, RdmaError>;

    /// A buffer to read into, for bytes whose destinations are too small to register.
    fn bounce_buffer(&mut self, len: usize) -> Result<BufMut, RdmaError>;
}

/// A receive or a READ that succeeded, with its buffer. Requests of one kind complete in the order
/// in which they were posted.
pub enum Completion {
    Received { slot: BufMut, len: usize },
    Read(BufMut),
}
