//! Recycles blocks, so that a steady job maps, faults in and registers its memory only once.

use std::sync::{Arc, Mutex};
use std::{fmt, io};

use bytemuck::Pod;

use super::block::Block;
use super::free_list::{BlockLease, FreeLists};
use super::view::{Buf, BufMut};
use crate::Error;
use crate::sync::lock;

/// Allocates buffers and recycles their memory. A buffer's memory returns to the pool when the last
/// view of it is dropped. Clones share the pool.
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
pub struct Pool(pub(super) Arc<Mutex<FreeLists>>);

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
        let recycled = lock(&self.0).take(capacity);
        let block = match recycled {
            Some(block) => block,
            None => {
                let surplus = lock(&self.0).take_surplus();
                drop(surplus);
                let block = Block::new(capacity).map_err(no_memory)?;
                lock(&self.0).count_new(&block);
                block
            }
        };
        Ok(BufMut::new(BlockLease::new(block, &self.0), bytes))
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
        lock(&self.0).allocated_bytes()
    }
}

#[cfg(feature = "rdma")]
impl Pool {
    /// Whether the pool is large enough for a spare block of this capacity to be a small part of it.
    pub(crate) fn wants_spare(&self, capacity: usize) -> bool {
        lock(&self.0).wants_spare(capacity)
    }

    /// Adds an idle block that `prepare` has seen, if the pool still wants it and memory is there.
    pub(crate) fn add_spare(&self, capacity: usize, prepare: impl FnOnce(&BufMut)) {
        if self.wants_spare(capacity)
            && let Ok(block) = Block::new(capacity)
        {
            lock(&self.0).count_new(&block);
            prepare(&BufMut::new(BlockLease::of_spare(block, &self.0), capacity));
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} bytes)", self.allocated_bytes())
    }
}

/// Rounds a size up to the capacity of its block. There are four capacities to each doubling, so
/// sizes that vary from step to step share blocks, and waste at most a fifth of a block.
fn size_class(bytes: usize) -> Option<usize> {
    let quarter_of_doubling = 1usize << bytes.ilog2().saturating_sub(2);
    bytes.checked_next_multiple_of(quarter_of_doubling.max(64))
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
    fn a_block_that_rdma_may_register_has_its_pages_to_itself() {
        let blocks = [16, 20, 28, 32].map(|kib| Pool::new().take(kib << 10).unwrap());
        assert_eq!(blocks.each_ref().map(|block| block.as_ptr().addr() % 4096), [0; 4]);
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        for bytes in [usize::MAX, 1 << 62] {
            assert!(matches!(Pool::new().take(bytes), Err(Error::Memory { .. })));
        }
    }
}
