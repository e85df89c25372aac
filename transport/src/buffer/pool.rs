//! Recycles blocks, so that a steady job maps, faults in and registers its memory only once.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::{fmt, io};

use bytemuck::Pod;

use super::block::Block;
use super::{Buf, BufMut};
use crate::Error;
use crate::sync::lock;

/// When the pool has to grow, it first frees the idle bytes above this or above those in use.
const IDLE_ALLOWANCE: usize = 64 << 20;

/// A source of buffers. Each returns to it when its last reference goes. Clones share the pool.
///
/// ```
/// use outrigger_transport::Pool;
///
/// let pool = Pool::new();
/// for _ in 0..100 {
///     pool.take(4096)?.fill(1);
/// }
/// assert_eq!(pool.allocated_bytes(), 4096);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
pub struct Pool(Arc<Mutex<Shelves>>);

#[derive(Default)]
struct Shelves {
    /// By capacity. The most recently used block, likely still in cache, is last.
    idle: BTreeMap<usize, Vec<Block>>,
    idle_bytes: usize,
    lent_bytes: usize,
}

/// A block on loan to buffers.
pub(super) struct Loan {
    block: Option<Block>,
    pool: Weak<Mutex<Shelves>>,
}

impl Pool {
    /// An empty pool.
    pub fn new() -> Self {
        Self::default()
    }

    /// A buffer of `bytes` bytes, aligned to 64. It may hold an earlier buffer's contents.
    pub fn take(&self, bytes: usize) -> Result<BufMut, Error> {
        if bytes == 0 {
            return Ok(BufMut::default());
        }
        let no_memory = |cause| Error::Memory { bytes, cause };
        let capacity =
            size_class(bytes).ok_or_else(|| no_memory(io::ErrorKind::OutOfMemory.into()))?;
        let recycled = lock(&self.0).lend(capacity);
        let block = match recycled {
            Some(block) => block,
            None => {
                let surplus = lock(&self.0).surplus();
                drop(surplus);
                let block = Block::new(capacity).map_err(no_memory)?;
                lock(&self.0).lent_bytes += capacity;
                block
            }
        };
        Ok(BufMut::new(Loan { block: Some(block), pool: Arc::downgrade(&self.0) }, bytes))
    }

    /// A buffer of `bytes` zeros.
    pub fn take_zeroed(&self, bytes: usize) -> Result<BufMut, Error> {
        let mut buffer = self.take(bytes)?;
        buffer.fill(0);
        Ok(buffer)
    }

    /// A buffer that holds a copy of `values`.
    pub fn copy<T: Pod>(&self, values: &[T]) -> Result<Buf, Error> {
        let mut buffer = self.take(size_of_val(values))?;
        buffer.copy_from_slice(bytemuck::cast_slice(values));
        Ok(buffer.freeze())
    }

    /// The bytes that the pool has allocated, in use or idle.
    pub fn allocated_bytes(&self) -> usize {
        let shelves = lock(&self.0);
        shelves.lent_bytes + shelves.idle_bytes
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} bytes)", self.allocated_bytes())
    }
}

/// Four classes to each doubling: sizes that vary from step to step share blocks, and waste at
/// most a fifth of them.
fn size_class(bytes: usize) -> Option<usize> {
    bytes.checked_next_multiple_of((1usize << bytes.ilog2().saturating_sub(2)).max(64))
}

impl Shelves {
    fn lend(&mut self, capacity: usize) -> Option<Block> {
        let block = self.idle.get_mut(&capacity)?.pop()?;
        self.idle_bytes -= capacity;
        self.lent_bytes += capacity;
        Some(block)
    }

    fn take_back(&mut self, block: Block) {
        self.lent_bytes -= block.capacity();
        self.idle_bytes += block.capacity();
        self.idle.entry(block.capacity()).or_default().push(block);
    }

    /// Returned, so that they are freed outside the lock.
    fn surplus(&mut self) -> Vec<Block> {
        let allowed = IDLE_ALLOWANCE.max(self.lent_bytes);
        let mut surplus = Vec::new();
        for shelf in self.idle.values_mut().rev() {
            while self.idle_bytes > allowed
                && let Some(block) = shelf.pop()
            {
                self.idle_bytes -= block.capacity();
                surplus.push(block);
            }
        }
        surplus
    }
}

impl Loan {
    pub fn block(&self) -> &Block {
        self.block.as_ref().expect("taken only by drop")
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some((pool, block)) = self.pool.upgrade().zip(self.block.take()) {
            lock(&pool).take_back(block);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_returns_when_its_last_reference_goes() {
        let pool = Pool::new();
        let first = pool.take(1000).unwrap().freeze();
        let start = first.as_ptr();
        let slice = first.slice(10..20);
        drop(first);
        let second = pool.take(1000).unwrap();
        assert_ne!(second.as_ptr(), start);
        drop(slice);
        assert_eq!(pool.take(990).unwrap().as_ptr(), start);
        assert_eq!(pool.allocated_bytes(), 2048);
    }

    #[test]
    fn ever_changing_sizes_do_not_pile_up() {
        let pool = Pool::new();
        for megabytes in 1..=100 {
            pool.take(megabytes << 20).unwrap();
        }
        assert!(pool.allocated_bytes() <= (64 + 112) << 20, "{pool:?}");
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        for bytes in [usize::MAX, 1 << 62] {
            assert!(matches!(Pool::new().take(bytes), Err(Error::Memory { .. })));
        }
    }
}
