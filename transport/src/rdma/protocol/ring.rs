//! The memory that one connection's packets pass through: one block, cut into slots.

use super::packet::{PACKET_LEN, PREFIX_LEN};
use super::{MAX_RECEIVES, RECEIPT_SLOTS, WINDOW};
use crate::{BufMut, Error, Pool};

/// The slots of one connection's packet memory: for receiving, for sending data packets, and for
/// sending receipts. All lie in one block, which is registered once.
pub struct Ring {
    pub(super) receives: Vec<BufMut>,
    pub(super) packets: Vec<BufMut>,
    pub(super) receipts: Vec<BufMut>,
}

impl Ring {
    const LEN: usize = (MAX_RECEIVES + WINDOW) * PACKET_LEN + RECEIPT_SLOTS * PREFIX_LEN;

    /// Allocates the block. It is not recycled, but freed when its last slot is dropped.
    pub fn new() -> Result<Self, Error> {
        let mut block = Pool::new().take(Self::LEN)?;
        let mut cut = |count, len| (0..count).map(|_| block.split_to(len)).collect();
        Ok(Self {
            receives: cut(MAX_RECEIVES, PACKET_LEN),
            packets: cut(WINDOW, PACKET_LEN),
            receipts: cut(RECEIPT_SLOTS, PREFIX_LEN),
        })
    }

    /// A slot, through which to register the block.
    pub fn any_slot(&self) -> &BufMut {
        &self.receives[0]
    }
}
