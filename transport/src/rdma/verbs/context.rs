//! The handle through which a device's objects are made.

use std::ptr::NonNull;

use rdma_sys::ibv_context;

/// The `ibv_context` of an open device. It is never closed, so it can be copied freely.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Context(pub NonNull<ibv_context>);

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn as_ptr(self) -> *mut ibv_context {
        self.0.as_ptr()
    }
}
