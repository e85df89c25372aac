//! A GPU, through its primary context.

use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{CUcontext, CUdevice, CUdevice_attribute, CUresult};

use super::library::{self, CallError};
use crate::error::{Error, Result};
use crate::option_names::{GPU_ID, TRAINER_COUNT};

/// Set once a GPU has not answered. Freeing anything would wait for that GPU, so from then on
/// everything is leaked.
static IS_STUCK: AtomicBool = AtomicBool::new(false);

/// A handle on one GPU's primary context. The context is retained for the life of the process,
/// since pooled memory stays pinned through it.
#[derive(Clone, Copy, PartialEq)]
pub struct Context {
    /// The GPU's CUDA device number.
    pub id: u32,
    device: CUdevice,
    pub(super) raw: CUcontext,
}

// SAFETY: a context is never released, and any number of threads may have it current.
unsafe impl Send for Context {}
// SAFETY: the handle is immutable, and the driver's functions may be called from any thread.
unsafe impl Sync for Context {}

impl Context {
    /// Checks that the GPU `id` exists, without allocating memory on it.
    pub fn find(id: u32) -> Result<CUdevice> {
        library::driver::require()?;
        let (mut count, mut device) = (0, 0);
        // SAFETY: the only pointer is to a local.
        unsafe {
            call!(driver::cuInit(0)).and_then(|()| call!(driver::cuDeviceGetCount(&mut count)))
        }
        .map_err(CallError::into_setup_error)?;
        if i64::from(id) >= count.into() {
            let problem = format!(
                "there is no GPU {id} among the {count} that it sees, which count from 0; \
                 check {GPU_ID}, {TRAINER_COUNT} and CUDA_VISIBLE_DEVICES"
            );
            return Err(Error::NoCuda { problem });
        }
        // SAFETY: the only pointer is to a local.
        unsafe { call!(driver::cuDeviceGet(&mut device, id as i32)) }
            .map_err(CallError::into_setup_error)?;
        Ok(device)
    }

    pub fn open(id: u32) -> Result<Self> {
        let (device, mut raw) = (Self::find(id)?, ptr::null_mut());
        // SAFETY: the only pointer is to a local.
        unsafe { call!(driver::cuDevicePrimaryCtxRetain(&mut raw, device)) }
            .map_err(|call_error| call_error.into_gpu_error(id))?;
        Ok(Self { id, device, raw })
    }

    /// Makes this context current on the calling thread, and then runs `calls`.
    pub(super) fn run<T>(self, calls: impl FnOnce() -> Result<T, CallError>) -> Result<T> {
        // SAFETY: the context is never released.
        let entered = unsafe { call!(driver::cuCtxSetCurrent(self.raw)) };
        entered.and_then(|()| calls()).map_err(|call_error| call_error.into_gpu_error(self.id))
    }

    /// For `drop`: waits for all queued work, and then calls `free`. A failure only leaks the
    /// resource.
    pub(super) fn release(self, free: impl FnOnce() -> Result<(), CallError>) {
        if IS_STUCK.load(Ordering::Relaxed) {
            return;
        }
        // SAFETY: the function takes no arguments.
        let wait = || unsafe { call!(driver::cuCtxSynchronize()) };
        if let Err(error) = self.run(|| wait().and_then(|()| free())) {
            tracing::debug!("not freed: {error}");
        }
    }

    /// Declares the GPU stuck, so that nothing waits for it again, and returns the error to report.
    pub(super) fn declare_stuck(self, cause: String) -> Error {
        IS_STUCK.store(true, Ordering::Relaxed);
        Error::Gpu { gpu: self.id, cause }
    }

    pub(super) fn is_stuck() -> bool {
        IS_STUCK.load(Ordering::Relaxed)
    }

    pub fn name(self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the array is longer than the length given, so it also ends in a zero.
        self.run(|| unsafe {
            call!(driver::cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device))
        })?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// The compute capability: 90 for 9.0.
    pub fn architecture(self) -> Result<i32> {
        let read = |attribute| {
            let mut value = 0;
            // SAFETY: the only pointer is to a local.
            self.run(|| unsafe {
                call!(driver::cuDeviceGetAttribute(&mut value, attribute, self.device))?;
                Ok(value)
            })
        };
        Ok(10 * read(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + read(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }

    /// Lets copies from `peer` bypass the host, where the hardware allows it. Copies work either
    /// way.
    pub fn enable_peer_access(self, peer: Self) -> Result<()> {
        const IGNORED_STATUSES: [u32; 2] = [
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as u32,
            CUresult::CUDA_ERROR_TOO_MANY_PEERS as u32,
        ];
        let mut can_access = 0;
        // SAFETY: the pointer is to a local, and the peer's context is never released.
        self.run(|| unsafe {
            if self != peer {
                call!(driver::cuDeviceCanAccessPeer(&mut can_access, self.device, peer.device))?;
            }
            if can_access == 0 {
                return Ok(());
            }
            match call!(driver::cuCtxEnablePeerAccess(peer.raw, 0)) {
                Err(CallError { status: Some(status), .. })
                    if IGNORED_STATUSES.contains(&status) =>
                {
                    Ok(())
                }
                outcome => outcome,
            }
        })
    }
}
