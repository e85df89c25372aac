//! A protection domain, and the blocks of memory that are registered in it.
//!
//! A block is registered whole, at its first use at the latest. The registration lasts until the block
//! is freed or the domain is dropped, whichever comes first. If the device refuses to end a registration,
//! the block's memory is leaked, since a peer may still be able to read it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::mem;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rdma_sys::{ibv_access_flags, ibv_mr, ibv_pd};

use super::context::Context;
use super::library::{ReturnValue, call, functions, release};
use super::memlock::{self, REGISTERED_BYTES};
use super::spare_blocks::SpareOrder;
use crate::buffer::LeakFlag;
use crate::rdma::RdmaError;
use crate::sync::lock;
use crate::{Buf, BufMut, Pool};

/// The access flags that a device may ignore, and that only `ibv_reg_mr_iova2` takes.
const OPTIONAL_ACCESS: u32 = 0x3ff << 20;

/// An `ibv_pd`, with the memory regions that are registered in it. A queue pair can reach only the
/// regions of its own domain.
pub struct ProtectionDomain {
    pd: NonNull<ibv_pd>,
    device: String,
    /// The regions, by the address of their block.
    regions: Mutex<HashMap<usize, MemoryRegion>>,
}

// SAFETY: libibverbs is thread-safe, and the regions are behind a lock.
unsafe impl Send for ProtectionDomain {}
// SAFETY: as above.
unsafe impl Sync for ProtectionDomain {}

/// The keys by which work requests name a memory region: the `lkey` and the `rkey`.
#[derive(Clone, Copy)]
pub struct MemoryKeys {
    pub local: u32,
    pub remote: u32,
}

/// The registration of one block in one domain. Dropping it deregisters the block.
struct MemoryRegion {
    mr: NonNull<ibv_mr>,
    len: usize,
    keys: MemoryKeys,
    /// Keeps the block from being freed if deregistering fails.
    leak_flag: LeakFlag,
}

/// Records in which domains a block is registered. The entry is attached to the block, and
/// deregisters it from every domain before its memory is freed.
pub struct MrCacheEntry {
    memory: NonNull<[u8]>,
    leak_flag: LeakFlag,
    domains: Mutex<Vec<Weak<ProtectionDomain>>>,
    /// Whether the block has been the source or the target of a READ.
    is_used: AtomicBool,
}

// SAFETY: the pointer is only handed to `ibv_reg_mr`, and never dereferenced.
unsafe impl Send for MrCacheEntry {}
// SAFETY: as above.
unsafe impl Sync for MrCacheEntry {}

/// A buffer whose block can be registered. The buffer must not be empty.
pub trait PooledBuffer {
    fn mr_cache_entry(&self) -> Arc<MrCacheEntry>;

    /// The pool that the block is from, unless the pool is gone.
    fn source_pool(&self) -> Option<Pool>;
}

impl PooledBuffer for Buf {
    fn mr_cache_entry(&self) -> Arc<MrCacheEntry> {
        let Ok(attached) =
            self.attachment(|_| true, |memory| MrCacheEntry::new(memory, self.leak_flag()));
        attached.expect("the buffer is not empty")
    }

    fn source_pool(&self) -> Option<Pool> {
        self.pool()
    }
}

impl PooledBuffer for BufMut {
    fn mr_cache_entry(&self) -> Arc<MrCacheEntry> {
        let Ok(attached) =
            self.attachment(|_| true, |memory| MrCacheEntry::new(memory, self.leak_flag()));
        attached.expect("the buffer is not empty")
    }

    fn source_pool(&self) -> Option<Pool> {
        self.pool()
    }
}

impl ProtectionDomain {
    pub fn new(context: Context, device: &str) -> Result<Arc<Self>, RdmaError> {
        // SAFETY: the context is open.
        let pd = unsafe { call!(ibv_alloc_pd(context.as_ptr())) };
        let pd = pd.map_err(|failure| failure.on(device))?;
        Ok(Arc::new(Self { pd, device: device.into(), regions: Mutex::default() }))
    }

    pub fn as_ptr(&self) -> *mut ibv_pd {
        self.pd.as_ptr()
    }

