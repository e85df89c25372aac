//! Registers memory before it is needed.
//!
//! Registering a block pins each of its pages, which takes far longer than sending them. While a
//! trainer's replay log fills, every step needs new blocks. So each block that is used for the first
//! time orders a spare one of its size, which a background thread adds to the pool, registered.

use std::sync::{Arc, LazyLock, mpsc};
use std::thread;

use rdma_sys::ibv_access_flags;

use super::domain::ProtectionDomain;
use super::memlock;
use crate::Pool;

/// A request for one more registered block.
pub struct SpareOrder {
    pub pool: Pool,
    pub capacity: usize,
    pub domain: Arc<ProtectionDomain>,
    pub access: ibv_access_flags,
}

static ORDERS: LazyLock<mpsc::Sender<SpareOrder>> = LazyLock::new(|| {
    let (orders, queue) = mpsc::channel();
    // Without the thread, a block is registered when it is first used.
    let _ = thread::Builder::new()
        .name("rdma-register".into())
        .spawn(|| queue.into_iter().for_each(SpareOrder::fill));
    orders
});

impl SpareOrder {
    pub fn place(self) {
        if self.pool.wants_spare(self.capacity) {
            let _ = ORDERS.send(self);
        }
    }

    /// A failure is left for the first real use to meet and report.
    fn fill(self) {
        if memlock::has_room_to_spare(self.capacity) {
            self.pool
                .add_spare(self.capacity, |block| _ = self.domain.register(block, self.access));
        }
    }
}
