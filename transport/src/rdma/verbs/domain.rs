//! A protection domain, and the blocks of memory that are registered in it.
//!
//! A block is registered whole, at its first use. The registration lasts until the block is freed
//! or the domain goes, whichever comes first.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::ErrorKind;
use std::mem;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rdma_sys::{ibv_access_flags, ibv_mr, ibv_pd};
use rustix::process::{Resource, getrlimit};

use super::context::Context;
use super::library::{call, release};
use crate::rdma::Failure;
use crate::sync::lock;
use crate::{Buf, BufMut};

/// What this process has registered, for the message about the locked-memory limit.
static REGISTERED_BYTES: AtomicUsize = AtomicUsize::new(0);

pub struct Domain {
    pd: NonNull<ibv_pd>,
    device: String,
    /// By the address of their block.
    regions: Mutex<HashMap<usize, Region>>,
}

// SAFETY: libibverbs is thread-safe, and the regions are behind a lock.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

#[derive(Clone, Copy)]
pub struct Keys {
    pub local: u32,
    pub remote: u32,
}

struct Region {
    mr: NonNull<ibv_mr>,
    len: usize,
    keys: Keys,
}

/// Attached to a block. It takes the block out of every domain before the memory is freed.
pub struct Tenancy {
    memory: NonNull<[u8]>,
    domains: Mutex<Vec<Weak<Domain>>>,
}

// SAFETY: the pointer is only handed to `ibv_reg_mr`, and never dereferenced.
unsafe impl Send for Tenancy {}
// SAFETY: as above.
unsafe impl Sync for Tenancy {}

/// A view, not empty, of a pooled block.
pub trait Pooled {
    fn tenancy(&self) -> Arc<Tenancy>;
}

impl Pooled for Buf {
    fn tenancy(&self) -> Arc<Tenancy> {
        let Ok(attached) = self.attachment(|_| true, Tenancy::new);
        attached.expect("the buffer is not empty")
    }
}

impl Pooled for BufMut {
    fn tenancy(&self) -> Arc<Tenancy> {
        let Ok(attached) = self.attachment(|_| true, Tenancy::new);
        attached.expect("the buffer is not empty")
    }
}

impl Domain {
    pub fn new(context: Context, device: &str) -> Result<Arc<Self>, Failure> {
        // SAFETY: the context is open.
        let pd = unsafe { call!(ibv_alloc_pd(context.as_ptr())) };
        let pd = pd.map_err(|failure| failure.on(device))?;
        Ok(Arc::new(Self { pd, device: device.into(), regions: Mutex::default() }))
    }

    pub fn as_ptr(&self) -> *mut ibv_pd {
        self.pd.as_ptr()
    }

    /// The keys of the buffer's block. `access` counts only at the block's first use.
    pub fn register(
        self: &Arc<Self>,
        buffer: &impl Pooled,
        access: ibv_access_flags,
    ) -> Result<Keys, Failure> {
        let tenancy = buffer.tenancy();
        let (start, len) = (tenancy.memory.cast().as_ptr(), tenancy.memory.len());
        // Pinning takes milliseconds. Only users of this block should wait for it.
        let mut domains = lock(&tenancy.domains);
        if let Some(region) = lock(&self.regions).get(&tenancy.address()) {
            return Ok(region.keys);
        }
        // SAFETY: the range is the live block, and its tenancy ends the region before it is freed.
        let mr = unsafe { call!(ibv_reg_mr(self.as_ptr(), start, len, access.0 as i32)) };
        let mr = mr.map_err(|failure| self.explain(failure, len))?;
        // SAFETY: the region was just made.
        let keys = unsafe { Keys { local: mr.as_ref().lkey, remote: mr.as_ref().rkey } };
        REGISTERED_BYTES.fetch_add(len, Ordering::Relaxed);
        lock(&self.regions).insert(tenancy.address(), Region { mr, len, keys });
        domains.retain(|domain| domain.strong_count() > 0);
        domains.push(Arc::downgrade(self));
        Ok(keys)
    }

    fn explain(&self, failure: Failure, len: usize) -> Failure {
        let about_memory =
            matches!(failure.kind(), ErrorKind::OutOfMemory | ErrorKind::PermissionDenied);
        let Some(limit) = getrlimit(Resource::Memlock).current.filter(|_| about_memory) else {
            return failure.on(&self.device);
        };
        Failure::Unavailable(format!(
            "ibv_reg_mr on {} needs at least {} bytes of locked memory, and the limit is {limit}; raise \
             it with `ulimit -l unlimited` (Docker: --ulimit memlock=-1; systemd: \
             LimitMEMLOCK=infinity)",
            self.device,
            REGISTERED_BYTES.load(Ordering::Relaxed) + len,
        ))
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        lock(&self.regions).clear();
        // SAFETY: its regions are gone, and each of its queue pairs kept it alive.
        unsafe { release!(ibv_dealloc_pd(self.pd.as_ptr())) };
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        REGISTERED_BYTES.fetch_sub(self.len, Ordering::Relaxed);
        // SAFETY: it is released only here. A posted request holds its block and its domain, so
        // none still uses it.
        unsafe { release!(ibv_dereg_mr(self.mr.as_ptr())) };
    }
}

impl Tenancy {
    fn new(memory: NonNull<[u8]>) -> Result<Arc<Self>, Infallible> {
        Ok(Arc::new(Self { memory, domains: Mutex::default() }))
    }

    fn address(&self) -> usize {
        self.memory.addr().get()
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        for domain in mem::take(&mut *lock(&self.domains)).iter().filter_map(Weak::upgrade) {
            let region = lock(&domain.regions).remove(&self.address());
            drop(region);
        }
    }
}
