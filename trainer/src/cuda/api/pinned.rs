//! Host memory that a GPU reads and writes directly: our own, or a block of the client's pool.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Once};

use cudarc::driver::sys::{CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_PORTABLE};

use super::memory::next_capacity;
use super::{Context, allocations};
use crate::error::{Error, Result};

/// A smaller buffer is faster to copy than to pin, and its block may share pages with other blocks.
pub(super) const MIN_PINNED_BYTES: usize = 256 << 10;

/// Pinned host memory that values pass through on their way to or from a GPU. It only grows.
pub(super) struct StagingMemory {
    context: Context,
    start: *mut c_void,
    capacity: usize,
}

impl StagingMemory {
    pub fn new(context: Context) -> Self {
        Self { context, start: ptr::null_mut(), capacity: 0 }
    }

    /// Returns the start of at least `bytes` bytes, on a page boundary. The content is kept unless
    /// the memory grows.
    pub fn reserve(&mut self, bytes: usize) -> Result<*mut c_void> {
        if bytes > self.capacity {
            let (capacity, mut start) = (next_capacity(self.capacity, bytes), ptr::null_mut());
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

impl Drop for StagingMemory {
    fn drop(&mut self) {
        if self.capacity > 0 {
            // SAFETY: the memory came from `cuMemHostAlloc`, and the GPU that used it is idle.
            self.context.release(|| unsafe { call!(driver::cuMemFreeHost(self.start)) });
        }
    }
}

/// The result of pinning a pooled block for every GPU. The block keeps this attachment until the
/// block is freed.
#[derive(Clone)]
pub(super) struct Pinning(Option<Arc<Registration>>);

/// A pinned block's registration with the driver, which dropping undoes.
struct Registration {
    context: Context,
    start: usize,
}

impl Pinning {
    /// Pins `block`, for `Buf::attachment`. A block that cannot be pinned is copied through staging
    /// memory, which changes only the speed.
    pub fn new(context: Context, block: NonNull<[u8]>) -> Self {
        static WARNING: Once = Once::new();
        let start = block.as_ptr().cast::<c_void>();
        allocations::count();
        // SAFETY: the block is mapped, and drops its attachments before it is unmapped.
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

    pub fn is_pinned(&self) -> bool {
        self.0.is_some()
    }
}

#[cfg(test)]
pub fn is_pinned(buffer: &outrigger_pserver::Buf) -> bool {
    buffer.attachment(Pinning::is_pinned, |_| Err(())).is_ok()
}

impl Drop for Registration {
    fn drop(&mut self) {
        let start = ptr::with_exposed_provenance_mut(self.start);
        // SAFETY: the block was registered. An `AsyncCopy` holds the block during a copy, so no
        // copy is running.
        self.context.release(|| unsafe { call!(driver::cuMemHostUnregister(start)) });
    }
}