    /// Registers the buffer's block, unless it is registered already, and returns its keys.
    /// `access` applies only when the block is first registered.
    pub fn register(
        self: &Arc<Self>,
        buffer: &impl PooledBuffer,
        access: ibv_access_flags,
    ) -> Result<MemoryKeys, RdmaError> {
        self.register_block(&buffer.mr_cache_entry(), access)
    }

    /// Like `register`, for a buffer that is about to be read. The first use of a block orders a spare.
    pub fn keys_for_transfer(
        self: &Arc<Self>,
        buffer: &impl PooledBuffer,
        access: ibv_access_flags,
    ) -> Result<MemoryKeys, RdmaError> {
        let entry = buffer.mr_cache_entry();
        let keys = self.register_block(&entry, access)?;
        if !entry.is_used.swap(true, Ordering::Relaxed)
            && let Some(pool) = buffer.source_pool()
        {
            SpareOrder { pool, capacity: entry.memory.len(), domain: self.clone(), access }.place();
        }
        Ok(keys)
    }

    fn register_block(
        self: &Arc<Self>,
        entry: &MrCacheEntry,
        access: ibv_access_flags,
    ) -> Result<MemoryKeys, RdmaError> {
        let (start, len) = (entry.memory.cast().as_ptr(), entry.memory.len());
        // Pinning takes milliseconds, so hold only this block's lock meanwhile, not the domain's.
        let mut domains = lock(&entry.domains);
        if let Some(region) = lock(&self.regions).get(&entry.address()) {
            return Ok(region.keys);
        }
        // SAFETY: the range is the live block, and its cache entry ends the region before the
        // block is freed.
        let mr = unsafe {
            match functions().ibv_reg_mr_iova2.filter(|_| access.0 & OPTIONAL_ACCESS != 0) {
                Some(register) => {
                    register(self.as_ptr(), start, len, entry.address() as u64, access.0)
                        .check()
                        .map_err(|cause| RdmaError::call("ibv_reg_mr", &cause))
                }
                None => call!(ibv_reg_mr(
                    self.as_ptr(),
                    start,
                    len,
                    (access.0 & !OPTIONAL_ACCESS) as i32
                )),
            }
        };
        let mr = mr.map_err(|failure| memlock::explain(failure, &self.device, len))?;
        // SAFETY: the region was just made.
        let keys = unsafe { MemoryKeys { local: mr.as_ref().lkey, remote: mr.as_ref().rkey } };
        REGISTERED_BYTES.fetch_add(len, Ordering::Relaxed);
        let region = MemoryRegion { mr, len, keys, leak_flag: entry.leak_flag.clone() };
        lock(&self.regions).insert(entry.address(), region);
        domains.retain(|domain| domain.strong_count() > 0);
        domains.push(Arc::downgrade(self));
        Ok(keys)
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        lock(&self.regions).clear();
        // SAFETY: the domain's regions are gone, and so are its queue pairs, which kept it alive.
        unsafe { release!(ibv_dealloc_pd(self.pd.as_ptr())) };
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: the region is released only here. A posted request holds its block and its
        // domain, so no request still uses the region.
        let is_released = unsafe { release!(ibv_dereg_mr(self.mr.as_ptr())) };
        if is_released {
            REGISTERED_BYTES.fetch_sub(self.len, Ordering::Relaxed);
        } else {
            tracing::error!("leaking {} bytes that the RDMA device can still reach", self.len);
            self.leak_flag.set();
        }
    }
}

impl MrCacheEntry {
    fn new(memory: NonNull<[u8]>, leak_flag: Option<&LeakFlag>) -> Result<Arc<Self>, Infallible> {
        let leak_flag = leak_flag.expect("the buffer has a block").clone();
        Ok(Arc::new(Self {
            memory,
            leak_flag,
            domains: Mutex::default(),
            is_used: AtomicBool::new(false),
        }))
    }

    fn address(&self) -> usize {
        self.memory.addr().get()
    }
}

impl Drop for MrCacheEntry {
    fn drop(&mut self) {
        for domain in mem::take(&mut *lock(&self.domains)).iter().filter_map(Weak::upgrade) {
            // Deregister after the domain's lock has been released.
            let region = lock(&domain.regions).remove(&self.address());
            drop(region);
        }
    }
}
