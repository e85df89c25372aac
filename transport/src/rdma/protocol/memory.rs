//! The memory that one connection's packets pass through.

use super::packet::{PREFIX_LEN, SLOT_LEN};
use super::{MAX_RECEIVES, MAX_SENDS, RING_LEN};
use crate::{BufMut, Error, Pool};

/// The length of [`PacketMemory::staging`]: a copy of the ring's layout, and then a slot for each
/// receipt that the device may still be sending.
pub const STAGING_LEN: usize = RING_LEN + MAX_SENDS * PREFIX_LEN;

/// One connection's packet memory. It lies in two blocks, since the peer may write only the ring.
pub struct PacketMemory {
    /// The buffers that receive the peer's SENDs. They share a block with `staging`.
    pub slots: Vec<BufMut>,
    /// Where this side builds its packets.
    pub staging: BufMut,
    /// Where the peer writes the contents of long packets. It has one spare byte past `RING_LEN`.
    pub ring: BufMut,
}

impl PacketMemory {
    /// Allocates the blocks. They are not recycled, but freed with their last buffer.
    pub fn new() -> Result<Self, Error> {
        let mut staging = Pool::new().take(MAX_RECEIVES * SLOT_LEN + STAGING_LEN)?;
        let slots = (0..MAX_RECEIVES).map(|_| staging.split_to(SLOT_LEN)).collect();
        Ok(Self { slots, staging, ring: Pool::new().take(RING_LEN + 1)? })
    }
}
