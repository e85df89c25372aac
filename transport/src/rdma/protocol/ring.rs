//! The memory that one connection's packets pass through: one block, cut into slots.

use super::packet::{PACKET_LEN, PREFIX_LEN};
use super::{RECEIPT_SLOTS, RECEIVES, WINDOW};
use crate::{BufMut, Error, Pool};

pub struct Ring {
    pub(super) receives: Vec<BufMut>,
    pub(super) packets: Vec<BufMut>,
    pub(super) receipts: Vec<BufMut>,
}

impl Ring {
    const LEN: usize = (RECEIVES + WINDOW) * PACKET_LEN + RECEIPT_SLOTS * PREFIX_LEN;

    /// The block belongs to no pool, so it is freed with its last slot.
    pub fn new() -> Result<Self, Error> {
        let mut block = Pool::new().take(Self::LEN)?;
        let mut cut = |count, len| (0..count).map(|_| block.split_to(len)).collect();
        Ok(Self {
            receives: cut(RECEIVES, PACKET_LEN),
            packets: cut(WINDOW, PACKET_LEN),
            receipts: cut(RECEIPT_SLOTS, PREFIX_LEN),
        })
    }

    /// A slot, through which to register the block.
    pub fn any_slot(&self) -> &BufMut {
        &self.receives[0]
    }
}
