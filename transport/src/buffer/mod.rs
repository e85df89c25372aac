//! Pooled memory for the bodies of messages.
//!
//! A [`Pool`] hands out views ([`Buf`] and [`BufMut`]) of blocks. When the last view of a block is
//! dropped, the block returns to the pool's free lists.

mod block;
mod free_list;
mod pool;
mod view;

#[cfg(feature = "rdma")]
pub(crate) use block::LeakFlag;
pub use pool::Pool;
pub use view::{Buf, BufMut};

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::block::LeakFlag;
    use super::*;

    #[test]
    fn pieces_written_apart_join_into_one_tensor_and_only_in_order() {
        let mut last = Pool::new().take(12).unwrap();
        let mut first = last.split_to(4);
        let mut middle = last.split_to(4);
        for (piece, value) in [(&mut first, 1.0), (&mut middle, 2.0), (&mut last, 3.0)] {
            piece.as_mut_slice::<f32>()[0] = value;
        }
        let last = first.join(last).unwrap_err();
        first.join(middle).unwrap();
        first.join(last).unwrap();
        assert_eq!(first.as_slice::<f32>(), [1.0, 2.0, 3.0]);
    }

    #[test]
    fn a_shared_buffer_cannot_be_written() {
        let buffer = Pool::new().copy(&[7u64, 8]).unwrap();
        let reader = buffer.slice(0..8);
        let buffer = buffer.try_into_mut().unwrap_err();
        drop(reader);
        assert_eq!(buffer.try_into_mut().unwrap().as_slice::<u64>(), [7, 8]);
    }

    #[test]
    #[allow(unsafe_code)]
    fn a_block_is_leaked_if_a_device_cannot_let_go_of_it() {
        /// A registration whose release fails.
        struct Stuck(LeakFlag);

        impl Drop for Stuck {
            fn drop(&mut self) {
                self.0.set();
            }
        }

        // A block from the heap, one from the arena, and one with a mapping of its own.
        for len in [16 << 10, 64 << 10, 2 << 20] {
            let buffer = Pool::new().copy(&vec![7u8; len]).unwrap();
            let flag = buffer.leak_flag().unwrap().clone();
            buffer.attachment(|_| true, |_| Ok::<_, ()>(Arc::new(Stuck(flag)))).unwrap();
            let start = buffer.as_ptr();
            drop(buffer);
            // SAFETY: the block was leaked, and nothing writes to it.
            let leaked = unsafe { std::slice::from_raw_parts(start, len) };
            assert!(leaked.iter().all(|&byte| byte == 7));
        }
    }

    #[test]
    fn an_attachment_outlives_recycling_but_not_the_pool() {
        let (pool, handle) = (Pool::new(), Arc::new(()));
        for _ in 0..3 {
            let make = |_| Ok::<_, ()>(handle.clone());
            pool.take(100).unwrap().attachment(|_| true, make).unwrap();
            assert_eq!(Arc::strong_count(&handle), 2);
        }
        drop(pool);
        assert_eq!(Arc::strong_count(&handle), 1);
    }
}
