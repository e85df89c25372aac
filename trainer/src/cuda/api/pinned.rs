//! Host memory that a GPU reads and writes directly: our own, or a block of the client's pool.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Once};

use cudarc::driver::sys::{CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_PORTABLE};

use super::memory::grown;
use super::{Context, allocations};
use crate::error::{Error, Result};

/// A smaller buffer is copied sooner than pinned, and its block may share pages with others.
pub(super) const WORTH_PINNING: usize = 256 << 10;

/// Memory that values pass through. It only grows.
pub(super) struct Staging {
    context: Context,
    start: *mut c_void,
    capacity: usize,
}

impl Staging {
    pub fn new(context: Context) -> Self {
        Self { context, start: ptr::null_mut(), capacity: 0 }
    }

    /// The start of at least so many bytes, on a page's boundary. They are kept unless it grows.
    pub fn reserve(&mut self, bytes: usize) -> Result<*mut c_void> {
        if bytes > self.capacity {
            let (capacity, mut start) = (grown(self.capacity, bytes), ptr::null_mut());
            *self = Self::new(self.context);
            allocations::count();
            // SAFETY: the only pointer is to a local.
            let outcome = self.context.run(|| unsafe {
                call!(driver::cuMemHostAlloc(&mut start, capacity, CU_MEMHOSTALLOC_PORTABLE))
            });
            outcome.map_err(|error| match error {
                Error::GpuMemory { gpu, .. } => Error::GpuMemory {
                    gpu,
                    need: format!("{} MiB of pinned host memory", capacity.div_ceil(1 << 20)),
                },
                other => other,
            })?;
            (self.start, self.capacity) = (start, capacity);
        }
        Ok(self.start)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if self.capacity > 0 {
            // SAFETY: it came from `cuMemHostAlloc`, and the GPU that used it is idle.
            self.context.release(|| unsafe { call!(driver::cuMemFreeHost(self.start)) });
        }
    }
}

/// Says whether a pooled block is pinned, for every GPU. The block keeps it until it is freed.
#[derive(Clone)]
pub(super) struct Pinning(Option<Arc<Registration>>);

struct Registration {
    context: Context,
    start: usize,
}

impl Pinning {
    /// For `Buf::attachment`. A block that cannot be pinned is staged, which changes only the speed.
    pub fn new(context: Context, block: NonNull<[u8]>) -> Self {
        static WARNING: Once = Once::new();
        let start = block.as_ptr().cast::<c_void>();
        allocations::count();
        // SAFETY: the block is mapped, and drops this before it is unmapped.
        let outcome = context.run(|| unsafe {
            call!(driver::cuMemHostRegister_v2(start, block.len(), CU_MEMHOSTREGISTER_PORTABLE))
        });
        if let Err(error) = &outcome {
            WARNING.call_once(|| {
                tracing::warn!("a buffer cannot be pinned, and costs one more copy a step: {error}")
            });
        }
        let start = start.expose_provenance();
        Self(outcome.ok().map(|()| Arc::new(Registration { context, start })))
    }

    pub fn holds(&self) -> bool {
        self.0.is_some()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let start = ptr::with_exposed_provenance_mut(self.start);
        // SAFETY: it was registered. A lane holds on to the block during a copy, so none is running.
        self.context.release(|| unsafe { call!(driver::cuMemHostUnregister(start)) });
    }
}
