//! Keeps a pool's idle blocks, and takes a block back when its last view is dropped.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use super::block::Block;
use crate::sync::lock;

/// Before a pool grows, it frees idle blocks until their bytes are within this allowance or within
/// the bytes in use, whichever is more.
const IDLE_ALLOWANCE: usize = 64 << 20;

/// A pool's idle blocks, and its count of the bytes that are in use.
#[derive(Default)]
pub(super) struct FreeLists {
    /// The idle blocks of each capacity. The most recently used block, which is likely still in
    /// cache, is last.
    idle: BTreeMap<usize, Vec<Block>>,
    idle_bytes: usize,
    used_bytes: usize,
}

/// A block that is in use. The block's views share the lease, and dropping it returns the block to
/// its pool, or frees the block if the pool is gone.
pub(super) struct BlockLease {
    /// `None` only while the lease is being dropped.
    block: Option<Block>,
    pub pool: Weak<Mutex<FreeLists>>,
    /// Whether the block has never been handed out. It is then recycled after all others.
    is_spare: bool,
}

impl FreeLists {
    /// The bytes of all blocks, in use or idle.
    pub fn allocated_bytes(&self) -> usize {
        self.used_bytes + self.idle_bytes
    }

    /// Counts a newly allocated block as in use.
    pub fn count_new(&mut self, block: &Block) {
        self.used_bytes += block.capacity();
    }

    /// Takes an idle block of exactly this capacity into use.
    pub fn take(&mut self, capacity: usize) -> Option<Block> {
        let block = self.idle.get_mut(&capacity)?.pop()?;
        self.idle_bytes -= capacity;
        self.used_bytes += capacity;
        Some(block)
    }

    /// Whether one more idle block of this capacity would keep the idle bytes within a quarter of
    /// those in use.
    #[cfg(feature = "rdma")]
    pub fn wants_spare(&self, capacity: usize) -> bool {
        self.idle_bytes + capacity <= self.used_bytes / 4
    }

    fn put_back(&mut self, block: Block, is_spare: bool) {
        self.used_bytes -= block.capacity();
        self.idle_bytes += block.capacity();
        let list = self.idle.entry(block.capacity()).or_default();
        list.insert(if is_spare { 0 } else { list.len() }, block);
    }

    /// Removes the idle blocks that exceed the allowance, largest first. The caller frees them
    /// after it has released the lock.
    pub fn take_surplus(&mut self) -> Vec<Block> {
        let allowed = IDLE_ALLOWANCE.max(self.used_bytes);
        let mut surplus = Vec::new();
        for list in self.idle.values_mut().rev() {
            while self.idle_bytes > allowed
                && let Some(block) = list.pop()
            {
                self.idle_bytes -= block.capacity();
                surplus.push(block);
            }
        }
        surplus
    }
}

impl BlockLease {
    pub fn new(block: Block, pool: &Arc<Mutex<FreeLists>>) -> Self {
        Self { block: Some(block), pool: Arc::downgrade(pool), is_spare: false }
    }

    #[cfg(feature = "rdma")]
    pub fn of_spare(block: Block, pool: &Arc<Mutex<FreeLists>>) -> Self {
        Self { block: Some(block), pool: Arc::downgrade(pool), is_spare: true }
    }

    pub fn block(&self) -> &Block {
        self.block.as_ref().expect("taken only by drop")
    }
}

impl Drop for BlockLease {
    fn drop(&mut self) {
        let block = self.block.take().expect("taken only here");
        if let Some(pool) = self.pool.upgrade() {
            lock(&pool).put_back(block, self.is_spare);
        }
    }
}
